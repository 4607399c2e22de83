"""The page of a rehearsal, as a browser shows it."""

import math
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from helpers import read_json

from odet.config.sections import Change
from odet.data.problems import Example, FaultType
from odet.diagnostics.findings import Finding
from odet.rehearsal.augmented import AugmentedSample
from odet.rehearsal.page import report_page
from odet.rehearsal.report import STAGES, Report, show_report

pytest_plugins = ["browser"]

SCRIPT, QUOTED = "<script>alert(1)</script>", 'a" onload="alert(2)" b=\'红细胞.jpg'
EPOCH = 7330


def learning_rate_1x(step):
    decays = sum(step >= epoch * EPOCH for epoch in (8, 11))
    return 0.02 * min(0.001 + step / 500, 1) * 0.1**decays


def schedule_1x():
    steps = {*range(0, 501, 10), *(n * EPOCH - back for n in range(1, 13) for back in (0, 1))}
    return [(step, learning_rate_1x(step)) for step in sorted(steps - {12 * EPOCH})]


def sample(boxes, size=(1200, 800), masks=None, name="a.jpg", class_name="cat"):
    pixels = np.full((size[1], size[0], 3), (255, 0, 0), np.uint8)
    corners = np.array(boxes, np.float32).reshape(-1, 4)
    return AugmentedSample(name, "most boxes", pixels, corners, [class_name] * len(boxes), masks)


def written(name="tiny", **fields):
    Path("page.html").write_text(report_page(Report(**fields), name), encoding="utf-8")
    return "page.html"


@pytest.fixture
def full():
    long = "w" * 300
    return written(
        SCRIPT,
        findings=[
            Finding("mild", "note", long, "A note.", ""),
            Finding("grave/one-cause", "warning", QUOTED, f"{SCRIPT}\n{long}", SCRIPT),
        ],
        silenced=[Finding("accepted", "error", "data", "It is known.", "Leave it.")],
        changes=[Change(long, [SCRIPT, long], None), Change("workers", 2, 0)],
        untested=[SCRIPT],
        images=[sample([(10, 10, 500, 400)], name=QUOTED, class_name=SCRIPT)],
        learning_rates=schedule_1x(),
        steps_per_epoch=EPOCH,
    )


def in_pixels(inner, frame, width):
    left, right = (inner[side] - frame["left"] for side in ("left", "right"))
    top, bottom = (inner[side] - frame["top"] for side in ("top", "bottom"))
    return [side * width / frame["width"] for side in (left, top, right, bottom)]


def overlap(one, other):
    axes = ("left", "right"), ("top", "bottom")
    return all(one[start] < other[end] and other[start] < one[end] for start, end in axes)


def test_a_rehearsal_writes_it_and_names_it_last(browser, cli):
    outcome = cli("train", "tiny.py", "--debug", "--work-dir", "run")
    assert outcome.status == 0, outcome.output
    assert "run/debug/report.html" in outcome.output.splitlines()[-1]
    report = read_json("run/debug/report.json")
    browser.open("run/debug/report.html")
    assert browser.texts(".verdict b") == [report["verdict"].capitalize()]
    assert browser.texts(".stages b") == [stage["name"] for stage in report["stages"]]
    assert browser.texts("#changes td:first-child") == [c["key"] for c in report["changes"]]
    assert browser.texts("#untested li") == [line.replace("`", "") for line in report["untested"]]
    assert (report["advice"], browser.texts(".headline")) == ("queue", ["Queue the job."])
    assert outcome.output.splitlines()[-2].startswith("Queue the job.")
    assert len(outcome.output.splitlines()) < 15
    assert browser.complaints() == []


def test_it_is_written_even_if_the_config_cannot_be_read(browser, cli):
    Path("broken.py").write_text("model = dict(")
    outcome = cli("train", "broken.py", "--debug", "--work-dir", "run")
    assert "run/debug/report.html" in outcome.output.splitlines()[-1]
    browser.open("run/debug/report.html")
    assert browser.texts(".verdict b") == ["Fail"]
    assert browser.texts(".status") == ["failed"] + ["skipped"] * (len(STAGES) - 1)
    assert browser.texts(".remedy") == [read_json("run/debug/report.json")["findings"][0]["remedy"]]
    assert browser.texts(".headline") == ["Do not queue the job yet."]
    assert browser.texts("h2") == ["Findings", "Not tested"]


def test_users_text_stays_text_and_the_page_needs_nothing_else(browser, full):
    browser.open(full)
    for selector in ("h1", ".remedy", ".message", ".label", "#untested li", "#changes td + td"):
        assert SCRIPT in browser.texts(selector)[0]
    assert browser.texts("figcaption bdi") == [QUOTED]
    assert browser.texts("#changes tr:last-child td") == ["workers", "2", "0"]
    assert browser.texts("script, [onload]") == []
    requests = [url for url in browser.requests() if not url.startswith("data:")]
    assert requests == [Path(full).resolve().as_uri()]
    assert browser.complaints() == []


def test_the_worst_comes_first_with_its_cause_and_notes_and_the_silenced_are_folded(browser, full):
    browser.open(full)
    assert browser.texts(".verdict b") == ["Warn"]
    assert browser.texts(".verdict span")[0].startswith("1 warning, 1 note. 1 silenced.")
    assert browser.each(".finding", "element.checkVisibility()") == [True, False, False]
    browser.click("#notes summary")
    browser.click("#silenced summary")
    assert browser.texts(".finding .code") == ["grave", "mild", "accepted"]
    assert browser.texts(".finding .cause") == ["Cause: grave/one-cause"]


def test_one_empty_box_is_told_apart_from_a_wasted_run(browser, capsys):
    stray = FaultType("empty-box", "warning", "Empty boxes", "").findings("a", [Example("b")], 900)
    wasted = [Finding("long-warmup", "warning", "lr_config", "It is mostly warm-up.")]
    for findings, headline in (
        (stray, "Queue the job."),
        (stray + wasted, "Do not queue the job yet."),
    ):
        browser.open(written(findings=findings))
        assert browser.texts(".verdict .headline, .verdict b") == [headline, "Warn"]
        assert browser.texts(".finding .code")[0] == findings[-1].code
        show_report(Report(findings=findings[::-1]))
        *_, last_finding, ending = capsys.readouterr().out.split("\n\n")
        assert last_finding.startswith(f"warning [{findings[-1].code}]")
        assert ending.startswith(headline)
        assert f"1 warning ({findings[-1].code})" in ending


def test_backticks_become_code_and_what_they_enclose_stays_text(browser):
    finding = Finding(
        "odd", "error", "a", f"`{SCRIPT}` is odd.\nSee `a` and `b`.", "Run `odet check`."
    )
    browser.open(written(findings=[finding], untested=["images: `odet check` opens all"]))
    assert "`" not in browser.texts("body")[0]
    assert browser.texts("code") == [SCRIPT, "a", "b", "odet check", "odet check"]
    assert browser.texts("script") == []


def test_the_json_gains_only_the_silenced():
    silenced = [Finding("accepted", "error", "data", "It is known.", "")]
    content = Report(silenced=silenced, images=[sample([])], learning_rates=[(0, 0.1)]).to_dict()
    assert (content["version"], content["verdict"]) == (1, "pass")
    assert content["silenced"][0]["code"] == "accepted"
    assert content["silenced"][0]["cause"] == "accepted"
    assert not content.keys() & {"images", "pictures", "learning_rates", "steps_per_epoch"}


@pytest.mark.parametrize("width", [320, 360, 700, 1400])
def test_it_fits_the_window_and_its_axes_can_be_read(browser, full, width):
    browser.open(full, width)
    assert not browser.is_wider_than_window()
    labels, [card] = browser.rectangles(".plot text"), browser.rectangles("#learning-rate .card")
    assert min(label["height"] for label in labels) >= 12
    assert all(card["left"] < label["left"] < label["right"] < card["right"] for label in labels)
    assert not any(overlap(*pair) for pair in combinations(labels, 2))


def test_boxes_and_masks_lie_on_their_pixels(browser):
    masks = np.zeros((2, 800, 1200), bool)
    masks[0, 100:500, 300:900] = True
    masks[0, 200:400, 500:700] = False
    boxes = [(300, 100, 900, 500), (-200, 600, 100, 900)]
    browser.open(written(images=[sample(boxes, masks=masks)]))
    [frame] = browser.rectangles("img")
    for box, shown in zip(boxes, browser.rectangles(".box"), strict=True):
        assert in_pixels(shown, frame, 1200) == pytest.approx(box, abs=2)
    mask = browser.rectangles(".masks path")[0]
    assert in_pixels(mask, frame, 1200) == pytest.approx(boxes[0], abs=6)
    filled = "[33, 50].map(x => element.isPointInFill(new DOMPoint(x, 37)))"
    assert browser.each(".masks path", filled) == [[True, False], [False, False]]
    assert browser.texts(".reason") == ["Most boxes"]


def test_odd_samples_are_shown_and_explained(browser):
    boxes = [(math.nan, 0, 5, 5), (0, 0, math.inf, 5), (0, 0, 1e30, 5), (9, 9, 2, 2)]
    # Noise has a great many contours, of which the page must keep only a few.
    noise = np.random.default_rng(0).random((150, 100, 100)) < 0.5
    images = [
        sample(boxes),
        sample([], (5000, 1), np.zeros((0, 1, 5000), bool)),
        sample([], (0, 0)),
        sample([(0, 0, 9, 9)] * 150, (100, 100), noise),
    ]
    browser.open(page := written(images=images))
    odd, _, empty, crowded = browser.texts("figcaption")
    assert "not finite, and not drawn: 2." in odd
    assert "extends beyond the area shown" in odd
    assert "no pixels" in empty
    assert "100 of 150" in crowded
    assert Path(page).stat().st_size < 1_000_000
    assert browser.complaints() == []


def test_the_curve_meets_its_axes_and_shows_the_warm_up(browser, full):
    browser.open(full)

    def places(selector, axis):
        return dict(
            browser.each(selector, f"[element.textContent, element.{axis}.baseVal[0].value]")
        )

    def is_on_line(plot, x_label, y_label):
        plot = f".plot:nth-child({plot})"
        [area] = browser.rectangles(f"{plot} > svg")
        x = 100 * places(f"{plot} .x", "x")[x_label] / area["width"]
        y = 100 * places(f"{plot} .y", "y")[y_label] / area["height"]
        return browser.each(f"{plot} path", f"element.isPointInStroke(new DOMPoint({x}, {y}))")[0]

    assert browser.each(".unit", "element.textContent") == ["Epochs", "Steps"]
    assert list(places(".plot:first-child .x", "x")) == ["0", "2", "4", "6", "8", "10", "12"]
    assert browser.texts("#learning-rate dd") == ["2e-05", "0.02", "0.0002", "7,330"]
    assert is_on_line(1, "4", "0.02")
    assert is_on_line(1, "8", "0.01")
    assert not is_on_line(1, "10", "0.02")
    assert is_on_line(2, "600", "0.02")
    assert not is_on_line(2, "400", "0.02")


@pytest.mark.parametrize(
    ("values", "step", "plots"), [([0.1, math.nan, 0.1], 2, 1), ([math.nan], 1, 0)]
)
def test_a_learning_rate_that_is_not_finite_is_pointed_out(browser, values, step, plots):
    browser.open(written(learning_rates=list(enumerate(values))))
    note = f"The learning rate is not finite at step {step}. Such values are not drawn."
    assert browser.texts(".gap") == [note]
    assert len(browser.texts(".plot")) == plots
    assert browser.complaints() == []
