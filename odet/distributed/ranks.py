"""Join the other ranks of a job, exchange values with them, and stop together.

Every function also works in a single process. Ranks wait for each other and report errors through
torch's key-value store, because a collective times out on a slow rank, and under NCCL does not
notice a dead one.
"""

import json
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from traceback import format_exc, print_exc
from typing import Any, TypeVar

import torch
from torch import distributed
from torch.distributed import DistError

from odet.diagnostics.findings import Finding, OdetError, RankFailedError
from odet.distributed.launchers import master_address, rank, world_size
from odet.distributed.signals import stop_signal

T = TypeVar("T")

_DEFAULT_TIMEOUT = 3600
_REPORTING_SECONDS = 15
_WATCH_SECONDS = 0.5
_LEAVING_SECONDS = 3
_STUCK_SECONDS = 15

_job: "Job | None" = None
_has_joined = False
_host_group: Any = None
"""For what is not on the device. NCCL would copy it to the GPU, and wait for that to be idle."""


def joined_ranks() -> tuple[int, int]:
    """This process's rank and the number of ranks, as far as they have joined."""
    if not distributed.is_initialized():
        return 0, 1
    return distributed.get_rank(), distributed.get_world_size()


@contextmanager
def ranks_joined(device: torch.device, dist_params: Mapping[str, Any]) -> Iterator[None]:
    """In a job of several ranks, hold their process group. No rank succeeds unless all do."""
    global _job, _has_joined, _host_group
    if world_size() == 1:
        yield
        return
    settings = dict(dist_params)
    seconds = settings.pop("timeout", _DEFAULT_TIMEOUT)
    is_users_group = distributed.is_initialized()
    # Ranks may start minutes apart, however short the config wants later waits to be.
    to_join = max(seconds, _DEFAULT_TIMEOUT)
    if is_users_group:
        store = distributed.distributed_c10d._get_default_store()
    else:
        store = _connect(to_join, settings.pop("port", None), settings.pop("init_method", None))
    _has_joined = True
    _job = job = Job(store_of_this_attempt(store, to_join), seconds)
    try:
        job.wait_for_ranks()
        if not is_users_group:
            # A backend that a config names is meant for CUDA.
            if device.type != "cuda" or "backend" not in settings:
                settings["backend"] = distributed.get_default_backend_for_device(device)
            distributed.init_process_group(
                **settings,
                store=job.store,
                rank=rank(),
                world_size=world_size(),
                timeout=timedelta(seconds=seconds),
            )
        _host_group = distributed.new_group(backend="gloo", timeout=timedelta(seconds=seconds))
        yield
        job.wait_for_ranks()
    finally:
        _job = _host_group = None
        job.leave()
        # After a fault, NCCL would wait here for collectives that never complete.
        can_close = job.stop_reason is None or device.type == "cpu"
        if distributed.is_initialized() and can_close and not is_users_group:
            distributed.destroy_process_group()


def _connect(seconds: float, port: int | None = None, url: str | None = None) -> distributed.Store:
    if url in (None, "env://"):
        os.environ["MASTER_PORT"] = str(master_address(port)[1])
    timeout = timedelta(seconds=seconds)
    return next(distributed.rendezvous(url or "env://", rank(), world_size(), timeout=timeout))[0]


def fail_before_joining(fault: Finding) -> None:
    """If this rank never joined the others, tell them why, so that they do not wait for it."""
    if world_size() > 1 and not _has_joined:
        with suppress(DistError, OdetError):  # They may be out of reach.
            store = store_of_this_attempt(_connect(_REPORTING_SECONDS), _REPORTING_SECONDS)
            job = Job(store, _REPORTING_SECONDS)
            job.end(fault)
            job.leave()


def end_job(fault: Finding | None) -> BaseException | None:
    """Stop all ranks. If another rank failed first, return its error."""
    return _job.end(fault) if _job else None


def announce_stop() -> None:
    """Say that this rank is stopping, so that it is not taken for stuck while it saves."""
    if _job:
        _job.announce_stop()


def raise_if_job_ended() -> None:
    if _job:
        _job.raise_if_ended()


@contextmanager
def on_stuck_exit(callback: Callable[[BaseException], None]) -> Iterator[None]:
    """If another rank fails while this one is stuck in the block, call back before exiting."""
    with ExitStack() as undo:
        if _job:
            _job.exit_callbacks.append(callback)
            undo.callback(_job.exit_callbacks.remove, callback)
        yield


def is_main() -> bool:
    """Whether this is the process that reads and writes the run folder."""
    return not distributed.is_initialized() or distributed.get_rank() == 0


def wait_for_ranks() -> None:
    """Wait for all ranks. Unlike a barrier, it lets rank 0 take as long as it needs."""
    if _job:
        _job.wait_for_ranks()


def from_main(make: Callable[[], T]) -> T:
    """Call `make` on rank 0 only, and return its value on all ranks."""
    if not distributed.is_initialized():
        return make()
    values: list[Any] = [make() if is_main() else None]
    wait_for_ranks()
    distributed.broadcast_object_list(values, group=_host_group)
    return values[0]


def to_main(value: T) -> list[T]:
    """Every rank's value in rank order, on rank 0. The others get an empty list."""
    if not distributed.is_initialized():
        return [value]
    values = [value] * distributed.get_world_size() if is_main() else None
    wait_for_ranks()
    distributed.gather_object(value, values, group=_host_group)
    return values or []


def on_any_rank(flags: list[bool]) -> list[bool]:
    """For each flag, whether some rank has it set. Cheap enough for every step."""
    return [count > 0 for count in summed_over_ranks(list(map(int, flags)))]


def summed_over_ranks(numbers: list[Any]) -> list[Any]:
    if not distributed.is_initialized():
        return numbers
    is_on_host = _host_group is not None or distributed.get_backend() == "gloo"
    sums = torch.tensor(numbers, device="cpu" if is_on_host else "cuda")
    distributed.all_reduce(sums, group=_host_group)
    return sums.tolist()


@dataclass(frozen=True)
class StopReason:
    """Why a job stops early: the first rank to stop, and its error unless it was pre-empted."""

    rank: int
    fault: Finding | None
    traceback: str = ""

    def as_error(self) -> BaseException:
        if self.fault is None:
            return stop_signal.error()
        error = RankFailedError.of(
            replace(self.fault, where=f"rank {self.rank}: {self.fault.where}")
        )
        error.add_note(self.traceback)  # For the log, which only rank 0 writes.
        return error


_FIRST_NODE_LOST = StopReason(
    0,
    Finding(
        "rank-failed",
        "error",
        "its node",
        "The connection to the node was lost, and it reported no error.",
        "It may have been killed, or have run out of memory. Start the job again.",
    ),
)


class Job:
    """This rank's connection to the others. Until `leave`, a thread watches for their errors."""

    def __init__(self, store: distributed.Store, timeout: float) -> None:
        self.store = store
        self.exit_callbacks: list[Callable[[BaseException], None]] = []
        """Called in reverse order before this rank exits because it is stuck in a failed job."""
        self.stop_reason: StopReason | None = None
        self._rank, self._size, self._timeout = rank(), world_size(), timeout
        self._waits, self._has_reported = 0, False
        self._is_stopping = threading.Event()
        self._listener = threading.Thread(target=self._listen, name="job-watch", daemon=True)
        self._listener.start()

    def wait_for_ranks(self) -> None:
        """Wait for all ranks, or raise the error of one. Rank 0 may take as long as it needs."""
        self._waits += 1
        if self._rank != 0:
            self._count("arrived", 1)
            _wait_until(lambda: self._has_reached("released", self._waits))
            return
        expected = self._waits * (self._size - 1)
        if not _wait_until(lambda: self._has_reached("arrived", expected), self._timeout):
            raise _timeout_error(self._timeout)
        self._count("released", 1)

    def raise_if_ended(self) -> None:
        if self.stop_reason is not None:
            raise self.stop_reason.as_error()

    def announce_stop(self) -> None:
        """Say that this rank is stopping, so that it is not taken for stuck while it saves."""
        self._is_stopping.set()
        with suppress(DistError):
            self.store.add("rank 0 stops", int(self._rank == 0))

    def end(self, fault: Finding | None) -> BaseException | None:
        """Tell the others of the current error. If another rank failed first, return its error."""
        if self._has_reported:
            return None
        self._has_reported = True
        self.announce_stop()
        ours = StopReason(self._rank, fault, format_exc())
        with suppress(DistError):
            first = self.store.compare_set("stop_reason", "", json.dumps(asdict(ours)))
            self.stop_reason = self.stop_reason or _read_stop_reason(first)
        self.stop_reason = self.stop_reason or ours
        # After a pre-emption, this rank's own error, such as a failed save, must still be shown.
        return (
            None
            if self.stop_reason == ours or not self.stop_reason.fault
            else self.stop_reason.as_error()
        )

    def leave(self) -> None:
        self._is_stopping.set()
        self._listener.join()
        with suppress(DistError):
            if self._rank == 0:
                self.store.add("saved", 1)
            elif self.stop_reason is not None and self.stop_reason.fault is None:
                self._wait_for_checkpoint()
            self.store.add("left", 1)
            if self._rank == 0:  # The store may live in this process, and the others need it.
                _wait_until(lambda: self.store.add("left", 0) == self._size, _LEAVING_SECONDS)

    def _wait_for_checkpoint(self) -> None:
        """Wait for rank 0 to save, since a platform may kill the job when any rank exits.

        If rank 0 does not begin to stop, it may be waiting for this rank, which then gives up.
        """
        if _wait_until(lambda: self.store.add("rank 0 stops", 0) > 0, _STUCK_SECONDS):
            _wait_until(lambda: self.store.add("saved", 0) > 0)

    def _has_reached(self, counter: str, value: int) -> bool:
        self.raise_if_ended()
        return self._count(counter, 0) >= value

    def _count(self, counter: str, more: int) -> int:
        try:
            return self.store.add(counter, more)
        except DistError:
            self.stop_reason = self.stop_reason or _FIRST_NODE_LOST
            raise self.stop_reason.as_error() from None

    def _listen(self) -> None:
        while self.stop_reason is None:
            if self._is_stopping.wait(_WATCH_SECONDS):
                return
            try:
                if self.store.check(["stop_reason"]):
                    self.stop_reason = _read_stop_reason(self.store.get("stop_reason"))
            except DistError:
                self.stop_reason = self.stop_reason or _FIRST_NODE_LOST
        if self.stop_reason.fault is not None and not self._is_stopping.wait(_STUCK_SECONDS):
            for callback in reversed(self.exit_callbacks):
                try:
                    callback(self.stop_reason.as_error())
                except Exception:  # The process must exit all the same.
                    print_exc()
            os._exit(1)


def store_of_this_attempt(store: distributed.Store, timeout: float) -> distributed.Store:
    """Wait for all ranks, and return a part of the store that only these processes use.

    torchrun keeps its store when it restarts the ranks, with the keys of the last attempt in it.
    """
    token = uuid.uuid4().hex
    if rank() != 0:
        store.set(f"odet/hello/{rank()}", token)
        if not _wait_until(lambda: store.check([f"odet/welcome/{token}"]), timeout):
            raise _timeout_error(timeout)
        own = distributed.PrefixStore(store.get(f"odet/welcome/{token}").decode(), store)
        own.add("welcomed", 1)
        return own

    own = distributed.PrefixStore(token, store)

    def answer_ranks() -> bool:
        for key in (f"odet/hello/{other}" for other in range(1, world_size())):
            if store.check([key]):
                store.set(f"odet/welcome/{store.get(key).decode()}", token)
        return own.add("welcomed", 0) == world_size() - 1

    if not _wait_until(answer_ranks, timeout):
        raise _timeout_error(timeout)
    return own


def _timeout_error(timeout: float) -> OdetError:
    return OdetError(
        f"Not all ranks have reached this point within {timeout:g} seconds.",
        code="rank-failed",
        where="dist_params.timeout",
        remedy="Look in their output for a rank that hangs or was killed, or raise the timeout.",
    )


def _read_stop_reason(message: bytes) -> StopReason:
    content = json.loads(message)
    return StopReason(
        content["rank"], content["fault"] and Finding(**content["fault"]), content["traceback"]
    )


def _wait_until(condition: Callable[[], bool], seconds: float = float("inf")) -> bool:
    started = time.monotonic()
    while not condition():
        waited = time.monotonic() - started
        if waited > seconds:
            return False
        time.sleep(min(0.001 + waited / 10, 0.2))
    return True
