"""Rehearse MMDetection 3 experiments that each have one known fault, and sound ones.

Most of the faults are those that the tests plant in MMDetection 2 configs. A fault counts as found
if an error or a warning has its cause.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from odet.cli import main as odet_main
from odet.data.formats.coco import write_coco
from odet.data.synthetic import draw_synthetic_images
from odet.project.generation import choose_generation
from odet.rehearsal.processes import import_all

PROJECT = Path(__file__).resolve().parents[1] / "tests" / "project"
START = """
_base_ = "tiny3.py"
custom_imports = dict(imports=["scripted3"])
debug_config = dict(pipeline_draws=20, search_work=1)
_train, _val = (_base_[f"{name}_dataloader"].dataset for name in ("train", "val"))
"""
TWELVE = """
train_cfg = dict(max_epochs=12)
param_scheduler = [dict(type="MultiStepLR", milestones=[8, 11])]
"""
REPEATED = "dict(_delete_=True, type='RepeatDataset', times=100, dataset=_train.to_dict(), {})"
LONG = f"{TWELVE}train_dataloader = dict(dataset={REPEATED.format('')})\n"
BY_STEPS = "train_cfg = dict(_delete_=True, type='IterBasedTrainLoop', max_iters=400, {})\n"
RATE = "runner.optim_wrapper.param_groups[0]['lr']"
TRANSFORMS = "runner.train_dataloader.dataset.pipeline.transforms"
BOXES = "s['gt_bboxes'].tensor"


def hook(**settings: object) -> str:
    return hooks({"type": "Does", **settings})


def hooks(*listed: object) -> str:
    return f"custom_hooks = {list(listed)}\n"


def model(**code: str) -> str:
    return f"model = { {'type': 'Scripted', **code} }\n"


def transform(code: str) -> str:
    return f"_train.pipeline.insert(4, { {'type': 'Alters', 'code': code} })\n"


def schedule(*listed: object) -> str:
    return f"train_cfg = dict(max_epochs=12)\nparam_scheduler = {list(listed)}\n"


def steps(**settings: object) -> dict[str, object]:
    return {"type": "MultiStepLR", **settings}


def optimizer(settings: str) -> str:
    return f"optim_wrapper = dict(optimizer=dict({settings}))\n"


OF_MMDETECTION_3 = {
    "metainfo missing": ("_train.metainfo = _val.metainfo = None", "class-count"),
    "metainfo in one split": ("_val.metainfo = None", "misplaced-classes/split"),
    "metainfo in capitals": (
        "_train.metainfo = dict(CLASSES=('cat', 'dog', 'owl'))",
        "misplaced-classes/name",
    ),
    "metainfo on the wrapper": (
        "_names = _train.pop('metainfo')\n"
        f"train_dataloader = dict(dataset={REPEATED.format('metainfo=_names')})",
        "misplaced-classes/wrapper",
    ),
    "evaluator with another file": (
        "val_evaluator = dict(ann_file='data/train.json')",
        "wrong-evaluator/file",
    ),
    "evaluator that only formats": (
        "val_evaluator = dict(format_only=True, outfile_prefix='found')",
        "wrong-evaluator/no-metric",
    ),
    "more epochs, old scheduler": ("train_cfg = dict(max_epochs=30)", "rate-schedule"),
    "cosine of a longer run": (
        schedule({"type": "CosineAnnealingLR", "begin": 150, "end": 300, "T_max": 150}),
        "rate-schedule/wrong-length",
    ),
    "switch of a longer run": (
        "custom_hooks = [dict(type='PipelineSwitchHook', switch_epoch=280, "
        "switch_pipeline=_train.pipeline)]",
        "short-run/switch",
    ),
    "2.x key at the top": ("evaluation = dict(interval=2)", "unread-setting"),
    "2.x key in a transform": (
        "_train.pipeline[3] = dict(type='RandomFlip', flip_ratio=0.5)",
        "unknown-argument",
    ),
    "save_best without its prefix": (
        "default_hooks = dict(checkpoint=dict(save_best='bbox_mAP'))",
        "unknown-metric",
    ),
    "early stopping without its prefix": (
        hooks({"type": "EarlyStoppingHook", "monitor": "bbox_mAP"}),
        "unknown-metric",
    ),
    "scope that finds nothing": ("default_scope = 'mmyolo'", "unknown-scope"),
    "endless epoch": (
        "train_dataloader = dict(sampler=dict(type='InfiniteSampler'))",
        "wrong-sampler/endless",
    ),
    "validation drops a batch": (
        "val_dataloader = dict(batch_size=2, drop_last=True)",
        "wrong-sampler/drops-images",
    ),
    "tracker": ("model = dict(tracker=dict(type='ByteTracker'))", "unsupported-model"),
}
"""Each has its settings, and the cause or code that is wanted."""

CARRIED_OVER = {
    # Settings.
    "rate of zero": (optimizer("lr=0"), "rate-for-batch/zero"),
    "Adam with SGD's rate": (optimizer("lr=0.1"), "rate-for-batch"),
    "AdamW's decay for SGD": (optimizer("type='SGD', weight_decay=0.05"), "odd-value/optimizer"),
    "tiny clipping": ("optim_wrapper = dict(clip_grad=dict(max_norm=1e-3))", "odd-value/optimizer"),
    "long warm-up": (schedule({"type": "LinearLR", "by_epoch": False, "end": 500}), "long-warmup"),
    "late steps": (schedule(steps(milestones=[16, 22])), "rate-schedule/late-steps"),
    "early steps": (schedule(steps(milestones=[1, 2])), "rate-schedule/early-steps"),
    "floor above the rate": (
        schedule({"type": "CosineAnnealingLR", "T_max": 12, "eta_min": 0.05}),
        "rate-schedule/min-lr",
    ),
    "epochs in a run of steps": (BY_STEPS.format("val_interval=100"), "rate-schedule/wrong-unit"),
    "evaluation at every step": (BY_STEPS.format("val_interval=1"), "odd-interval/too-frequent"),
    "never evaluated": ("train_cfg = dict(val_begin=13)", "odd-interval/never-evaluated"),
    "late checkpoint": (
        "default_hooks = dict(checkpoint=dict(interval=5000))",
        "odd-interval/late-checkpoint",
    ),
    "no checkpoint": ("default_hooks = dict(checkpoint=None)", "no-checkpoints"),
    "long accumulation": ("optim_wrapper = dict(accumulative_counts=64)", "short-run/accumulation"),
    "slow average": (hooks({"type": "EMAHook"}), "short-run/ema"),
    "average given its decay": (
        hooks({"type": "EMAHook", "ema_type": "ExpMomentumEMA", "momentum": 0.9998}),
        "odd-value/ema-momentum",
    ),
    "high threshold": ("model = dict(test_cfg=dict(score_thr=0.5))", "odd-value/test-threshold"),
    "negative weight": (
        "model = dict(bbox_head=dict(loss_bbox=dict(loss_weight=-1)))",
        "odd-value/loss-weight",
    ),
    "unread variable": ("max_epochs = 24", "unread-setting/variable"),
    "stale variable": ("train_pipeline = [dict(type='LoadImageFromFile')]", "stale-variable"),
    "misspelt type": ("model = dict(neck=dict(type='FNP'))", "unknown-type"),
    "wrong class count": ("model = dict(bbox_head=dict(num_classes=80))", "class-count"),
    "class in capitals": (
        "_train.metainfo = _val.metainfo = dict(classes=('Cat', 'dog', 'owl'))",
        "unknown-class",
    ),
    "one class without a comma": ("_train.metainfo = dict(classes=('cat'))", "bad-config"),
    "key of no parameter": (
        "optim_wrapper = dict(paramwise_cfg=dict(bypass_duplicate=True, "
        "custom_keys=dict(backbones=dict(lr_mult=0.1))))",
        "unread-setting/custom-key",
    ),
    "frozen at random": ("model = dict(backbone=dict(frozen_stages=4))", "frozen-at-random"),
    # Pipelines.
    "statistics from 0 to 1": (
        "model = dict(data_preprocessor=dict(mean=[0.45] * 3, std=[0.2] * 3))",
        "bad-normalisation/unit-range",
    ),
    "normalised twice": (
        "_train.pipeline.insert(4, dict(type='Normalize', mean=[128] * 3, std=[64] * 3))",
        "bad-normalisation/twice",
    ),
    "not normalised": (
        "model = dict(data_preprocessor=dict(mean=None, std=None), "
        "backbone=dict(init_cfg=dict(type='Pretrained', checkpoint='torchvision://resnet18')))",
        "bad-normalisation/missing",
    ),
    "grey in validation": ("_val.pipeline[0].color_type = 'grayscale'", "pipeline-mismatch/colour"),
    "stretched in validation": (
        "_val.pipeline[1].keep_ratio = False",
        "pipeline-mismatch/aspect-ratio",
    ),
    "larger in validation": (
        "_val.pipeline[1].scale = _val.pipeline[2].size = (384, 256)",
        "pipeline-mismatch/scale",
    ),
    "random validation": (
        "_val.pipeline.insert(1, dict(type='PhotoMetricDistortion'))",
        "random-scoring/augmentation",
    ),
    "validation on training data": (
        "_val.update(ann_file='train.json', data_prefix=dict(img='train/'))\n"
        "val_evaluator = dict(ann_file='data/train.json')",
        "leak",
    ),
    "rare crash": (transform("np.random.rand() < 0.05 and s['x']"), "crash"),
    "image flipped alone": (transform("s['img'] = s['img'][::-1]"), "bad-sample/misplaced-boxes"),
    "labels from 1": (transform("s['gt_bboxes_labels'] += 1"), "bad-sample/label-range"),
    "boxes as sizes": (transform(f"{BOXES}[:, 2:] -= {BOXES}[:, :2]"), "bad-sample"),
    "transform that seeds": (transform("np.random.seed(0)"), "bad-sample"),
    # Hooks.
    "hook in epoch 9": (TWELVE + hook(after_train_epoch="runner.epoch == 8 and runner.x"), "crash"),
    "hook at a step": (
        LONG + hook(at=4321, before_train_iter="runner.iter == self.at and runner.x"),
        "crash",
    ),
    "hook at a round step": (
        LONG + hook(after_train_iter="runner.iter + 1 == 2300 and runner.x"),
        "crash",
    ),
    "hook after the run": (hook(after_run="runner.x"), "crash"),
    "hook in validation": (hook(after_val_epoch="metrics['bbox_mAP']"), "crash"),
    "mode switch on a plain dataset": (
        TWELVE + hooks({"type": "YOLOXModeSwitchHook", "num_last_epochs": 3}),
        "crash",
    ),
    "hook that breaks the model": (
        TWELVE + hook(before_train_epoch="if runner.epoch == 5: del runner.model.neck"),
        "crash",
    ),
    "hook that breaks the pipeline": (
        TWELVE + hook(before_train_epoch=f"if runner.epoch == 9: {TRANSFORMS}[2].scale = 'a'"),
        "crash",
    ),
    "hook that breaks evaluation": (
        TWELVE
        + hook(before_train_epoch="if runner.epoch == 6: runner.model.bbox_head.test_cfg.nms = 3"),
        "crash",
    ),
    "hook that stores an object": (
        hook(before_save_checkpoint="checkpoint['x'] = object()"),
        "unsavable-state",
    ),
    "hook that workers do not hear": (
        "train_dataloader = dict(num_workers=2, persistent_workers=True)\n"
        + hook(before_train_epoch=f"if runner.epoch == 2: {TRANSFORMS}[3].prob = 0.1"),
        "stale-workers",
    ),
    "misspelt stage": (hooks({"type": "Misspelt"}), "idle-hook/unknown-stage"),
    "epoch that never comes": (
        hooks({"type": "StartsLate", "start_epoch": 20}),
        "idle-hook/after-the-end",
    ),
    "negative rate": (
        hook(before_train_iter=f"{RATE} = 1e-2 - runner.iter / 1e3"),
        "bad-rate/invalid",
    ),
    "rate that fades": (schedule({"type": "ExponentialLR", "gamma": 0.1}), "bad-rate/negligible"),
    "rate that a resume forgets": (
        hook(n=0, before_train_iter=f"self.n += 1; {RATE} = 0.01 / self.n"),
        "resume-differs/learning-rate",
    ),
    "average that a resume forgets": (
        hooks({"type": "AveragesTheLoss"}),
        "resume-differs/attribute",
    ),
    "evaluation mode left on": (
        hook(after_train_iter="runner.iter == 1 and runner.model.eval()"),
        "hook-effect/eval-mode",
    ),
    "freezing that is undone": (
        hook(before_train="runner.model.backbone.layer1.eval()"),
        "hook-effect/undone",
    ),
    "weights drawn anew": (
        hook(before_train_epoch="[p.data.normal_(0, 0.1) for p in runner.model.parameters()]"),
        "hook-effect/replaced-weights",
    ),
    "losses kept with their graphs": (
        hook(kept=[], after_train_iter="self.kept.append(outputs['loss'])"),
        "memory-leak/tensors",
    ),
    "collective on rank 0": (hooks({"type": "SumsOnRank0"}), "lone-collective"),
    # Models.
    "head that counts to a crash": (
        LONG + model(built="self.n = 0", trained="self.n += 1; assert self.n < 4000"),
        "crash",
    ),
    "loss that is not finite": (model(trained="losses['loss_cls'][0] /= 0"), "non-finite-loss"),
    "unused layer": (model(built="self.neck.spare = torch.nn.Linear(2, 2)"), "unused-parameter"),
    "layers in a list": (
        model(
            built="self.more = [torch.nn.Conv2d(3, 1, 1)]",
            trained="losses['loss_more'] = self.more[0].to(images.device)(images).abs().mean()",
        ),
        "unoptimised-parameter/not-in-model",
    ),
    "detached loss": (
        model(trained="losses['loss_cls'] = sum(losses['loss_cls']).detach()"),
        "untrained-loss/no-gradient",
    ),
    "loss by another name": (
        model(trained="losses['extra'] = sum(losses['loss_cls']) * 2"),
        "untrained-loss/not-summed",
    ),
    "loss only with boxes": (
        model(trained="if len(samples[0].gt_instances): losses['loss_x'] = losses['loss_cls'][0]"),
        "unsteady-loss",
    ),
    "loss with the wrong sign": (
        model(trained="losses['loss_bbox'] = -sum(losses['loss_bbox'])"),
        "odd-loss/negative",
    ),
    "loss that is summed": (
        model(trained="losses['loss_cls'] = sum(losses['loss_cls']) * 1e5"),
        "odd-loss/dominant",
    ),
    "tensor left on the CPU": (
        model(trained="images.flatten()[:2] + torch.ones(2)"),
        "wrong-device",
    ),
    "recomputing with unused parameters": (
        "find_unused_parameters = True\nmodel = dict(backbone=dict(with_cp=True))",
        "refused-by-ddp/recomputed",
    ),
    "strides of other maps": (
        "model = dict(bbox_head=dict(anchor_generator=dict(strides=[4, 8, 16])))",
        "miswired/strides",
    ),
    "crash when nothing is detected": (
        model(tested="results[0].pred_instances.scores.max()"),
        "crash",
    ),
    "detections that are not rescaled": (
        model(tested="if rescale: results[0].pred_instances.bboxes *= 0.3"),
        "bad-detections/not-rescaled",
    ),
    "dropout in testing": (
        model(
            built="self.bbox_head.rtm_reg[0].register_forward_hook("
            "lambda *call: torch.nn.functional.dropout(call[2]))"
        ),
        "bad-detections/random",
    ),
    "proposal numbers without 100": (
        "val_evaluator = dict(proposal_nums=(1, 10, 50))",
        "imperfect-score/ground-truth",
    ),
    "too few detections": (
        "model = dict(test_cfg=dict(max_per_img=2))",
        "imperfect-score/detection-limit",
    ),
}

SOUND = {
    "plain": "",
    "long": LONG,
    "by steps": BY_STEPS.format("val_interval=100")
    + "param_scheduler = [dict(type='CosineAnnealingLR', by_epoch=False, T_max=400)]\n"
    + "default_hooks = dict(checkpoint=dict(by_epoch=False, interval=100))\n"
    + "log_processor = dict(by_epoch=False)",
    "average and best": "default_hooks = dict(checkpoint=dict(save_best='coco/bbox_mAP'))\n"
    + hooks({"type": "EMAHook", "ema_type": "ExpMomentumEMA", "priority": 49}),
    "early stopping": hooks({"type": "EarlyStoppingHook", "monitor": "coco/bbox_mAP"}),
    "plateau": "param_scheduler = [dict(type='ReduceOnPlateauLR', monitor='coco/bbox_mAP', "
    "rule='greater')]",
    "one cycle": "param_scheduler = [dict(type='OneCycleLR', eta_max=0.004, "
    "convert_to_iter_based=True, end=3)]",
    "mixed precision": "optim_wrapper = dict(type='AmpOptimWrapper', loss_scale='dynamic')",
    "accumulation": "optim_wrapper = dict(accumulative_counts=2)",
    "boxes from the loader": "val_evaluator = dict(ann_file=None, classwise=True)\n"
    "_val.pipeline[-1].meta_keys = 'img_id img_path ori_shape img_shape scale_factor'.split()\n"
    "_val.pipeline[-1].meta_keys += ['instances']",
    "no validation": "val_cfg = val_dataloader = val_evaluator = None",
    "hook that logs": hook(after_train_iter="runner.message_hub.update_scalar('train/x', 1)"),
}


def grave_findings(folder: Path = Path("run")) -> list[dict[str, str]]:
    findings = json.loads((folder / "debug" / "report.json").read_bytes())["findings"]
    return [finding for finding in findings if finding["severity"] != "note"]


def is_found(wanted: str, findings: list[dict[str, str]]) -> bool:
    return any(wanted in (one["code"], one["cause"]) for one in findings)


def rehearse(settings: str) -> list[dict[str, str]]:
    Path("planted.py").write_text(START + settings)
    shutil.rmtree("run", ignore_errors=True)
    sys.stdout.flush()
    if child := os.fork():
        os.waitpid(child, 0)
        return grave_findings()
    try:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        odet_main(["train", "planted.py", "--debug", "--work-dir", "run", "--world-size", "1"])
    finally:
        os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the cases with these names")
    names = parser.parse_args().names
    choose_generation(3, __file__)
    import_all()
    os.chdir(shutil.copytree(PROJECT, Path(tempfile.mkdtemp(), "project")))
    for seed, (split, count) in enumerate({"train": 10, "val": 5}.items()):
        images = draw_synthetic_images(Path("data", split), ("cat", "dog", "owl"), count, seed)
        write_coco(images, Path("data", f"{split}.json"))
    sound = {name: (settings, None) for name, settings in SOUND.items()}
    groups: dict[str, Mapping[str, tuple[str, str | None]]]
    groups = {"Found": OF_MMDETECTION_3 | CARRIED_OVER, "Left alone": sound}
    for title, cases in groups.items():
        chosen = {name: case for name, case in cases.items() if name in names or not names}
        right = 0
        for name, (settings, wanted) in chosen.items():
            findings = rehearse(settings)
            right += (is_right := not findings if wanted is None else is_found(wanted, findings))
            print("ok  " if is_right else "MISS", name, *(one["cause"] for one in findings))
            for one in () if is_right else findings:
                print("      ", one["where"], one["message"].replace("\n", " "))
        print(f"{title}: {right} of {len(chosen)}.")
    shutil.rmtree(Path.cwd().parent)


if __name__ == "__main__":
    main()
