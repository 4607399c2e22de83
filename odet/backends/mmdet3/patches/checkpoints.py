"""Have MMEngine load checkpoints through odet's safe loader."""

from functools import partial
from typing import Any

import mmengine.runner
from mmcv.ops import deform_conv, modulated_deform_conv
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader, checkpoint

from odet.storage.loading import (
    StoredHistory,
    fill_unless_absent,
    load_from_hub,
    load_from_local,
    load_unless_absent,
    load_url,
)

load_existing = CheckpointLoader.load_checkpoint


def install() -> None:
    CheckpointLoader.load_checkpoint = staticmethod(partial(load_unless_absent, load_existing))
    fill = partial(fill_unless_absent, checkpoint.load_state_dict)
    checkpoint.load_state_dict = mmengine.runner.load_state_dict = fill
    # torch.load now refuses the log that stock checkpoints hold, and MMEngine cannot allow it.
    CheckpointLoader.register_scheme("", _load_from_local, force=True)
    checkpoint.load_url = load_url
    # Ranks would meet at a barrier around a download, which hangs if one skips it or is alone.
    checkpoint.get_dist_info = lambda: (0, 1)
    CheckpointLoader.register_scheme("hf://", load_from_hub, force=True)
    # These log an "upgrade" of each deformable layer, even if the checkpoint needs none.
    deform_conv.print_log = modulated_deform_conv.print_log = lambda *args, **kwargs: None


def _load_from_local(filename: str, map_location: Any = "cpu") -> Any:
    """For MMEngine's own `resume`, which wants its log back."""
    content = load_from_local(filename, map_location)
    hub = content.get("message_hub", {}) if isinstance(content, dict) else {}
    scalars = hub.get("log_scalars", {})
    for name, stored in scalars.items():
        if isinstance(stored, StoredHistory):
            scalars[name] = HistoryBuffer(stored._log_history, stored._count_history)
    return content
