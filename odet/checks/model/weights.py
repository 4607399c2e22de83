"""How much of each checkpoint that a config names really arrives in the model."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from odet.config.sections import Section
from odet.engine.checkpoints import Checkpoint
from odet.findings import Finding, some_of

_POOR_SHARE = 0.6


def check_initial_weights(root: Section, model: nn.Module) -> Iterator[Finding]:
    """Call it once they are loaded. It goes by values, since a module may rename what it loads."""
    named = [("load_from", root.get("load_from"), model)]
    if not root.get("load_from"):  # It would have replaced them.
        named = list(_pretrained(root, model))
    for key, name, module in named:
        stored = _tensors((saved := Checkpoint.read(name)).content)
        marks = set(map(_mark, stored.values()))
        # Constants, such as a fresh norm layer's, would match anything.
        sizes = {n: p.numel() for n, p in module.named_parameters() if p.dim() > 1}
        own = dict(module.named_parameters())
        absent = [n for n in sizes if _mark(own[n]) not in marks]
        if not absent:
            continue
        share = 1 - sum(sizes[n] for n in absent) / sum(sizes.values())
        layers = (n.removesuffix(".weight") for n in absent)
        then, now = len(saved.meta.get("CLASSES") or ()), len(getattr(module, "CLASSES", ()))
        is_for_others = 0 not in (then, now) and then != now
        yield Finding(
            "partial-weights",
            "warning" if share < _POOR_SHARE or _lacks_backbone(absent, sizes) else "note",
            key,
            f"{name} fills {share:.1%} of the weights, rounded. It leaves out {some_of(layers)}."
            + (
                f"\nIts heads have {then} classes, not {now}, so they start afresh." * is_for_others
            ),
            _remedy(stored, {n: own[n] for n in absent}, is_poor=share < _POOR_SHARE),
        )


def _pretrained(root: Section, model: nn.Module) -> Iterator[tuple[str, str, nn.Module]]:
    modules = dict(model.named_modules())
    for part in root.walk("model"):
        path = part.key.removeprefix("model").lstrip(".")
        places = [(init, "checkpoint", path) for init in part.sections("init_cfg")]
        places.append((part, "pretrained", path or "backbone"))
        for section, setting, owner in places:
            if isinstance(name := section.get(setting), str) and owner in modules:
                yield section.key_of(setting), name, modules[owner]


def _tensors(content: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """All but the optimizer's, at any depth: libraries keep weights under different keys."""
    found = {}
    for name, value in content.items():
        if isinstance(value, torch.Tensor):
            found[str(name)] = value
        elif isinstance(value, Mapping) and name not in ("optimizer", "meta"):
            found |= _tensors(value)
    return found


def _mark(tensor: torch.Tensor) -> tuple[float, ...]:
    """The same in any order and shape."""
    if not tensor.numel():
        return ()
    return (tensor.numel(), *map(float, torch.aminmax(tensor.detach().float())))


def _lacks_backbone(absent: list[str], sizes: dict[str, int]) -> bool:
    inside = {name: size for name, size in sizes.items() if name.startswith("backbone.")}
    return sum(inside.get(name, 0) for name in absent) > (1 - _POOR_SHARE) * sum(inside.values())


def _remedy(
    stored: dict[str, torch.Tensor], absent: dict[str, nn.Parameter], *, is_poor: bool
) -> str:
    if not is_poor:
        return "Nothing need change if those layers are meant to start afresh."
    prefixes: Counter[str] = Counter()
    for own, parameter in absent.items():
        for name in (name for name, value in stored.items() if value.shape == parameter.shape):
            if name.endswith(f".{own}"):
                prefixes[f"have the prefix {name.removesuffix(own)!r}; give it as `prefix`"] += 1
            elif own.endswith(f".{name}"):
                part = own.removesuffix(f".{name}")
                in_recipe = ", or a recipe's pretrained_backbone" * (part == "backbone")
                prefixes[f"are those of {part}; use its init_cfg{in_recipe}"] += 1
    if prefixes.total() > len(absent) / 4:
        return f"The file's names {prefixes.most_common(1)[0][0]}."
    return f"Name weights of this model. The file begins with {some_of(stored, 2)}."
