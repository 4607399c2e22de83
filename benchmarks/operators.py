"""Compare odet's operators with compiled mmcv-full's on the CPU, and with MMCV's reference files.

A gap is the largest difference in an output or gradient, over that tensor's largest value or 1.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from stock_parity import run
from torch import Tensor

import odet

PROBE = Path(__file__).with_name("operators_probe.py")


def gap(ours: Iterable[Tensor], theirs: Iterable[Tensor]) -> float:
    """Indices must be equal."""
    gaps = [
        (one - other).abs().max()
        / (other.abs().max().clamp(min=1) if one.is_floating_point() else 1)
        for one, other in zip(ours, theirs, strict=True)
    ]
    return float(max(gaps))


def against_stock(stock_python: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run(sys.executable, PROBE, "odet", f"{folder}/odet.pth")
        run(stock_python, PROBE, "stock", f"{folder}/stock.pth")
        ours, stock = torch.load(f"{folder}/odet.pth"), torch.load(f"{folder}/stock.pth")
    for name, (outputs, seconds) in ours.items():
        expected, stock_seconds = stock[name]
        print(f"{name}: gap {gap(outputs, expected):.1e}, time {seconds / stock_seconds:.2f}")


def against_files(folder: Path) -> None:
    odet.setup()
    from mmcv import ops

    def raw(name: str, channels: int, side: int) -> Tensor:
        values = np.fromfile(folder / f"carafe_{name}.bin", np.float32)
        return torch.from_numpy(values).view(2, channels, side, side)

    inputs = raw("feat", 64, 3).requires_grad_(), raw("mask", 100, 6).requires_grad_()
    output = ops.carafe(*inputs, 5, 4, 2)
    found = output.detach(), *torch.autograd.grad(output.sum(), inputs)
    expected = raw("output", 64, 6), raw("feat_grad", 64, 3), raw("mask_grad", 100, 6)
    print(f"carafe: gap {gap(found, expected):.1e}")

    *given, result = (
        torch.from_numpy(np.load(folder / f"masked_conv2d_for_{name}.npy")).float()
        for name in ("input", "mask", "weight", "bias", "output")
    )
    print(f"masked_conv: gap {gap([ops.masked_conv2d(*given, 1)], [result]):.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stock_python", help="the interpreter of the stock environment")
    parser.add_argument("reference", type=Path, help="the CARAFE and masked convolution files")
    args = parser.parse_args()
    against_stock(args.stock_python)
    against_files(args.reference)


if __name__ == "__main__":
    main()
