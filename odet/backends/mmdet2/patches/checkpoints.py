"""Have MMCV load checkpoints through odet's safe loader."""

from functools import partial
from pathlib import Path

import mmcv
from mmcv.ops import deform_conv, modulated_deform_conv
from mmcv.runner import CheckpointLoader
from mmcv.runner import checkpoint as mmcv_checkpoint
from torchvision import models

from odet.storage.loading import (
    fill_unless_absent,
    load_from_hub,
    load_from_local,
    load_unless_absent,
    load_url,
)

load_existing = CheckpointLoader.load_checkpoint
_stock_load_state_dict = mmcv_checkpoint.load_state_dict


def install() -> None:
    CheckpointLoader.load_checkpoint = staticmethod(partial(load_unless_absent, load_existing))
    fill = partial(fill_unless_absent, _stock_load_state_dict)
    mmcv_checkpoint.load_state_dict = mmcv.runner.load_state_dict = fill
    # torch.load now refuses the NumPy numbers in stock checkpoints, and MMCV cannot allow them.
    CheckpointLoader.register_scheme("", load_from_local, force=True)
    mmcv_checkpoint.load_url = load_url
    if not any(Path(mmcv.__file__).with_name("model_zoo").glob("torchvision*")):
        mmcv_checkpoint.get_torchvision_models = torchvision_addresses
    # Ranks would meet at a barrier around a download, which hangs if one skips it or is alone.
    mmcv_checkpoint.get_dist_info = lambda: (0, 1)
    CheckpointLoader.register_scheme("hf://", load_from_hub, force=True)
    # These log an "upgrade" of each deformable layer, even if the checkpoint needs none.
    deform_conv.print_log = modulated_deform_conv.print_log = lambda *args, **kwargs: None


def torchvision_addresses() -> dict[str, str]:
    """A project's older MMCV has no table of these, and torchvision has dropped its own."""
    versions = {name: models.get_model_weights(name) for name in models.list_models(models)}
    first = {name: getattr(known, "IMAGENET1K_V1", None) for name, known in versions.items()}
    return {name: weights.url for name, weights in first.items() if weights}
