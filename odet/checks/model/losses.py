"""Check the loss terms: that each trains something, has a sensible size, and is always there."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf
from statistics import median

from odet.checks.context import Context
from odet.checks.model.steps import LossTerm, Step
from odet.config.sections import flatten
from odet.diagnostics.findings import Finding, some_of
from odet.diagnostics.registry import Code, register_check
from odet.diagnostics.user_code import has_user_code

_DOMINANT_RATIO = 200
_LARGE_LOSS = 50  # Below it, the other terms are only small at first.


def _steps(context: Context) -> list[Step]:
    return [step for step in context.training.model.with_gradients if step.terms]


def _terms(steps: list[Step], *, is_summed: bool) -> dict[str, list[LossTerm]]:
    """The framework adds up the terms with "loss" in their name, and only logs the others."""
    names = dict.fromkeys(name for step in steps for name in step.terms)
    return {
        name: [step.terms[name] for step in steps if name in step.terms]
        for name in names
        if ("loss" in name) == is_summed
    }


@register_check(
    stage="train",
    codes={
        "untrained-loss/no-gradient": Code(
            "No gradient flows back from a loss term, so it trains nothing.",
            example="`loss_aux = torch.tensor(error.item())`",
            fix="Remove `detach()`, `item()`, `argmax`, NumPy or `no_grad` from its computation.",
        ),
        "untrained-loss/always-zero": Code(
            "A loss term was 0 in every batch, so it trains nothing.",
            example="`loss_weight=0`, or anchors so large that no box is assigned to one.",
            fix="Correct the term's weight, or the anchors and the assigner.",
        ),
        "untrained-loss/not-summed": Code(
            "A term has a gradient but lacks `loss` in its name, so it is logged and "
            "not trained on.",
            example="`return dict(loss_cls=..., distill=...)`",
            fix="Rename it, here to `loss_distill`. If it is only meant for the log, detach it.",
        ),
    },
)
def check_losses_train(context: Context) -> Iterator[Finding]:
    steps = _steps(context)
    summed, logged = _terms(steps, is_summed=True), _terms(steps, is_summed=False)
    detached = [name for name, seen in summed.items() if not any(t.has_gradient for t in seen)]
    tried = [step.flat for step in steps if step.flat is not None]
    flat = [name for name in summed if tried and all(name in names for names in tried)]
    if dead := detached + flat:
        yield Finding(
            "untrained-loss/no-gradient",
            "warning",
            "model",
            f"No gradient flows from {some_of(dead)}, so it trains nothing.",
            "Look for detach(), item(), data, argmax, NumPy or no_grad in its computation, and "
            "check that not all of its layers are frozen. To only log it, leave 'loss' out of its "
            "name.",
        )
    zero = [name for name, seen in summed.items() if all(t.value == 0 for t in seen)]
    if zero and not context.training.model.has_crashed and (zero := _confirmed(zero, context)):
        yield Finding(
            "untrained-loss/always-zero",
            "warning",
            "model",
            f"{some_of(zero)} was 0 in all {len(steps)} batches.",
            "Check its weight, and that any box is assigned to an anchor or a region.",
        )
    if ignored := [name for name, seen in logged.items() if any(t.has_gradient for t in seen)]:
        yield Finding(
            "untrained-loss/not-summed",
            "warning",
            "model",
            f"{some_of(sorted(ignored))} has a gradient, but is only logged: "
            "MMDetection adds up the terms with 'loss' in their name.",
            "Rename it to train on it, or detach it.",
        )


def _confirmed(zero: list[str], context: Context) -> list[str]:
    """On a shrunk image, boxes may be too small for every anchor."""
    if (losses := context.training.losses_at_real_size()) is None:
        context.not_tested(f"{some_of(zero)}: 0 on the shrunk images, and not known at full size")
        return []
    return [name for name in zero if not losses.get(name)]


@register_check(
    stage="train",
    codes={
        "odd-loss/negative": Code(
            "A loss term is negative in every batch, which mostly means that its sign is wrong.",
            example="`loss_iou = torch.log(iou).mean()`",
            fix="Correct the sign.",
        ),
        "odd-loss/dominant": Code(
            "One loss term is large, and 200 times the others, so they will barely be trained.",
            example="An L1 loss that is summed over all pixels of a feature map.",
            fix="Divide it by the number of its samples, or lower its weight.",
        ),
    },
)
def check_loss_sizes(context: Context) -> Iterator[Finding]:
    if _has_published_losses(context):  # Some start far out of balance, and are known to train.
        return
    terms = _terms(_steps(context), is_summed=True)
    usual = {name: median(term.value for term in seen) for name, seen in terms.items()}
    for name, size in usual.items():
        rest = max((other for key, other in usual.items() if key != name), default=inf)
        if max(term.value for term in terms[name]) <= 0 > size:
            message = f"{name} is below 0 in every batch: about {size:.3g}."
            yield Finding("odd-loss/negative", "warning", "model", message, "Check its sign.")
        elif size > _LARGE_LOSS and size > _DOMINANT_RATIO * rest > 0:
            message = f"{name} is about {size:.3g}, while the other terms are {rest:.3g} at most."
            remedy = "Divide it by the number of its samples, or lower its weight."
            yield Finding("odd-loss/dominant", "warning", "model", message, remedy)


def _has_published_losses(context: Context) -> bool:
    """Whether the losses and their weights are those of a zoo config."""
    origins, settings = context.origins, flatten(context.config.get("model"), "model")
    keys = (key for key, _ in settings if "loss" in key or "weight" in key)
    is_unchanged = bool(origins.files) and not any(map(origins.is_users, keys))
    return is_unchanged and not has_user_code(context.model)


@register_check(
    stage="train",
    codes={
        "unsteady-loss": Code(
            "A loss term is missing for some batches. Ranks that log different terms hang or fail, "
            "so this is an error on several devices.",
            example='`if num_pos > 0: losses["loss_mask"] = ...`',
            fix="Always return the term. Where there is nothing to learn, use `output.sum() * 0`.",
        )
    },
)
def check_losses_are_always_there(context: Context) -> Iterator[Finding]:
    record = context.training.model
    # Later in the run, a hook may have changed the terms, but for all ranks alike.
    steps = [step for step in record.probes + record.steps[:1] if step.terms]
    names = dict.fromkeys(name for step in steps for name in step.terms)
    severity, devices = context.on_several_devices()
    for step in (
        sorted(steps, key=lambda step: not step.is_possible) if record.with_gradients else ()
    ):
        if absent := [name for name in names if name not in step.terms]:
            yield Finding(
                "unsteady-loss",
                "warning" if severity == "error" and not step.is_possible else severity,
                "model",
                f"{some_of(absent)} is missing for {step.label}. "
                f"Ranks whose terms differ hang or fail. {devices}",
                "Always return the term: where there is nothing to learn, as `output.sum() * 0`.",
            )
            return


@register_check(
    stage="train",
    codes={
        "needs-boxes": Code(
            "Your model fails on an image without boxes. This is a warning if the "
            "pipeline may give "
            "one, and a note if this data should give none.",
            example="`gt_bboxes.max()` in a head, after a crop that can remove every box.",
            fix="Handle the case of no boxes.",
        )
    },
)
def check_images_without_boxes(context: Context) -> Iterator[Finding]:
    record = context.training.model
    if crash := record.crash_without_boxes:
        is_likely = record.may_meet_no_boxes
        chance = "The pipeline may give one." if is_likely else "This data should give none."
        yield replace(
            crash,
            code="needs-boxes",
            severity="warning" if is_likely else "note",
            message=f"{crash.message} {chance}",
            remedy="Handle the case of no boxes.",
        )
