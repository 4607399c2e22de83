"""Build a split's loader as MMDetection 2 does, with its samplers and its batches."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import numpy as np
from mmcv import Config
from mmcv.parallel import collate
from mmcv.runner import get_dist_info
from mmdet.datasets.samplers import DistributedGroupSampler
from torch.utils.data import DistributedSampler

from odet.backends.common.available import find
from odet.backends.mmdet2.speed.fast_pipeline import decoded_ahead
from odet.backends.mmdet2.speed.multigrid import Cycles, Grid, downscaled
from odet.config.extras import Extras, extras_of
from odet.config.sections import Section
from odet.config.settings import loader_settings
from odet.diagnostics.findings import OdetError
from odet.distributed.spawn import start_method
from odet.engine.loader import Draw, Loader, SeededSamples, require_a_batch

_SORTED_TOGETHER = 64


class DecodingLoader(Loader):
    """With the fast loader on a GPU, it decodes each batch while the step before it runs."""

    def fetch(self) -> Iterator[Any]:
        batches = super().fetch()
        return decoded_ahead(batches, self.dataset) if self.num_workers else batches


class _DownscaledSamples(SeededSamples):
    def sample(self, index: int, seed: int, *factor: int) -> Any:
        with downscaled(self.dataset, *factor) if factor else nullcontext():
            return super().sample(index, seed)


class MultigridLoader(DecodingLoader):
    """Joins several plain batches into a step, from passes over the data that ignore epochs."""

    def __init__(self, dataset: Any, *, cycles: Cycles, **settings: Any) -> None:
        super().__init__(dataset, **settings)
        self._cycles, self._plain_steps = cycles, self.steps_per_epoch
        self.steps_per_epoch = cycles.steps_per_epoch(self._plain_steps)
        self.seek(range(self.steps_per_epoch))

    def _samples(self) -> SeededSamples:
        return _DownscaledSamples(self.dataset)

    def grid_at(self, step: int) -> Grid:
        return self._cycles.at(step, self.steps_per_epoch)

    def _draws(self, steps: Sequence[int]) -> Iterator[list[Draw]]:
        batches_of = lru_cache(maxsize=1)(self._batches_of)
        for step in steps:
            grid, indices = self.grid_at(step), []
            for number in range(grid.batches_before, grid.batches_before + grid.batch_factor):
                indices += batches_of(number // self._plain_steps)[number % self._plain_steps]
            yield self._seeded(indices, step, grid.batch_factor)

    def _batches_of(self, epoch: int) -> list[list[int]]:
        """Put batches of the same orientation together, so that joining them pads little."""
        batches, shapes = super()._batches_of(epoch), self.dataset.flag  # type: ignore[attr-defined]
        places = sorted(
            range(len(batches)), key=lambda n: (n // _SORTED_TOGETHER, shapes[batches[n][0]])
        )
        return [batches[place] for place in places]


def collate_samples(samples: list[Any]) -> Any:
    return collate(samples, len(samples))


class _WholeBatches(DistributedGroupSampler):
    """Drops the last partial batch of wide and of tall images, which the stock sampler fills up."""

    def __len__(self) -> int:
        step = self.samples_per_gpu * self.num_replicas
        return int(sum(self.group_sizes // step)) * self.samples_per_gpu

    def __iter__(self) -> Iterator[int]:
        draws, steps = np.random.default_rng(self.epoch), []
        size = self.samples_per_gpu * self.num_replicas
        for group in range(len(self.group_sizes)):
            members = draws.permutation(np.flatnonzero(self.flag == group))
            steps.append(members[: len(members) // size * size].reshape(-1, size))
        own = draws.permutation(np.concatenate(steps))[:, self.rank :: self.num_replicas]
        return iter(own.ravel().tolist())


def _class_aware_sampler() -> Any:
    if (found := find("datasets.samplers.ClassAwareSampler")) is None:
        raise OdetError(
            "This MMDetection has no ClassAwareSampler.",
            code="bad-config",
            where="data.train_dataloader.class_aware_sampler",
            remedy="Remove the setting, or use MMDetection 2.24 or later.",
        )
    return found


def build_loader(
    cfg: Config, split: str, dataset: Any, ranks: tuple[int, int] | None = None
) -> Loader:
    """Build a split's loader for this process, or for another `(rank, world size)`.

    `val_for_loss` is batched as `train` is, but never drops an image.
    """
    extras = extras_of(Section.of(cfg)) if split == "train" else Extras()
    drops_last = extras.dataloader_drop_last
    split = "train" if split == "val_for_loss" else split
    rank, world_size = ranks or get_dist_info()
    settings = loader_settings(Section.of(cfg), split)
    batch_size, workers = settings.pop("samples_per_gpu"), settings.pop("workers_per_gpu")
    shuffle, by_class = settings.pop("shuffle"), settings.pop("class_aware_sampler", None)
    if by_class is not None:
        sampler = _class_aware_sampler()(dataset, batch_size, world_size, rank, **by_class)
    elif shuffle:
        kind = _WholeBatches if drops_last else DistributedGroupSampler
        sampler = kind(dataset, batch_size, world_size, rank)
    else:
        sampler = DistributedSampler(dataset, world_size, rank, shuffle=False)
    if drops_last:
        settings["drop_last"] = True
        require_a_batch(len(sampler) // batch_size, "odet_config.dataloader_drop_last")
    if workers == 0:  # torch refuses these without workers.
        settings.update(persistent_workers=False, prefetch_factor=None)
    else:
        settings.setdefault(
            "multiprocessing_context", start_method(cfg.get("mp_start_method", "fork"))
        )
    if extras.multigrid:
        settings["cycles"] = Cycles.of(Section.of(cfg))
    return (MultigridLoader if extras.multigrid else DecodingLoader)(
        dataset,
        seed=settings.pop("seed", cfg.get("seed") or 0),
        rank=rank,
        batch_size=batch_size,
        sampler=sampler,
        num_workers=workers,
        collate_fn=collate_samples,
        **settings,
    )
