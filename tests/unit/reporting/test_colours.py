from hypothesis import given
from hypothesis import strategies as st

from odet.reporting.colours import class_colours


@given(st.lists(st.text(), max_size=12, unique=True))
def test_a_few_classes_all_differ_whatever_their_order(names):
    colours = class_colours(names)
    assert len(set(colours.values())) == len(names)
    assert colours == class_colours(names[::-1] * 2)


def test_among_many_classes_the_name_alone_decides():
    names = [f"class {n}" for n in range(80)]
    assert class_colours(names[40:]).items() <= class_colours(names).items()
    assert len(set(class_colours(names).values())) > 20
