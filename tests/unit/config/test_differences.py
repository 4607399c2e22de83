"""Any difference between two configs can be undone by itself, and all of them together."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from odet.config.differences import differences, undone
from odet.config.sections import plain, same

VALUES = st.one_of(st.none(), st.integers(0, 2), st.tuples(st.integers(0, 1)))
SECTIONS = st.recursive(
    st.fixed_dictionaries({"type": st.sampled_from("ABCD")}, optional={"a": VALUES, "b": VALUES}),
    lambda inner: st.fixed_dictionaries(
        {"type": st.sampled_from("AB"), "steps": st.lists(inner, max_size=12)},
        optional={"a": inner},
    ),
    max_leaves=14,
)


@given(SECTIONS, SECTIONS, st.randoms())
def test_undoing_all_gives_the_other_and_undoing_some_changes_no_input(ours, theirs, random):
    before, found = plain(ours), list(differences(ours, theirs))
    assert same(undone(ours, found), theirs)
    some = [one for one in found if random.random() < 0.5]
    assert some or same(undone(ours, some), ours)
    undone(ours, some)
    assert ours == before


def steps(names):
    return {"pipeline": [{"type": name} for name in names.split()]}


@pytest.mark.parametrize(
    ("ours", "key", "remedy"),
    [
        ("Load Blur Flip Pad", "pipeline.1", "without Blur"),
        ("Load Pad", "pipeline", "with Flip put back, before Pad"),
        ("Flip Pad Load", "pipeline.2", "with Load moved before Flip"),
        ("Load Blur Crop Pad", "pipeline.1", "with Flip in place of Blur, Crop"),
    ],
)
def test_a_change_to_a_pipeline_is_one_difference(ours, key, remedy):
    (found,) = differences(steps(ours), steps("Load Flip Pad"))
    assert (found.key, found.remedy) == (key, remedy)


def test_a_class_is_undone_together_with_the_arguments_that_only_it_has():
    ours, theirs = dict(type="AdamW", lr=1, eps=2), dict(type="SGD", lr=3, momentum=4)
    of_class, of_rate = differences(ours, theirs)
    assert undone(ours, [of_class]) == dict(type="SGD", lr=1, momentum=4)
    assert of_rate.remedy == "without `lr=1`, which was 3"
