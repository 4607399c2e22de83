"""Turn any crash into a finding that names the file, the key and the remedy where it can."""

import json
import re
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from odet.checks.crash_site import CrashSite
from odet.config.components import parameter_names, role_classes
from odet.config.keys import keys
from odet.config.old_names import advice_on_old_name
from odet.config.sections import Section, flatten
from odet.config.splits import image_setting, path_in, sources
from odet.diagnostics.findings import Finding, OdetError, did_you_mean, path_remedy, some_of
from odet.diagnostics.packages import install_remedy
from odet.diagnostics.tracebacks import (
    IMAGE_NOTE,
    blamed_frame,
    describe,
    first_cause,
    frames_of,
    image_in,
    place_of_crash,
)
from odet.diagnostics.user_code import is_user_file, place
from odet.framework import framework
from odet.project.pinned_versions import advice_on_versions
from odet.project.sources import missing_packages
from odet.storage.mount import explained, full_disk_error

_UNREGISTERED = re.compile(
    r"(?P<name>[\w.]+) is not (?:registered )?in the (?:\w+::)?(?P<registry>.+?) registry"
    r"|Unrecognized (?P<layer>\w+) type (?P<layer_name>\w+)"
    r"|Cannot find (?P<part>\w+) in registry"
)
_UNEXPECTED_ARGUMENT = re.compile(r"(\w+)(?:\.\w+)?\(\) got an unexpected keyword argument '(\w+)'")
_POLICY_HOOK = re.compile(r"(\w+)((?:Lr|Momentum)UpdaterHook)")
_UNUSABLE_METRIC = re.compile(
    r"""['"](metric \S+ is not supported|\w+ is not in results|metric should be one of .*)['"]"""
)
_UNLOGGABLE = re.compile(r"(<class .+>) is unsupported for json dump")
_NO_SUCH_FILE = re.compile(r"No such file or directory: '(.+)'")
_WORKER_DIED = re.compile(
    r"Bus error|torch_(?=\d+.*No space)|killed by signal: Killed|DataLoader worker .* unexpectedly"
)
_NO_MEMORY = re.compile(r"MemoryError|can't allocate memory|Insufficient memory|std::bad_alloc")
_MESSAGE_LINES = 6


def diagnose(error: BaseException, cfg: Any = None) -> Finding:
    """The finding for `error`, which came up while `cfg` was being built or run."""
    cause = first_cause(error)
    root = Section({}) if cfg is None else Section.of(cfg)
    finding = (
        (cause.finding if isinstance(cause, OdetError) else None)
        or _out_of_memory(cause)
        or _full_disk(cause)
        or _missing_package(cause)
        or _unknown_type(cause, root)
        or _unknown_argument(cause, root)
        or _unreadable_annotations(cause, root)
        or _unknown_metric(cause)
        or _unloggable_value(cause)
        or _undecodable_image(cause)
        or _missing_file(cause, root)
        or _crash(error, root)
    )
    if (image := image_in(cause)) and image not in f"{finding.where} {finding.message}":
        finding = replace(finding, message=f"{finding.message}\n{IMAGE_NOTE}{image}")
    is_a_file = Path(finding.where.partition(":")[0]).exists()
    names_a_key = finding.where.split(".")[0] in root.values and not is_a_file
    return finding.within(cfg.filename) if names_a_key else finding


def _out_of_memory(error: BaseException) -> Finding | None:
    if worker := _WORKER_DIED.search(text := describe(error)):
        if "Segmentation" in text or "Abort" in text:
            return None
        is_shared = worker[0] in ("Bus error", "torch_")
        return Finding(
            "out-of-memory/loader-worker",
            "error",
            keys().workers,
            f"A loader's worker has died, most likely for lack of {'shared ' * is_shared}memory.\n"
            + text.splitlines()[0],
            "Use fewer workers or a smaller batch, or give the job more memory. In a container, "
            "also raise the size of /dev/shm, which Docker sets with --shm-size.",
        )
    if not _NO_MEMORY.search(text):
        return None
    message, remedy = text.splitlines()[0], "Use smaller images or a smaller batch, or more memory."
    where = place_of_crash(error)
    return Finding("out-of-memory/process", "error", where, f"Memory ran out. {message}", remedy)


def _full_disk(error: BaseException) -> Finding | None:
    if cause := full_disk_error(error):
        return explained(cause, Path(cause.filename or place_of_crash(error))).finding
    return None


def _missing_package(error: BaseException) -> Finding | None:
    text = describe(error)
    found = install_remedy(text) if isinstance(error, ImportError) or "install" in text else None
    if found is None:
        return missing_packages(error) if isinstance(error, ModuleNotFoundError) else None
    message = f"The config needs the package {found[0]}, which is not installed."
    return Finding("missing-module", "error", found[0], message, found[1])


def _unknown_type(error: BaseException, root: Section) -> Finding | None:
    match = _UNREGISTERED.search(str(error)) if isinstance(error, KeyError) else None
    if match is None:
        return None
    name = match["name"] or match["layer_name"] or match["part"]
    kind = match["registry"] or (f"{match['layer']} layer" if match["layer"] else "model")
    known = {
        key
        for registry, classes in framework().registered_classes()
        if registry == kind
        for key in classes
    }
    setting = "type"
    if policy := _POLICY_HOOK.fullmatch(name):  # MMCV makes the hook's name out of `policy`.
        setting, name = "policy", policy[1]
        known = {key.removesuffix(policy[2]) for key in known if key.endswith(policy[2])}
    found = _keys_of(root, lambda key, value: key.endswith(setting) and _same_name(value, name))
    where = next((key for key in found if key.endswith(f".{setting}")), setting)
    return Finding(
        "unknown-type",
        "error",
        where,
        f"{name!r} is not in the {kind} registry.",
        advice_on_old_name(name)
        or did_you_mean(name, known, "If it is your own class, list its module in custom_imports."),
    )


def _same_name(value: Any, name: str) -> bool:
    return isinstance(value, str) and name in (value, value.title())


def _unknown_argument(error: BaseException, root: Section) -> Finding | None:
    match = _UNEXPECTED_ARGUMENT.search(str(error)) if isinstance(error, TypeError) else None
    if match is None:
        return None
    refuser, argument = match.groups()
    classes = {
        name: cls for _, held in framework().registered_classes() for name, cls in held.items()
    }
    holders = [section for section in _in_use_first(root) if argument in section.values]
    for section in holders:
        cls = classes.get(str(section.get("type")))
        if isinstance(cls, type) and refuser in (base.__name__ for base in cls.__mro__):
            remedy = "Remove it. If it comes from a base config, set _delete_=True beside `type`."
            return Finding(
                "unknown-argument",
                "error",
                section.key_of(argument),
                f"{cls.__name__} takes no {argument!r}.",
                advice_on_old_name(argument)
                or did_you_mean(argument, parameter_names(cls), remedy),
            )
    # It has no type, or one that names a function.
    holder = next((section for section in holders if section.get("type") in (None, refuser)), None)
    if holder is None:
        return None
    message, remedy = (
        f"{refuser} takes no {argument!r}.",
        advice_on_old_name(argument) or "Correct its name, or remove it.",
    )
    return Finding("unknown-argument", "error", holder.key_of(argument), message, remedy)


def _unreadable_annotations(error: BaseException, root: Section) -> Finding | None:
    if not isinstance(error, json.JSONDecodeError | ParseError | UnicodeDecodeError):
        return None
    frames = _variables(error)
    # Parsers do not say which file they were given, but the dataset that called them knows.
    files = (names.get(name) for names in reversed(frames) for name in ("xml_path", "ann_file"))
    file = next(filter(None, files), None)
    if file is None:
        return None
    found = _keys_of(
        root, lambda key, value: key.startswith(keys().data) and str(file) in str(value)
    )
    return Finding(
        "broken-annotations/file",
        "error",
        f"{file} ({', '.join(found)})" if found else str(file),
        f"The file cannot be parsed: {error}.",
        "Mend it at that place, or export it again: it may be cut short.",
    )


def _unknown_metric(error: BaseException) -> Finding | None:
    match = _UNUSABLE_METRIC.fullmatch(str(error)) if isinstance(error, KeyError) else None
    if match is None:
        return None
    remedy = "COCO data takes bbox, segm (with a mask head) or proposal; VOC data, mAP or recall."
    return Finding(
        "unknown-metric",
        "error",
        f"{keys().metrics()}.metric",
        f"{error.args[0].rstrip('.')}.",
        remedy,
    )


def _unloggable_value(error: BaseException) -> Finding | None:
    """MMCV's logger says only the type of what it cannot write."""
    match = _UNLOGGABLE.fullmatch(str(error))
    logged = next((names["log_dict"] for names in _variables(error) if "log_dict" in names), None)
    if match is None or logged is None:
        return None
    names = [name for name, value in logged.items() if str(type(value)) == match[1]] or list(logged)
    return Finding(
        "crash",
        "error",
        "log_config",
        f"The log cannot hold {some_of(names)}, of {match[1].strip('<>')}.",
        "Give a plain number, where evaluate() returns it or a hook puts it into log_buffer.",
    )


def _undecodable_image(error: BaseException) -> Finding | None:
    """OpenCV gives None for one, over which MMDetection's loader then trips."""
    if not (image := image_in(error)) or "'NoneType' object" not in describe(error):
        return None
    if not frames_of(error)[-1].filename.endswith("loading.py"):
        return None
    remedy = "Restore it, or take it out of the annotations. `odet check` finds all such files."
    return Finding("damaged-picture", "error", image, "It cannot be decoded.", remedy)


def _missing_file(error: BaseException, root: Section) -> Finding | None:
    match = _NO_SUCH_FILE.search(describe(error))
    if match is None:
        return None
    file = Path(match[1])
    found = [
        source.key_of(image_setting(source))
        for split in ("train", "val", "test")
        for source in sources(root, split)
        if isinstance(source.get(image_setting(source), ""), str)
        and (folder := path_in(source, image_setting(source))).parts
        and file.is_relative_to(folder)
    ]
    if not found:
        return _missing_setting_file(match[1], root) or _missing_beside_data(file, root)
    message = f"The dataset names {file}, which does not exist."
    remedy = f"Restore the file, or correct {found[0]} or the annotations."
    return Finding("missing-data", "error", str(file), message, remedy)


def _missing_setting_file(file: str, root: Section) -> Finding | None:
    found = _keys_of(root, lambda key, value: isinstance(value, str) and value == file)
    if not found:
        return None
    remedy = path_remedy()
    return Finding("missing-file", "error", found[0], f"There is no file {file}.", remedy)


def _missing_beside_data(file: Path, root: Section) -> Finding | None:
    """A dataset's own code may read more below its `data_root` than the config names."""
    for source in (one for split in ("train", "val", "test") for one in sources(root, split)):
        if source.get("data_root") and file.is_relative_to(source.get("data_root")):
            message = f"The dataset's code reads {file}, which is not on this machine."
            remedy = f"Put the file there, or correct {source.key_of('data_root')}."
            return Finding("missing-data", "error", str(file), message, remedy)
    return None


def _crash(error: BaseException, root: Section) -> Finding:
    cause, frames = first_cause(error), frames_of(error)
    shown, site = blamed_frame(error), CrashSite.of(error, root)
    where, lines = (
        place(shown.filename, shown.lineno),
        describe(cause).splitlines()[:_MESSAGE_LINES],
    )
    # A line of the framework's is nothing that the user could mend.
    key = None if is_user_file(shown.filename) else site.key
    if shown.line:
        lines.append(f"in {shown.name}{f', at {where}' if key else ''}: {shown.line}")
    if shown != frames[-1] and frames[-1].name != "__getattr__":
        lines.append(f"raised below it, at {frames[-1].filename}:{frames[-1].lineno}")
    finding = Finding(
        "crash",
        "error",
        key or where,
        "\n".join([*lines, *site.lines()]),
        advice_on_versions(error)
        + "A run or a rehearsal stops there with --pdb, and has the whole traceback in its log.",
    )
    if isinstance(cause, ModuleNotFoundError):
        remedy = f"Install the package that provides {cause.name}."
        return replace(finding, code="missing-module", remedy=remedy)
    if isinstance(cause, AttributeError) and _is_model_wrapper(cause.obj):
        remedy = f"runner.model wraps the detector. Use runner.model.module.{cause.name}."
        return replace(finding, remedy=remedy)
    return finding


def _is_model_wrapper(value: object) -> bool:
    # The framework may be what failed to import, so it is asked only about a likely object.
    return hasattr(value, "train_step") and isinstance(value, role_classes("model wrapper"))


def _variables(error: BaseException) -> list[dict[str, Any]]:
    """Of each frame that the error passed, outermost first."""
    return [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]


def _keys_of(root: Section, wanted: Callable[[str, Any], bool]) -> list[str]:
    """Where a value is used comes before a top-level variable that only holds it."""
    found = [key for key, value in flatten(root.values) if wanted(key, value)]
    return sorted(
        found, key=lambda key: not key.startswith(tuple(f"{name}." for name in _in_use()))
    )


def _in_use_first(root: Section) -> list[Section]:
    return [*(one for name in _in_use() for one in root.walk(name)), *list(root.walk())[1:]]


def _in_use() -> tuple[str, ...]:
    return *keys().data, "model"
