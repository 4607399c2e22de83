"""`odet_config`: what a config may ask of a run beyond MMDetection's own settings."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from odet.config.keys import keys
from odet.config.sections import Section, plain
from odet.diagnostics.findings import OdetError, did_you_mean

SECTION = "odet_config"

Count = Annotated[int, Meta(ge=1)]
NonNegative = Annotated[float, Meta(ge=0)]
Decay = Annotated[float, Meta(ge=0, lt=1)]
ExportFormat = Literal["onnx", "weights"]
AmpLevel = Literal["O1", "O2"]
AmpDtype = Literal["bf16", "fp16"]
LossScale = Literal["dynamic"] | Annotated[float, Meta(gt=0)]


class EarlyStopping(Struct, frozen=True, forbid_unknown_fields=True):
    monitor: str | None = None
    """None stands for the metric that ranks checkpoints."""
    patience: Count = 4
    mode: Literal["max", "min"] | None = None
    min_delta: NonNegative = 0


class Extras(Struct, frozen=True, forbid_unknown_fields=True):
    """docs/training.md and docs/performance.md describe these settings."""

    max_iters: Count | None = None
    val_loss: bool = False
    early_stopping: EarlyStopping | None = None
    load_best_model_at_end: bool = False
    freeze_bn: bool = False
    freeze: str | tuple[str, ...] = ()
    tile_size: Count | None = None
    ema_decay: Decay = 0
    dataloader_drop_last: bool = False
    export: ExportFormat | None = None
    amp: bool | None = None
    amp_level: AmpLevel | None = None
    amp_dtype: AmpDtype | None = None
    amp_loss_scale: LossScale | None = None
    amp_keep_fp32: str | tuple[str, ...] = ()
    compile: bool = False
    channels_last: bool = False
    fast_loader: bool = False
    multigrid: bool = False
    cpu_kernels: bool = True
    fallback_weights: dict[str, Any] = {}
    """The `init_cfg` of each part, by its name, to use only if `load_from` does not fill it."""

    @property
    def uses_amp(self) -> bool:
        """Any `amp_*` setting turns mixed precision on, unless `amp` is False."""
        details = self.amp_level, self.amp_dtype, self.amp_loss_scale, self.amp_keep_fp32
        return any(details) if self.amp is None else self.amp


SHAPING = ("freeze", "freeze_bn", "ema_decay", "dataloader_drop_last", "multigrid")
"""The settings that change what a step does, so that a resumed run must agree on them."""

SPEED_SWITCHES = ("compile", "channels_last", "fast_loader", "multigrid")
"""The settings for speed that are off by default. A run names those that are on."""

NEED_VALIDATION = ("val_loss", "early_stopping", "load_best_model_at_end")


def extras_of(root: Section) -> Extras:
    """Read and validate a config's `odet_config`."""
    try:
        return msgspec.convert(plain(root.get(SECTION, {})), Extras)
    except msgspec.ValidationError as error:
        fault, _, place = str(error).partition(" - at `$")
        key = SECTION + place.removesuffix("`")
        remedy = "docs/training.md and docs/performance.md list the settings."
        if unknown := re.search(r"unknown field `(.*)`", fault):
            names = (EarlyStopping if place else Extras).__struct_fields__
            key, fault = f"{key}.{unknown[1]}", "There is no such setting"
            remedy = did_you_mean(unknown[1], names, f"Choose from {', '.join(names)}.")
        raise OdetError(f"{fault}.", code="bad-config", where=key, remedy=remedy) from None


def wants_val_loss(root: Section) -> bool:
    """Whether `val_loss` is on, or early stopping or `save_best` needs it."""
    extras = extras_of(root)
    watched = extras.early_stopping and extras.early_stopping.monitor
    return extras.val_loss or "val_loss" in (watched, root.get(f"{keys().best}.save_best"))


def set_extra(root: Section, name: str, value: object) -> None:
    root.ensure(SECTION).set(name, value)
