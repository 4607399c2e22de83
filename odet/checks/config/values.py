"""Check for numbers that the framework accepts, but that are far from any that works."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from odet.checks.config.setting_names import active_sections
from odet.checks.context import Context
from odet.config.components import has_role, is_sgd
from odet.config.sections import Section
from odet.diagnostics.findings import Finding
from odet.diagnostics.registry import Code, register_check


@dataclass(frozen=True)
class _Range:
    code: str
    name: str
    low: float
    high: float
    usual: str


# By a part of the dotted key that the setting lies below.
_RANGES = {
    "test_cfg": _Range(
        "odd-value/test-threshold", "score_thr", 0, 0.31, "0.05, since AP needs weak detections too"
    ),
    "nms": _Range("odd-value/test-threshold", "iou_threshold", 0.1, 0.95, "0.5 to 0.7"),
    "assigner": _Range("odd-value/assignment", "pos_iou_thr", 0.05, 0.95, "0.5 to 0.7"),
    "sampler": _Range("odd-value/assignment", "pos_fraction", 0.01, 1, "0.25 or 0.5"),
    "model": _Range("odd-value/loss-weight", "loss_weight", 0, 999, "0.1 to 10"),
    "grad_clip": _Range("odd-value/optimizer", "max_norm", 0.005, inf, "0.1 to 35"),
    "clip_grad": _Range("odd-value/optimizer", "max_norm", 0.005, inf, "0.1 to 35"),
    "param_scheduler": _Range("odd-value/optimizer", "gamma", 0.005, 1, "0.1"),
    "optimizer": _Range("odd-value/optimizer", "momentum", 0, 0.995, "0.9"),
    "lr_config": _Range("odd-value/optimizer", "gamma", 0.005, 1, "0.1"),
}
_SGD_WEIGHT_DECAY = _Range(
    "odd-value/optimizer", "weight_decay", 0, 0.009, "0.0001 for SGD, and 0.05 only for AdamW"
)
_EMA_MOMENTUM = _Range(
    "odd-value/ema-momentum", "momentum", 0, 0.5, "0.0002, since it is the share of the new weights"
)


@register_check(
    stage="config",
    codes={
        "odd-value/test-threshold": Code(
            "The score threshold or the IoU threshold of NMS is far from the usual values, "
            "which lowers the metrics.",
            example="`score_thr=0.5` in `test_cfg`.",
            fix="Evaluate with a `score_thr` of about 0.05, and an `iou_threshold` of 0.5 to 0.7.",
        ),
        "odd-value/assignment": Code(
            "An assigner's IoU thresholds or a sampler's `pos_fraction` leave almost no positive "
            "or negative samples, or the two thresholds are swapped.",
            example="`pos_iou_thr=0.3, neg_iou_thr=0.7`",
            fix="Use a `pos_iou_thr` of 0.5 to 0.7, and a `neg_iou_thr` that is not above it.",
        ),
        "odd-value/loss-weight": Code(
            "A loss weight is negative, or 1,000 or more.",
            example="`loss_weight=-1.0`",
            fix="Use a weight of about 0.1 to 10.",
        ),
        "odd-value/optimizer": Code(
            "The momentum, SGD's weight decay, the gradient clipping norm or the schedule's "
            "`gamma` is far from the usual values.",
            example="AdamW's `weight_decay=0.05`, kept after a change to SGD.",
            fix="Use the usual value that the finding gives.",
        ),
        "odd-value/ema-momentum": Code(
            "An EMA hook's `momentum` is above 0.5, so the hook hardly averages at all.",
            example="`momentum=0.9998`, which other libraries call the decay.",
            fix="Give one minus the decay, here 0.0002.",
        ),
    },
)
def check_values(context: Context) -> Iterator[Finding]:
    is_panoptic = bool(context.config.get("model.test_cfg.panoptic"))
    for section in active_sections(context.config):
        if "panoptic" in (parts := section.key.split(".")) or (is_panoptic and "test_cfg" in parts):
            continue  # A panoptic map ranks no detections, so high thresholds are right for it.
        for limits in _ranges_for(section):
            value = section.number(limits.name)
            if value < limits.low or value > limits.high:
                message = f"{value:g} is far from the values that work."
                remedy = f"The usual value is {limits.usual}."
                yield Finding(limits.code, "warning", section.key_of(limits.name), message, remedy)
        positive, negative = section.number("pos_iou_thr"), section.get("neg_iou_thr")
        if isinstance(negative, float) and negative > positive:
            yield Finding(
                "odd-value/assignment",
                "warning",
                section.key_of("neg_iou_thr"),
                f"{negative:g} is above pos_iou_thr, which is {positive:g}.",
                "Check whether the two are swapped.",
            )


def _ranges_for(section: Section) -> Iterator[_Range]:
    yield from (limits for part, limits in _RANGES.items() if part in section.key.split("."))
    if is_sgd(section.values):
        yield _SGD_WEIGHT_DECAY
    if has_role(section.values, "ema hook"):
        yield _EMA_MOMENTUM
