"""Test, predict with and export a trained model of MMDetection 3."""

import pickle
import shutil
import textwrap
from pathlib import Path

import cv2
import forked
import pytest
import torch
from helpers import CLASSES, VALIDATION_IMAGES, read_json, variant

import odet

LEARNER = """
train_cfg = dict(max_epochs=10, val_interval=10)
optim_wrapper = dict(optimizer=dict(lr=0.02))
param_scheduler = []
default_hooks = dict(checkpoint=dict(interval=10))
custom_hooks = [dict(type="EMAHook", momentum=0.3, update_buffers=True)]
no_data_checks = True
"""
MASK_RCNN = """
_base_ = "mmdet3::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py"
narrow = dict(out_channels=8, featmap_strides=[8])
model = dict(
    backbone=dict(
        depth=18, base_channels=4, num_stages=2, strides=(1, 2), dilations=(1, 1),
        out_indices=(1,), init_cfg=None,
    ),
    neck=dict(in_channels=[8], out_channels=8, num_outs=1),
    rpn_head=dict(in_channels=8, feat_channels=8, anchor_generator=dict(scales=[3], strides=[8])),
    roi_head=dict(
        bbox_roi_extractor=narrow,
        bbox_head=dict(in_channels=8, fc_out_channels=16, num_classes=3),
        mask_roi_extractor=narrow,
        mask_head=dict(num_convs=1, in_channels=8, conv_out_channels=8, num_classes=3),
    ),
    test_cfg=dict(rpn=dict(nms_pre=50, max_per_img=20), rcnn=dict(max_per_img=10)),
)
pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", scale=(96, 64), keep_ratio=True),
    dict(type="LoadAnnotations", with_mask=True),
    dict(type="PackDetInputs"),
]
files = dict(data_root="data", ann_file="val.json", data_prefix=dict(img="val/"))
classes = dict(classes=("cat", "dog", "owl"))
test_dataloader = dict(num_workers=0, dataset=dict(metainfo=classes, pipeline=pipeline, **files))
test_evaluator = dict(ann_file="data/val.json")
"""
PREAMBLE = """
from pathlib import Path
import cv2, numpy as np, pytest, torch
import odet
from mmdet.apis import inference_detector, init_detector

images = sorted(map(str, Path("data/val").iterdir()))

def assert_like_mmdetection(detector, model):
    for found, sample in zip(detector(images), inference_detector(model, images), strict=True):
        expected = sample.pred_instances
        assert len(found) > 0
        assert found.labels.tolist() == expected.labels.tolist()
        assert found.scores == pytest.approx(expected.scores.numpy(), abs=1e-5)
        assert found.boxes == pytest.approx(expected.bboxes.numpy(), abs=1e-3)
        assert np.array_equal(found.masks, expected.get("masks"))
"""


@pytest.fixture(scope="module")
def run(template, tmp_path_factory):
    """The folder of an RTMDet that detects something, and has averaged its weights."""
    folder = shutil.copytree(template, tmp_path_factory.mktemp("learnt3"), dirs_exist_ok=True)
    variant(LEARNER, folder / "learner3.py", "tiny3.py")
    arguments = ("train", "learner3.py", "--device", "cpu", "--work-dir", "run")
    outcome = forked.run(*arguments, folder=folder, generation=3)
    assert outcome.status == 0, outcome.output
    return folder / "run"


@pytest.fixture
def program(cli3):
    """Runs Python code with MMDetection 3, after `PREAMBLE`."""

    def execute(code):
        Path("program.py").write_text(PREAMBLE + textwrap.dedent(code))
        return cli3("python", "program.py")

    return execute


def metrics_in(folder):
    return read_json(next(Path(folder).glob("eval_*.json")))["metric"]


def test_the_test_command_scores_saves_and_draws_where_the_data_is_not(cli3, run):
    shutil.rmtree("data")  # It is found where the run started.
    cli3("test", run, "--out", "all.pkl", "--show-dir", "drawn", "--work-dir", "scores")

    trained = read_json(run / "train_result.json")["models"]["last_1"]["score"]
    assert metrics_in("scores")["coco/bbox_mAP"] == trained > 0
    results = pickle.loads(Path("all.pkl").read_bytes())  # In a process with MMDetection 2.
    assert [one["img_id"] for one in results] == [1, 2, 3, 4, 5]
    assert results[0]["pred_instances"].keys() == {"bboxes", "scores", "labels"}
    assert len(list(Path("drawn").iterdir())) == VALIDATION_IMAGES


def test_results_are_formatted_and_fusing_shared_convolutions_changes_none(cli3, run):
    assert "outfile_prefix=NAME" in cli3("test", run, "--format-only", status=2)
    flags = ("--format-only", "--eval-options")
    cli3("test", run, *flags, "outfile_prefix=plain")
    cli3("test", run, "--fuse-conv-bn", *flags, "outfile_prefix=fused")

    plain, fused = (
        [one["score"] for one in read_json(f"{n}.bbox.json")] for n in ("plain", "fused")
    )
    assert fused == pytest.approx(plain, abs=1e-4)
    assert plain


def test_joined_training_data_scores_as_its_part_does(program, run):
    program(f"""
        part = dict(odet.load_config("tiny3.py").train_dataloader.dataset)
        joined = dict(_delete_=True, type="ConcatDataset", datasets=[part, part])
        one = odet.test("{run}", split="train").metrics
        two = odet.test("{run}", split="train", overrides={{"train_dataloader.dataset": joined}})
        assert one["coco/bbox_mAP_50"] > 0
        assert two.metrics["coco/bbox_mAP_50"] == pytest.approx(one["coco/bbox_mAP_50"], abs=0.01)
    """)


def test_augmentation_finds_in_a_mirrored_image_the_mirrored_boxes(cli3, run):
    listed = read_json("data/val.json")["images"]
    first, second = (Path("data/val", one["file_name"]) for one in listed[:2])
    pixels = cv2.resize(cv2.imread(str(first)), (64, 64))  # The pipeline pads it on the right.
    for file, image in ((first, pixels), (second, pixels[:, ::-1])):
        file.write_bytes(cv2.imencode(".png", image)[1].tobytes())
    batches = ("--cfg-options", "test_dataloader.batch_size=2")
    said = cli3("test", run, "--tta", "--out", "all.pkl", "--show-dir", "drawn", *batches)

    assert "no tta_pipeline" in said
    one, other, *_ = (r["pred_instances"] for r in pickle.loads(Path("all.pkl").read_bytes()))
    assert one["scores"].numpy() == pytest.approx(other["scores"].numpy(), abs=1e-5)
    assert one["bboxes"][0, 0].item() == pytest.approx(64 - other["bboxes"][0, 2].item(), abs=1e-3)
    assert len(list(Path("drawn").iterdir())) == VALIDATION_IMAGES


def test_a_flag_that_cannot_be_honoured_is_refused_by_name(cli):
    torch.save({}, "empty.pth")
    for flags in (["--tta"], ["--wait-time", "1"]):
        outcome = cli("test", "tiny.py", "empty.pth", *flags)
        assert (outcome.status, flags[0] in outcome.output) == (2, True), outcome.output


def test_every_name_of_a_model_detects_what_mmdetection_does(program, run):
    shutil.copy(run / "epoch_10.pth", "alone.pth")
    program(f"""
        model = init_detector("{run}/learner3.py", "alone.pth", device="cpu")
        exported = odet.export("{run}", format="weights", out="out")
        for source in ("{run}", "alone.pth", exported):
            assert_like_mmdetection(odet.Detector(source, threshold=0), model)
        detector = odet.Detector("tiny3.py", weights="alone.pth", threshold=0)
        assert_like_mmdetection(detector, model)
        in_memory = detector(cv2.imread(images[0]), bgr=True)
        assert np.array_equal(in_memory.boxes, detector(images[0]).boxes)
        with pytest.raises(odet.OdetError, match="names no data"):
            odet.test(exported)

        from_export = init_detector("tiny3.py", str(exported), device="cpu")
        assert_like_mmdetection(detector, from_export)
        assert list(from_export.dataset_meta["classes"]) == detector.class_names == {list(CLASSES)}
    """)
    assert torch.load("out/weights.pth").keys() == {"meta", "state_dict"}


def test_a_run_of_mmengines_own_runner_is_read_and_its_config_is_not_executed(program, run):
    variant(LEARNER + f"load_from = '{run}/epoch_10.pth'\nwork_dir = 'stock'", base="tiny3.py")
    program("""
        from mmengine import Config
        from mmengine.runner import Runner

        cfg = Config.fromfile("variant.py")
        cfg.train_cfg.max_epochs = 1
        Runner.from_cfg(cfg).train()
        content = torch.load("stock/epoch_1.pth", weights_only=False)
        content["meta"]["cfg"] += "\\nopen('executed', 'w')"
        torch.save(content, "alone.pth")

        model = init_detector("variant.py", "stock/epoch_1.pth", device="cpu")
        for source in ("stock", "alone.pth"):
            assert_like_mmdetection(odet.Detector(source, threshold=0), model)

        text = content["meta"]["cfg"]
        content["meta"]["cfg"] = text.replace("'FPN'", "'mmdet.models.necks.FPN'")
        torch.save(content, "imported.pth")
        assert_like_mmdetection(odet.Detector("imported.pth", threshold=0), model)
        for name, code in {"'FPN'": "'os.mkdir'", "'nms'": "'print(1)'", "'Pad'": "'this'"}.items():
            content["meta"]["cfg"] = text.replace(name, code)
            torch.save(content, "foreign.pth")
            with pytest.raises(odet.OdetError, match="names code that is no known component"):
                odet.Detector("foreign.pth")
    """)
    assert not Path("executed").exists()


def test_a_model_of_the_other_generation_is_refused(run):
    shutil.copy(run / "epoch_10.pth", "alone.pth")
    for source in (run, "alone.pth"):
        with pytest.raises(odet.OdetError) as raised:
            odet.Detector(source)
        assert raised.value.finding.code == "mixed-generations"


def test_tiles_find_in_a_large_image_what_the_model_finds_in_a_small_one(cli3, run):
    small = cv2.imread(str(min(Path("data/val").iterdir())))
    height, width = small.shape[:2]
    cv2.imwrite("small.png", small)
    cv2.imwrite("large.png", cv2.copyMakeBorder(small, 0, 0, 0, 5 * width, cv2.BORDER_CONSTANT))
    tile = ("--tile", f"{width}x{height}")
    cli3("predict", run, "small.png", "large.png", *tile, "--threshold", 0, "--out", "out")

    found = read_json("out/predictions.json")["annotations"]
    best, *_ = (one for one in found if one["image_id"] == 1)
    in_large = (one["bbox"] for one in found if one["image_id"] == 2)
    assert pytest.approx(best["bbox"], abs=0.1) in in_large
    assert len(list(Path("out/drawn").iterdir())) == 2


def test_masks_are_mmdetections_and_are_evaluated_with_and_without_tiles(program):
    Path("masks.py").write_text(MASK_RCNN)
    program("""
        torch.manual_seed(0)
        model = init_detector("masks.py", device="cpu")
        torch.save(model.state_dict(), "masks.pth")
        assert_like_mmdetection(odet.Detector("masks.py", weights="masks.pth", threshold=0), model)
        whole, tiled = (odet.test("masks.py", weights="masks.pth", tile=t) for t in (None, 4000))
        assert whole == tiled and "coco/segm_mAP" in whole.metrics

        from odet.cli import main
        assert main(["test", "masks.py", "masks.pth", "--tta"]) == 1
    """)


def test_the_graph_of_rtmdet_detects_what_its_model_does(cli3, run):
    cli3("export", run, "--out", "out")

    about = read_json("out/model.json")
    assert about["labels"] == list(CLASSES)
    assert about["preprocessing"]["pad_to_size"] == [64, 96]
    assert about["preprocessing"]["pad_value"] == [-2] * 3
    assert about["check"]["detections"] > 30
    assert about["check"]["unmatched"] == 0


def test_what_has_no_onnx_form_is_refused_by_name(program, run):
    program(f"""
        for said, overrides in {{
            "no operator for soft_nms": {{"model.test_cfg.nms.type": "soft_nms"}},
            "adds another": {{"model.data_preprocessor.pad_size_divisor": 64}},
            "this Resize step": {{"test_dataloader.dataset.pipeline.1.interpolation": "area"}},
        }}.items():
            with pytest.raises(odet.OdetError, match=said):
                odet.export("{run}", out="out", overrides=overrides)

        from odet.config.sections import Section
        from odet.framework import framework
        cfg = odet.load_config("mmdet3::rtmdet/rtmdet-ins_tiny_8xb32-300e_coco.py")
        with pytest.raises(odet.OdetError, match="RTMDetInsSepBNHead has its own inference code"):
            framework().onnx_decoder(Section.of(cfg), framework().bare_detector(cfg))
    """)
    assert not Path("out").exists()
