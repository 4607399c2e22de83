"""The page of `odet check`, as a browser shows it."""

import math
import re
from contextlib import chdir
from pathlib import Path

import msgspec
import numpy as np
import pytest
from check_pages import FAULT, blame, page_of, report_of, saved
from PIL import Image

from odet.cli import main
from odet.data.annotations import ImageRecord, Instance
from odet.data.formats.coco import write_coco
from odet.data.images import ImageFacts
from odet.data.problems import Example
from odet.data.synthetic import draw_synthetic_images

pytest_plugins = ["browser"]

SCRIPT, CHINESE = "<script>alert(1)</script>", "红细胞"
QUOTED = 'a" onload="alert(2)" b=\'.jpg'


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """The page of a faulty dataset with names that look like markup."""
    with chdir(tmp_path_factory.mktemp("checked")), pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
        write_faulty_dataset()
        assert main(["check", "set", "--out", "out"]) == 1
        return Path("out/check.html").absolute()


def write_faulty_dataset():
    annotations = draw_synthetic_images(Path("set/train"), [SCRIPT, CHINESE, "w" * 300], 6)
    first, second, third, *_ = annotations.images
    Path("set/train", first.name).rename(Path("set/train", QUOTED))
    first.name = QUOTED
    first.instances += [Instance(CHINESE, (10 * n, 5, 40, 40)) for n in range(5)]
    second.instances.append(Instance(CHINESE, (80, 60, 0, 0)))
    Path("set/train", third.name).unlink()
    write_coco(annotations, Path("set/train.json"))


def written(report):
    Path("page.html").write_text(page_of(report), encoding="utf-8")
    return "page.html"


def in_pixels(box, frame, width):
    """A rectangle on the screen, in pixels of an image of this width."""
    sides = box["x"] - frame["x"], box["y"] - frame["y"], box["width"], box["height"]
    return pytest.approx([side * width / frame["width"] for side in sides], abs=1)


def is_inside(inner, outer):
    axes = ("left", "right"), ("top", "bottom")
    return all(outer[start] <= inner[start] <= inner[end] <= outer[end] for start, end in axes)


def test_names_stay_text_and_the_page_needs_nothing_else(browser, checked):
    browser.open(checked)
    assert {SCRIPT, CHINESE} <= set(browser.texts(".classes bdi"))
    assert {SCRIPT, CHINESE} <= set(browser.texts(".label"))
    assert QUOTED in browser.texts("figcaption bdi")
    assert QUOTED in browser.each("img", "element.alt")
    assert browser.texts("script, [onload]") == []
    requests = [url for url in browser.requests() if not url.startswith("data:")]
    assert requests == [Path(checked).resolve().as_uri()]
    assert browser.complaints() == []
    assert set(browser.each("img", "element.naturalWidth")) == {320}
    [policy] = browser.each("meta[http-equiv=Content-Security-Policy]", "element.content")
    assert policy.startswith("default-src 'none'")


def test_it_tells_the_verdict_the_findings_and_what_training_drops(browser, checked):
    browser.open(checked)
    assert browser.texts(".verdict b") == ["Fail"]
    assert browser.texts(".headline") == ["Mend this before you train."]
    assert browser.texts(".finding .code")[:2] == ["missing-data", "empty-box"]
    assert "Not found." in browser.texts(".finding")[0]
    assert browser.texts(".message")[1].startswith("Boxes under a pixel wide or high: 1.\nannot")
    assert browser.texts(".counts dd") == ["6", "0", "24", "6", "23"]
    assert browser.texts(".counts td") == ["Boxes under a pixel wide or high", "1"]


def test_bars_are_proportional_and_share_their_colour_with_the_boxes(browser, checked):
    browser.open(checked)
    assert browser.texts(".classes .bars span") == ["12", "6", "6"]
    for chart in (".classes", ".sizes"):
        counts = np.array(browser.texts(f"{chart} .bars span"), int)
        widths = np.array([bar["width"] for bar in browser.rectangles(f"{chart} .bars i")])
        assert widths.max() > 100
        assert widths == pytest.approx(counts / counts.max() * widths.max(), abs=0.5)
    style = "getComputedStyle(element)"
    bars = browser.each(".classes i", f"{style}.backgroundColor")
    assert len(set(bars)) == 3
    boxes = browser.each(f".samples .box[title={CHINESE}]", f"{style}.outlineColor")
    assert set(boxes) == {bars[0]}


def test_it_fits_a_phone_in_light_and_dark(browser, checked):
    backgrounds = set()
    for scheme in ("light", "dark"):
        browser.open(checked, width=340, scheme=scheme)
        assert browser.evaluate("document.documentElement.scrollWidth") <= 340
        backgrounds.add(browser.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_a_box_and_its_outline_land_by_the_real_size(browser):
    instance = Instance.outlined("cat", [[20, 100, 140, 100, 80, 250]])
    image = saved("tall.jpg", Image.new("RGB", (200, 300)), [instance])
    image.width, image.height = 400, 400
    browser.open(written(report_of([image])))
    frame, outline, box = browser.rectangles("img, path, .box")
    assert in_pixels(frame, frame, 200) == [0, 0, 200, 300]
    assert in_pixels(box, frame, 200) == [20, 100, 120, 150]
    assert in_pixels(outline, frame, 200) == [20, 100, 120, 150]


def test_a_faulty_box_is_in_sight_wherever_it_is(browser):
    boxes = [
        (0, 0, 0, 0),
        (90, 80, -50, -40),
        (-70, 130, 30, 30),
        (1e30, 9, 5, 5),
        (5, 5, math.inf, 9),
    ]
    instances = [Instance("cat", box) for box in boxes]
    image = saved("one.png", Image.new("RGB", (160, 120)), instances)
    report = report_of([image])
    blame(report, image, instances)
    browser.open(written(report))
    tiles, frames, marks, labels = (
        browser.rectangles(f".finding {part}") for part in (".tile", "img", ".faulty", ".label")
    )
    for tile, mark, label in zip(tiles, marks, labels, strict=True):
        assert is_inside(mark, tile)
        assert is_inside(label, tile)
    assert in_pixels(marks[1], frames[1], 160) == [40, 40, 50, 40]
    assert in_pixels(marks[2], frames[2], 160) == [-70, 130, 30, 30]
    assert marks[3]["x"] > frames[3]["right"]
    rings = browser.each(".faulty", "getComputedStyle(element, '::before').width")
    assert float(rings[0].removesuffix("px")) > 10


def test_absurd_instances_and_names_break_nothing(browser):
    masks = [
        "text",
        [1, 2],
        [[]],
        [[1, None]],
        [[1, 2, 3, 4, 5, 6, 7]],
        [[math.nan] * 6],
        [[10**400] * 6],
    ]
    masks += [{"size": [9, 9], "counts": "?"}, msgspec.Raw(b"[[1e999]]"), [[0, 0, 1e300, 5, 5, 5]]]
    instances = [Instance("caf\udce9", (1, 2, 30, 40), mask) for mask in masks]
    instances += [Instance("cat", (n, 0, -n, n)) for n in (math.nan, math.inf, 1e308)]
    images = [ImageRecord("\udcff.jpg", side, side, instances) for side in (90, 0, 10**9)]
    with np.errstate(all="ignore"):
        report = report_of(images)
    for instance in instances:
        blame(report, images[0], [instance])
    browser.open(written(report))
    assert browser.complaints() == []
    assert r"\udcff.jpg" in browser.texts("figcaption bdi")
    assert not re.search(r"(nan|inf)%", Path("page.html").read_text(encoding="utf-8"))


def test_a_frame_stands_for_an_image_that_must_not_be_decoded(browser):
    box = [Instance("cat", (10, 20, 30, 40))]
    images = [saved(f"{n}.jpg", Image.new("RGB", (100, 80)), box) for n in range(4)]
    report = report_of(images)
    report.facts |= {
        "0.jpg": ImageFacts(fault="too-large"),
        "1.jpg": ImageFacts(fault="unreadable"),
    }
    del report.facts["2.jpg"]
    Path("3.jpg").unlink()
    browser.open(written(report))
    assert browser.texts("img") == []
    frames, boxes = browser.rectangles(".absent"), browser.rectangles(".box")
    assert [in_pixels(*pair, 100) for pair in zip(boxes, frames, strict=True)] == [
        [10, 20, 30, 40]
    ] * 4


def test_every_fault_is_listed_up_to_a_bound(browser):
    image = ImageRecord("a.jpg", 90, 90, [Instance("cat", (0, 0, 9, 9))])
    report = report_of([image])
    for count in (3, 12, 900):
        examples = [Example(f"box {n}", image) for n in range(1, count + 1)]
        report.problems += FAULT.findings("train.json", examples)
    browser.open(written(report), 360)
    assert browser.texts(".faults summary") == ["And 7 more", "And 895 more"]
    browser.click(".faults summary")
    listed = browser.texts(".finding:nth-of-type(2) :is(samp, li)")
    assert listed == [f"box {n}" for n in range(1, 13)]
    assert len(browser.texts(".finding:nth-of-type(3) li")) == 500
    assert browser.each(".faults p", "element.textContent") == ["check.json lists all 900."]
    assert not browser.is_wider_than_window()


def test_a_crowd_is_marked(browser):
    instances = [Instance("cat", (0, 0, 80, 40), crowd=True), Instance("cat", (5, 60, 9, 9))]
    browser.open(written(report_of([ImageRecord("a.jpg", 90, 90, instances)])))
    assert browser.texts(".crowd .label") == ["cat (crowd)"]
    assert len(browser.texts(".box:not(.crowd)")) == 1
