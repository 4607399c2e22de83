from collections import defaultdict

import pytest
import samples
from data_checks import VOC, XML, check_config, edited

from odet import Finding
from odet.checks import import_checks
from odet.data.problems import DataFinding
from odet.diagnostics.registry import code_table
from odet.reporting.advice import UNTESTED_CAUSES, Advice, weightiest_first


def boxes(count, among, severity="warning"):
    return DataFinding("empty-box", severity, "a.json", "", count=count, among=among)


def action(findings, strict=False):
    return Advice.on(findings, defaultdict(str), strict=strict).action


ERROR = Finding("missing-checkpoint", "error", "load_from", "")
WASTED = Finding("long-warmup", "warning", "lr_config", "")
ABSENT = Finding("missing-data/substituted", "warning", "data", "")
NOTE = Finding("dropped-data", "note", "data", "")


@pytest.mark.parametrize(
    ("findings", "lenient", "strict"),
    [
        ([], "queue", "queue"),
        ([NOTE], "queue", "queue"),
        ([boxes(1, 30)], "queue", "fix"),
        ([boxes(10, 1000)], "queue", "fix"),
        ([boxes(11, 1000)], "fix", "fix"),
        ([boxes(1, 1)], "fix", "fix"),
        ([boxes(1, None)], "fix", "fix"),
        ([boxes(1, 1000, "error")], "fix", "fix"),
        ([boxes(1, 30), ABSENT], "confirm", "fix"),
        ([ABSENT, WASTED], "fix", "fix"),
        ([ERROR], "fix", "fix"),
    ],
)
def test_the_weightiest_finding_decides(findings, lenient, strict):
    assert (action(findings), action(findings, strict=True)) == (lenient, strict)


def test_findings_are_ordered_by_what_they_cost():
    ordered = [ERROR, WASTED, ABSENT, boxes(1, 30), NOTE]
    assert weightiest_first(ordered[::-1]) == ordered


def test_the_causes_that_it_names_exist():
    import_checks()
    assert code_table().keys() >= UNTESTED_CAUSES


@pytest.mark.parametrize("change", [{"bbox": [9, 9, 0, 9], "area": None}, {"category_id": 99}])
@pytest.mark.parametrize(("count", "expected"), [(1, "queue"), (2, "fix")])
def test_the_checks_say_how_much_of_the_data_a_fault_spoils(change, count, expected):
    with edited() as content:
        for record in content["annotations"][:count]:
            record.update(change)
    findings = check_config()
    assert "warning" in {finding.severity for finding in findings}
    assert action(findings) == expected


@pytest.mark.parametrize("corners", [(5, 5, 5, 5), (50, 5, 20, 30), (900, 5, 950, 30)])
def test_one_box_without_area_must_be_mended_if_it_reaches_the_model(corners):
    """With such a box, RetinaNet's `loss_bbox` is infinite."""
    samples.voc("data/voc/Annotations", {XML.stem: [(0, *corners)]})
    steps = [dict(type="LoadImageFromFile"), dict(type="FilterAnnotations", min_gt_bbox_wh=(1, 1))]
    assert action(check_config(VOC)) == "fix"
    assert action(check_config(VOC, {"data.train.pipeline": steps})) == "queue"
