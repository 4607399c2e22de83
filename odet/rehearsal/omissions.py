"""What a rehearsal goes without: downloads, and hooks that must not or cannot run in one."""

from mmcv.runner import HOOKS, LoggerHook, TensorboardLoggerHook, TextLoggerHook
from mmcv.runner.hooks.profiler import ProfilerHook

from odet.compat.checkpoints import NotDownloadedError
from odet.config.components import component_class, is_kind
from odet.config.sections import Section
from odet.config.settings import resume_holders, resume_source
from odet.engine.checkpoints import Checkpoint
from odet.findings import Finding, OdetError
from odet.rehearsal.faults import Faults
from odet.runs.result_file import find_checkpoint

_WEIGHTS_SETTINGS = ("checkpoint", "ckpt", "pretrained")


def take_resumed_checkpoint(root: Section, faults: Faults) -> Checkpoint | None:
    """Take `resume_from` out of the config: a rehearsal starts at step 0, with those weights."""
    name = resume_source(root)
    for section in resume_holders(root):
        section.drop("resume_from")
    if name is None or not _is_here(name := find_checkpoint(name), "resume_from", faults):
        return None
    saved = Checkpoint.read(name)
    if saved.state.get("replay"):
        message = f"{name} holds a step to replay, which a rehearsal does not do."
        remedy = "Leave --debug out. Without a GPU, add --device cpu."
        faults.note([Finding("cannot-resume", "error", "resume_from", message, remedy)])
    faults.untested(f"going on from step {saved.progress.iter} of {name}")
    return saved


def skip_absent_weights(root: Section, faults: Faults) -> bool:
    """Open each checkpoint that is named, and take out those that are not here. True if all are."""
    if root.get("load_from"):
        root.set("load_from", find_checkpoint(root.get("load_from")))
    changes_before = len(root.changes)
    if root.get("load_from") and not _is_here(root.get("load_from"), "load_from", faults):
        root.drop("load_from")

    for part in list(root.walk("model")):
        for init in part.sections("init_cfg"):
            name = init.get("checkpoint")
            if name and not _is_here(name, init.key_of("checkpoint"), faults):
                _drop_initialiser(part, init)
        if ".init_cfg" in part.key:
            continue
        for setting, name in list(part.values.items()):
            if not (isinstance(setting, str) and setting.endswith(_WEIGHTS_SETTINGS)):
                continue
            if name is True and setting == "pretrained":  # Such as timm, which fetches its own.
                part.set(setting, False)
                faults.untested(f"the weights of {part.key}: a rehearsal downloads none")
            elif (
                name and isinstance(name, str) and not _is_here(name, part.key_of(setting), faults)
            ):
                part.set(setting, None)
    return len(root.changes) == changes_before


def _drop_initialiser(part: Section, init: Section) -> None:
    entries = part.get("init_cfg")
    others = [e for e in entries if e is not init.values] if isinstance(entries, list) else None
    part.set("init_cfg", others or None)


def _is_here(name: str, key: str, faults: Faults) -> bool:
    try:
        Checkpoint.read(name)
    except NotDownloadedError:
        faults.untested(f"the weights {name}: not cached, and a rehearsal downloads none")
        return False
    except KeyError:
        raise OdetError(
            f"MMCV knows no weights named {name}.",
            code="missing-checkpoint",
            where=key,
            remedy="Correct the name, or give a path, a URL or hf://OWNER/REPOSITORY.",
        ) from None
    except OdetError as error:
        if error.finding.code != "missing-checkpoint" or "://" in name:
            raise
        message = f"{name} is not on this machine, so the rehearsal went on without it."
        remedy = "Make sure that the real run will find it."
        faults.note([Finding("missing-checkpoint", "warning", key, message, remedy)])
        return False
    return True


def skip_unfit_hooks(root: Section, faults: Faults) -> None:
    owners = [(root, "custom_hooks"), *((log, "hooks") for log in root.sections("log_config"))]
    for owner, name in owners:
        reasons = {hook: _why_unfit(hook) for hook in owner.sections(name)}
        if any(reasons.values()):
            owner.set(name, [hook.values for hook, reason in reasons.items() if not reason])
            for hook, why in reasons.items():
                if why:
                    faults.untested(f"{hook.get('type')}: {why}")


def _why_unfit(hook: Section) -> str | None:
    if is_kind(hook.values, HOOKS, ProfilerHook):
        return "a rehearsal may skip the step that stops it"
    return "it talks to a service" if _talks_to_service(hook) else None


def _talks_to_service(hook: Section) -> bool:
    """All of MMCV's loggers do but two, and so does whatever derives from them."""
    cls = component_class(hook.values, HOOKS) or object
    return any(
        base.__module__.startswith("mmcv.")
        and issubclass(base, LoggerHook)
        and base not in (LoggerHook, TextLoggerHook, TensorboardLoggerHook)
        for base in cls.__mro__
    )
