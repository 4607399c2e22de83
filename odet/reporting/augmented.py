"""A training sample as the model sees it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `odet --help` imports this module.
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)  # Arrays have no plain equality.
class Augmented:
    name: str
    reason: str
    """Why this one is shown, such as "most boxes"."""
    pixels: NDArray[np.uint8]
    """H x W x 3, BGR."""
    boxes: NDArray[np.floating]
    """N x 4 corners, in those pixels."""
    class_names: list[str]
    """One for each box."""
    masks: NDArray[np.bool_] | None = None
    """N x H x W."""
