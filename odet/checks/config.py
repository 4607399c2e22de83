"""What can be told from a config alone."""

from collections.abc import Sequence

from odet.checks.silencing import require_codes
from odet.config.dump import has_source
from odet.config.extras import extras_of
from odet.config.outputs import saving_hooks
from odet.config.sections import Section, flatten
from odet.config.settings import SEEDS, loader_settings, runner_settings
from odet.findings import Finding, OdetError, did_you_mean


def require_sections(root: Section, *keys: str) -> None:
    for key in keys:
        if not root.sections(key):
            parent, _, name = key.rpartition(".")
            siblings = root.get(parent, {}) if parent else root.values
            raise OdetError(
                "The config has no such section.",
                code="bad-config",
                where=key,
                remedy=did_you_mean(name, siblings, "Add it, or inherit it through _base_."),
            )


def require_trainable(root: Section, splits: Sequence[str]) -> None:
    """Raise unless the config has all that a training run is built from."""
    require_sections(root, "model", "optimizer", *(f"data.{split}" for split in splits))
    runner_settings(root)
    require_codes(root)
    extras_of(root)
    for split in splits:
        loader_settings(root, split)
    seed = root.get("seed", 0)
    if type(seed) is not int or seed not in SEEDS:
        raise OdetError(
            f"{seed!r} is not a seed.",
            code="bad-config",
            where="seed",
            remedy=f"Give a whole number from 0 to {SEEDS[-1]}.",
        )
    minutes = root.get("checkpoint_minutes", 1)
    if type(minutes) not in (int, float) or not minutes > 0:
        raise OdetError(
            f"{minutes!r} is not a length of time.",
            code="bad-config",
            where="checkpoint_minutes",
            remedy="Give a number above 0, or None.",
        )
    for hook in root.sections("custom_hooks") + root.sections("log_config.hooks"):
        if not hook.get("type"):
            remedy = "Give it one. A list is replaced whole, so its entries inherit nothing."
            raise OdetError(
                "The hook has no `type`.", code="bad-config", where=hook.key, remedy=remedy
            )
    for hook in saving_hooks(root):
        if "://" in str(hook.get("out_dir")):
            raise OdetError(
                "odet writes checkpoints to folders, not through a storage client.",
                code="bad-config",
                where=hook.key_of("out_dir"),
                remedy="Mount the storage, and give the folder.",
            )


def check_savable(cfg: object) -> list[Finding]:
    return [
        Finding(
            "unsavable-setting",
            "note",
            key,
            f"The saved config holds this {type(value).__name__} as text, so it will not train.",
            "To make it whole, use plain values, or a class or function from a module.",
        )
        for key, value in flatten(Section.of(cfg).values)
        if "." in key and not has_source(value)  # A top-level variable does nothing by itself.
    ]
