"""Decide whether a rehearsal runs on the virtual GPU, and switch it on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from odet.distributed.launchers import local_rank
from odet.framework import framework
from odet.rehearsal.collector import FindingCollector
from odet.runtime.options import Options
from odet.virtual_gpu import UnsupportedTorchError, virtual_gpu
from odet.virtual_gpu.device import VirtualGpu, active_gpu


@contextmanager
def virtual_gpu_if_needed(options: Options, collector: FindingCollector) -> Iterator[None]:
    """Enter it before loading the config, as the user's modules may ask for a GPU at import."""
    if not options.virtual_gpu or options.device is not None or torch.cuda.is_available():
        yield
        return
    count = options.world_size or 1
    # Alone, it plays the second GPU of several, where a `cuda:0` in the code goes wrong.
    index = local_rank() if options.on_all_ranks else min(count - 1, 1)
    with ExitStack() as stack:
        try:
            gpu = stack.enter_context(virtual_gpu(count=count, index=index))
        except UnsupportedTorchError as reason:
            collector.not_tested(f"the virtual GPU, which cannot start: {reason}")
        else:
            stack.enter_context(framework().as_imported_with_gpu())
        yield
        if active_gpu():
            collector.add(gpu.precision.findings.values())


@contextmanager
def some_virtual_gpu() -> Iterator[VirtualGpu]:
    """The one that is on, or else a new one. That works beside a real GPU too."""
    if gpu := active_gpu():
        yield gpu
    else:
        with virtual_gpu() as gpu, framework().as_imported_with_gpu():
            yield gpu
