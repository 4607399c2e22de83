import pytest
from config_helpers import DETR, FASTER_RCNN, YOLOX, compiled, loaded_variant
from helpers import recipe

from odet import OdetError
from odet.config import splits
from odet.config.sections import Section

SSD = "mmdet::ssd/ssd300_coco.py"
CROPS = "mmdet::nas_fpn/retinanet_r50_fpn_crop640_50e_coco.py"
LOADING = "LoadImageFromFile LoadAnnotations"
FORMATTING = "DefaultFormatBundle Collect"


def steps(cfg, split="train"):
    datasets = splits.datasets(Section.of(cfg), split)
    return " ".join(step["type"] for one in datasets for step in one.get("pipeline", ()))


@pytest.mark.parametrize(
    ("model", "settings", "expected"),
    [
        (
            FASTER_RCNN,
            dict(mosaic=0.5, scale_jitter=0.2, color_jitter=0.2, tile_size=64),
            "odet.RandomTile Resize RandomFlip odet.Mosaic odet.ScaleJitter odet.ColorJitter "
            "Normalize Pad",
        ),
        (FASTER_RCNN, dict(mosaic=0, scale_jitter=0), "Resize RandomFlip Normalize Pad"),
        (DETR, dict(scale_jitter=0.2), "RandomFlip AutoAugment odet.ScaleJitter Normalize Pad"),
        (SSD, dict(color_jitter=0), "Expand MinIoURandomCrop Resize RandomFlip Normalize"),
        (
            YOLOX,
            dict(mosaic=0, color_jitter=0.1),
            "RandomFlip Resize odet.ColorJitter Pad FilterAnnotations",
        ),
    ],
)
def test_steps_go_where_they_belong_and_only_into_training(model, settings, expected):
    cfg = compiled(model, **settings)
    assert steps(cfg) == f"{LOADING} {expected} {FORMATTING}"
    assert steps(cfg, "val") == steps(compiled(model), "val")


@pytest.mark.parametrize(
    ("flips", "ratio", "direction"),
    [(False, 0, None), (True, 0.5, "horizontal"), ("Vertical", 0.5, "vertical")],
)
def test_flips_replace_the_models_own(flips, ratio, direction):
    flip = compiled(FASTER_RCNN, flips=flips).data.train.pipeline[3]
    assert (flip.flip_ratio, flip.get("direction")) == (ratio, direction)


def test_a_second_mosaic_is_refused():
    with pytest.raises(OdetError, match=r"yaml:2: mosaic: The model mixes images in its own way"):
        loaded_variant(base=recipe("mosaic: 0.5", YOLOX))


def test_no_crop_rejects_an_image_without_boxes_that_is_to_be_kept():
    root = Section.of(compiled(CROPS, keep_empty_images=True))
    (crop,) = (one for one in splits.transforms(root, "train") if one.get("type") == "RandomCrop")
    assert crop.get("allow_negative_crop")
    assert splits.sources(root, "train")[0].get("filter_empty_gt") is False


def test_an_epoch_of_tiles_covers_the_images_and_findings_keep_their_lines():
    loaded = loaded_variant(base=recipe("data: data/voc\ntile_size: 64\nmosaic: 1", FASTER_RCNN))
    repeater = loaded.cfg.data.train.dataset
    assert (repeater.type, loaded.cfg.odet_config.tile_size) == ("RepeatDataset", 64)
    assert repeater.times == 19
    place = loaded.origins.recipe.place_of("data.train.dataset.dataset.ann_file")
    assert place == "recipe.yaml:2: dataset_dir"
    (note,) = loaded_variant(base=recipe("tile_size: 64", FASTER_RCNN)).findings
    assert "one tile of each image" in note.message
