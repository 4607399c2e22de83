"""Randomness as a function of the run's seed and the place in the run.

No generator's state has to be saved, so a run resumes exactly, with any number of workers.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import cv2
import numpy as np
import torch
from mmcv import Config

from odet.cluster.devices import device_count
from odet.config.settings import SEEDS


def derive_seed(*place: int | str) -> int:
    """A 32-bit seed. Changing the derivation would change the course of resumed runs."""
    digest = hashlib.blake2s("/".join(map(str, place)).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "big")


def draw_seed() -> int:
    return random.SystemRandom().choice(SEEDS)


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def seed_everything(seed: int) -> None:
    seed_host(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    for kind in filter(device_count, ("mps", "npu")):
        getattr(torch, kind).manual_seed(seed)


@contextmanager
def backend_settings(cfg: Config) -> Iterator[None]:
    """Apply the config's process-wide settings, and undo them on the way out."""
    cudnn = torch.backends.cudnn
    with ExitStack() as undo:
        undo.callback(cv2.setNumThreads, cv2.getNumThreads())
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        undo.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
        cv2.setNumThreads(cfg.get("opencv_num_threads", 0))
        if cfg.get("deterministic"):
            cudnn.deterministic, cudnn.benchmark = True, False
            if not torch.are_deterministic_algorithms_enabled():
                undo.callback(torch.use_deterministic_algorithms, False)
                torch.use_deterministic_algorithms(True, warn_only=True)
        elif cfg.get("cudnn_benchmark"):
            cudnn.benchmark = True
        yield
