"""A small detector for small objects, which trains in minutes on a CPU. Name it as a `model`.

It is atss_r18.py without the backbone's last stage, at a larger size. Its GFL head gives each box
one score, where ATSS multiplies by a centerness that is mostly noise for an object of few cells.
"""

_base_ = "odet::atss_r18.py"

model = dict(
    type="GFL",
    backbone=dict(num_stages=3, strides=(1, 2, 2), dilations=(1, 1, 1), out_indices=(1, 2)),
    neck=dict(in_channels=[128, 256], add_extra_convs="on_output"),
    bbox_head=dict(
        _delete_=True,
        type="GFLHead",
        num_classes=80,
        in_channels=64,
        feat_channels=64,
        stacked_convs=2,
        reg_max=8,
        anchor_generator=dict(
            type="AnchorGenerator",
            ratios=[1.0],
            octave_base_scale=4,
            scales_per_octave=1,
            strides=[8, 16, 32],
        ),
        loss_cls=dict(type="QualityFocalLoss", use_sigmoid=True, beta=2.0, loss_weight=1.0),
        loss_bbox=dict(type="GIoULoss", loss_weight=2.0),
    ),
)
picture_size = (384, 384)
