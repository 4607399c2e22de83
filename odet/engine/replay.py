"""Save a step that went wrong, and take it again."""

from pathlib import Path
from typing import Any

from odet.cluster.ranks import from_main, to_main
from odet.engine.batches import picture_names, plain_batch
from odet.engine.checkpoints import write_checkpoint
from odet.engine.seeding import seed_everything

REPLAY_FOLDER = "replay"
"""Inside the run folder, where nothing looks for the run's own checkpoints."""
BATCH_FORMAT_VERSION = 1


def current_batch(runner: Any) -> Any:
    batch = getattr(runner, "data_batch", None)  # A user's own loop may not set it.
    return runner.train_loader.batch_at(runner.iter) if batch is None else batch


def save_replay(runner: Any, rank: int, run_folder: Path, *, with_gradients: bool) -> str:
    """Save the step as `rank` took it, and say how to replay it. All ranks must call it."""
    own = _own_step(runner) if runner.rank == rank else None
    steps = to_main(own)
    name = f"step_{runner.iter + 1}.pth"

    def write() -> str:
        batch, replay = steps[rank] or ({}, {})
        path = Path(runner.work_dir, REPLAY_FOLDER, name)
        try:
            write_checkpoint(batch, path.with_stem(f"{path.stem}_batch"))
            content = runner.content_before_step(with_gradients=with_gradients)
            content["meta"]["odet"]["replay"] = replay
            write_checkpoint(content, path)
            runner.notify("after_replay_saved")
        except Exception as error:  # The fault in hand matters more.
            return f"The step could not be saved for replay: {error}"
        shown = run_folder / REPLAY_FOLDER / name
        return f"To replay the step, add --resume-from {shown} --pdb. Its batch is beside it."

    with runner.saving_together():
        return from_main(write)


def _own_step(runner: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    batch = current_batch(runner)
    file = {
        "version": BATCH_FORMAT_VERSION,
        "step": runner.iter + 1,
        "rank": runner.rank,
        "pictures": picture_names(batch),
        "batch": plain_batch(batch),
    }
    replay = {
        "rank": runner.rank,
        "world_size": runner.world_size,
        "draws": runner.train_loader.draws_at(runner.iter),
        "seed": runner.seed_of("before_train_iter"),
    }
    return file, replay


def take_ranks_place(runner: Any, replay: dict[str, Any]) -> None:
    """A debugger needs a single process, whose own batch would not be the one that failed."""
    if runner.world_size == 1 < replay["world_size"] and hasattr(runner, "data_batch"):
        runner.data_batch.clear()  # In place: MMCV's loop holds it too.
        runner.data_batch.update(runner.train_loader.batch_of(replay["draws"]))
        seed_everything(replay["seed"])
