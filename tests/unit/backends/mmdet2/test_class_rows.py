"""Each kind of head keeps what it knows of a class when the classes change."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmcv.parallel import collate
from reordered_classes import compare
from tiny_config import tiny_config

from odet import load_config
from odet.backends.mmdet2.datasets import build_training_split
from odet.backends.mmdet2.model import OnDevice, build_model
from odet.config.classes import set_class_count
from odet.config.sections import Section
from odet.engine.class_rows import ClassAxis, carry_rows, class_axes, match_classes

ASSIGNER = dict(type="MaxIoUAssigner", pos_iou_thr=0.3, neg_iou_thr=0.3)
SAMPLING = dict(assigner=ASSIGNER, allowed_border=-1, pos_weight=-1)
ANCHORS = dict(type="AnchorGenerator", scales=[2, 4], ratios=[0.5, 1], strides=[8])
ATTENTION = dict(type="MultiheadAttention", embed_dims=8, num_heads=1)
FEED_FORWARD = dict(type="FFN", embed_dims=8, feedforward_channels=8)
DETR_COSTS = dict(
    cls_cost=dict(type="ClassificationCost", weight=1),
    reg_cost=dict(type="BBoxL1Cost", weight=5),
    iou_cost=dict(type="IoUCost", weight=2),
)


def transformer(kind, layer, *order):
    layers = dict(type=layer, attn_cfgs=ATTENTION, ffn_cfgs=FEED_FORWARD, operation_order=order)
    return dict(type=kind, num_layers=1, transformerlayers=layers)


DENSE_HEADS = {
    "sigmoid for each anchor": (
        dict(type="RetinaHead", in_channels=8, feat_channels=8, anchor_generator=ANCHORS),
        SAMPLING,
    ),
    "softmax for each anchor": (
        dict(type="SSDHead", in_channels=[8], anchor_generator=ANCHORS),
        SAMPLING | dict(neg_pos_ratio=3, smoothl1_beta=1),
    ),
    "box, objectness and classes": (
        dict(
            type="YOLOV3Head",
            in_channels=[8],
            out_channels=[8],
            featmap_strides=[8],
            anchor_generator=dict(
                type="YOLOAnchorGenerator", base_sizes=[[(12, 12), (24, 24)]], strides=[8]
            ),
        ),
        dict(assigner=ASSIGNER | dict(type="GridAssigner")),
    ),
    "queries": (
        dict(
            type="DETRHead",
            in_channels=8,
            num_query=8,
            loss_cls=dict(type="CrossEntropyLoss", class_weight=1.0, loss_weight=1.0),
            positional_encoding=dict(type="SinePositionalEncoding", num_feats=4),
            transformer=dict(
                type="Transformer",
                encoder=transformer("DetrTransformerEncoder", "BaseTransformerLayer", "self_attn"),
                decoder=transformer("DetrTransformerDecoder", "BaseTransformerLayer", "cross_attn")
                | dict(return_intermediate=True),
            ),
        ),
        dict(assigner=dict(type="HungarianAssigner", **DETR_COSTS)),
    ),
}
WITH_MASKS = "softmax, boxes and masks for each region"


def config_with(head):
    if head == WITH_MASKS:
        return load_config("learner.py")
    settings, training = DENSE_HEADS[head]
    cfg = tiny_config()
    cfg.model = dict(
        type="DETR" if head == "queries" else "SingleStageDetector",
        backbone=cfg.model.backbone | dict(out_indices=[1]),
        bbox_head=settings | dict(num_classes=3),
        train_cfg=training,
    )
    return cfg


@pytest.mark.parametrize("head", [*DENSE_HEADS, WITH_MASKS])
def test_reordering_keeps_the_loss_and_adding_a_class_loses_nothing(head):
    torch.manual_seed(0)
    cfg = config_with(head)
    model, data = build_model(cfg, for_training=True), build_training_split(cfg)
    batch = collate([data[0], data[1]], 2)
    assert compare(cfg, OnDevice(model, torch.device("cpu")), batch) == "same"

    old, axes = model.state_dict(), class_axes(model, cfg, 3)
    set_class_count(Section.of(cfg), 4)
    larger = build_model(cfg, for_training=True)
    there = carry_rows(
        larger.state_dict(), old, class_axes(larger, cfg, 4), {0: 2, 2: 0, 3: 1}, (3, 4)
    )
    blank = {name: torch.zeros_like(old[name]) for name in axes}
    back = carry_rows(blank, there, axes, {0: 2, 1: 3, 2: 0}, (4, 3))
    assert back.keys() == {
        name for name in old if old[name].shape != larger.state_dict()[name].shape
    }
    assert all(torch.equal(back[name], old[name]) for name in back)


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        (ClassAxis(0, 1, 1, 0, 1), [1, -1, 0, 2]),
        (ClassAxis(0, 2, 1, 1, 0), [0, 2, -1, 1, 3, 5, -1, 4]),
        (ClassAxis(0, 1, 2, 0, 0), [2, 3, -1, -1, 0, 1]),
    ],
)
def test_rows_of_no_class_keep_their_place_and_a_new_class_stays_fresh(axis, expected):
    fresh, stored = {"w": torch.full([axis.length(3)], -1)}, {"w": torch.arange(axis.length(2))}
    assert carry_rows(fresh, stored, {"w": [axis]}, {0: 1, 2: 0}, (2, 3))["w"].tolist() == expected
    assert carry_rows(fresh, stored, {"w": [axis]}, {0: 1, 2: 0}, (5, 3)) == {}


def test_an_exact_name_wins_over_one_that_is_only_alike():
    old = ["Cat", "cat", "traffic light", "owl"]
    assert match_classes(old, ["Traffic_Light", "CAT", "Cat", "owls"]) == {0: 2, 1: 1, 2: 0}


@given(*[st.lists(st.sampled_from(["a", "A", "b", "c"]), max_size=6)] * 2)
def test_a_class_is_matched_at_most_once(old, new):
    matches = match_classes(old, new)
    assert len(set(matches.values())) == len(matches)
    assert all(old[was].lower() == new[label].lower() for label, was in matches.items())
    assert match_classes(old, old) == {label: label for label in range(len(old))}
