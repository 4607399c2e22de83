"""Plain faults of a config are found without running it, and nothing is guessed."""

from pathlib import Path

import pytest
from helpers import variant

from odet.config.preview import early_findings

BASE = "mmdet::faster_rcnn/faster_rcnn_r50_fpn_1x_coco.py"
HERE = """
root = "data/"
data = dict(
    train=dict(ann_file=root + "train.json", img_prefix=f"{root}train"),
    val=dict(ann_file=root + "val.json"),
)
"""


def found(text, overridden=(), base=BASE):
    return [str(one) for one in early_findings(variant(text, base=base), overridden)]


def test_an_annotation_file_that_is_not_there_is_named_with_its_line():
    assert found(HERE) == []
    (only,) = found(HERE.replace("val.json", "vall.json"))
    assert only.startswith("variant.py:6: data.val.ann_file: data/vall.json is not on this machine")
    assert "Did you mean data/val.json?" in only


def test_a_base_that_is_missing_or_broken_is_named_at_any_depth():
    Path("middle.py").write_text("import os\n_base_ = ['broken.py']\n")
    assert "middle.py: _base_: There is no config file broken.py" in found("", base="middle.py")[0]
    Path("broken.py").write_bytes(b"\xef\xbb\xbfa = 1\r\nb = dict(\r\n")
    assert found("", base="middle.py")[0].startswith("broken.py:2: Syntax error")


@pytest.mark.parametrize(
    "rest",
    [
        "import os\ndata = dict(train=dict(ann_file=os.path.join('data', 'train.json')))",
        "for split in ('train', 'val'):\n    data[split]['ann_file'] = f'data/{split}.json'",
        "data['train'].update(ann_file='data/train.json')",
        "data = dict(train=dict(ann_file={{_base_.data_root}}))",
        "data = dict(train=dict(ann_file='${root}train.json'))",
        "root = open('ran.txt', 'w').name\ndata = dict(train=dict(ann_file=root))",
        "data = dict(train=[1], val=dict(_delete_=True))",
    ],
)
def test_what_cannot_be_known_without_running_the_file_is_left_alone(rest):
    assert found(HERE.replace(".json", ".old") + rest) == []
    assert not Path("ran.txt").exists()


def test_an_override_may_name_other_files():
    assert len(found("")) == 2
    assert found("", ["data.train.ann_file"]) == []
