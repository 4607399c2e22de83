"""What a rehearsal goes without: downloads, some hooks, and whatever its device cannot show."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.hooks import RemovableHandle

from odet.config.extras import extras_of
from odet.config.keys import keys
from odet.config.sections import Section
from odet.config.settings import resume_holders, resume_source
from odet.diagnostics.findings import Finding, OdetError
from odet.distributed.devices import computing_device
from odet.distributed.ranks import is_main
from odet.framework import framework
from odet.rehearsal.collector import FindingCollector
from odet.runtime.options import Options
from odet.storage.checkpoints import Checkpoint
from odet.storage.loading import NotDownloadedError
from odet.storage.result_file import find_checkpoint
from odet.virtual_gpu.device import is_virtual

_WEIGHTS_SETTINGS = ("checkpoint", "ckpt", "pretrained")


def take_resumed_checkpoint(root: Section, collector: FindingCollector) -> Checkpoint | None:
    """Take `resume_from` out of the config: a rehearsal starts at step 0, with those weights."""
    name = resume_source(root)
    for section in resume_holders(root):
        section.drop("resume_from")
    if name is None or not _can_be_read(name := find_checkpoint(name), "resume_from", collector):
        return None
    saved = Checkpoint.read(name)
    if saved.state.get("replay"):
        message = f"{name} holds a step to replay, which a rehearsal does not do."
        remedy = "Leave --debug out. Without a GPU, add --device cpu."
        collector.add([Finding("cannot-resume", "error", "resume_from", message, remedy)])
    collector.not_tested(f"going on from step {saved.progress.iter} of {name}")
    return saved


def skip_absent_weights(
    root: Section, collector: FindingCollector, *, keeps_names: bool = False
) -> bool:
    """Open each checkpoint that is named, and take out those that are not here. True if all are.

    With `keeps_names`, `pretrained` and `init_cfg` stay, and MMCV will load nothing from them.
    """
    if root.get("load_from"):
        root.set("load_from", find_checkpoint(root.get("load_from")))
    changes_before = len(root.changes)
    if root.get("load_from") and not _can_be_read(root.get("load_from"), "load_from", collector):
        root.drop("load_from")

    for part in list(root.walk("model")):
        for init in [] if keeps_names else part.sections("init_cfg"):
            name = init.get("checkpoint")
            if name and not _can_be_read(name, init.key_of("checkpoint"), collector):
                _drop_initialiser(part, init)
        if ".init_cfg" in part.key:
            continue
        for setting, name in list(part.values.items()):
            if not (isinstance(setting, str) and setting.endswith(_WEIGHTS_SETTINGS)):
                continue
            if name is True and setting == "pretrained":  # Such as timm, which fetches its own.
                part.set(setting, False)
                collector.not_tested(f"the weights of {part.key}: a rehearsal downloads none")
            elif (
                name
                and isinstance(name, str)
                and not keeps_names
                and not _can_be_read(name, part.key_of(setting), collector)
            ):
                part.set(setting, None)
    return len(root.changes) == changes_before


def _drop_initialiser(part: Section, init: Section) -> None:
    entries = part.get("init_cfg")
    others = [e for e in entries if e is not init.values] if isinstance(entries, list) else None
    part.set("init_cfg", others or None)


def _can_be_read(name: str, key: str, collector: FindingCollector) -> bool:
    try:
        Checkpoint.read(name)
    except NotDownloadedError as error:
        report_absent_weights(name, error, key, collector)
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
        report_absent_weights(name, error, key, collector)
        return False
    return True


def report_absent_weights(name: str, why: Exception, key: str, collector: FindingCollector) -> None:
    if isinstance(why, NotDownloadedError):
        collector.not_tested(f"the weights {name}: not cached, and a rehearsal downloads none")
        return
    message = f"{name} is not on this machine, so the rehearsal went on without it."
    remedy = "Make sure that the real run will find it."
    collector.add([Finding("missing-checkpoint", "warning", key, message, remedy)])


def skipped_stages(root: Section, collector: FindingCollector, *, validates: bool) -> list[Finding]:
    """A rehearsal that left out a stage which the real run has must not end in a plain pass."""
    wanted = {
        "evaluate": validates,
        **dict.fromkeys(("checkpoint", "resume"), root.get(keys().checkpoint) is not None),
    }
    skipped = [name for name, is_wanted in wanted.items() if is_wanted]
    skipped = [name for name in skipped if not collector.has_entered(name)]
    if not skipped or collector.has_errors or not is_main():
        return []
    message = f"The run never came to these stages, so they are not tested: {', '.join(skipped)}."
    remedy = "Check that the schedule reaches an evaluation and a checkpoint, and what saves them."
    return [Finding("skipped-stage", "warning", keys().length, message, remedy)]


def skip_unfit_hooks(root: Section, collector: FindingCollector) -> None:
    for key in ("custom_hooks", keys().services):
        hooks = root.sections(key)
        reasons = {hook: framework().why_hook_cannot_be_rehearsed(hook.values) for hook in hooks}
        if any(reasons.values()):
            root.set(key, [hook.values for hook, reason in reasons.items() if not reason])
            for hook, why in reasons.items():
                if why:
                    collector.not_tested(f"{hook.get('type')}: {why}")


def fit_frozen_norms(model: nn.Module) -> list[RemovableHandle]:
    """Have frozen norm layers without pretrained weights take their scale from the first batch.

    With no statistics to divide by, activations would grow with each layer, and proposals vanish.
    """
    parts = set(model.modules())
    # Such as a teacher, which is no child so that it stays out of checkpoints.
    hidden = [one for part in parts for one in vars(part).values() if isinstance(one, nn.Module)]
    return [
        part.register_forward_pre_hook(_fit)
        for part in parts.union(*(module.modules() for module in hidden))
        if isinstance(part, _BatchNorm) and part.track_running_stats
    ]


def _fit(norm: _BatchNorm, given: tuple[torch.Tensor, ...]) -> None:
    variance = norm.running_var
    if variance is None or variance.is_meta or norm.training or not given[0].numel():
        return
    if (variance == 1).all():
        variance.data.fill_(given[0].detach().float().square().mean().clamp(min=1))


def limits_of(root: Section, device: torch.device, options: Options) -> list[str]:
    """What no rehearsal of this config can show on this device. Call it after the shrinking."""
    changed = {change.key.rpartition(".")[2] for change in root.changes}
    types = [str(change.before) for change in root.changes if change.key.endswith(".type")]
    extras, in_model = extras_of(root), [str(part.get("type")) for part in root.walk("model")]
    on_cpu = computing_device(device).type == "cpu"
    conditional = {
        "whether tensors are on the right device: the virtual GPU is off": device.type == "cpu"
        and options.device is None,
        "fp16: needs a GPU": changed & {"fp16", "amp_dtype"}
        or any("Fp16" in kind or "Amp" in kind for kind in types),
        "mixed precision: this CPU has no bf16": "amp" in changed,
        "compilation: it takes minutes": "compile" in changed,
        "decoding on the GPU: needs a GPU": extras.fast_loader and on_cpu,
        "SyncBN: needs several GPUs": any("Sync" in kind for kind in types)
        or (not options.on_all_ranks and any("SyncBN" in kind for kind in in_model)),
        "GPU operators: needs a GPU": device.type == "cpu",
        "CUDA's own kernels and NCCL: the GPU was a virtual one": is_virtual(device),
        "training on several devices: --nproc 2 rehearses it": not options.on_all_ranks,
        "NCCL: needs several GPUs": options.on_all_ranks and on_cpu,
        "images at full size in the model": changed & set(keys().sizes),
        "when early stopping ends the run": extras.early_stopping,
        "the schedule past max_iters": extras.max_iters,
        "loading the best model at the end": extras.load_best_model_at_end,
        "the export at the end, beyond the kinds of the model's parts": extras.export,
        "evaluation: switched off": root.get("no_validate"),
        "the whole schedule: a rehearsal on one rank visits it": options.on_all_ranks,
        "whether the model can learn: --overfit tries it": not options.overfit,
    }
    return [
        *(limit for limit, applies in conditional.items() if applies),
        "GPU speed"
        if options.gpu_memory
        else "GPU memory and speed: --gpu-memory GB predicts the memory",
        "accuracy, and late divergence",
    ]
