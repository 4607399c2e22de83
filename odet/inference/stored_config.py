"""Read the config inside a checkpoint, and see that using it runs none of the file's own code."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from odet.config.dump import literal_config
from odet.config.generations import generation_of_values
from odet.config.sections import Section
from odet.diagnostics.findings import OdetError, UsageError, path_remedy
from odet.framework import framework
from odet.runtime.loading import enter_project_of, find_and_set_up
from odet.storage.downloads import HUB_PREFIX

if TYPE_CHECKING:
    from odet.storage.checkpoints import Checkpoint

_NAME = re.compile(r"[\w.-]*")
_TORCH_LAYER = re.compile(r"torch\.nn\.(modules\.\w+\.)?[A-Z]\w*")
_NMS_BY_IMPORT = re.compile(r"mmcv\.ops\.(?:nms\.)?(\w*nms)")


def stored_settings(file: str, trust: bool) -> tuple[dict[str, Any], float | None]:
    """The config, which is parsed and never run, and an export's threshold."""
    if "://" not in file and not Path(file).expanduser().is_file():
        message = "There is no such checkpoint file."
        raise OdetError(message, code="missing-checkpoint", where=file, remedy=path_remedy())
    enter_project_of(file)
    saved = _read(file, trust)
    if not isinstance((config := literal_config(saved.config_text)).get("model"), dict):
        message = "This checkpoint holds no config, so it does not say which model it is for."
        raise UsageError(message, where=file, remedy="Name its config first, and then this file.")
    for section in Section(config).walk():  # As a pure-Python config is saved.
        if imported := _NMS_BY_IMPORT.fullmatch(str(section.get("type"))):
            section.set("type", imported[1])
    if not trust and (danger := _code_named_in(config)):
        remedy = "If you trust where the file came from, pass --trust-checkpoint."
        message = f"The config in it {danger}."
        raise OdetError(message, code="untrusted-checkpoint", where=file, remedy=remedy)
    return config, saved.meta.get("odet_export", {}).get("threshold")


def _read(file: str, trust: bool) -> "Checkpoint":
    """Without a framework if that is possible, since the config decides which one to import."""
    from odet.storage import loading  # It imports torch.
    from odet.storage.checkpoints import Checkpoint

    with loading.loading_policy(trust=trust):
        if file.startswith(("http://", "https://")):
            return Checkpoint.of(file, loading.load_url(file, map_location="cpu"))
        if file.startswith(HUB_PREFIX):
            return Checkpoint.of(file, loading.load_from_hub(file, "cpu"))
        if "://" in file:
            return Checkpoint.read(file)
        return Checkpoint.of(file, loading.load_from_local(file, lazy=True))


def _code_named_in(config: dict[str, Any]) -> str | None:
    """MMCV evaluates the `type` of an NMS, and MMEngine imports any that is not registered."""
    if modules := config.get("custom_imports"):
        return f"imports modules, which runs their code: {modules}"
    sections = (one for one in Section(config).walk() if isinstance(one.get("type"), str))
    types = {one.key_of("type"): one.get("type") for one in sections}
    foreign = {key: name for key, name in types.items() if not _NAME.fullmatch(name)}
    if not foreign and generation_of_values(config) != 2:
        find_and_set_up(config)
        foreign = {key: name for key, name in types.items() if _would_be_imported(name)}
    reasons = (f"names code that is no known component: {k} is {v!r}" for k, v in foreign.items())
    return next(reasons, None)


def _would_be_imported(name: str) -> bool:
    """False for torch's layers, and for a registered component under its scope or its module."""
    if _TORCH_LAYER.fullmatch(name):
        return False
    package, _, last = name.rpartition(".")
    for _, components in framework().registered_classes():
        if last in components and package in ("", *framework().PACKAGES):
            return False
        for one in components.values():
            is_in_package = f"{getattr(one, '__module__', '')}.".startswith(f"{package}.")
            if is_in_package and getattr(one, "__name__", None) == last:
                return False
    return bool(package) or (last.isidentifier() and find_spec(last) is not None)
