"""A data loader that can start at any step, and gives the same batch there every time."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from odet.diagnostics.findings import OdetError
from odet.diagnostics.tracebacks import naming_the_image
from odet.distributed.signals import children_ignore_stop_signals, end_with_parent
from odet.framework import setup
from odet.seeding import derive_seed, seed_host

Draw = tuple[int, ...]
"""A sample's index and the seed of its augmentation; a subclass of `Loader` may add more."""

_ORDER_SETTINGS = ("batch_size", "sampler", "batch_sampler", "drop_last")


class Loader(DataLoader[Any]):
    """Yields the batches of the steps given to `seek`; at first, those of the first epoch.

    To hooks it is a stock loader over the user's own dataset. The fetching is done by an inner
    loader, whose indices carry seeds.
    """

    sampler: Any
    takes_any_images = True
    """Whether any choice of samples makes a sound batch."""
    batch_source: Callable[[], Iterator[Any]] | None = None
    """The method of the runner that owns this loader, which decides what iterating yields."""

    def __init__(self, dataset: Any, *, seed: int, rank: int, **settings: Any) -> None:
        super().__init__(dataset, **settings)
        self._seed, self._rank = seed, rank
        self._fetch_settings = {k: v for k, v in settings.items() if k not in _ORDER_SETTINGS}
        self._fetch_settings["worker_init_fn"] = partial(_start_worker, self.worker_init_fn)
        self.steps_per_epoch = super().__len__()
        """A rehearsal raises this to the real run's number, and its few batches then repeat."""
        self._steps: Sequence[int] = range(self.steps_per_epoch)

    def __len__(self) -> int:
        return self.steps_per_epoch

    def seek(self, steps: Sequence[int]) -> None:
        """Choose what iterating yields. Steps count from the start of the run."""
        self._steps = steps

    def __iter__(self) -> Any:
        return (self.batch_source or self.fetch)()

    def fetch(self) -> Iterator[Any]:
        # Hooks restart persistent workers by clearing `_iterator`, so that is where they are kept.
        inner: Any = self._iterator
        if inner is None:
            inner = DataLoader(
                self._samples(),
                batch_sampler=_Repeatable(lambda: self._draws(self._steps)),
                generator=torch.Generator(),  # Leaves the global one untouched.
                **self._fetch_settings,
            )
        self._iterator = inner if self.persistent_workers else None
        with children_ignore_stop_signals():
            return iter(inner)

    def _samples(self) -> "SeededSamples":
        return SeededSamples(self.dataset)

    @property
    def has_persistent_workers(self) -> bool:
        """Whether workers are alive that will serve the next epoch too."""
        return self._iterator is not None

    def close(self) -> None:
        """Stop persistent workers."""
        self._iterator = None

    def batch_at(self, step: int) -> Any:
        """Build a step's batch in this process. This reseeds the CPU's random generators."""
        return self.batch_of(self.draws_at(step))

    def draws_at(self, step: int) -> list[Draw]:
        return next(self._draws([step]))

    def batch_of(self, draws: Sequence[Draw]) -> Any:
        return self.collate_fn(list(map(self.sample_of, draws)))

    def sample_of(self, draw: Draw) -> Any:
        return self._samples()[draw]

    def _draws(self, steps: Sequence[int]) -> Iterator[list[Draw]]:
        batches_of = lru_cache(maxsize=1)(self._batches_of)
        for step in steps:
            epoch, position = divmod(step, self.steps_per_epoch)
            batches = batches_of(epoch)
            yield self._seeded(batches[position % len(batches)], step)

    def _batches_of(self, epoch: int) -> list[list[int]]:
        # Samplers add their seed to the epoch, so seeds 1 and 2 would share their orders.
        self.sampler.set_epoch(derive_seed(self._seed, epoch))
        return list(self.batch_sampler or ())

    def _seeded(self, indices: list[int], step: int, *more: int) -> list[Draw]:
        place = self._seed, *divmod(step, self.steps_per_epoch), self._rank
        return [(int(one), derive_seed(*place, slot), *more) for slot, one in enumerate(indices)]


def _start_worker(users_function: Callable[[int], None] | None, number: int) -> None:
    end_with_parent(os.getppid(), is_shielded=True)
    if users_function is not None:
        users_function(number)


class _Repeatable:
    """An iterable that starts its generator anew for each pass."""

    def __init__(self, generate: Callable[[], Iterator[list[Draw]]]) -> None:
        self._generate = generate

    def __iter__(self) -> Iterator[list[Draw]]:
        return self._generate()


class SeededSamples(Dataset[Any]):
    """A dataset that is indexed by draws, and seeds each sample's augmentation."""

    def __init__(self, dataset: Any = None) -> None:
        setup()
        self.dataset = dataset

    def __reduce__(self) -> tuple[Any, ...]:
        # As state, not as an argument: a spawned worker then runs `setup` before unpickling it.
        return type(self), (), {"dataset": self.dataset}

    def __getitem__(self, draw: Draw) -> Any:
        try:
            with naming_the_image():
                return self.sample(*draw)
        except OdetError as error:
            if get_worker_info():
                error.keep_finding_in_text()
            raise

    def sample(self, index: int, seed: int, *more: int) -> Any:
        seed_host(seed)
        return self.dataset[index]


def require_a_batch(batches: int, key: str) -> None:
    if batches == 0:
        raise OdetError(
            "There are too few training images for one full batch, so all would be dropped.",
            code="empty-split",
            where=key,
            remedy="Switch this setting off, or use a smaller batch.",
        )
