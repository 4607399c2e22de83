"""RTMDet-tiny of MMDetection 3 on the BCCD blood smears, small enough to train on a CPU.

The data is https://github.com/Shenggan/BCCD_Dataset, in VOC format. Put its `BCCD` folder at
data/bccd, or say where it is: -o data_root=FOLDER
"""

_base_ = "mmdet3::rtmdet/rtmdet_tiny_8xb32-300e_coco.py"

data_root = "data/bccd"
metainfo = dict(classes=("RBC", "WBC", "Platelets"))
size, epochs = (192, 192), 8

model = dict(backbone=dict(init_cfg=None), bbox_head=dict(num_classes=3))

load = [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")]
augment = [
    dict(type="RandomCrop", crop_size=size),
    dict(type="RandomFlip", prob=0.5),
    dict(type="Pad", size=size, pad_val=dict(img=(114, 114, 114))),
    dict(type="PackDetInputs"),
]
resize = dict(type="Resize", scale=size, keep_ratio=True)
mosaic = dict(type="CachedMosaic", img_scale=size, max_cached_images=20, random_pop=False)
no_points = dict(type="FilterAnnotations", min_gt_bbox_wh=(1, 1))
train_pipeline = [*load, no_points, resize, mosaic, *augment]
train_pipeline_stage2 = [*load, no_points, resize, *augment]
test_pipeline = [load[0], resize, augment[2], load[1], dict(type="PackDetInputs")]


def split(name, **settings):
    return dict(
        _delete_=True,
        type="XMLDataset",
        data_root="${data_root}",
        data_prefix=dict(sub_data_root=""),
        ann_file=f"ImageSets/Main/{name}.txt",
        **settings,
    )


train_dataloader = dict(
    batch_size=8, num_workers=1, dataset=split("train", metainfo=metainfo, pipeline=train_pipeline)
)
val_dataloader = dict(
    num_workers=1, dataset=split("val", metainfo=metainfo, pipeline=test_pipeline, test_mode=True)
)
test_dataloader = val_dataloader
val_evaluator = dict(_delete_=True, type="VOCMetric", metric="mAP", eval_mode="area")
test_evaluator = val_evaluator

train_cfg = dict(max_epochs=epochs, val_interval=2, dynamic_intervals=None)
optim_wrapper = dict(optimizer=dict(lr=0.002))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=20),
    dict(type="CosineAnnealingLR", begin=4, end=epochs, T_max=4, convert_to_iter_based=True),
]
custom_hooks = [
    dict(type="EMAHook", ema_type="ExpMomentumEMA", gamma=200, update_buffers=True, priority=49),
    dict(type="PipelineSwitchHook", switch_epoch=epochs - 2, switch_pipeline=train_pipeline_stage2),
]
default_hooks = dict(checkpoint=dict(interval=1, save_best="auto"), logger=dict(interval=26))
randomness = dict(seed=0)
