"""The config's settings for single parameters, against those that the model has."""

from collections.abc import Callable, Iterator

from torch import nn

from odet.config.sections import Section, flatten
from odet.findings import Finding, did_you_mean, some_of

_WEIGHTS_SETTINGS = ("checkpoint", "pretrained", "load_from", "resume_from", "ckpt")
_FROZEN_SHARE = 0.2


def check_parameter_settings(
    as_written: Section, model: nn.Module, is_users_key: Callable[[str], bool]
) -> Iterator[Finding]:
    names = [name for name, _ in model.named_parameters()]
    parts = {part for name in names for part in name.split(".")}
    for keys in as_written.sections("optimizer.paramwise_cfg.custom_keys"):
        for key, factors in keys.values.items():
            if is_users_key(keys.key) and not any(key in name for name in names):
                yield Finding(
                    "unread-setting",
                    "warning" if "lr_mult" in factors else "note",
                    keys.key,
                    f"No parameter has {key!r} in its name.",
                    did_you_mean(key, parts, "Give a part of a name, such as 'backbone'."),
                )
    yield from _check_frozen(as_written, model)


def _check_frozen(as_written: Section, model: nn.Module) -> Iterator[Finding]:
    if any(value and key.endswith(_WEIGHTS_SETTINGS) for key, value in flatten(as_written.values)):
        return
    for name, part in model.named_children():
        sizes = {key: p.numel() for key, p in part.named_parameters() if not p.requires_grad}
        if sum(sizes.values()) > _FROZEN_SHARE * sum(p.numel() for p in part.parameters()):
            layers = some_of(dict.fromkeys(key.partition(".")[0] for key in sizes))
            message = f"Frozen with random weights, since the config names none: {layers}."
            remedy = "Load pretrained weights, or set frozen_stages=-1."
            yield Finding("frozen-at-random", "warning", f"model.{name}", message, remedy)
