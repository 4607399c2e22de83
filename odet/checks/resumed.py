"""Whether a checkpoint that the user named leaves anything to train."""

from odet.config.sections import Section
from odet.config.settings import runner_settings
from odet.engine.checkpoints import Checkpoint
from odet.findings import Finding


def check_resumed(saved: Checkpoint, root: Section) -> list[Finding]:
    runner, progress = runner_settings(root), saved.progress
    epochs = runner.get("max_epochs")
    done, unit = (progress.epoch, "epochs") if epochs else (progress.iter, "steps")
    length = epochs or runner["max_iters"]
    if done < length:
        return []
    message = f"{saved.name} has done {done} {unit}, and the run has {length}: nothing would train."
    remedy = "To start a new run from its weights, name it in load_from. Or lengthen the run."
    return [Finding("nothing-to-train", "warning", "resume_from", message, remedy)]
