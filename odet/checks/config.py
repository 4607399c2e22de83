"""What can be told from a config alone."""

from odet.config.sections import Section
from odet.config.settings import loader_settings, runner_settings
from odet.findings import OdetError, did_you_mean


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


def require_trainable(root: Section, splits: list[str]) -> None:
    """Raise unless the config has all that a training run is built from."""
    require_sections(root, "model", "optimizer", *(f"data.{split}" for split in splits))
    runner_settings(root)
    for split in splits:
        loader_settings(root, split)
    seed = root.get("seed", 0)
    if type(seed) is not int or not 0 <= seed < 2**31:
        raise OdetError(
            f"{seed!r} is not a seed.",
            code="bad-config",
            where="seed",
            remedy=f"Give a whole number from 0 to {2**31 - 1}.",
        )
    for hook in root.sections("checkpoint_config") + root.sections("evaluation"):
        if "://" in str(hook.get("out_dir")):
            raise OdetError(
                "odet writes checkpoints to folders, not through a storage client.",
                code="bad-config",
                where=hook.key_of("out_dir"),
                remedy="Mount the storage, and give the folder.",
            )
