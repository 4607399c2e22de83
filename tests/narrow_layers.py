"""Compare layers that oneDNN mishandles with double precision, which oneDNN does not compute.

This is a script, because the fault ends the process and oneDNN reads its instruction set once.
"""

from copy import deepcopy

import torch
from torch import nn

import odet

odet.setup()

from mmcv.cnn import ConvWS2d  # noqa: E402

from odet.config.extras import Extras  # noqa: E402
from odet.engine.speed.kernels import tune  # noqa: E402


def compare(layer, maps, tolerance=1e-4, **settings):
    model = nn.Sequential(nn.Sequential(layer))
    exact = deepcopy(model).double()
    tune(model, Extras(**settings), torch.device("cpu"))
    ours, theirs = model(maps.requires_grad_()), exact(maps.double())
    upstream = torch.randn_like(ours)
    found = ours, *torch.autograd.grad(ours, (maps, layer.weight), upstream)
    wanted = theirs, *torch.autograd.grad(theirs, (maps, exact[0][0].weight), upstream)
    for one, other in zip(found, wanted, strict=True):
        assert (one - other).abs().max() <= tolerance * other.abs().max(), layer
    return ours


torch.manual_seed(0)
last = dict(memory_format=torch.channels_last)
for threads in (1, 2):
    torch.set_num_threads(threads)
    for channels in (2, 3, 7, 9, 15, 16):  # A register holds 8 floats, or 16 with AVX-512.
        maps, wide = torch.randn(2, channels, 64, 96), torch.randn(2, 32, 32, 48)
        assert compare(nn.Conv2d(channels, 32, 1, 2), maps).is_contiguous()
        compare(nn.Conv2d(channels, 32, 1, 2), maps, channels_last=True)
        compare(nn.Conv2d(channels, 32, 1, 2), maps, 0.05, channels_last=True, amp=True)
        # A model's own code can choose the layout too, through its maps or its weights.
        outputs = (
            compare(nn.Conv2d(channels, 32, 1, (1, 2)), maps.to(**last)),
            compare(nn.Conv2d(channels, 32, 1, 2).to(**last), maps),
            compare(ConvWS2d(channels, 32, 1, 2), maps.to(**last), 1e-2),
            compare(nn.ConvTranspose2d(32, channels, 1, 2, output_padding=1), wide.to(**last)),
        )
        assert all(output.is_contiguous(**last) for output in outputs)
    video = torch.randn(2, 8, 32, 48, 3).movedim(-1, 1)
    compare(nn.Conv3d(3, 32, 1, 2), video)
