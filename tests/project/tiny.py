"""A Faster R-CNN that takes a step in a few milliseconds, on the data that conftest draws."""

_base_ = "mmdet::faster_rcnn/faster_rcnn_r50_fpn_1x_coco.py"

custom_imports = dict(imports=["user_code"])
classes = ("cat", "dog", "owl")

model = dict(
    backbone=dict(depth=18, base_channels=4, frozen_stages=-1, norm_eval=False, init_cfg=None),
    neck=dict(in_channels=[4, 8, 16, 32], out_channels=8),
    rpn_head=dict(in_channels=8, feat_channels=8),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=8),
        bbox_head=dict(in_channels=8, fc_out_channels=8, num_classes=3),
    ),
    train_cfg=dict(rpn_proposal=dict(nms_pre=50, max_per_img=20), rcnn=dict(sampler=dict(num=8))),
    test_cfg=dict(rpn=dict(nms_pre=50, max_per_img=10)),
)

finish = [
    dict(type="Normalize", mean=[128] * 3, std=[64] * 3),
    dict(type="Pad", size_divisor=32),
    dict(type="DefaultFormatBundle"),
]
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations", with_bbox=True),
    dict(type="Resize", img_scale=(96, 64), ratio_range=(0.8, 1.2)),
    dict(type="RandomFlip", flip_ratio=0.5),
    *finish,
    dict(type="Collect", keys=["img", "gt_bboxes", "gt_labels"]),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(
        type="MultiScaleFlipAug",
        img_scale=(96, 64),
        transforms=[
            dict(type="Resize"),
            dict(type="RandomFlip"),
            *finish,
            dict(type="Collect", keys=["img"]),
        ],
    ),
]


def split(name, pipeline):
    return dict(
        classes=classes, ann_file=f"data/{name}.json", img_prefix=f"data/{name}", pipeline=pipeline
    )


data = dict(
    workers_per_gpu=0,
    train=split("train", train_pipeline),
    val=split("val", test_pipeline),
    test=split("val", test_pipeline),
)
optimizer = dict(lr=0.01)
lr_config = dict(warmup_iters=4, step=[2])
runner = dict(max_epochs=3)
log_config = dict(interval=2)
seed = 7
