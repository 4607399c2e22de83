import os
from pathlib import Path

import pytest
from config_helpers import FASTER_RCNN, VOC, loaded_variant
from helpers import variant
from hypothesis import given
from hypothesis import strategies as st
from mmcv import Config, DictAction

from odet import OdetError, load_config
from odet.config.load import parse_assignments


def test_the_zoo_prefix_works_as_a_name_as_a_base_and_in_mmcv():
    assert load_config(FASTER_RCNN).model.backbone.depth == 50
    assert (
        load_config("tiny.py").model.type == Config.fromfile("tiny.py").model.type == "FasterRCNN"
    )


WORDS = st.sampled_from(["1", "-2.5", "1e-4", "True", "false", "None", "bbox", "a/b.json", "'x y'"])
VALUES = st.recursive(
    WORDS,
    lambda inner: st.builds(
        lambda form, items: form.format(", ".join(items)),
        st.sampled_from(["[{}]", "({})"]),
        st.lists(inner, max_size=3),
    ),
)


@given(VALUES | st.lists(WORDS, min_size=2).map(",".join))
def test_overrides_are_parsed_as_mmcv_parses_them(text):
    assert parse_assignments([f"key={text}"]) == {"key": DictAction._parse_iterable(text)}


def test_overrides_reach_into_lists_tuples_and_none():
    texts = [
        "data.train.pipeline.2.img_scale.0=128",
        "lr_config.step.0=5",
        "optimizer_config.grad_clip.max_norm=35",
        "evaluation.metric=[bbox,segm]",
        "optimizer.lr=1e-4",
        "optimizer.type=Adam",
        "optimizer._delete_=True",
    ]
    cfg = load_config("tiny.py", parse_assignments(texts))
    assert cfg.data.train.pipeline[2].img_scale == (128, 64)
    assert (cfg.lr_config.step, cfg.optimizer_config.grad_clip) == ([5], {"max_norm": 35})
    assert (cfg.evaluation.metric, cfg.optimizer) == (["bbox", "segm"], dict(lr=1e-4, type="Adam"))


@pytest.mark.parametrize("key", ["lr_config.step.3", "lr_config.step.first", "optimizer.lr.x"])
def test_an_override_with_no_place_is_refused(key):
    with pytest.raises(OdetError, match=f"override {key}"):
        load_config({"lr_config": {"step": [2]}, "optimizer": {"lr": 0.1}}, {key: 1})


def test_an_override_reaches_references_to_its_key():
    config = variant("root = 'a'\ndata = dict(val=dict(ann_file='${root}/val.json'))")
    assert load_config(config).data.val.ann_file == "a/val.json"
    assert load_config(config, {"root": "b"}).data.val.ann_file == "b/val.json"


@pytest.mark.parametrize("root", ["/mnt/voc", "/mnt/voc/"])
def test_mmdet_datasets_moves_paths_in_lists_too(root):
    os.environ["MMDET_DATASETS"] = root
    cfg = loaded_variant(base=VOC).cfg
    assert cfg.data.train.dataset.img_prefix == ["/mnt/voc/VOC2007/", "/mnt/voc/VOC2012/"]


def test_a_config_saved_on_windows_reads_like_a_clean_one():
    Path("sub").mkdir()
    text = "_base_ = '..\\\\tiny.py'\r\nclasses = ('chèvre',)\r\n"
    Path("sub/child.py").write_bytes(text.encode("utf-8-sig"))
    cfg = load_config("sub\\child.py")
    assert (cfg.classes, cfg.model.backbone.depth) == (("chèvre",), 18)


@pytest.mark.parametrize(
    ("text", "code", "expected"),
    [
        ("x = 1\ny = undefined", "bad-config", r"bad\.py:2: NameError: name 'undefined'"),
        ("_base_ = 'tyni.py'", "missing-config", r"bad\.py: _base_: .*Did you mean .*tiny\.py"),
        ("_base_ = 'bad.py'", "bad-config", "inherits from itself"),
        ("_base_ = 'broken.py'", "bad-config", r"broken\.py:1: Syntax error"),
        ("a = dict(b='${nothing}')", "bad-config", r"bad\.py:1: a\.b: The reference"),
        (
            "custom_imports = dict(imports=['absent'])",
            "missing-module",
            "custom_imports: Importing 'absent' failed",
        ),
    ],
)
def test_a_fault_names_its_file_and_place(text, code, expected):
    Path("bad.py").write_text(text)
    Path("broken.py").write_text("x = dict(")
    with pytest.raises(OdetError, match=expected) as caught:
        load_config("bad.py")
    assert caught.value.finding.cause == code
