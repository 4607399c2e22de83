"""A rehearsal names the change behind a crash or an odd first step, with no rule written for it."""

import json
from pathlib import Path

import pytest
from helpers import ITERATION_BASED, SCRIPTED, errors, hook, read_json, variant
from pipeline_helpers import alters

import odet
from odet.config.sections import Section, plain

STEPS = """
tiny = __import__("runpy").run_path("tiny.py")
train, test = tiny["train_pipeline"], tiny["test_pipeline"]
data = dict(train=dict(pipeline=train), val=dict(pipeline=test))
del tiny
optimizer = dict(momentum=0.8)
log_config = dict(interval=3)
"""
ALBU = """dict(
    type="Albu",
    transforms=[dict(type="Blur")],
    bbox_params=dict(type="BboxParams", format="pascal_voc", label_fields=["gt_labels"]),
    keymap=dict(img="image", gt_bboxes="bboxes", gt_masks="masks"),
)"""
CLEARS_THE_LOG = (
    "log = runner.log_buffer\n"
    "if runner.iter == 5: log.clear(); log.output['extra'] = 1.0; log.ready = True"
)
ONE_CHANNEL = "s['img'] = s['img'][..., :1]"
OWN_NECK = """
from mmdet.models import FPN, NECKS

@NECKS.register_module(force=True)
class OwnNeck(FPN):
    def init_weights(self):
        super().init_weights()

    def forward(self, maps):
        return [{returned} for one in super().forward(maps)]
"""

CRASHES = {
    "a setting that no longer fits another": (
        "model = dict(backbone=dict(base_channels=6), test_cfg=dict(rpn=dict(nms_pre=40)))",
        "variant.py:10: model.backbone.base_channels",
        ["It works without `base_channels=6`, which was 4", "model.neck (FPN)", "`in_channels=["],
    ),
    "a validation pipeline without its wrapper": (
        "test[1:] = [train[2], train[3], *test[1]['transforms'][2:]]",
        "data.val.pipeline.1",
        ["It works with MultiScaleFlipAug in place of Resize, RandomFlip"],
    ),
    "a key that is not collected": (
        "train[-1]['keys'] = ['img', 'gt_bboxes']",
        "data.train.pipeline.7.keys",
        ["The batch has img_metas, img, gt_bboxes, from Collect"],
    ),
    "a transform that changes a type": (
        f"train[1]['with_mask'] = True; train.insert(2, {ALBU})",
        "data.train.pipeline.2",
        ["It works without Albu", "It was a BitmapMasks until Albu"],
    ),
    "values that cannot be batched": (
        f"train.insert(2, {alters('s.update(own=np.zeros(np.random.randint(99)))')})\n"
        "train[-1]['keys'].append('own')",
        "data.train.pipeline",
        ["The values of 'own' cannot be batched", "made by Alters, at data.train.pipeline.2"],
    ),
    "a value of the batch that the model refuses": (
        f"train.insert(6, {alters(ONE_CHANNEL)})",
        "data.train.pipeline.6",
        ["The failing value comes from the batch's 'img'", "last changed by Alters"],
    ),
    "a dataset class for another format": (
        "data['train']['type'] = data['val']['type'] = 'CustomDataset'",
        "data.train.type",
        ["It works without `type='CustomDataset'`, which was 'CocoDataset'"],
    ),
    "a hook that runs before the timer": (
        ITERATION_BASED + hook(after_train_iter=CLEARS_THE_LOG),
        "custom_hooks.0",
        ["It works with `priority='LOW'` for Does, which now runs at NORMAL", "'data_time'"],
    ),
}


def text_of(finding):
    return f"{finding['where']} {finding['message']}"


@pytest.mark.parametrize(("change", "where", "words"), CRASHES.values(), ids=CRASHES)
def test_a_crash_is_put_down_to_the_change_that_causes_it(rehearse, change, where, words):
    (crash,) = errors(rehearse(variant(SCRIPTED + STEPS.lstrip() + "\n" + change)))
    assert where in crash["where"], text_of(crash)
    assert all(one in crash["message"] for one in words), crash["message"]


def test_an_override_is_a_change_too_and_the_crash_is_shown_before_its_cause(cli):
    output = cli("train", "tiny.py", "--debug", "-o", "model.rpn_head.in_channels=9").output
    crash, cause = [line for line in output.splitlines() if line.startswith("Found at")]
    assert "RuntimeError" in crash
    assert "It works without `in_channels=9`, which was 8 (override model.rpn_head.in_" in cause
    assert output.index(cause) < output.index("Verdict")


def test_a_config_without_a_base_has_its_steps_and_hooks_searched(rehearse):
    steps = [dict(type="RandomShift"), alters(ONE_CHANNEL), dict(type="RandomShift")]
    values = plain(Section.of(odet.load_config(variant(SCRIPTED))).values)
    values["data"]["train"]["pipeline"][6:6] = steps
    Path("whole.py").write_text("".join(f"{name} = {one!r}\n" for name, one in values.items()))
    assert "It works without Alters (whole.py" in errors(rehearse("whole.py"))[0]["message"]


def with_own_neck(name, returned):
    Path(f"{name}.py").write_text(OWN_NECK.format(returned=returned))
    return variant(
        f"custom_imports = dict(imports=[{name!r}])\nmodel = dict(neck=dict(type='OwnNeck'))"
    )


def test_the_users_method_is_named_when_the_framework_trips_over_its_result(rehearse):
    (crash,) = errors(rehearse(with_own_neck("narrow_neck", "one[:, :4]")))
    assert "with FPN's `forward` in place of OwnNeck's, at narrow_neck.py:9" in crash["message"]


def test_an_odd_box_among_many_images_is_drawn_and_named(rehearse):
    coco = read_json("data/train.json")
    coco["images"] += [coco["images"][0] | {"id": 100 + number} for number in range(90)]
    box = coco["annotations"][0] | {"bbox": [8, 8, 20, 20], "segmentation": []}
    coco["annotations"] += [box | {"id": 900 + n, "image_id": 100 + n} for n in range(90)]
    coco["annotations"].append(box | {"id": 999, "image_id": 143, "bbox": [-1, 9, 21, 22]})
    Path("data/train.json").write_text(json.dumps(coco))
    settings = f"{STEPS}train.insert(2, {ALBU})\ndebug_config = dict(pipeline_draws=5)"
    (crash,) = errors(rehearse(variant(settings)))
    assert "It works without the box [-1, 9, 20, 31], which starts outside" in crash["message"]


def test_a_search_that_runs_out_of_work_says_so(rehearse):
    change = "model = dict(backbone=dict(base_channels=6))\ndebug_config = dict(search_work=6)"
    report = rehearse(variant(change))
    assert "It works" not in errors(report)[0]["message"]
    assert "model.neck" in errors(report)[0]["where"]
    assert any("search_work" in line for line in report["untested"])


UNLIKE = {
    "unlike-base/inputs": (
        "train[4] = test[1]['transforms'][2] = dict(type='Normalize', mean=[128] * 3, std=[1] * 3)",
        "pipeline.4.std",
    ),
    "unlike-base/positives": (
        "model = dict(rpn_head=dict(anchor_generator=dict(scales=[90])))",
        "anchor_generator.scales",
    ),
    "unlike-base/loss": (
        "coder = dict(target_stds=[0.001] * 4)\nmodel = dict(rpn_head=dict(bbox_coder=coder))",
        "bbox_coder.target_stds",
    ),
    "unlike-base/frozen": (
        "model = dict(type='Scripted', built='self.neck.requires_grad_(False)')",
        "model.type",
    ),
}


def unlike(report):
    return {one["cause"]: one for one in report["findings"] if one["code"] == "unlike-base"}


@pytest.mark.parametrize(("code", "case"), UNLIKE.items(), ids=UNLIKE)
def test_a_first_step_unlike_the_bases_is_put_down_to_a_change(rehearse, code, case):
    change, where = case
    report = rehearse(variant(SCRIPTED + STEPS + change + "\nignore_findings = ['odd-loss']"))
    assert where in unlike(report)[code]["where"], report["findings"]


def test_features_of_another_scale_are_put_down_to_the_users_method(rehearse):
    found = unlike(rehearse(with_own_neck("faint_neck", "one * 1e-5")))
    assert "in place of OwnNeck's" in found["unlike-base/features"]["message"]


def test_a_difference_that_a_setting_asks_for_is_not_reported(rehearse):
    report = rehearse(variant("model = dict(rpn_head=dict(loss_cls=dict(loss_weight=45)))"))
    assert report["verdict"] == "pass", report["findings"]


@pytest.mark.parametrize(
    ("frozen_stages", "cause"), [(-1, "unlike-base/weights"), (0, "frozen-at-random")]
)
def test_weights_that_the_base_loads_are_missed(rehearse, frozen_stages, cause):
    backbone = f"type='ResNet', depth=18, base_channels=4, frozen_stages={frozen_stages}"
    report = rehearse(variant(f"model = dict(backbone=dict(_delete_=True, {backbone}))"))
    (found,) = [one for one in report["findings"] if one["cause"] == cause]
    assert "The base config loads torchvision://resnet50 there" in found["message"]


def test_a_frozen_copy_of_a_trained_part_needs_no_weights(rehearse):
    built = "self.teacher = __import__('copy').deepcopy(self.neck).requires_grad_(False)"
    report = rehearse(variant(f"{SCRIPTED}model = dict(type='Scripted', built={built!r})"))
    assert report["verdict"] == "pass", report["findings"]


def test_a_loss_that_is_zero_only_on_shrunk_images_is_no_warning(rehearse):
    settings = """
train[2].update(img_scale=(320, 240), ratio_range=None)
test[1]["img_scale"] = (320, 240)
model = dict(rpn_head=dict(anchor_generator=dict(scales=[{}])))
debug_config = dict(image_side=64)
"""
    assert rehearse(variant(STEPS + settings.format(24)))["verdict"] == "pass"
    report = rehearse(variant(STEPS + settings.format(3000)))
    assert "untrained-loss/always-zero" in [one["cause"] for one in report["findings"]]


def test_a_hook_that_spoils_a_later_step_is_named(rehearse):
    freezes = hook(before_train_epoch="model.requires_grad_(runner.epoch < 2)")
    (crash,) = errors(rehearse(variant(SCRIPTED + STEPS + freezes)))
    assert crash["message"].startswith("It works without Does (variant.py"), crash["message"]


def test_a_size_that_the_neck_cannot_take_is_put_down_to_the_pipeline(rehearse):
    settings = """
train[2].update(img_scale=(400, 400), ratio_range=None, keep_ratio=False)
del train[5]
model = dict(neck=dict(upsample_cfg=dict(scale_factor=2)))
"""
    (crash,) = errors(rehearse(variant(STEPS + settings)))
    assert crash["cause"] == "crash/image-size"
    assert crash["where"].endswith("data.train.pipeline.2.img_scale")
    assert "400x400 pixels, and works on one of 416x416" in crash["message"]


def test_a_method_that_nearly_overrides_one_is_named(rehearse):
    config = with_own_neck("misspelt_neck", "one")
    source = Path("misspelt_neck.py")
    source.write_text(source.read_text().replace("def init_weights", "def init_weight"))
    (found,) = [one for one in rehearse(config)["findings"] if one["code"] == "misnamed-method"]
    assert (found["where"], found["remedy"]) == ("misspelt_neck.py:6", "Rename it to init_weights.")


def test_albumentations_must_be_told_that_boxes_are_corners(rehearse):
    report = rehearse(variant(f"{STEPS}train.insert(2, {ALBU.replace('pascal_voc', 'coco')})"))
    assert [one["cause"] for one in errors(report)] == ["box-convention/albumentations"]
