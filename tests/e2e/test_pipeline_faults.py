"""A rehearsal reports the pipelines' faults, and the model's that only hard samples show."""

import json
from pathlib import Path

import pytest
from helpers import read_json, variant
from PIL import Image
from pipeline_helpers import FLIP_WITH_BOXES, alters

SETUP = """
custom_imports = dict(imports=["user_code", "scripted"])
debug_config = dict(pipeline_draws=20)
runner = dict(max_epochs=1)
lr_config = dict(warmup=None, step=[])
steps = __import__("runpy").run_path("tiny.py")["train_pipeline"]
data = dict(train=dict(pipeline=steps))
"""
NEEDS_BOXES = "model = dict(type='Scripted', trained='boxes[0].max()')\n"
# One draw in some hundreds is wider than 384 pixels, and no shrunk one is.
RARELY_WIDE = "steps[2] = dict(type='Resize', img_scale=[(96, 96), (385, 385)])\n"


def transform(code):
    return f"steps.insert(4, {alters(code)})\n"


def neck_for_widths(widest):
    return f"model = dict(neck=dict(type='TakesUpTo', cells={widest // 32}))\n"


@pytest.fixture
def alarms(rehearse):
    """The text of the errors and warnings, by severity and code."""

    def run(settings, *arguments):
        texts = {}
        for found in rehearse(variant(SETUP + settings), "--world-size", 1, *arguments)["findings"]:
            if found["severity"] != "note":
                key = f"{found['severity']} {found['code']}"
                texts[key] = " ".join((texts.get(key, ""), *map(str, found.values())))
        return texts

    return run


def test_a_rare_crash_and_a_bad_sample_are_reported_together(alarms):
    found = alarms(transform("np.random.rand() < 0.001 and s['x']; s['img'] = s['img'][::-1]"))
    assert "In Alters, at data.train.pipeline.4" in found["error crash"]
    assert "bad-sample/misplaced-boxes" in found["warning bad-sample"]


def test_the_old_code_silences_a_warning_but_not_what_would_crash(alarms):
    settings = transform("s['gt_labels'] = s['gt_labels'] + 1; np.random.seed(0)")
    found = alarms(settings + "ignore_findings = ['bad-sample']")
    assert "bad-sample/label-range" in found["error bad-sample"]
    assert "warning bad-sample" not in found


def test_a_crop_that_may_leave_no_box_warns_of_a_model_that_needs_one(alarms):
    crop = transform("s.update(gt_bboxes=s['gt_bboxes'][1:], gt_labels=s['gt_labels'][1:])")
    assert "no boxes" in alarms(NEEDS_BOXES + crop)["warning needs-boxes"]


def test_sound_transforms_that_keep_all_boxes_raise_no_alarm(
    alarms,
):
    reverse_channels = transform("s['img'] = s['img'][..., ::-1].copy()")
    reverse_channels += "steps[5] = steps[5] | dict(to_rgb=False)\n"
    assert alarms(NEEDS_BOXES + reverse_channels + transform(FLIP_WITH_BOXES)) == {}


def test_a_neck_must_take_the_largest_image(alarms):
    assert "of 416x" in alarms(RARELY_WIDE + neck_for_widths(384))["error crash"]
    assert alarms(RARELY_WIDE + neck_for_widths(416)) == {}


def test_hard_images_come_from_the_real_training_split(alarms):
    content = read_json("data/train.json")
    content["annotations"] = [one for one in content["annotations"] if one["image_id"] != 7]
    Path("data/train.json").write_text(json.dumps(content))
    Image.open("data/train/synthetic_0_8.jpg").convert("L").save("data/train/synthetic_0_8.jpg")
    per_box = "losses['loss_x'] = losses['loss_cls'] / len(boxes[0])"
    found = alarms(
        f"model = dict(type='Scripted', trained={per_box!r})",
        *("-o", "data.train.filter_empty_gt=False"),
        *("-o", "data.train.pipeline.0.color_type=unchanged"),
    )
    assert "loss_x" in found["error non-finite-loss"]
    assert "no boxes: data/train/synthetic_0_6.jpg" in found["error non-finite-loss"]
    assert "synthetic_0_8.jpg" in found["error crash"]
