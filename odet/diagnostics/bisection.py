"""Find the few changes, out of many, that have to be undone for something to work."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from itertools import combinations
from typing import Generic, TypeVar

Change = TypeVar("Change")
_MOST_COMBINED = 4


class Result(Enum):
    WORKS = auto()
    FAILS = auto()
    """In the same way as with nothing undone."""
    UNCLEAR = auto()
    """It fails in another way, as when only one of two settings that must agree is undone."""


def smallest_undoing(
    changes: Sequence[Change], try_without: Callable[[list[Change]], Result]
) -> list[Change]:
    """Changes without which it works, or none. Put the likeliest first.

    What is returned has been tried, so it is true even if `try_without` has had to give up on some
    experiments and answer UNCLEAR. It is then only not the smallest such set.
    """
    return _Search(changes, try_without).run()


class _Search(Generic[Change]):
    def __init__(
        self, changes: Sequence[Change], try_without: Callable[[list[Change]], Result]
    ) -> None:
        self._changes, self._try_without = changes, try_without
        self._results: dict[frozenset[int], Result] = {frozenset(): Result.FAILS}

    def run(self) -> list[Change]:
        needed, others = list[int](), list(range(len(self._changes)))
        if self._works(others[:1]):
            return [self._changes[0]]
        if not self._works(others):
            return []
        # It works without `needed` and `others` together, after each round of this loop too.
        while others and not self._works(needed):
            *others, last = others[: self._shortest_start(needed, others)]
            needed.append(last)
        # Unclear results may have let in changes that need only each other.
        sizes = range(1, len(needed) if len(needed) <= _MOST_COMBINED else 2)
        fewer = (list(some) for size in sizes for some in combinations(needed, size))
        needed = next(filter(self._works, fewer if self._was_unclear else ()), needed)
        return [self._changes[index] for index in sorted(needed)]

    @property
    def _was_unclear(self) -> bool:
        return Result.UNCLEAR in self._results.values()

    def _shortest_start(self, needed: list[int], others: list[int]) -> int:
        """How many of `others` have to be undone too. Like `git bisect`, it skips unclear ones."""
        enough, lengths = len(others), list(range(1, len(others)))
        while lengths:
            length = lengths.pop((len(lengths) - 1) // 2)
            result = self._result(needed + others[:length])
            if result is Result.WORKS:
                enough, lengths = length, [one for one in lengths if one < length]
            elif result is Result.FAILS:
                lengths = [one for one in lengths if one > length]
        return enough

    def _works(self, indexes: list[int]) -> bool:
        return self._result(indexes) is Result.WORKS

    def _result(self, indexes: list[int]) -> Result:
        if (key := frozenset(indexes)) not in self._results:
            self._results[key] = self._try_without([self._changes[index] for index in sorted(key)])
        return self._results[key]
