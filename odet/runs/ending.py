"""What a run does once its last step is done."""

from pathlib import Path
from typing import Any

from odet.cluster.ranks import from_main, is_main
from odet.engine.checkpoints import Checkpoint, load_weights, write_checkpoint
from odet.engine.hooks import EngineHook
from odet.reporting.terminal import say

FINAL_FILE = "final.pth"


class BestAtEnd(EngineHook):
    """Register it first, so that other hooks' `after_run` sees the best weights."""

    def after_run(self, runner: Any) -> None:
        content = from_main(lambda: _best_without_optimizer(runner))
        if content is None:
            say("No evaluation gave a score, so there is no best model to load.", "yellow")
            return
        load_weights(runner.model.module, content["state_dict"])
        if is_main():
            write_checkpoint(content, Path(runner.work_dir, FINAL_FILE))


def _best_without_optimizer(runner: Any) -> dict[str, Any] | None:
    if (file := runner.meta.get("hook_msgs", {}).get("best_ckpt")) is None:
        return None
    best = Checkpoint.read(file)
    return {"meta": best.meta, "state_dict": best.weights}
