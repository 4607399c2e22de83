import torch

from odet.rehearsal.omissions import fit_frozen_norms


def test_a_fitted_norm_still_runs_on_the_meta_device():
    """Or the screening of image sizes would pass every size on to the real model."""
    fit_frozen_norms(norm := torch.nn.BatchNorm2d(1).eval())
    assert norm.to("meta")(torch.zeros(1, 1, 2, 2, device="meta")).is_meta
