"""The CPU kernels compute what torch's own layers do."""

import ctypes
import platform
from copy import deepcopy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from odet.config.extras import Extras
from odet.engine.speed.cpu_kernels import active_cpu_kernels, freed_memory_kept, winograd_conv2d
from odet.engine.speed.kernels import tune

on_x86 = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")


def tuned(layer, **extras):
    tune(copy := deepcopy(layer), Extras(**extras), torch.device("cpu"))
    return copy


def assert_same_with_gradients(ours, theirs, our_inputs, their_inputs):
    upstream = torch.randn_like(theirs)
    found = ours, *torch.autograd.grad(ours, our_inputs, upstream)
    wanted = theirs, *torch.autograd.grad(theirs, their_inputs, upstream)
    for one, other in zip(found, wanted, strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=5e-5 * other.abs().max().item())


@settings(max_examples=25)
@given(sizes=st.tuples(*[st.integers(2, 13)] * 5))
def test_winograd_convolves_maps_of_any_shape(sizes):
    torch.manual_seed(0)
    maps, conv = torch.randn(sizes[1:]), nn.Conv2d(sizes[2], sizes[0], 3, padding=1)
    inputs = maps.requires_grad_(), conv.weight, conv.bias
    assert_same_with_gradients(winograd_conv2d(*inputs), conv(maps), inputs, inputs)


@on_x86
@pytest.mark.parametrize(("size", "bias"), [((45, 46), True), ((16, 131), False)])
def test_a_large_convolution_gives_torchs_outputs_and_gradients(size, bias):
    torch.manual_seed(0)
    plain = nn.Conv2d(256, 260, 3, padding=1, bias=bias)
    fast, maps = tuned(plain), torch.randn(2, 256, *size, requires_grad=True)
    ours, theirs = fast(maps), plain(maps)
    assert "Convolution" not in ours.grad_fn.name()
    assert ours.is_contiguous()
    assert_same_with_gradients(
        ours, theirs, (maps, *fast.parameters()), (maps, *plain.parameters())
    )


@pytest.mark.parametrize(
    ("side", "changes"),
    [
        (15, {}),
        (64, dict(kernel_size=1)),
        (64, dict(stride=2)),
        (64, dict(padding=2, dilation=2)),
        (64, dict(groups=2)),
        (64, dict(padding_mode="reflect")),
    ],
    ids=str,
)
def test_any_other_convolution_stays_torchs(side, changes):
    conv = nn.Conv2d(256, 256, **dict(kernel_size=3, padding=1) | changes, device="meta")
    output = tuned(conv)(torch.empty(1, 256, side, side, device="meta"))
    assert output.grad_fn.name() == "ConvolutionBackward0"


def test_a_blank_region_stays_exactly_zero_and_keeps_its_gradient():
    torch.manual_seed(0)
    maps, conv = torch.randn(2, 8, 13, 13), nn.Conv2d(8, 8, 3, padding=1, bias=False)
    maps[0, :, 2:] = maps[1, :, :, :7] = 0
    inputs = maps.requires_grad_(), conv.weight
    ours, theirs = winograd_conv2d(*inputs, None), conv(maps)
    assert torch.equal(ours == 0, theirs == 0)
    assert_same_with_gradients(ours, theirs, inputs, inputs)


def test_a_layer_that_a_hook_has_changed_obeys_the_change():
    conv, maps = tuned(nn.Conv2d(256, 256, 3, padding=1)), torch.randn(1, 256, 64, 64)
    conv.dilation = conv.padding = (2, 2)
    wanted = torch.conv2d(maps, conv.weight, conv.bias, padding=2, dilation=2)
    assert torch.equal(conv(maps), wanted)


@on_x86
def test_the_switch_turns_winograd_off_but_not_the_protection_of_narrow_layers():
    model = nn.Sequential(nn.Conv2d(256, 256, 3, padding=1), nn.Conv2d(3, 8, 1, 2))
    assert active_cpu_kernels(tuned(model)) == ["winograd"]
    plain = tuned(model, cpu_kernels=False)
    assert active_cpu_kernels(plain) == []
    assert ["forward" in vars(layer) for layer in plain] == [False, True]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_kept_only_inside_the_context():
    class Statistics(ctypes.Structure):
        _fields_ = [
            ("others", ctypes.c_int * 3),
            ("mapped_blocks", ctypes.c_int),
            ("rest", ctypes.c_int * 6),
        ]

    def maps_a_large_block():
        """glibc returns a mapped block to the system as soon as it is freed."""
        before = mallinfo().mapped_blocks
        _untouched = torch.empty(2**32, dtype=torch.uint8)
        return mallinfo().mapped_blocks > before

    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = Statistics
    with freed_memory_kept():
        assert active_cpu_kernels(nn.Module()) == ["keep_freed_memory"]
        assert not maps_a_large_block()
    assert active_cpu_kernels(nn.Module()) == []
    assert maps_a_large_block()
