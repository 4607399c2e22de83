"""The search finds the changes that matter in few experiments, and names only what it tried."""

from math import ceil, log2

from hypothesis import given
from hypothesis import strategies as st

from odet.diagnostics.bisection import Result, smallest_undoing

CHANGES = list(range(24))


def search(judge):
    tried = []

    def try_without(some):
        tried.append(set(some))
        return judge(set(some))

    return smallest_undoing(CHANGES, try_without), tried


@given(st.sets(st.sampled_from(CHANGES), min_size=1, max_size=3))
def test_it_finds_exactly_the_faults_by_halves(faults):
    found, tried = search(lambda undone: Result.WORKS if faults <= undone else Result.FAILS)
    assert found == sorted(faults)
    assert len(tried) <= 2 + len(faults) * (ceil(log2(len(CHANGES))) + 2)


@given(st.permutations(CHANGES))
def test_two_changes_that_need_each_other_are_not_blamed(order):
    fault, *pair = order[:3]

    def judge(undone):
        if len(undone & set(pair)) == 1:
            return Result.UNCLEAR
        return Result.WORKS if fault in undone else Result.FAILS

    found, _ = search(judge)
    assert found == [fault]


@given(st.randoms())
def test_whatever_the_answers_what_it_names_has_worked(random):
    worked = []

    def judge(undone):
        if (result := random.choice(list(Result))) is Result.WORKS:
            worked.append(sorted(undone))
        return result

    found, _ = search(judge)
    assert found in worked if worked else found == []


def test_a_good_guess_takes_one_experiment_and_no_cause_takes_two():
    assert search(lambda undone: Result.WORKS) == ([0], [{0}])
    assert search(lambda undone: Result.FAILS) == ([], [{0}, set(CHANGES)])
