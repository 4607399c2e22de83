"""Build a split's loader from the one that MMEngine builds, with its samplers and its batches."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any
from unittest.mock import patch

from mmengine import ConfigDict
from mmengine.dataset import InfiniteSampler, pseudo_collate
from mmengine.dist import utils as dist_utils
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from odet.backends.common.available import class_or_empty
from odet.config.extras import extras_of
from odet.config.keys import keys
from odet.config.sections import Section, plain
from odet.data.built_datasets import built_transforms
from odet.diagnostics.user_code import is_user_code
from odet.distributed.ranks import joined_ranks
from odet.distributed.spawn import start_method
from odet.engine.loader import Draw, Loader, SeededSamples, require_a_batch
from odet.framework import Config
from odet.seeding import derive_seed, seed_host

_MULTI_SOURCE = class_or_empty("datasets.MultiSourceSampler")
_FETCH_SETTINGS = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "timeout")
_BATCHES_PER_CACHE = 32
"""How many batches a worker makes before it starts its caches of images anew."""
_IMAGES_TO_FILL_CACHE = 5  # CachedMosaic does nothing until it has that many.


class MmengineLoader(Loader):
    """Its batches can be made again even if transforms such as `CachedMosaic` keep images.

    Their caches start anew at fixed steps, and a resumed run loads again from the last of those.
    """

    def __init__(
        self, build: Callable[[int], DataLoader[Any]], *, seed: int, rank: int, **settings: Any
    ) -> None:
        """`build` makes MMEngine's loader for a seed."""
        self._build, stock = build, build(seed)
        self._stock_sampler = getattr(stock.batch_sampler, "sampler", stock.sampler)
        settings |= {"batch_sampler": stock.batch_sampler, "collate_fn": stock.collate_fn}
        settings |= {name: getattr(stock, name) for name in _FETCH_SETTINGS}
        super().__init__(stock.dataset, seed=seed, rank=rank, **settings)
        size = getattr(stock.batch_sampler, "batch_size", None)
        vars(self).update(sampler=self._stock_sampler, batch_size=size)
        # A sampler or a collate function of the project's may need a batch of a certain mix.
        samplers = self.sampler, self.batch_sampler
        needs_mix = any(map(is_user_code, samplers)) or isinstance(self.sampler, _MULTI_SOURCE)
        joins = getattr(self.collate_fn, "func", self.collate_fn)
        self.takes_any_images = joins is pseudo_collate and not needs_mix

    def __iter__(self) -> Any:
        yield from super().__iter__()  # Lazily: a loop asks for an iterator as it is built.

    def _batches_of(self, epoch: int) -> list[list[int]]:
        seed = derive_seed(self._seed, epoch)
        batches: Any = self.batch_sampler
        if isinstance(self.sampler, InfiniteSampler | _MULTI_SOURCE):  # They ignore the epoch.
            batches = self._build(seed).batch_sampler
        elif hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(seed)
        return list(islice(batches, len(batches) + 1))

    @property
    def _steps_per_cache(self) -> int:
        return _BATCHES_PER_CACHE * max(self.num_workers, 1)

    def _step_in_cache(self, step: int) -> int:
        return step % self.steps_per_epoch % self._steps_per_cache

    def _samples(self) -> SeededSamples:
        return _CachedSamples(self.dataset)

    def _draws(self, steps: Sequence[int]) -> Iterator[list[Draw]]:
        for step, (first, *others) in zip(steps, super()._draws(steps), strict=False):
            # Workers take the steps in turn, so each gets one of these.
            starts_cache = self._step_in_cache(step) < max(self.num_workers, 1)
            yield [(*first, int(starts_cache)), *others]

    def fetch(self) -> Iterator[Any]:
        steps = self._steps
        if not (isinstance(steps, range) and steps and _caches(self.dataset)):
            return super().fetch()
        repeated = self._step_in_cache(steps.start)
        self.seek(range(steps.start - repeated, steps.stop))
        return islice(super().fetch(), repeated, None)


class _CachedSamples(SeededSamples):
    def sample(self, index: int, seed: int, *more: int) -> Any:
        if any(more) and (caches := _caches(self.dataset)):
            for cache in caches:
                cache.clear()
            draws, dataset = random.Random(seed), self.dataset
            for _ in range(_IMAGES_TO_FILL_CACHE):
                seed_host(draws.getrandbits(31))
                dataset[draws.randrange(len(dataset))]
        return super().sample(index, seed)


def _caches(dataset: Any) -> list[list[Any]]:
    held = (getattr(step, "results_cache", None) for step in built_transforms(dataset))
    return [cache for cache in held if isinstance(cache, list)]


@dataclass(frozen=True)
class _Uncopied:
    """MMEngine makes a deep copy of a loader's settings, the dataset included."""

    dataset: Any

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.dataset


def build_loader(
    cfg: Config, split: str, dataset: Any, ranks: tuple[int, int] | None = None
) -> Loader:
    root, (rank, world_size) = Section.of(cfg), ranks or joined_ranks()
    drops_last = split == "train" and extras_of(root).dataloader_drop_last
    written = root.get(f"{'train' if split == 'val_for_loss' else split}_dataloader")
    settings = plain({name: value for name, value in written.items() if name != "dataset"})
    if split == "test":  # `odet test --split` may have made the section.
        settings.setdefault("sampler", {"type": "DefaultSampler", "shuffle": False})
    if split == "val_for_loss":
        settings.update(sampler={"type": "DefaultSampler"}, batch_sampler=None, drop_last=False)
    elif drops_last:
        (settings.get("batch_sampler") or settings)["drop_last"] = True
    has_workers = settings.get("num_workers", 0) > 0
    if not has_workers:  # torch refuses these without workers.
        settings.update(persistent_workers=False, prefetch_factor=None)

    def build(seed: int) -> DataLoader[Any]:
        with ExitStack() as undo:
            undo.enter_context(patch.object(dist_utils, "get_rank", lambda group=None: rank))
            undo.enter_context(
                patch.object(dist_utils, "get_world_size", lambda group=None: world_size)
            )
            return Runner.build_dataloader(ConfigDict(settings, dataset=_Uncopied(dataset)), seed)

    own: dict[str, Any] = {}
    if has_workers:
        own["multiprocessing_context"] = start_method(root.get(keys().start_method, "fork"))
    if "worker_init_fn" in settings:  # The default one only seeds, as each draw does anyway.
        own["worker_init_fn"] = build(0).worker_init_fn
    loader = MmengineLoader(build, seed=cfg.get("seed") or 0, rank=rank, **own)
    if split == "train":
        key = "odet_config.dataloader_drop_last" if drops_last else "train_dataloader.drop_last"
        require_a_batch(len(loader), key)
    return loader
