import math

import pytest
import samples
from data_checks import VOC, XML, check_config, check_folder, edited, grave, text_of
from samples import write


@pytest.mark.parametrize(
    ("box", "severity", "cause", "words"),
    [
        ([1, 2, math.nan, 4], "error", "bad-record/not-finite", "bbox [1, 2, nan, 4]"),
        ([50, 50, 0, 20], "warning", "empty-box", "annotation 20"),
        ([50, 50, -20, 20], "warning", "inverted-box", "bbox [50, 50, -20, 20]"),
        ([400, 50, 20, 20], "warning", "box-outside/largely", "in 320x240"),
        ([300, 50, 60, 20], "warning", "box-outside/largely", "annotation 20"),
        ([200, 50, 130, 20], "note", "box-outside/overhang", "hang over"),
        ([0.1, 0.2, 0.3, 0.4], "warning", "box-convention/fractions", "fractions"),
    ],
)
def test_one_faulty_box(box, severity, cause, words):
    with edited() as content:
        content["annotations"][19].update(bbox=box, area=None)
    findings = check_config()
    assert words in text_of(findings, severity, cause)
    assert "data/train.json" in text_of(findings, severity, cause)
    assert grave(findings) <= {cause}


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda x, y, w, h: [x / 320, y / 240, w / 320, h / 240], "box-convention/fractions"),
        (lambda x, y, w, h: [x, y, x + w, y + h], "box-convention/corners"),
        (lambda x, y, w, h: [x + w / 2, y + h / 2, w, h], "box-convention/centre"),
        (lambda x, y, w, h: [x + w, y + h, -w, -h], "inverted-box"),
        (lambda x, y, w, h: [x, y, w, 0], "empty-box"),
        (lambda x, y, w, h: [x + 999, y, w, h], "box-outside/largely"),
    ],
)
def test_a_fault_of_most_boxes_is_an_error(convert, cause):
    with edited() as content:
        for record in content["annotations"]:
            record["bbox"] = convert(*record["bbox"])
    assert "data/train.json" in text_of(check_config(), "error", cause)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 0.{0} 0.7 0.95 0.9", "box-convention/corners"),
        ("0 0.0{0} 0.7 0.5 0.2", "box-convention/centre"),
    ],
)
def test_yolo_numbers_in_another_convention(line, cause):
    samples.draw("set/a.jpg")
    write("set/a.txt", "\n".join(map(line.format, range(1, 10))))
    assert "YOLO's" in text_of(check_folder(), "error", cause)


def test_faults_of_one_type_are_grouped_and_every_type_is_reported():
    with edited() as content:
        for record in content["annotations"][:12]:
            record["bbox"][2] = 0
        content["annotations"].append(content["annotations"][20] | {"id": 31})
    findings = check_config()
    for words in ("high: 12.\n", "annotation 5 of", "and 7 more"):
        assert words in text_of(findings, "warning", "empty-box")
    assert "annotation 31" in text_of(findings, "warning", "duplicate-box")


def test_an_inverted_voc_box_is_named_by_its_line():
    XML.write_text(XML.read_text().replace("<xmin>", "<xmin>1000"))
    for findings in (check_config(VOC), check_folder("data/voc")):
        assert f"{XML}, line 8" in text_of(findings, "warning", "inverted-box")


def test_an_empty_voc_box_reaches_the_model_unless_a_transform_filters_it():
    samples.voc("data/voc/Annotations", {XML.stem: [(0, 5, 5, 5, 5)]})
    assert "FilterAnnotations" in text_of(check_config(VOC), "warning", "empty-box")
    steps = [dict(type="LoadImageFromFile"), dict(type="FilterAnnotations", min_gt_bbox_wh=(1, 1))]
    findings = check_config(VOC, {"data.train.pipeline": steps})
    assert "FilterAnnotations" not in text_of(findings, "warning", "empty-box")


def test_a_folder_is_taken_as_a_recipe_reads_it_so_a_rare_empty_box_is_a_note():
    sound = [(0, n % 40, n // 40, 50, 50) for n in range(1100)]
    samples.voc("data/voc/Annotations", {XML.stem: [(0, 5, 5, 5, 5), *sound]})
    findings = check_folder("data/voc")
    assert "VOCDataset would not" in text_of(findings, "note", "empty-box")
    assert "under a pixel wide or high: 1" in text_of(findings, "note", "dropped-data")
