"""`odet report`, in a real browser."""

import json
import math
import re
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import written_runs
from check_pages import page_of, report_of
from helpers import CLASSES, read_json
from stock_logs import evaluated, evaluated3, trained, trained3, write_log, write_scalars
from written_runs import write_run

from odet.data.annotations import ImageRecord, Instance
from odet.rehearsal.augmented import AugmentedSample
from odet.rehearsal.page import report_page
from odet.rehearsal.report import Report
from odet.reporting.drawing import Painter
from odet.reporting.run_page import write_report

pytest_plugins = ["browser"]

MARKUP = "<img src=x onerror=alert(1)>"
BASELINE, MOSAIC = "faster_rcnn_r50_fpn_baseline_1x", "faster_rcnn_r50_fpn_mosaic_long_schedule"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The baseline misses half of 30 classes, which outnumbers its real confusions by far."""
    faults = {label: [label, label, None, None] for label in range(10, 40)}
    faults |= {60: [60, 61, 61, 61], 70: [70, 70, 70, 71], 78: [None] * 4}
    odd_losses = {3000: 1e6, 3020: math.nan, 3040: math.inf, 4500: math.nan}
    config = "model = dict(roi_head=dict(bbox_head=dict(loss_bbox=dict(type='{}'))))".format
    with chdir(tmp_path_factory.mktemp("runs")):
        metrics = [0.1, 0.3, 0.36, 0.33, 0.3]
        baseline = write_run(BASELINE, metrics, faults, odd_losses=odd_losses, config=config("L1"))
        mosaic = write_run(
            MOSAIC, [0.1, 0.2, 0.3, 0.4, 0.35], {5: [5, 5, None, None]}, config=config("GIoU")
        )
    write_report([baseline])
    write_report([baseline, mosaic], mosaic / "both.html")
    return baseline, mosaic


@pytest.fixture
def baseline(browser, runs):
    """The browser, with that run's page open."""
    browser.open(runs[0] / "report.html", 1280)
    return browser


def test_the_analysis_keeps_its_released_keys(learnt):
    analysis = read_json(learnt / "analysis.json")
    assert analysis.keys() == {
        *("version", "epoch", "iter", "threshold", "pictures", "classes", "confusions", "worst")
    }
    assert analysis["classes"][0].keys() == {
        *("name", "boxes", "ap50", "precision", "recall", "precisions")
    }
    assert analysis["worst"][0].keys() == {
        *("name", "size", "thumbnail", "truth", "found", "mistakes", "scores", "crowds")
    }
    assert {len(row) for image in analysis["worst"] for row in image["found"]} == {6}


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (380, "dark")])
def test_a_run_writes_a_page_that_stands_alone(browser, learnt, width, scheme):
    browser.open(learnt / "report.html", width, scheme)
    analysis = read_json(learnt / "analysis.json")
    assert {"Loss", "Learning rate", "bbox_mAP", "Precision"} <= {*browser.texts(".plot h3")}
    assert sorted(browser.texts(".classes .key")) == sorted(CLASSES)
    counts = [int(text or 0) for text in browser.texts(".matrix td")]
    assert sum(counts) == sum(count for *_, count in analysis["confusions"]) >= 15
    assert browser.each(".pair img", "element.naturalWidth") == [320] * 2 * len(analysis["worst"])
    assert "on 5 validation images" in browser.texts(".analysis p")[0]
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
    assert [url for url in browser.requests() if not url.startswith(("data:", "file:"))] == []
    assert browser.complaints() == []


def test_several_runs_are_overlaid_and_users_text_stays_text(browser, cli, learnt):
    shutil.copytree(learnt, "ours", symlinks=True)
    for file in (Path("ours/analysis.json"), next(Path("ours").glob("*.log.json"))):
        file.write_text(file.read_text().replace("cat", MARKUP))
    config = "optimizer = dict(type='SGD', lr=open('ran', 'w'))"
    write_log(f"{MARKUP}/1.log.json", config, trained(1, 5, float("nan")), evaluated(1, 0.25))
    assert cli("report", "ours", "--out", "both.html", MARKUP).status == 0
    browser.open("both.html")
    assert sorted(browser.texts("#runs .key")) == [MARKUP, "ours"]
    assert browser.each(
        "#validation .card > .charts > :first-child path", "element.textContent"
    ) == [
        "ours",
        MARKUP,
    ]
    rows = [row.split() for row in browser.texts("#differences tr")]
    assert ["optimizer.type", "'Adam'", "'SGD'"] in rows
    assert MARKUP in browser.texts(".classes .key")
    assert (browser.complaints(), Path("ran").exists()) == ([], False)


def test_a_job_leaves_its_page_and_export_on_the_bucket_and_a_live_run_has_one(cli, job, bucket):
    Path("r.yaml").write_text("model: tiny.py\nepoch_num: 1\nexport: weights")
    job("r.yaml")
    folder = bucket / "work_dirs/r"
    result = read_json(folder / "train_result.json")
    assert (folder / result["models"]["last_1"]["export"]).is_file()
    assert ">finished" in (folder / "report.html").read_text()
    (folder / "train_result.json").write_text(json.dumps(result | {"state": "running"}))
    assert cli("report", folder).status == 0
    assert ">running" in (folder / "report.html").read_text()


def test_it_opens_with_the_best_epoch_and_the_weakest_class(baseline):
    assert baseline.texts("#best dd") == ["0.360 at epoch 3\nThe last, at epoch 5, is 0.300."]
    assert baseline.texts("#weakest dd") == [f"{written_runs.CLASSES[78]}\nAP50 0.000, on 4 boxes."]
    assert baseline.rectangles("#answers")[0]["bottom"] < 500
    assert baseline.each("circle.best", "element.getAttribute('cx')") == ["60.00%"]
    aps = [float(row[1]) for row in baseline.rows(".classes")]
    assert (len(aps), aps) == (79, sorted(aps))
    assert baseline.texts(".without-boxes") == ["Not evaluated, for lack of a box: unseen."]


def test_real_confusions_stand_out_among_80_classes(baseline):
    assert baseline.texts("#commonest b") == ["class 60 as class 61"]
    assert baseline.rows(".confusions") == [
        ["class 60", "class 61", "3", "75%"],
        ["class 70", "class 71", "1", "25%"],
    ]
    matrix = baseline.rows(".matrix")
    assert len(matrix) == 21
    assert [row[:5] for row in matrix[:3]] == [
        ["class 60", "1", "3", "", ""],
        ["class 61", "", "4", "", ""],
        ["class 70", "", "", "3", "1"],
    ]


def test_the_loss_shows_its_trend_and_where_it_is_not_finite(baseline):
    assert baseline.texts(".verdict.not-finite") == [
        "The loss was NaN or infinite at 3 of 250 logged steps, first at step 3,020, in epoch 4."
    ]
    loss = "#training .card > .charts > :first-child"
    assert baseline.each(f"{loss} rect", "element.getAttribute('x')") == ["60.40%", "90.00%"]
    assert "They reach 1e+06." in baseline.texts(f"{loss} figcaption")[0]
    logged, trend = (
        np.array(re.findall(r",([\d.]+)", path), float)[:130]  # Up to the spike.
        for path in baseline.each(f"{loss} path", "element.getAttribute('d')")
    )
    assert np.diff(trend).std() < np.diff(logged).std() / 4
    assert trend[-1] - trend[10] > 5  # Percent of the chart's height.


def test_the_worst_images_are_large_show_scores_and_crowds_and_can_be_enlarged(baseline):
    street = ".pair:has(.crowd)"
    assert min(image["width"] for image in baseline.rectangles(".pair img")) > 500
    assert set(baseline.each(".pair img", "element.naturalWidth")) == {960}
    assert baseline.texts(f"{street} .mistake .label") == ["class 2 0.93"]
    assert baseline.texts(f"{street} .crowd .label") == ["class 0 (crowd)"] * 2
    fills = baseline.each(f"{street} .box", "getComputedStyle(element).backgroundImage != 'none'")
    assert fills == baseline.each(f"{street} .box", "element.matches('.crowd')")

    found = f"{street} figure:last-child"
    [small], height = baseline.rectangles(f"{found} img"), baseline.rectangles("body")[0]["height"]
    baseline.click(f"{found} .zoom")
    [large], [crowd] = baseline.rectangles(f"{found} img"), baseline.rectangles(f"{found} .crowd")
    assert large["width"] > 2 * small["width"]
    assert 0 <= large["top"] < large["bottom"] <= 900
    assert (crowd["left"] - large["left"]) / large["width"] == pytest.approx(0.5, abs=0.01)
    assert baseline.each(f"{found} .box bdi", "element.checkVisibility()") == [True] * 4
    assert baseline.rectangles("body")[0]["height"] == height
    baseline.click(f"{found} .stage")
    assert baseline.rectangles(f"{found} img")[0]["width"] == small["width"]


def test_a_comparison_names_its_winner_and_the_difference_in_each_class(browser, runs):
    browser.open(runs[1] / "both.html")
    assert browser.texts("#winner p") == [
        f"{MOSAIC} is best.",
        f"Its bbox_mAP of 0.400 leads {BASELINE} by 0.040.",
    ]
    assert browser.texts("#runs p:last-child") == [
        "bbox_mAP 0.400 at epoch 4",
        "bbox_mAP 0.360 at epoch 3",
    ]
    rows = browser.rows("#by-class")
    assert rows[0] == [written_runs.CLASSES[78], "+1.000", "1.000", "0.000", "4"]
    assert ["class 5", "-0.495", "0.505", "1.000", "4"] in rows
    assert (len(rows), rows[-1][1]) == (79, "0.000")
    assert "and behind in 1." in browser.texts("#by-class p")[0]


@pytest.mark.parametrize(
    ("second", "config", "said"),
    [
        ({"bbox_mAP": 0.3001}, "", "b and a are tied."),
        ({"mAP": 0.9}, "", "no two have a metric in common"),
        ({"bbox_mAP": math.nan}, "", "no two have a metric in common"),
        ({"bbox_mAP": 0.5}, "data = dict(val=dict(ann_file='easy.json'))", "on different data"),
    ],
)
def test_a_comparison_claims_no_more_than_it_knows(browser, second, config, said):
    write_log("a/1.log.json", "data = dict(val=dict(ann_file='val.json'))", evaluated(1, 0.3))
    write_log("b/1.log.json", config, dict(mode="val", epoch=1, iter=9, **second))
    browser.open(write_report([Path("a"), Path("b")]))
    assert said in browser.texts("#winner.confirm")[0]


def test_runs_of_both_generations_are_compared_by_one_metric_and_one_set_of_keys(browser):
    old = (
        "data = dict(samples_per_gpu=2, val=dict(ann_file='data/val.json'))\n"
        "lr_config = dict(step=[8])\noptimizer = dict(type='SGD', lr=0.02)\n"
        "runner = dict(max_epochs=12)"
    )
    new = (
        "param_scheduler = [dict(end={})]\ntrain_dataloader = dict(batch_size=2)\n"
        "val_dataloader = dict(dataset=dict(data_root='data/', ann_file='val.json'))\n"
        "optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.01))\ntrain_cfg = dict(max_epochs=12)"
    ).format
    write_log("old/1.log.json", old, trained(1, 5, 2), evaluated(1, 0.3))
    by_class = {"coco/cat_precision": 0.9}
    write_scalars("new/1", new(8), trained3(1, 5, 1), by_class | evaluated3(1, 0.4))
    write_scalars("long/1", new(11), trained3(1, 5, 1), by_class | evaluated3(1, 0.2))
    browser.open(write_report([Path("new"), Path("long"), Path("old")]))

    assert browser.texts("#winner.queue p")[1:] == ["Its bbox_mAP of 0.400 leads old by 0.100."]
    assert browser.texts("#validation .card > .charts h3") == ["bbox_mAP"]
    assert len(browser.texts("#validation .card > .charts circle.best")) == 3
    rows = {key: values for key, *values in browser.rows("#differences")}
    assert list(rows.items())[-4:] == [
        ("optim_wrapper.optimizer.lr", ["0.01", "0.01", "0.02"]),
        ("param_scheduler.0.end", ["8", "11", "unset"]),
        ("param_scheduler", ["[dict(end=8)]", "[dict(end=11)]", "unset"]),
        ("lr_config", ["unset", "unset", "dict(step=[8])"]),
    ]
    assert not [key for key in rows if key.startswith(("train_", "runner", "data"))]


def test_names_can_be_read_at_360_pixels(browser, runs):
    for page in (runs[0] / "report.html", runs[1] / "both.html"):
        browser.open(page, 360)
        assert not browser.is_wider_than_window()
        assert browser.squeezed(".key, #differences code") == []
        assert min(image["width"] for image in browser.rectangles("[open] .pair img")) > 280
        assert browser.complaints() == []


def test_an_analysis_without_scores_and_crowds_still_opens(browser, runs):
    shutil.copytree(runs[0], "old")
    analysis = read_json("old/analysis.json")
    for image in analysis["worst"]:
        del image["scores"], image["crowds"]
    Path("old/analysis.json").write_text(json.dumps(analysis))
    browser.open(write_report([Path("old")]))
    assert browser.texts(".pair:last-child .mistake .label") == ["class 2"]


def test_a_class_has_one_colour_on_every_page_and_in_drawn_images(browser, runs):
    names, name = written_runs.CLASSES, "class 2"
    instances = [Instance(one, (0, 0, 9, 9)) for one in reversed(names)]
    check = page_of(report_of([ImageRecord("a.jpg", 90, 90, instances)]))
    pixels, box = np.zeros((90, 90, 3), np.uint8), np.array([[0.0, 0, 9, 9]])
    sample = AugmentedSample("a.jpg", "", pixels, box, [name], dataset_classes=names)
    Path("check.html").write_text(check, encoding="utf-8")
    Path("debug.html").write_text(report_page(Report(images=[sample]), "a"), encoding="utf-8")
    drawn = "rgb({}, {}, {})".format(*Painter(names).colours[names.index(name)])
    for page in ("check.html", "debug.html", runs[0] / "report.html", runs[1] / "both.html"):
        browser.open(page)
        colours = browser.each(f".box[title='{name}']", "getComputedStyle(element).outlineColor")
        assert set(colours) == {drawn}
