"""The patched evaluation gives the figures of pycocotools, and survives today's NumPy."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import CLASSES, read_json
from hypothesis import given, settings
from hypothesis import strategies as st
from mmdet.core import eval_recalls
from mmdet.datasets import CocoDataset, api_wrappers, coco
from pycocotools import mask

from odet.backends.mmdet2.patches import evaluation
from odet.engine.hooks import keeping_class_metrics


def awkward_data(draws):
    """With crowds, ids that are text, huge or 0, and classes out of their ids' order."""
    document = read_json("data/train.json")
    images = draws.choice([lambda n: f"p{n}", lambda n: 2**40 - n, lambda n: n - 1])
    for record in document["annotations"]:
        record.update(image_id=images(record["image_id"]), iscrowd=int(draws.random() < 0.2))
        record["category_id"] = 3 - record["category_id"]
    for image in document["images"]:
        image["id"] = images(image["id"])
    for category in document["categories"]:
        category["id"] = 3 - category["id"]
    Path("awkward.json").write_text(json.dumps(document))
    return CocoDataset("awkward.json", [], CLASSES, img_prefix="data/train", test_mode=True)


def guesses(dataset, draws, with_masks):
    """Near the truth, with scores that tie."""
    results = []
    for index, info in enumerate(dataset.data_infos):
        truth, boxes, masks = dataset.get_ann_info(index), [], []
        for label in range(len(CLASSES)):
            near = truth["bboxes"][truth["labels"] == label].repeat(draws.integers(4), axis=0)
            near += draws.normal(0, 3, near.shape)
            boxes.append(np.float32(np.column_stack([near, draws.integers(4, size=len(near)) / 4])))
            sides = np.float64(np.hstack([near[:, :2], abs(near[:, 2:] - near[:, :2])]))
            masks.append(
                mask.frPyObjects(sides, info["height"], info["width"]) if len(near) else []
            )
        results.append((boxes, masks) if with_masks else boxes)
    return results


@pytest.mark.parametrize("metric", ["bbox", "segm", "proposal"])
@pytest.mark.parametrize("options", [{}, {"iou_thrs": [0.5, 0.6]}, {"proposal_nums": (100, 1, 2)}])
@settings(max_examples=3)
@given(seed=st.integers(0, 999))
def test_the_figures_are_pycocotools(seed, metric, options):
    dataset = awkward_data(draws := np.random.default_rng(seed))
    results = guesses(dataset, draws, with_masks=metric == "segm")
    with keeping_class_metrics() as our_classes:
        ours = dataset.evaluate(results, metric, "silent", **options)
    with pytest.MonkeyPatch.context() as patch, keeping_class_metrics() as their_classes:
        patch.setattr(coco, "COCOeval", api_wrappers.COCOeval)
        theirs = evaluation._stock_evaluate(dataset, results, metric, "silent", **options)
    assert ours == theirs != {}
    assert our_classes == their_classes


def test_boxes_pass_through_json_only_for_those_who_want_it(monkeypatch):
    class Shifted(CocoDataset):
        def xyxy2xywh(self, bbox):
            return super().xyxy2xywh(bbox + 500)

    dataset = awkward_data(draws := np.random.default_rng(0))
    results, written = guesses(dataset, draws, with_masks=False), []
    assert dataset.evaluate(results, jsonfile_prefix="kept")["bbox_mAP"] > 0
    assert read_json("kept.bbox.json")
    with monkeypatch.context() as patch:
        patch.setattr("mmcv.dump", lambda *given: written.append(given))
        assert dataset.evaluate(results)["bbox_mAP"] > 0
        assert dataset.evaluate([[np.zeros((0, 5))] * 3] * len(dataset)) == {}
    assert not written
    dataset.__class__ = Shifted
    assert dataset.evaluate(results)["bbox_mAP"] == 0


def test_recall_takes_images_with_different_numbers_of_boxes():
    box = [0, 0, 9, 9]
    truth, proposals = [np.array([box]), np.array([box, box])], [np.array([box])] * 2
    assert eval_recalls(truth, proposals, [1], [0.5]).tolist() == [[pytest.approx(2 / 3)]]


def test_iou_thresholds_may_be_a_list():
    dataset = awkward_data(draws := np.random.default_rng(0))
    metrics = dataset.evaluate(guesses(dataset, draws, with_masks=False), iou_thrs=[0.5])
    assert metrics["bbox_mAP"] > 0
    assert metrics["bbox_mAP_75"] == -1
