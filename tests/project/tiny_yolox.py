"""A tiny YOLOX with EMA, changing input sizes, and its mode switch before the second epoch."""

_base_ = "mmdet::yolox/yolox_s_8x8_300e_coco.py"

custom_imports = dict(imports=["user_code"])
classes = ("cat", "dog", "owl")
size = (64, 64)

model = dict(
    input_size=size,
    random_size_range=(2, 4),
    random_size_interval=2,
    backbone=dict(deepen_factor=0.1, widen_factor=0.0625),
    neck=dict(in_channels=[16, 32, 64], out_channels=8),
    bbox_head=dict(num_classes=3, in_channels=8, feat_channels=8),
)
data = dict(
    samples_per_gpu=2,
    workers_per_gpu=1,
    train=dict(
        dataset=dict(classes=classes, ann_file="data/train.json", img_prefix="data/train"),
        pipeline=[
            dict(type="Mosaic", img_scale=size),
            dict(type="RandomAffine", border=(-32, -32)),
            dict(type="RandomFlip", flip_ratio=0.5),
            dict(type="Resize", img_scale=size),
            dict(type="Pad", pad_to_square=True),
            dict(type="DefaultFormatBundle"),
            dict(type="Collect", keys=["img", "gt_bboxes", "gt_labels"]),
        ],
    ),
)
no_validate = True
runner = dict(max_epochs=4)
lr_config = dict(warmup_iters=1, num_last_epochs=2)
checkpoint_config = dict(interval=1)
custom_hooks = [
    dict(type="YOLOXModeSwitchHook", num_last_epochs=2, priority=48),
    dict(type="ExpMomentumEMAHook", momentum=0.1, total_iter=2, priority=49),
]
seed = 7
