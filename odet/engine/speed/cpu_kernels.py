"""The two things that `odet_config.cpu_kernels` turns on for a run on a CPU.

Winograd's F(4x4, 3x3) computes a 3x3 convolution with a quarter of the multiplications. Each 6x6
tile of the input gives 4x4 outputs, with errors of about 1e-5 of the largest output.

Keeping freed memory spares each step the cost of getting fresh pages from the system, to which
glibc would otherwise return every large block.

Importing this module changes nothing. `benchmarks/speed_kernels.py` measures what each one gains.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d, pad

from odet.engine.speed.parts import Forward, wrap_forward

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # From malloc.h.
_KEEPING_SETTINGS = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# glibc cannot be asked for its settings. It reaches these by itself, once large blocks are freed.
_USUAL_SETTINGS = {_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26}

# Below these sizes, Winograd's transforms cost more than they save.
_LEAST_CHANNELS, _LEAST_SIDE, _LEAST_PIXELS = 256, 16, 4096

# The three transforms along one axis, for the points 0, 1, -1, 2, -2 and infinity.
_OF_INPUT = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_OF_KERNEL = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
_OF_OUTPUT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))

_keeps_freed_memory = ContextVar("keeps freed memory", default=False)
_winograd_layers: WeakSet[nn.Module] = WeakSet()


def active_cpu_kernels(model: nn.Module) -> list[str]:
    """The names of those that are on now, for the record of a run."""
    is_on = {
        "winograd": any(layer in _winograd_layers for layer in model.modules()),
        "keep_freed_memory": _keeps_freed_memory.get(),
    }
    return [name for name in is_on if is_on[name]]


@contextmanager
def freed_memory_kept() -> Iterator[None]:
    """Have glibc keep freed memory in the process, and release it on the way out."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in _KEEPING_SETTINGS.items():
        libc.mallopt(*setting)
    token = _keeps_freed_memory.set(True)
    try:
        yield
    finally:
        _keeps_freed_memory.reset(token)
        for setting in _USUAL_SETTINGS.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)


def use_winograd(model: nn.Module) -> None:
    """Convert the model's wide 3x3 convolutions. Small inputs still go to torch's own kernel."""
    # The sizes above were measured with these two libraries, which torch has on x86.
    if torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available():
        for layer in filter(_is_suitable_layer, model.modules()):
            wrap_forward(layer, _with_winograd)
            _winograd_layers.add(layer)


def _with_winograd(forward: Forward) -> Forward:
    def run(conv: nn.Conv2d, maps: Tensor) -> Tensor:
        # The layer is checked again, because a hook may have changed it.
        if _is_suitable_input(maps) and _is_suitable_layer(conv):
            return winograd_conv2d(maps, conv.weight, conv.bias)
        return forward(conv, maps)

    return run


def _is_suitable_layer(conv: nn.Module) -> bool:
    return (
        type(conv) is nn.Conv2d
        and (conv.kernel_size, conv.groups, conv.padding_mode) == ((3, 3), 1, "zeros")
        and conv.stride == conv.dilation == conv.padding == (1, 1)
        and min(conv.in_channels, conv.out_channels) >= _LEAST_CHANNELS
    )


def _is_suitable_input(maps: Tensor) -> bool:
    """Large, in single precision, in the default layout, and not being traced for an export."""
    if torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"):  # type: ignore[attr-defined]
        return False
    is_plain = maps.dtype == torch.float32 and maps.ndim == 4 and maps.is_contiguous()
    return is_plain and min(maps.shape[2:]) >= _LEAST_SIDE and maps[:, :1].numel() >= _LEAST_PIXELS


def winograd_conv2d(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A 3x3 convolution with a stride and a padding of 1."""
    (count, channels, height, width), filters = maps.shape, len(weight)
    rows, columns = -(-height // 4), -(-width // 4)
    margins = (0, 0, 1, columns * 4 - width + 1, 1, rows * 4 - height + 1)
    pixels = pad(maps.permute(0, 2, 3, 1), margins)
    places = torch.arange(pixels[..., 0].numel(), device=maps.device).view(pixels.shape[:3])
    in_tiles = places.unfold(1, 6, 4).unfold(2, 6, 4).permute(3, 4, 0, 1, 2).flatten()
    tiles = pixels.reshape(-1, channels).index_select(0, in_tiles)

    tiles = _transformed(_OF_INPUT, tiles.view(36, -1)).view(36, -1, channels)
    taps = weight.reshape(-1, 9).T.contiguous()
    kernels = _transformed(_OF_KERNEL, taps).view(36, filters, channels)
    products = torch.stack(list(map(_linear, tiles, kernels)))
    outputs = _transformed(_OF_OUTPUT, products.view(36, -1))

    outputs = outputs.view(4, 4, count, rows, columns, filters).permute(2, 3, 0, 4, 1, 5)
    outputs = outputs.reshape(count, rows * 4, columns * 4, filters)[:, :height, :width]
    _clear_blanks(outputs, maps)
    return (outputs if bias is None else outputs + bias).permute(0, 3, 1, 2).contiguous()


def _transformed(along_one_axis: tuple[tuple[float, ...], ...], tiles: Tensor) -> Tensor:
    """`tiles` has a row for each place in a tile."""
    matrix = tiles.new_tensor(along_one_axis)
    new_side, side = matrix.shape
    halfway = (matrix @ tiles.view(side, -1)).view(new_side, side, -1)
    return torch.bmm(matrix.expand(new_side, -1, -1), halfway).flatten(0, 1)


def _linear(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T` on oneDNN, which is faster than MKL on AMD's processors.

    torch gives a 1x1 convolution to oneDNN if it is dilated, which does not change its result.
    """
    line = rows[None, None].permute(0, 3, 1, 2)
    products = torch.conv2d(line, weight[..., None, None], dilation=2)
    return products.permute(0, 2, 3, 1).flatten(0, 2)


def _clear_blanks(outputs: Tensor, maps: Tensor) -> None:
    """Make outputs that see only zeros exactly 0, since rounding errors spread over a tile.

    A few layers later, that noise would be positive with a square of 0, and a norm's gradient NaN.
    """
    is_blank = max_pool2d(maps.detach().abs().amax(1), 3, 1, 1) == 0
    outputs.detach()[is_blank] = 0  # Through `detach`, so that they keep their gradient.
