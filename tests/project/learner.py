"""A Mask R-CNN that learns enough in a few seconds to be worth predicting with."""

_base_ = "tiny.py"

model = dict(
    type="MaskRCNN",
    backbone=dict(base_channels=8),
    neck=dict(in_channels=[8, 16, 32, 64]),
    rpn_head=dict(feat_channels=64, anchor_generator=dict(scales=[3])),
    roi_head=dict(
        bbox_head=dict(fc_out_channels=32),
        mask_roi_extractor=dict(
            type="SingleRoIExtractor",
            roi_layer=dict(type="RoIAlign", output_size=7, sampling_ratio=0),
            out_channels=8,
            featmap_strides=[4, 8, 16, 32],
        ),
        mask_head=dict(
            type="FCNMaskHead", num_convs=1, in_channels=8, conv_out_channels=8, num_classes=3
        ),
    ),
    train_cfg=dict(rcnn=dict(mask_size=14, sampler=dict(num=16))),
    test_cfg=dict(rcnn=dict(mask_thr_binary=0.5)),
)
data = dict(
    train=dict(
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations", with_mask=True),
            dict(type="Resize", img_scale=(96, 64)),
            dict(type="RandomFlip", flip_ratio=0.5),
            dict(type="Normalize", mean=[128] * 3, std=[64] * 3),
            dict(type="Pad", size_divisor=32),
            dict(type="DefaultFormatBundle"),
            dict(type="Collect", keys=["img", "gt_bboxes", "gt_labels", "gt_masks"]),
        ]
    )
)
optimizer = dict(_delete_=True, type="Adam", lr=4e-3)
lr_config = dict(step=[11])
runner = dict(max_epochs=12)
evaluation = dict(interval=4, save_best="auto")
checkpoint_config = dict(interval=12)
