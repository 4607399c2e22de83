"""Test a trained model, and predict with it."""

import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CLASSES, read_json
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import odet
from odet.engine.inference import Predictor


@pytest.fixture
def run(learnt, tmp_path):
    return shutil.copytree(learnt, tmp_path / "moved", symlinks=True)


def test_predictions_have_the_metrics_that_test_prints(cli, run):
    output = cli("test", run, "--eval", "bbox", "segm", "--work-dir", "tested").output
    assert read_json(run / "train_result.json")["models"]["best"]["weights"] in output
    saved = read_json(next(Path("tested").glob("eval_*.json")))
    assert (list(saved), saved["version"]) == (["version", "config", "metric"], 1)
    assert output.splitlines()[-1] in next(Path("tested").glob("eval_*.log")).read_text()

    outcome = cli("predict", run, "--threshold", 0, "data/val", "--ids-from", "data/val.json")
    assert outcome.status == 0, outcome.output
    found = read_json(run / "predict/predictions.json")["annotations"]
    for kind, other in (("bbox", "segmentation"), ("segm", "bbox")):
        truth = COCO("data/val.json")
        of_kind = [{key: value for key, value in one.items() if key != other} for one in found]
        evaluation = COCOeval(truth, truth.loadRes(of_kind), kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        assert evaluation.stats[0] > 0
        assert f"{kind}_mAP {evaluation.stats[0]:.4f}" in output
        assert saved["metric"][f"{kind}_mAP"] == pytest.approx(evaluation.stats[0], abs=1e-4)
    assert len(list((run / "predict/drawn").iterdir())) == 5


def test_predict_keeps_its_released_names_and_keys(learnt):
    done = odet.predict(learnt, pictures="data/val", out="out", draw=False)
    assert done.pictures == done.images == 5
    content = read_json(done.file)
    assert content.keys() == {"info", "categories", "images", "annotations"}
    assert content["info"]["odet"].keys() == {"version", "weights", "threshold"}
    assert content["categories"][0] == {"id": 1, "name": "cat"}
    assert content["images"][0].keys() == {"id", "file_name", "width", "height"}
    assert content["annotations"][0].keys() == {
        *("id", "image_id", "category_id", "bbox", "score", "area", "iscrowd", "segmentation")
    }


def test_the_runs_threshold_is_the_default_and_a_bad_image_stops_nothing(cli, run):
    Path("data/val/broken.jpg").write_bytes(b"no image")
    done = odet.predict(run, images="data/val", draw=False)
    best = read_json(run / "train_result.json")["models"]["best"]
    scores = [one["score"] for one in read_json(done.file)["annotations"]]
    assert min(scores) >= done.threshold == best["threshold"]
    assert (done.images, done.unreadable) == (5, [Path("data/val/broken.jpg")])
    # With no readable image, the earlier file must stay: it is compared below.
    refused = cli("predict", run, "data/val/broken.jpg")
    assert (refused.status, "Nothing was written" in refused.output) == (1, True)
    outcome = cli("predict", run / "learner.py", run / best["weights"], "data/val", "--out", "out")
    assert (outcome.status, "broken.jpg" in outcome.output) == (1, True)
    assert read_json("out/predictions.json") == read_json(done.file) | {
        "info": read_json("out/predictions.json")["info"]
    }


def test_grey_transparent_and_rotated_images_get_the_same_boxes(run):
    grey = Image.open(next(Path("data/val").iterdir())).convert("L")
    Path("kinds/deep").mkdir(parents=True)
    exif = Image.Exif()
    exif[0x0112] = 6
    grey.convert("RGB").save("kinds/plain.png")
    grey.save("kinds/grey.png")
    grey.convert("RGBA").save("kinds/deep/ALPHA.PNG")
    grey.transpose(Image.Transpose.ROTATE_90).save("kinds/turned.png", exif=exif)
    found = read_json(odet.predict(run, "kinds", threshold=0).file)
    boxes = [
        [one["bbox"] for one in found["annotations"] if one["image_id"] == image["id"]]
        for image in found["images"]
    ]
    assert {(image["width"], image["height"]) for image in found["images"]} == {grey.size}
    assert boxes[0]
    assert all(np.allclose(other, boxes[0], atol=1e-2) for other in boxes)
    assert Image.open(run / "predict/drawn/turned.png.jpg").size == grey.size
    assert (run / "predict/drawn/deep/ALPHA.PNG.jpg").is_file()


def test_nothing_is_kept_of_an_image_that_is_done(learnt, monkeypatch):
    references, kept, detect = [], [], Predictor.detect

    def watched_detect(predictor, batch):
        kept.append(sum(any(ref() is not None for ref in of_image) for of_image in references))
        [found] = detect(predictor, batch)
        arrays = batch[0].pixels, found.boxes, found.masks[0]
        references.append(list(map(weakref.ref, arrays)))
        return [found]

    monkeypatch.setattr(Predictor, "detect", watched_detect)
    odet.predict(learnt, "data/train", out="out", threshold=0, batch_size=1)
    assert len(kept) == 10
    assert max(kept) <= 2  # Loop variables hold the last image until the next replaces it.


def test_another_working_directory_and_a_folder_of_stock_mmdetection_work(cli, run, monkeypatch):
    best = read_json(run / "train_result.json")["models"]["best"]
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert f"{best['score']:.4f}" in cli("test", run).output
    monkeypatch.chdir("..")
    (run / "train_result.json").unlink()
    weights = torch.load(run / best["weights"])["state_dict"]
    torch.save({"state_dict": weights, "meta": {"CLASSES": CLASSES}}, run / best["weights"])
    assert f"{best['score']:.4f}" in cli("test", run).output
    assert (
        "0.3, since no run recorded" in cli("predict", run, "data/val", "-w", "latest.pth").output
    )
    assert cli("test", run / "learner.py", "--device", "cpu", run / "latest.pth").status == 0
