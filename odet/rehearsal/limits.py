"""What no rehearsal of this config, on this device, can show."""

import torch

from odet.config.extras import extras_of
from odet.config.sections import Section
from odet.runs.options import Options


def limits_of(root: Section, device: torch.device, options: Options) -> list[str]:
    """Read from the config after the rehearsal's changes, and from the record of them."""
    changed = {change.key.rpartition(".")[2] for change in root.changes}
    types = [str(change.before) for change in root.changes if change.key.endswith(".type")]
    extras = extras_of(root)
    conditional = {
        "fp16: needs a GPU": changed & {"fp16", "amp_dtype"}
        or any("Fp16" in kind for kind in types),
        "mixed precision: this CPU has no bf16": "amp" in changed,
        "compilation: it takes minutes": "compile" in changed,
        "decoding on the GPU: needs a GPU": extras.fast_loader and device.type == "cpu",
        "SyncBN: needs several GPUs": any("Sync" in kind for kind in types),
        "GPU operators: needs a GPU": device.type == "cpu",
        "training on several devices: --nproc 2 rehearses it": not options.on_all_ranks,
        "NCCL: needs several GPUs": options.on_all_ranks and device.type == "cpu",
        "pictures at full size in the model": "img_scale" in changed,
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
        "GPU memory and speed",
        "accuracy, and late divergence",
    ]
