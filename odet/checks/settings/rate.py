"""The learning rate, against the pictures that make one update."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mmcv.runner import OPTIMIZERS
from torch.optim import SGD

from odet.checks.settings.timeline import accumulation
from odet.config.components import component_class, parameter_names
from odet.config.sections import Section, lookup
from odet.config.settings import loader_settings
from odet.findings import Finding, Severity

_TOO_HIGH, _TOO_LOW = 4.01, 0.0101
_MOST_DEVICES = 64
_SGD_LIKE_RATE = 0.005


@dataclass(frozen=True)
class Reference:
    """A rate that is known to suit a batch."""

    rate: float
    batch: int
    source: str
    power: float = 1
    """SGD's rate grows with the batch; that of an adaptive optimizer, with its square root."""

    def rate_for(self, batch: int) -> float:
        return self.rate * (batch / self.batch) ** self.power


def check_rate(
    root: Section, zoo_values: Mapping[str, Any], world_size: int | None
) -> Iterator[Finding]:
    optimizer = root.get("optimizer", {})
    rate, cls = optimizer.get("lr"), component_class(optimizer, OPTIMIZERS)
    # A policy with a `max_lr` puts rates of its own in the optimizer's place.
    if cls is None or rate is None or "max_lr" in root.get("lr_config", {}):
        return
    if rate == 0:
        yield _fault("The rate is 0, so nothing would be learnt.", "Give a rate above 0.")
    elif root.get("auto_scale_lr", {}).get("enable"):
        return
    elif "betas" in parameter_names(cls) and rate >= _SGD_LIKE_RATE:
        message = f"{rate:g} is a rate for SGD. {cls.__name__} is likely to diverge with it."
        yield _fault(message, "Detectors mostly train with 0.0001 to 0.001 in the Adam family.")
    elif reference := _reference(optimizer, cls, zoo_values):
        yield from _compare(root, rate, reference, world_size)


def _reference(
    optimizer: Mapping[str, Any], cls: type, zoo_values: Mapping[str, Any]
) -> Reference | None:
    kind, rate = (lookup(zoo_values, ["optimizer", name]) for name in ("type", "lr"))
    batch = lookup(zoo_values, ["auto_scale_lr", "base_batch_size"])
    if kind == optimizer.get("type") and isinstance(rate, float) and isinstance(batch, int):
        return Reference(rate, batch, "The zoo's config has", 1 if issubclass(cls, SGD) else 0.5)
    return Reference(0.02, 16, "SGD usually has") if issubclass(cls, SGD) else None


def _compare(
    root: Section, rate: float, reference: Reference, world_size: int | None
) -> Iterator[Finding]:
    samples, gathered = loader_settings(root, "train")["samples_per_gpu"], accumulation(root)
    devices = world_size or 1
    batch = devices * samples * gathered
    suited = reference.rate_for(batch)
    if _TOO_LOW < rate / suited < _TOO_HIGH:
        return
    is_high = rate > suited
    # More devices only make a low rate lower.
    is_sure = not is_high or rate / reference.rate_for(batch * _MOST_DEVICES) >= _TOO_HIGH
    parts = f"{devices} device(s) x {samples}" + (f" x {gathered} accumulated" * (gathered > 1))
    message = (
        f"{rate:g} is {max(rate / suited, suited / rate):.0f} times too "
        f"{'high' if is_high else 'low'} for a batch of {batch} ({parts}). "
        f"{reference.source} {reference.rate:g} for {reference.batch} pictures."
    )
    if world_size is None:
        message += " This assumes one device: --world-size states the real number."
    severity: Severity = "warning" if world_size or is_sure else "note"
    yield _fault(message, f"Set it to about {suited:.2g}.", severity)


def _fault(message: str, remedy: str, severity: Severity = "warning") -> Finding:
    return Finding("rate-for-batch", severity, "optimizer.lr", message, remedy)
