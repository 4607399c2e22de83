"""Run the pipeline stage's checks on the project's data, without a model or a config file."""

from dataclasses import dataclass, field
from importlib import import_module
from unittest.mock import patch

from helpers import CLASSES, REPOSITORY

from odet.backends.mmdet2.datasets import build_datasets
from odet.backends.mmdet2.patches.datasets import limit_redraws
from odet.checks import run_checks
from odet.checks.context import Context
from odet.checks.pipeline.sampling import record_pipelines
from odet.diagnostics.tracebacks import describe
from odet.framework import framework

LOAD, ANNOTATE = dict(type="LoadImageFromFile"), dict(type="LoadAnnotations", with_bbox=True)
RESIZE, FLIP = dict(type="Resize", img_scale=(96, 64)), dict(type="RandomFlip", flip_ratio=0.5)
NORMALIZE = dict(type="Normalize", mean=[128] * 3, std=[64] * 3)
PAD, BUNDLE = dict(type="Pad", size_divisor=32), dict(type="DefaultFormatBundle")
FLIP_WITH_BOXES = (
    "b, h = s['gt_bboxes'].copy(), s['img'].shape[0]; s['img'] = s['img'][::-1].copy(); "
    "s['gt_bboxes'][:, 1::2] = h - b[:, :0:-2]"
)


def alters(code, **settings):
    """A transform of the user's that runs some code on the sample `s`."""
    return dict(type="Alters", code=code, **settings)


def training(*transforms, at=4, masks=False):
    """A transform at 4 gets the resized 8-bit image, at 5 a normalised and at 6 a padded one."""
    collect = dict(type="Collect", keys=["img", "gt_bboxes", "gt_labels", *["gt_masks"] * masks])
    steps = [LOAD, ANNOTATE | {"with_mask": masks}, RESIZE, FLIP, NORMALIZE, PAD, BUNDLE, collect]
    return [*steps[:at], *transforms, *steps[at:]]


def validation(*transforms):
    steps = [dict(type="Resize"), dict(type="RandomFlip"), NORMALIZE, PAD, BUNDLE]
    steps.append(dict(type="Collect", keys=["img"]))
    return [LOAD, *transforms, dict(type="MultiScaleFlipAug", img_scale=(96, 64), transforms=steps)]


def split(name, pipeline, **settings):
    files = dict(ann_file=f"data/{name}.json", img_prefix=f"data/{name}")
    return dict(type="CocoDataset", classes=CLASSES, pipeline=pipeline, **files) | settings


@dataclass
class Checked:
    context: Context
    crashes: list[str] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)

    @property
    def findings(self):
        """The text of the findings, by severity and full code."""
        texts = {}
        for found in self.context.findings:
            key = f"{found.severity} {found.cause}"
            texts[key] = f"{texts.get(key, '')} {found}".strip()
        return texts

    @property
    def is_clean(self):
        return not (self.context.findings or self.crashes)


def prepare(train=None, val=None, settings=(), **budgets):
    """Builds the datasets. Each split is a pipeline or a whole dataset, and `val` is optional."""
    with patch("sys.path", [str(REPOSITORY / "tests" / "project")]):
        import_module("scripted")
    splits = {"train": train or training(), "val": val or validation()}
    data = {name: split(name, one) if type(one) is list else one for name, one in splits.items()}
    values = dict(data=data, no_validate=val is None, debug_config={"pipeline_draws": 10} | budgets)
    context = Context(framework().make_config(values | dict(settings), None, ""), is_rehearsal=True)
    checked = Checked(context)
    context.not_tested = checked.untested.append
    context.on_crash = lambda error, why, _: checked.crashes.append(f"{describe(error)}\n{why}")
    context.datasets = build_datasets(context.cfg)
    limit_redraws(context.datasets.train)
    return checked


def record(*arguments, **budgets):
    checked = prepare(*arguments, **budgets)
    checked.context.pipelines = record_pipelines(checked.context.config, checked.context)
    return checked


def check(*arguments, **budgets):
    checked = record(*arguments, **budgets)
    run_checks("pipeline", checked.context)
    return checked
