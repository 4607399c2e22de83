"""The zoo's configs: a spread of families, their packages, and `odet configs`."""

import shutil
import sys
from pathlib import Path

import pytest
from helpers import NO_SEARCH, variant

import odet
from odet.config.sections import Section, lookup, plain
from odet.config.splits import datasets
from odet.rehearsal.shrink import shrink_images

FASTER_RCNN = "mmdet::faster_rcnn/faster_rcnn_r50_fpn_1x_coco.py"
# benchmarks/zoo.py rehearses them all as they are. These have the operators, files and packages.
SPREAD = {
    "dcnv2/faster_rcnn_r50_fpn_mdpool_1x_coco.py": "deformable pooling",
    "vfnet/vfnet_r50_fpn_mdconv_c3-c5_mstrain_2x_coco.py": "both deformable convolutions",
    "carafe/faster_rcnn_r50_fpn_carafe_1x_coco.py": "CARAFE",
    "guided_anchoring/ga_rpn_r50_fpn_1x_coco.py": "masked convolution",
    "pisa/pisa_faster_rcnn_r50_fpn_1x_coco.py": "matched NMS",
    "faster_rcnn/faster_rcnn_r50_fpn_soft_nms_1x_coco.py": "soft NMS",
    "point_rend/point_rend_r50_caffe_fpn_mstrain_1x_coco.py": "point sampling",
    "deformable_detr/deformable_detr_r50_16x2_50e_coco.py": "deformable attention",
    "centernet/centernet_resnet18_dcnv2_140e_coco.py": "testing at the size on disk",
    "reppoints/reppoints_moment_r50_fpn_1x_coco.py": "points that default to CUDA",
    "htc/htc_r50_fpn_1x_coco.py": "stuff maps",
    "panoptic_fpn/panoptic_fpn_r50_fpn_1x_coco.py": "panoptic data",
    "fast_rcnn/fast_rcnn_r50_fpn_1x_coco.py": "proposals",
    "ld/ld_r18_gflv1_r101_fpn_coco_1x.py": "a teacher",
    "albu_example/mask_rcnn_r50_fpn_albu_1x_coco.py": "albumentations",
    "timm_example/retinanet_timm_efficientnet_b1_fpn_1x_coco.py": "mmcls and timm",
}
FEW_STEPS = ("-o", "debug_config.steps=1", "-o", "debug_config.pictures=2")
# Their widths are not all in settings that are named for channels.
AT_FULL_WIDTH = ("centernet/", "deformable_detr/", "ld/", "timm_example/")


def narrowed(config):
    """Writes the config with a quarter of the channels in its wide layers, and returns its name."""

    def narrow(value, key=""):
        if isinstance(value, dict):
            return {name: narrow(one, name) for name, one in value.items()}
        if isinstance(value, list):
            return [narrow(one, key) for one in value]
        return value // 4 if key.endswith("channels") and value >= 256 else value

    model = narrow(odet.load_config(config).model)
    model["backbone"]["base_channels"] = 16
    return variant(f"model = {model}", base=config)


@pytest.mark.parametrize("config", SPREAD, ids=SPREAD.values())
def test_it_rehearses_with_no_data(rehearse, config):
    stock = f"mmdet::{config}"
    report = rehearse(stock if config.startswith(AT_FULL_WIDTH) else narrowed(stock), *FEW_STEPS)
    codes = {found["code"] for found in report["findings"] if found["severity"] != "note"}
    assert codes - {"disk-full"} == {"missing-data"}, report["findings"]
    assert {stage["status"] for stage in report["stages"]} == {"passed"}
    assert "shrunk-too-far" not in str(report)


@pytest.mark.parametrize(
    ("config", "key", "expected"),
    [
        ("detr/detr_r50_8x2_150e_coco.py", "3.policies.1.2.img_scale.10", (96, 160)),
        ("nas_fpn/retinanet_r50_nasfpn_crop640_50e_coco.py", "3.crop_size", (128, 128)),
        ("ssd/ssd300_coco.py", "4.img_scale", (300, 300)),
    ],
    ids=["by the last resize", "a multiple of 128 stays one", "a fixed size"],
)
def test_how_sizes_shrink(config, key, expected):
    root = Section.of(odet.load_config(f"mmdet::{config}"))
    shrink_images(root, 160)
    assert lookup(next(datasets(root, "train")).get("pipeline"), key.split(".")) == expected


def test_corner_pooling_rehearses_and_its_test_flip_is_no_fault(rehearse):
    narrow = "model = dict(backbone=dict(stage_channels=[8] * 6, feat_channel=8), "
    narrow += "bbox_head=dict(in_channels=8))"
    config = variant(narrow, base="mmdet::cornernet/cornernet_hourglass104_mstest_8x6_210e_coco.py")
    report = rehearse(config, *FEW_STEPS, *NO_SEARCH)
    codes = {found["code"] for found in report["findings"] if found["severity"] != "note"}
    assert codes == {"missing-data"}, report["findings"]


def test_a_loss_weight_of_the_users_is_still_judged(rehearse):
    report = rehearse("tiny.py", "-o", "model.roi_head.bbox_head.loss_cls.loss_weight=1e4")
    assert "odd-loss" in {found["code"] for found in report["findings"]}


def test_deformable_layers_load_in_silence(python):
    script = "import odet; odet.setup(); from mmcv.ops import DeformConv2dPack as Layer\n"
    script += "Layer(1, 1, 1).load_state_dict(Layer(1, 1, 1).state_dict())"
    assert python("-c", script).output == ""


def test_a_file_that_the_wheel_lacks_is_named_with_its_key(rehearse):
    report = rehearse("mmdet::rfnext/rfnext_fixed_single_branch_mask_rcnn_pvtv2-b0_fpn_1x_coco.py")
    (error,) = (found for found in report["findings"] if found["severity"] == "error")
    assert error["code"] == "missing-file"
    assert error["where"].endswith("custom_hooks.0.rfstructure_file")


@pytest.mark.parametrize(
    ("module", "config", "command"),
    [
        ("mmcls", "timm_example/retinanet_timm_efficientnet_b1_fpn_1x_coco.py", "mmcls==0.25.0"),
        ("timm", "timm_example/retinanet_timm_efficientnet_b1_fpn_1x_coco.py", "timm"),
        (
            "albumentations",
            "albu_example/mask_rcnn_r50_fpn_albu_1x_coco.py",
            "albumentations==1.3.1",
        ),
        ("lvis", "lvis/mask_rcnn_r50_fpn_sample1e-3_mstrain_1x_lvis_v1.py", "lvis"),
        ("instaboostfast", "instaboost/mask_rcnn_r50_fpn_instaboost_4x_coco.py", "instaboostfast"),
        ("sklearn", "paa/paa_r50_fpn_1x_coco.py", "scikit-learn"),
    ],
)
def test_a_missing_package_comes_with_its_command(python, module, config, command):
    hidden = (
        f"import sys; sys.modules[{module!r}] = None; from odet.cli import main; sys.exit(main())"
    )
    outcome = python("-c", hidden, "train", f"mmdet::{config}", "--debug")
    assert (outcome.status, outcome.output.count("error [")) == (1, 1), outcome.output
    assert "error [missing-module]" in outcome.output
    assert f'pip install "{command}' in outcome.output


def test_the_list_has_every_complete_config_and_needs_no_torch(python):
    script = (
        "import sys; from odet.cli import main; main(['configs']); print('torch' in sys.modules)"
    )
    _, *rows, has_torch = python("-c", script).output.splitlines()
    old = [row for row in rows if row.startswith("mmdet::")]
    assert (len(old), has_torch) == (628, "False")
    assert len({row.split("/")[0] for row in old}) == 91
    assert any(row.startswith("mmdet3::rtmdet/rtmdet_tiny_8xb32-300e_coco.py") for row in rows)


@pytest.mark.parametrize("pattern", ["ATSS_r50_fpn_1x", "atss\\*r50*", "mmdet::atss/atss_r5?_*"])
def test_a_pattern_shows_the_published_figures(cli, pattern):
    header, row, *others = cli("configs", pattern).output.splitlines()
    assert all(other.startswith("mmdet3::atss/") for other in others)
    assert header.split() == ["Config", "box", "AP", "Memory", "(GB)"]
    assert row.split() == ["mmdet::atss/atss_r50_fpn_1x_coco.py", "39.4", "3.7"]


@pytest.mark.parametrize("pattern", ["retinanet_r50_fpn_1x_obj365v1", "ssj_32x2_90k"])
def test_irregular_metafiles_are_read(cli, pattern):
    assert "box AP" in cli("configs", pattern).output


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (["retinnet"], "Did you mean 'retinanet'"),
        (["--show", "tinny.py"], "Did you mean 'tiny.py'"),
        (["--diff", "tiny.py", "tinny.py"], "Did you mean 'tiny.py'"),
        (["atss", "-o", "a=1"], "Use them with --show"),
        (["atss", "--show", "tiny.py"], "not allowed with"),
    ],
)
def test_wrong_usage(cli, arguments, told):
    outcome = cli("configs", *arguments)
    assert (outcome.status, told in outcome.output) == (2, True), outcome.output


def test_a_shown_config_loads_to_the_same_values(cli):
    config = variant("note = '[bold]x[/] :smile: \\'" + "y" * 300 + "'")
    Path("shown.py").write_text(cli("configs", "--show", config, "-o", "optimizer.lr=0.5").output)
    shown, loaded = odet.load_config("shown.py"), odet.load_config(config, {"optimizer.lr": 0.5})
    assert plain(Section.of(shown).values) == plain(Section.of(loaded).values)
    assert (
        cli("configs", "--diff", config, "shown.py").output == "optimizer.lr\n  - 0.01\n  + 0.5\n"
    )


def test_a_config_is_shown_without_importing_its_modules(cli):
    config = variant("custom_imports = dict(imports=['on_the_cluster_only'])")
    assert cli("configs", "--show", config).status == 0
    assert "on_the_cluster_only" not in sys.modules


def test_a_difference_is_told_once_and_an_added_transform_moves_no_other(cli):
    shutil.copy("tiny.py", "other.py")
    text = Path("other.py").read_text().replace("lr=0.01", "lr=0.02").replace("seed = 7", "")
    flip = '    dict(type="RandomFlip", flip_ratio=0.5),\n'
    Path("other.py").write_text(text.replace(flip, f'    dict(type="CutOut"),\n{flip}'))
    assert cli("configs", "--diff", "tiny.py", "other.py").output.splitlines() == [
        *("data.train.pipeline.3", "  + dict(type='CutOut')"),
        *("optimizer.lr", "  - 0.01", "  + 0.02"),
        *("seed", "  - 7"),
    ]
    assert "the same" in cli("configs", "--diff", FASTER_RCNN, variant("", base=FASTER_RCNN)).output
