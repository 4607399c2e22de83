"""Decide whether a run starts from step 0, resumes from a checkpoint, or is already finished."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from odet.config.extras import extras_of
from odet.config.sections import Section, flatten
from odet.config.settings import differences, experiment_settings, resume_source
from odet.diagnostics.findings import Finding, OdetError, UsageError, some_of
from odet.flags import on_odps
from odet.reporting.terminal import say
from odet.storage.checkpoints import Checkpoint
from odet.storage.result_file import find_checkpoint
from odet.training.folder import RunFolder

_DIFFERENCES_SHOWN = 12
_NEXT_LINE = "\n  "
# Checkpoints hold a setting under the name with which it was released.
_SHOWN_AS = {"training pictures": "training images"}


@dataclass(frozen=True)
class Start:
    is_finished: bool = False
    checkpoint: Checkpoint | None = None
    """What to resume from."""
    is_automatic: bool = False
    """Whether odet looked for the folder's newest checkpoint, and the user named none."""
    findings: tuple[Finding, ...] = ()

    @property
    def is_restart(self) -> bool:
        """Whether the folder's own run is taken up again, as after a pre-emption."""
        return self.is_automatic and bool(self.checkpoint or self.is_finished)


def decide_start(folder: RunFolder, root: Section, *, overwrite: bool) -> Start:
    """Look at the folder and the config, and change neither."""
    refuse_to_lose_a_run(folder, root, overwrite=overwrite)
    named = resume_source(root)
    if resumes_automatically(root) and folder.checkpoints():
        own = _from_newest(folder, extras_of(root).max_iters)
        # A restarted job repeats its --resume-from, but must keep the progress it has made since.
        if not named or (own.checkpoint and own.checkpoint.state.get("started_from") == named):
            return own
    if not named:
        return Start()
    saved = folder.workspace.open_checkpoint(find_checkpoint(named))
    if "replay" in saved.state and (files := folder.replaced_by(saved)):
        raise OdetError(
            f"Replaying that step here would replace {some_of(file.name for file in files)}.",
            code="run-exists",
            where=str(folder.path),
            remedy="Replay it in another --work-dir.",
        )
    return Start(checkpoint=saved)


def _from_newest(folder: RunFolder, max_iters: int | None) -> Start:
    newest, damaged = folder.newest_checkpoint()
    result, is_finished = folder.result(), folder.is_finished()
    if result.get("stop_reason") == "max_iters":  # A higher limit, or none, lets it continue.
        is_finished = is_finished and result["progress"]["iter"] >= (max_iters or math.inf)
    # A kill during the very first save leaves a truncated file that the result never listed.
    saved_none = bool(result) and not result.get("models")
    if not (newest or saved_none or is_finished):
        raise OdetError(
            "None of the folder's checkpoints can be read.",
            code="damaged-checkpoint",
            where=str(folder.path),
            remedy="Restore one, or start again with --overwrite or in a new --work-dir.",
        )
    last = Path(result.get("models", {}).get("last_1", {}).get("weights", "")).name
    is_last_damaged = newest is not None and last in (Path(found.where).name for found in damaged)
    notes = (replace(found, severity="note", remedy="The file was skipped.") for found in damaged)
    return Start(is_finished and not is_last_damaged, newest, is_automatic=True, findings=(*notes,))


def resumes_automatically(root: Section) -> bool:
    return bool(root.get("auto_resume")) or on_odps()


def refuse_to_lose_a_run(folder: RunFolder, root: Section, *, overwrite: bool) -> None:
    """Raise if starting here would lose a run that the folder holds."""
    resumes = bool(resume_source(root) or root.get("auto_resume"))
    if overwrite:
        _check_overwrite(folder, root, resumes=resumes)
    elif folder.checkpoints() and not (resumes or on_odps()):
        resume = "" if folder.is_finished() else "--auto-resume to resume it, "
        raise OdetError(
            f"The folder holds {'a finished' if folder.is_finished() else 'an unfinished'} run.",
            code="run-exists",
            where=str(folder.path),
            remedy=f"To train, pass {resume}--overwrite to start again, or another --work-dir.",
        )


def _check_overwrite(folder: RunFolder, root: Section, *, resumes: bool) -> None:
    needed = [
        key
        for key, value in flatten(root.values)
        if isinstance(value, str)
        and value.endswith(".pth")
        and folder.holds(find_checkpoint(value))
    ]
    if on_odps():
        reason = "Under ODPS=1, every restart would delete the run."
    elif resumes:
        reason = "A run cannot both start again and resume."
    elif needed:
        reason = f"The flag would delete the checkpoint that {needed[0]} names."
    else:
        return
    raise UsageError(reason, where="--overwrite", remedy="Leave it out, or use a new --work-dir.")


def compare_experiments(saved: Checkpoint, settings: dict[str, str], *, must_match: bool) -> None:
    """Report how the experiment differs from the checkpoint's, or refuse it."""
    if "settings" not in saved.state:
        say("odet did not write this checkpoint, so it cannot tell whether the config has changed.")
        return
    then, now = (
        {_SHOWN_AS.get(key, key): value for key, value in experiment.items()}
        for experiment in (saved.state["settings"], settings)
    )
    changes = differences(then, now)
    listing = some_of(changes, _DIFFERENCES_SHOWN, _NEXT_LINE)
    if changes and must_match:
        raise OdetError(
            f"The experiment has changed since this checkpoint:\n  {listing}",
            code="run-changed",
            where=saved.name,
            remedy="Undo the change, or use a new --work-dir. To resume with the change, "
            "pass this file to --resume-from.",
        )
    if changes:
        say(
            f"These settings differ from the checkpoint's. The new values apply:\n  {listing}",
            "yellow",
        )


def explain_finished(folder: RunFolder, start: Start, root: Section) -> None:
    say(f"{folder.path} holds a finished run: there is nothing to do.")
    if folder.result().get("stop_reason") == "max_iters":
        say("It stopped early. To continue, raise or leave out --max-iters, max_iters and -p.")
    if start.checkpoint is None:
        return
    stored = start.checkpoint.state.get("settings", {})
    # Keys with spaces describe the datasets, which a finished run does not open.
    of_config = {key: value for key, value in stored.items() if " " not in key}
    if of_config and (changes := differences(of_config, experiment_settings(root))):
        say(
            f"It differs from this config:\n  {some_of(changes, _DIFFERENCES_SHOWN, _NEXT_LINE)}\n"
            f"Use a new --work-dir, or continue with --resume-from {start.checkpoint.name}.",
            "yellow",
        )
