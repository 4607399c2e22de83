"""Find the cause of a crash by experiment: undo the user's changes by halves until it works."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile

from odet.config.differences import Difference, undone
from odet.config.keys import keys
from odet.config.sections import is_within
from odet.diagnostics.bisection import Result, smallest_undoing
from odet.diagnostics.findings import Finding
from odet.rehearsal.collector import RecordedCrash
from odet.rehearsal.relatives import (
    changes_from_relatives,
    milder_changes,
    optional_parts,
    other_dataset_class,
)
from odet.rehearsal.shrink import Scale
from odet.rehearsal.state import Rehearsal
from odet.rehearsal.trials import Outcome, Step, Trial, steps_to_reproduce

_MOST_CRASHES = 2
_MOST_MILDER_WORK = 10
_MOST_CAUSES = 3
"""A longer list says no more than that the config differs from its base."""
_CODES_WITHOUT_A_CAUSE = ("crash", "non-finite-loss")


@dataclass
class Search:
    """Trials with some changes undone. All of a rehearsal's share one budget."""

    rehearsal: Rehearsal
    work_left: int
    has_run_out: bool = False

    def run(self, trial: Trial, changes: Sequence[Difference], **how: bool) -> Outcome | None:
        if trial.work > self.work_left:
            self.has_run_out = True
            return None
        self.work_left -= trial.work
        return trial.run(undone(self.rehearsal.root.values, changes), **how)

    def causes(
        self,
        trial: Trial,
        groups: Iterable[list[Difference]],
        judge: Callable[[Outcome], Result],
    ) -> list[Difference]:
        """The few changes, of the first group that has any, without which `judge` says it works."""

        def try_without(some: list[Difference]) -> Result:
            outcome = self.run(trial, some)
            return Result.UNCLEAR if outcome is None else judge(outcome)

        results = (smallest_undoing(group, try_without) for group in groups)
        found = next((one for one in results if 0 < len(one) <= _MOST_CAUSES), [])
        if len(found) == 1 and found[0].is_coarse:  # One of its steps or methods may be enough.
            holder, names = found[0].key.rpartition(".")[0], found[0].names
            parts = optional_parts(self.rehearsal.root)
            inside = [one for one in parts if is_within(one.key, holder) and one.names & names]
            return smallest_undoing(inside, try_without) or found
        return found

    def sentence(self, causes: Sequence[Difference], start: str = "It works") -> str:
        """As in: It works without `flip=True` (cfg.py:14: data.val.pipeline.1.flip)."""
        origins = self.rehearsal.context.origins
        places = (origins.place_of(one.key) for one in causes)
        parts = (f"{one.remedy} ({at})" for one, at in zip(causes, places, strict=True))
        return f"{start} {' and '.join(parts)}."


def _settings_read_by(step: Step) -> tuple[str, ...] | None:
    """None for a step that reads the whole config."""
    named = keys()
    of_model = ("model", "train_cfg", "test_cfg", "fp16", "custom_hooks")
    of_training = (named.dataset("train"), named.batch_size, "data.train_dataloader")
    return {
        Step.SAMPLES: named.data,
        Step.HOOKS: (
            *(*named.hooks, named.log, named.schedule, "momentum_config", named.checkpoint),
            *(named.evaluation_schedule, named.length, "workflow", "log_processor"),
            *(named.optimizer_builder, named.optimizer_step),
        ),
        Step.EVALUATION: (*of_model, named.dataset("val"), named.metrics(), "val_cfg"),
        Step.BATCH: (*of_model, *of_training, named.optimizer_step, "load_from", "odet_config"),
    }.get(step)


def read_by(step: Step, changes: Iterable[Difference]) -> list[Difference]:
    parents = _settings_read_by(step)
    return [one for one in changes if not parents or any(is_within(one.key, p) for p in parents)]


def explain_crashes(search: Search, scale: Scale) -> None:
    """Add to the first few crashes what causes them, and where their values come from."""
    collector = search.rehearsal.collector
    unexplained = (one for one in collector.crashes if one.finding.code in _CODES_WITHOUT_A_CAUSE)
    for crash in list(islice(unexplained, _MOST_CRASHES)):
        collector.replace(crash.finding, _explained(crash, search, scale))


def _explained(crash: RecordedCrash, search: Search, scale: Scale) -> Finding:
    shared, finding = search.rehearsal, crash.finding
    for step in steps_to_reproduce(crash):
        trial = Trial(shared, step, shared.real_size if crash.is_from_a_check else scale, crash)
        suspects = list(_suspects(trial, crash))
        if step is not Step.BATCH and not suspects:
            continue
        unchanged = search.run(trial, [], traces=True)
        if unchanged is None or unchanged.compared_with(crash) is not Result.FAILS:
            continue
        finding = replace(
            finding, message="\n".join([finding.message, *unchanged.origin_of_values])
        )
        if causes := _causes(trial, crash, suspects, search):
            return _with_causes(finding, causes, search, keeps_place=crash.is_in_users_code)
        if step is not Step.HOOKS:  # The model and the data have not been tried there.
            break
    return finding


def _causes(
    trial: Trial, crash: RecordedCrash, suspects: list[list[Difference]], search: Search
) -> list[Difference]:
    def among(groups: Iterable[list[Difference]]) -> list[Difference]:
        return search.causes(trial, groups, lambda outcome: outcome.compared_with(crash))

    found = among(suspects)
    if len(found) != 1 or crash.is_in_users_code:
        return found
    # Rather than go without a whole hook or step, it may be enough to change one thing in it.
    milder = milder_changes(search.rehearsal.root, found[0].key)
    return among([one] for one in milder[: _MOST_MILDER_WORK // trial.work]) or found


def _suspects(trial: Trial, crash: RecordedCrash) -> Iterator[list[Difference]]:
    """Groups of changes, of which each may hold the cause. The likeliest come first."""
    root, origins = trial.rehearsal.root, trial.rehearsal.context.origins
    every = [*changes_from_relatives(root, origins), optional_parts(root)]
    if trial.step is Step.SAMPLES and not (crash.draws or crash.is_in_users_code):
        every.append(other_dataset_class(root, origins))
    groups = list(filter(None, (read_by(trial.step, group) for group in every)))
    # The user's own line is a good place already, so only the latest changes are worth the time.
    for group in groups[:1] if crash.is_in_users_code else groups:
        # That it works without the code that crashes would be no news.
        kept = (one for one in group if not one.names & crash.users_classes)
        if ranked := sorted(kept, key=lambda one: _nearness(one, crash), reverse=True):
            yield ranked


def _nearness(change: Difference, crash: RecordedCrash) -> tuple[bool, int]:
    """Whether the crash mentions it, and then how much of their keys is the same."""
    pairs = zip(change.key.split("."), crash.component.split("."), strict=False)
    shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    # Hooks change the run as it goes, and one's crash is often another's doing.
    is_another_hook = (crash.is_in_hook or crash.is_late) and is_within(change.key, "custom_hooks")
    return is_another_hook or not (change.names - {"type"}).isdisjoint(crash.words), shared


def _with_causes(
    finding: Finding, causes: list[Difference], search: Search, *, keeps_place: bool
) -> Finding:
    return replace(
        finding,
        where=finding.where if keeps_place else causes[0].key,
        message=f"{search.sentence(causes)}\n{finding.message}",
        remedy=f"Undo that change, or make the rest of the config fit it. {finding.remedy}",
    )
