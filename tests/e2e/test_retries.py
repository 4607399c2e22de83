"""A failure that the shrinking caused is not the user's. One that it did not cause still is."""

from pathlib import Path

import pytest
from helpers import variant

CODE = """
import torch
from mmdet.models import DETECTORS, FasterRCNN

@DETECTORS.register_module(force=True)
class Fussy(FasterRCNN):
    def forward_train(self, img, *args, **kwargs):
        side, losses = img.shape[-1], super().forward_train(img, *args, **kwargs)
        with open("sides.txt", "a") as file:
            print(side, file=file)
        {line}
        return losses
"""
LARGE = """
model = dict(type="Fussy", train_cfg=dict(rcnn=dict(sampler=dict(num=40))))
data = dict(samples_per_gpu=4)
"""


@pytest.fixture
def attempt(rehearse, request):
    """Rehearses a model that runs a line in each step, on images 640 pixels wide."""

    def run(line, *arguments):
        module = f"fussy_{abs(hash(request.node.name))}"
        Path(f"{module}.py").write_text(CODE.format(line=line))
        config = variant(f"custom_imports = dict(imports=[{module!r}]){LARGE}")
        resize = "data.train.pipeline.2"
        sizes = f"-o{resize}.img_scale=(640,480)", f"-o{resize}.ratio_range=None"
        report = rehearse(config, *sizes, "-odata.val.pipeline.1.img_scale=(640,480)", *arguments)
        sides = set(map(int, Path("sides.txt").read_text().split()))
        return report, sorted(sides - {96})  # The search for a cause undoes the overrides.

    return run


def codes(report):
    return [found["code"] for found in report["findings"] if found["code"] != "pipeline-mismatch"]


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("img[0, 0, 0].topk(300)", 384),
        ("torch.zeros(self.train_cfg.rcnn.sampler.num).topk(32)", 128),
        ("img[3]", 128),
        ("losses['loss_own'] = img[..., 200:].mean() * 0 + losses['loss_cls']", 384),
        ("img + img.new_zeros(640)", 640),
        ("img[0, 0, 0].topk(600)", 640),
        ("assert side == 640, 'must be 640'", 640),
        ("img[0, 0, 0].topk(300)\n        img[3]", 384),
    ],
    ids=[
        "pixels",
        "regions",
        "batch",
        "mean of nothing",
        "fixed size",
        "a message without sizes",
        "a fixed message",
        "both",
    ],
)
def test_a_model_that_needs_more_gets_it(attempt, line, kept):
    report, seen = attempt(line)
    assert report["verdict"] == "pass", report["findings"]
    assert [side for side in seen if side != 640] in ([128], [128, 384])
    assert set(codes(report)) == {"shrunk-too-far"}
    assert {stage["status"] for stage in report["stages"]} == {"passed"}
    sizes = [change["to"][0] for change in report["changes"] if "2.img_scale" in change["key"]]
    assert sizes == ([] if kept == 640 else [kept])


@pytest.mark.parametrize(
    ("line", "sides"),
    [
        ("self.absent", [128]),
        ("assert hasattr(self, 'absent')", [128]),
        ("torch.zeros(2) + torch.zeros(3)", [128, 640]),
        ("img + img.new_zeros(7)", [128, 640]),
        ("self.neck.fpn_convs[0](img)", [128, 640]),
        ("raise torch.OutOfMemoryError() if side > 128 else ValueError()", [128, 384, 640]),
    ],
    ids=[
        "a wrong name",
        "no size in it",
        "two sizes",
        "wrong at every size",
        "channels",
        "no memory",
    ],
)
def test_a_true_fault_is_told_once_as_it_was_first_met(attempt, line, sides):
    report, seen = attempt(line)
    assert (report["verdict"], codes(report), seen) == ("fail", ["crash"], sides)
    assert any(change["to"] == [128, 96] for change in report["changes"])


def test_a_true_fault_behind_one_of_shrinking_is_found(attempt):
    report, _ = attempt("img[0, 0, 0].topk(300); self.absent")
    assert codes(report) == ["crash", "shrunk-too-far"]
    assert "absent" in report["findings"][-2]["message"]


def test_the_config_can_ask_for_larger_images_at_once(attempt):
    report, seen = attempt("img[0, 0, 0].topk(300)", "-o", "debug_config.picture_side=400")
    assert (codes(report), seen) == ([], [384])


def test_a_retry_is_announced_with_its_reason(cli):
    Path("fussy.py").write_text(CODE.format(line="img[3]"))
    output = cli(
        "train", variant(f"custom_imports = dict(imports=['fussy']){LARGE}"), "--debug"
    ).output
    assert "Shrinking may have caused a crash at fussy.py:11. Trying again with images of" in output
