"""Whether the user's hooks ever find the score that they look for in the log buffer."""

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from odet.checks.own_code import place_of
from odet.findings import Finding, did_you_mean, near_names, some_of


class Lookups(OrderedDict[str, Any]):
    """Takes the place of `runner.log_buffer.output`. `get` and `in` fail without a sound."""

    def __init__(self, *items: Any) -> None:
        super().__init__(*items)
        self._asker: Any = None
        self._found: dict[Any, dict[str, bool]] = defaultdict(dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (list(self.items()),)  # A copy must not drag the hooks along.

    @contextmanager
    def by(self, hook: Any) -> Iterator[None]:
        self._asker = hook
        try:
            yield
        finally:
            self._asker = None

    def __contains__(self, key: object) -> bool:
        is_there = super().__contains__(key)
        if self._asker is not None and isinstance(key, str):
            found = self._found[self._asker]
            found[key] = is_there or found.get(key, False)
        return is_there

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 - this is `get`

    def findings(self, scores: Collection[str]) -> Iterator[Finding]:
        choices = f"The scores are {some_of(scores)}."
        for hook, found in self._found.items():
            key = next(iter(found))
            is_score = near_names(key, scores) or any(key.lower() in one.lower() for one in scores)
            if is_score and not any(found.values()):
                remedy = "It is there from evaluation until the loggers run: set priority=75."
                yield Finding(
                    "idle-hook",
                    "warning",
                    place_of(hook),
                    f"{type(hook).__name__} never finds {key!r} in runner.log_buffer.output.",
                    remedy if key in scores else did_you_mean(key, scores, choices),
                )
