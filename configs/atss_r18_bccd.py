"""A small detector for the BCCD blood smears, which trains in minutes on a CPU.

The data is https://github.com/Shenggan/BCCD_Dataset, in VOC format. Put its `BCCD` folder at
data/bccd, or say where it is: -o data_root=FOLDER
"""

_base_ = "mmdet::atss/atss_r50_fpn_1x_coco.py"

data_root = "data/bccd"
classes = ("RBC", "WBC", "Platelets")

model = dict(
    backbone=dict(
        depth=18,
        out_indices=(1, 2, 3),
        norm_eval=False,
        init_cfg=dict(type="Pretrained", checkpoint="hf://timm/resnet18.a1_in1k"),
    ),
    neck=dict(
        in_channels=[128, 256, 512],
        out_channels=64,
        start_level=0,
        add_extra_convs=False,
        num_outs=3,
    ),
    bbox_head=dict(
        num_classes=len(classes),
        in_channels=64,
        feat_channels=64,
        stacked_convs=2,
        anchor_generator=dict(octave_base_scale=4, strides=[8, 16, 32]),
    ),
    test_cfg=dict(score_thr=0.02, nms=dict(iou_threshold=0.5)),
)

picture_size = (320, 240)
normalise = dict(
    type="Normalize", mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True
)
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations", with_bbox=True),
    dict(type="FilterAnnotations", min_gt_bbox_wh=(1, 1)),  # Two of BCCD's boxes are points.
    dict(type="Resize", img_scale=picture_size, keep_ratio=True),
    # A smear has no up or down.
    dict(type="RandomFlip", flip_ratio=0.75, direction=["horizontal", "vertical", "diagonal"]),
    normalise,
    dict(type="Pad", size_divisor=32),
    dict(type="DefaultFormatBundle"),
    dict(type="Collect", keys=["img", "gt_bboxes", "gt_labels"]),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(
        type="MultiScaleFlipAug",
        img_scale=picture_size,
        transforms=[
            dict(type="Resize", keep_ratio=True),
            dict(type="RandomFlip"),
            normalise,
            dict(type="Pad", size_divisor=32),
            dict(type="DefaultFormatBundle"),
            dict(type="Collect", keys=["img"]),
        ],
    ),
]


def split(name, pipeline):
    return dict(
        _delete_=True,
        type="XMLDataset",
        classes=classes,
        data_root="${data_root}",
        ann_file=f"ImageSets/Main/{name}.txt",
        pipeline=pipeline,
    )


data = dict(
    samples_per_gpu=4,
    workers_per_gpu=0,  # On a CPU, workers would only take cores from the model.
    train=split("train", train_pipeline),
    val=split("val", test_pipeline),
    test=split("val", test_pipeline),
)

optimizer = dict(_delete_=True, type="AdamW", lr=2e-3, weight_decay=0.05)
lr_config = dict(
    _delete_=True,
    policy="CosineAnnealing",
    by_epoch=False,
    min_lr_ratio=0.01,
    warmup="linear",
    warmup_iters=50,
    warmup_ratio=0.01,
)
runner = dict(max_epochs=7)
auto_scale_lr = dict(base_batch_size=4)
evaluation = dict(metric="mAP", save_best="mAP")
checkpoint_config = dict(max_keep_ckpts=2)
log_config = dict(interval=26)
seed = 0
