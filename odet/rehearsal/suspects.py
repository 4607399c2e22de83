"""A hook may crash only because steps were dry or left out. Real steps must confirm it."""

from dataclasses import dataclass

from odet.engine.hooks import EngineHook
from odet.rehearsal.faults import Faults, Identity
from odet.rehearsal.tour.plan import Plan
from odet.rehearsal.tour.tour import Crash, Record, Tour

_MOST_TRIED = 6


@dataclass(frozen=True)
class _Suspect:
    identity: Identity
    step: int
    hook: str
    """The name of its class."""


class Suspects:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._suspects: dict[tuple[Identity, bool], _Suspect] = {}
        self._convicted: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._open)

    @property
    def _open(self) -> list[_Suspect]:
        # After a hook's first crash, its others may only follow from that.
        return [one for one in self._suspects.values() if one.hook not in self._convicted]

    def has_met(self, error: Exception) -> bool:
        identity = self._faults.identify(error)
        return self._faults.is_known(error) or any(key == identity for key, _ in self._suspects)

    def meet(self, crash: Crash) -> None:
        """A hook that fails at every dry step may also have a true fault, at a real one."""
        if crash.is_certain:
            self._convict(crash)
            return
        identity = self._faults.identify(crash.error)
        suspect = _Suspect(identity, crash.step, type(crash.hook).__name__)
        self._suspects.setdefault((identity, crash.is_dry), suspect)

    def plan_of_proof(self, record: Record) -> Plan:
        """The same way again, with real work at each crash and at the step before it."""
        steps = {suspect.step for suspect in self._open[:_MOST_TRIED]}
        real = frozenset(max(step - back, 0) for step in steps for back in (0, 1))
        way = [step for step in (*record.visited, *real) if step <= max(steps)]
        return Plan(record.plan.schedule, {}, real, thorough=real).only(way, real)

    def escort(self, tour: Tour) -> None:
        names = {suspect.hook for suspect in self._open}
        tour.itinerary.escorted = [hook for hook in tour.hooks if type(hook).__name__ in names]

    def meet_again(self, crash: Crash) -> None:
        identity = self._faults.identify(crash.error)
        if any((one.identity, one.step) == (identity, crash.step) for one in self._open):
            self._convict(crash)

    def acquit_the_rest(self) -> None:
        for suspect in self._open:
            self._faults.untested(
                f"{suspect.hook} at most steps: it needs each to be real ({suspect.identity[0]})"
            )

    def _convict(self, crash: Crash) -> None:
        name = type(crash.hook).__name__
        if crash.hook is None or name not in self._convicted:
            self._faults.crashed(crash.error, crash.moment)
        if crash.hook is not None and not isinstance(crash.hook, EngineHook):
            self._convicted.add(name)
