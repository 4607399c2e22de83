import pickle
import sys
from dataclasses import replace

import msgspec

from odet import Finding
from odet.data.annotations import ImageRecord, Instance
from odet.data.problems import DataFinding, Example, FaultType

FAULT = FaultType("bad-box/odd", "warning", "Odd boxes", "Correct them.")


def test_count_and_examples_survive_replacing_and_pickling_but_are_not_compared():
    image = ImageRecord("a.jpg", 9, 9, [Instance("cat", (0, 0, 1, 1), msgspec.Raw(b"[[1, 2]]"))])
    (finding,) = FAULT.findings("a.json", [Example("a\x1b", image, *image.instances)] * 7)
    moved = pickle.loads(pickle.dumps(replace(finding, where="b.json")))
    assert (moved.code, moved.cause, moved.count) == ("bad-box", "bad-box/odd", 7)
    rest = "\n  and 2 more, which `odet check` lists in check.json"
    assert moved.message == "Odd boxes: 7." + "\n  a\\x1b" * 5 + rest
    assert [(one.file, one.image, one.bbox) for one in moved.faults] == [
        ("a.json", "a.jpg", (0, 0, 1, 1))
    ] * 7
    assert [example.instance.mask for example in moved.examples] == [[[1, 2]]] * 5
    assert {finding, replace(finding, count=1, examples=())} == {finding}
    assert "count" not in finding.to_dict()


def test_any_finding_counts_as_one():
    finding = DataFinding.of(Finding("own/cause", "note", "here", "Text."))
    assert (finding.cause, finding.count, finding.examples) == ("own/cause", 1, ())


def test_an_example_does_not_keep_the_annotation_file_in_memory():
    content = b"[%s]" % b"[[1, 2]]"
    free = sys.getrefcount(content)
    masks = msgspec.json.decode(content, type=list[msgspec.Raw])
    image = ImageRecord("a.jpg", 9, 9, [Instance("cat", (0, 0, 1, 1), masks.pop())])
    assert sys.getrefcount(content) > free
    FAULT.findings("a.json", [Example("a", image)])
    assert sys.getrefcount(content) == free


def test_a_fault_past_the_examples_keeps_no_record_alive():
    image = ImageRecord("a.jpg", 9, 9)
    free = sys.getrefcount(image)
    [finding] = FAULT.findings("a.json", [Example("a")] * 5 + [Example("b", image)])
    assert (finding.faults[5].image, sys.getrefcount(image)) == ("a.jpg", free)


def test_a_rare_fault_is_a_note():
    assert [FAULT.unless_rare(1, total).severity for total in (1000, 1001)] == ["warning", "note"]
