"""An RTMDet of MMDetection 3 that takes a step in a few milliseconds, on the same data."""

_base_ = "mmdet3::_base_/default_runtime.py"

metainfo = dict(classes=("cat", "dog", "owl"))
size = (96, 64)

model = dict(
    type="RTMDet",
    data_preprocessor=dict(type="DetDataPreprocessor", mean=[128] * 3, std=[64] * 3),
    backbone=dict(type="ResNet", depth=18, base_channels=4, norm_eval=False, out_indices=(1, 2, 3)),
    neck=dict(type="FPN", in_channels=[8, 16, 32], out_channels=16, num_outs=3),
    bbox_head=dict(
        type="RTMDetSepBNHead",
        num_classes=3,
        in_channels=16,
        feat_channels=16,
        stacked_convs=1,
        anchor_generator=dict(type="MlvlPointGenerator", offset=0, strides=[8, 16, 32]),
        bbox_coder=dict(type="DistancePointBBoxCoder"),
        loss_cls=dict(type="QualityFocalLoss", use_sigmoid=True),
        loss_bbox=dict(type="GIoULoss", loss_weight=2.0),
        with_objectness=False,
        exp_on_reg=True,
        norm_cfg=dict(type="SyncBN"),
    ),
    train_cfg=dict(
        assigner=dict(type="DynamicSoftLabelAssigner", topk=5), allowed_border=-1, pos_weight=-1
    ),
    test_cfg=dict(
        nms_pre=50,
        min_bbox_size=0,
        score_thr=0.05,
        nms=dict(type="nms", iou_threshold=0.6),
        max_per_img=20,
    ),
)

train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations", with_bbox=True),
    dict(type="Resize", scale=size, keep_ratio=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="Pad", size=size),
    dict(type="PackDetInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", scale=size, keep_ratio=True),
    dict(type="Pad", size=size),
    dict(type="LoadAnnotations", with_bbox=True),
    dict(type="PackDetInputs"),
]


def split(name, pipeline, metainfo, **more):
    files = dict(data_root="data", ann_file=f"{name}.json", data_prefix=dict(img=f"{name}/"))
    return dict(type="CocoDataset", metainfo=metainfo, pipeline=pipeline, **files, **more)


train_dataloader = dict(
    batch_size=2,
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=split("train", train_pipeline, metainfo),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=split("val", test_pipeline, metainfo, test_mode=True),
)
test_dataloader = val_dataloader
val_evaluator = dict(type="CocoMetric", ann_file="data/val.json", metric="bbox")
test_evaluator = val_evaluator

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=3, val_interval=1)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
optim_wrapper = dict(type="OptimWrapper", optimizer=dict(type="AdamW", lr=0.004))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, by_epoch=False, end=4),
    dict(type="MultiStepLR", milestones=[2], end=3),
]
default_hooks = dict(logger=dict(interval=2))
randomness = dict(seed=7)
