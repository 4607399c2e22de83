"""Late crashes and silent waste are found with their cause, and sound code raises no alarm."""

from pathlib import Path

import pytest
import torch
from helpers import ITERATION_BASED, SCRIPTED, hook, take_events, variant

import odet

pytestmark = pytest.mark.usefixtures("few_pipeline_draws")

TWELVE = "runner = dict(max_epochs=12)\nlr_config = dict(step=[8, 11])\n"
# 12 epochs of 500 steps: more than a rehearsal visits.
LONG = TWELVE + (
    "data = dict(train=dict(_delete_=True, type='RepeatDataset', times=100, "
    "dataset={{_base_.data.train}}))\n"
)
READS_SCORE = "runner.log_buffer.output.get('bbox_mAP', 0)"


def model(**code):
    return f"model = { {'type': 'Scripted', **code} }\n"


def coder(back):
    settings = {"type": "Scales", "forth": 5, "back": back}
    return f"model = dict(rpn_head=dict(bbox_coder={settings}))"


def assigner(first):
    settings = {"type": "CountsFrom", "first": first}
    return f"model = dict(train_cfg=dict(rpn=dict(assigner={settings})))"


def box_loss(code):
    return f"model = dict(rpn_head=dict(loss_bbox={ {'type': 'Reduces', 'code': code} }))"


@pytest.fixture
def alarms(rehearse):
    """Errors and warnings, as text by severity and code, and by severity and cause."""

    def run(settings, *arguments, world_size=1):
        report = rehearse(variant(SCRIPTED + settings), "--world-size", world_size, *arguments)
        grave = [found for found in report["findings"] if found["severity"] != "note"]
        texts = {}
        for found in grave:
            for name in {found["code"], found["cause"]}:
                key = f"{found['severity']} {name}"
                texts[key] = " ".join((texts.get(key, ""), *map(str, found.values())))
        return texts

    return run


FAULTS = {
    "hook in epoch 9": (
        TWELVE + hook(after_train_epoch="runner.epoch == 8 and runner.modle"),
        "error crash",
        "in epoch 9, in Does.after_train_epoch",
    ),
    "hook at a step in its settings": (
        LONG + hook(at=4321, before_train_iter="runner.iter == self.at and runner.modle"),
        "error crash",
        "step 4,322",
    ),
    "hook at a step in its code": (
        LONG + "custom_hooks = [dict(type='FailsAtANumberInItsCode')]",
        "error crash",
        "head.eval()",
    ),
    "hook at a round step": (
        LONG + hook(after_train_iter="runner.iter + 1 == 2300 and runner.modle"),
        "error crash",
        "step 2,300",
    ),
    "hook that forgets the wrapper": (
        hook(after_run="runner.model.neck"),
        "error crash",
        "runner.model.module.neck",
    ),
    "hook after the run": (hook(after_run="runner.modle"), "error crash", "after_run"),
    "hook that reads a score too early": (
        "evaluation = dict(interval=3)\n"
        + hook(priority="LOW", after_train_epoch="runner.meta['hook_msgs']['best_score']"),
        "error crash",
        "best_score",
    ),
    "mode switch on a plain dataset": (
        TWELVE + "custom_hooks = [dict(type='YOLOXModeSwitchHook', num_last_epochs=3)]",
        "error crash",
        "update_skip_type_keys",
    ),
    "hook that breaks the model": (
        TWELVE + hook(before_train_epoch="if runner.epoch == 5: model.neck.num_outs = 3"),
        "error crash",
        "in epoch 6",
    ),
    "hook that breaks the model for one epoch": (
        TWELVE
        + model(trained="assert self.epoch != 7")
        + hook(before_train_epoch="model.epoch = runner.epoch"),
        "error crash",
        "in epoch 8",
    ),
    "hook that breaks the pipeline": (
        TWELVE
        + hook(
            before_train_epoch="if runner.epoch == 9: "
            "runner.data_loader.dataset.pipeline.transforms[2].img_scale = 5"
        ),
        "error crash",
        "in epoch 10",
    ),
    "hook that breaks evaluation": (
        TWELVE + hook(before_train_epoch="if runner.epoch == 6: model.test_cfg.rcnn.nms = 3"),
        "error crash",
        "in epoch 7",
    ),
    "hook that stores an object": (
        TWELVE + hook(before_train_epoch="if runner.epoch == 6: runner.meta['x'] = object()"),
        "error unsavable-state",
        "runner.meta.x",
    ),
    "hook that workers do not hear": (
        "data = dict(workers_per_gpu=2, persistent_workers=True)\n"
        + hook(
            before_train_epoch="if runner.epoch == 2: "
            "runner.data_loader.dataset.pipeline.transforms[3].flip_ratio = 0.1"
        ),
        "warning stale-workers",
        "flip_ratio",
    ),
    "hook with a misspelt stage": (
        "custom_hooks = [dict(type='Misspelt')]",
        "warning idle-hook/unknown-stage",
        "'after_train_epoch'",
    ),
    "hook for a phase that never comes": (
        "custom_hooks = [dict(type='WaitsForValidation')]",
        "warning idle-hook/stage-not-reached",
        "after_val_epoch",
    ),
    "negative rate": (
        hook(before_train_iter="runner.optimizer.param_groups[0]['lr'] = 1e-2 - runner.iter / 1e3"),
        "error bad-rate/invalid",
        "step 12",
    ),
    "rate that fades at once": (
        TWELVE.replace("step=[8, 11]", "_delete_=True, policy='exp', gamma=0.1"),
        "warning bad-rate/negligible",
        "of the run",
    ),
    "rate that a resume forgets": (
        hook(
            n=0,
            before_train_iter="self.n += 1; runner.optimizer.param_groups[0]['lr'] = 0.01 / self.n",
        ),
        "warning resume-differs/learning-rate",
        "in a resumed run",
    ),
    "average that a resume forgets": (
        "custom_hooks = [dict(type='AveragesTheLoss')]",
        "warning resume-differs/attribute",
        "ema",
    ),
    "head that counts to a crash": (
        LONG + model(built="self.n = 0", trained="self.n += 1; assert self.n < 4000"),
        "error crash",
        "AssertionError",
    ),
    "counter that starts in the class": (
        "model = dict(neck=dict(type='FailsAtTheFifthCall'))",
        "error non-finite-loss",
        "step 5",
    ),
    "unused layer": (
        model(built="self.neck.spare = torch.nn.Linear(2, 2)"),
        "warning unused-parameter",
        "neck.spare",
    ),
    "layers in a list": (
        model(
            built="self.more = [torch.nn.Conv2d(3, 1, 1)]",
            trained="losses['loss_more'] = self.more[0].to(img.device)(img).abs().mean()",
        ),
        "warning unoptimised-parameter/not-in-model",
        "ModuleList",
    ),
    "detached loss": (
        model(trained="losses['loss_cls'] = losses['loss_cls'].detach()"),
        "warning untrained-loss/no-gradient",
        "loss_cls",
    ),
    "loss without loss in its name": (
        model(trained="losses['extra'] = losses['loss_cls'] * 2"),
        "warning untrained-loss/not-summed",
        "extra",
    ),
    "loss only with boxes": (
        model(trained="if len(boxes[0]): losses['loss_more'] = losses['loss_cls'] * 2"),
        "warning unsteady-loss",
        "loss_more is missing for an image with no boxes",
    ),
    "recomputing with find_unused_parameters": (
        "find_unused_parameters = True\nmodel = dict(backbone=dict(with_cp=True))",
        "warning refused-by-ddp/recomputed",
        "with_cp",
    ),
    "crash when nothing is detected": (
        model(tested="np.vstack(results[0])[:, 4].max()"),
        "error crash",
        "nothing is detected",
    ),
    "scoring that misreads boxes": (
        "data = dict(val=dict(type='ScoresCornersAsSizes'))",
        "warning imperfect-score/ground-truth",
        "bbox_mAP",
    ),
    "proposal numbers without 100": (
        "evaluation = dict(proposal_nums=(1, 10, 50))",
        "warning imperfect-score/ground-truth",
        "bbox_mAP -1",
    ),
    "too few detections an image": (
        "model = dict(test_cfg=dict(rcnn=dict(max_per_img=2)))",
        "warning imperfect-score/detection-limit",
        "67% of the boxes",
    ),
    "hook that leaves evaluation mode on": (
        hook(after_train_iter="runner.iter == 1 and model.eval()"),
        "warning hook-effect/eval-mode",
        "evaluation mode for step 3",
    ),
    "freezing that train() undoes": (
        hook(before_run="model.backbone.layer1.eval()"),
        "warning hook-effect/undone",
        "the mode of backbone.layer1",
    ),
    "rate that the schedule puts back": (
        hook(after_train_epoch="if runner.epoch == 0: runner.optimizer.param_groups[0]['lr'] /= 9"),
        "warning hook-effect/undone",
        "lr_config's hook",
    ),
    "weights drawn anew": (
        hook(before_train_epoch="[p.data.normal_(0, 0.1) for p in model.parameters()]"),
        "warning hook-effect/replaced-weights",
        "replaces the trained weights",
    ),
    "gradients that are never cleared": (
        "optimizer_config = dict(type='Optimises', code='loss.backward(); optimizer.step()')",
        "warning hook-effect/gradients-not-cleared",
        "does not clear",
    ),
    "gradients that are cleared too soon": (
        "optimizer_config = dict(type='Optimises', "
        "code='loss.backward(); optimizer.zero_grad(); optimizer.step()')",
        "warning hook-effect/no-gradients",
        "no gradients",
    ),
    "losses kept with their graphs": (
        hook(kept=[], after_train_iter="self.kept.append(runner.outputs['loss'])"),
        "warning memory-leak/tensors",
        "Does.kept",
    ),
    "hook for an epoch that never comes": (
        "custom_hooks = [dict(type='StartsLate', start_epoch=20)]",
        "warning idle-hook/after-the-end",
        "start_epoch is 20",
    ),
    "loss with a graph but no slope": (
        model(trained="losses['loss_cls'] = losses['loss_cls'].data + 0 * losses['loss_cls']"),
        "warning untrained-loss/no-gradient",
        "loss_cls",
    ),
    "loss with the wrong sign": (
        model(trained="losses['loss_cls'] = -losses['loss_cls']"),
        "warning odd-loss/negative",
        "below 0",
    ),
    "loss that is summed": (
        model(trained="losses['loss_cls'] = losses['loss_cls'] * 1e4"),
        "warning odd-loss/dominant",
        "while the other terms",
    ),
    "IoU loss on offsets": (
        "model = dict(roi_head=dict(bbox_head=dict(loss_bbox=dict(type='GIoULoss'))))",
        "warning miswired/box-targets",
        "reg_decoded_bbox",
    ),
    "strides of other maps": (
        "model = dict(roi_head=dict(bbox_roi_extractor=dict(featmap_strides=[8, 16, 32, 64])))",
        "warning miswired/strides",
        "[4, 8, 16, 32]",
    ),
    "softmax before the loss": (
        model(
            built="self.roi_head.bbox_head.fc_cls.register_forward_hook(lambda *c: c[2].softmax(1))"
        ),
        "warning miswired/activated-scores",
        "softmax",
    ),
    "detections that are not rescaled": (
        model(tested="if rescale: results[0][:] = [boxes * 0.3 for boxes in results[0]]"),
        "warning bad-detections/not-rescaled",
        "rescale=True",
    ),
    "dropout in testing": (
        model(
            built="self.roi_head.bbox_head.fc_cls.register_forward_hook("
            "lambda *call: torch.nn.functional.dropout(call[2]))"
        ),
        "warning bad-detections/random",
        "differently",
    ),
    "key of no parameter": (
        "optimizer = dict(paramwise_cfg=dict(custom_keys=dict(backbones=dict(lr_mult=0.1))))",
        "warning unread-setting/custom-key",
        "'backbone'",
    ),
    "frozen with random weights": (
        "model = dict(backbone=dict(frozen_stages=4))",
        "warning frozen-at-random",
        "layer1",
    ),
    "AdamW's decay for SGD": ("optimizer = dict(weight_decay=0.05)", "warning odd-value", "AdamW"),
    "collective on rank 0": (
        "custom_hooks = [dict(type='SumsOnRank0')]",
        "warning lone-collective",
        "dist.all_reduce",
    ),
    "collective after the other ranks have left": (
        "custom_hooks = [dict(type='WaitsOnRank0')]",
        "warning lone-collective",
        "dist.barrier",
    ),
    "tensor in the log": (
        hook(after_train_iter="runner.log_buffer.output['norm'] = torch.ones(())"),
        "error crash",
        "cannot hold norm",
    ),
    "result that is thrown away": (
        "custom_hooks = [dict(type='Clamps')]",
        "warning lost-result",
        "parameter.data.clamp(-1, 1)",
    ),
    "coder that does not undo itself": (
        coder(back=5),
        "warning miswired/box-coder",
        "Scales decodes",
    ),
    "assigner that counts from 0": (
        assigner(first=0),
        "warning miswired/assigner",
        "counts boxes from 1",
    ),
    "forward hooks that pile up": (
        hook(before_train_iter="model.neck.register_forward_hook(lambda *call: None)"),
        "warning memory-leak/forward-hooks",
        "times on FPN",
    ),
    "buffer that keeps a graph": (
        model(
            built="self.register_buffer('last', torch.zeros(()))",
            trained="self.last = losses['loss_cls']",
        ),
        "warning memory-leak/buffer-graph",
        "Scripted.last",
    ),
    "score that is looked for too early": (
        hook(after_train_epoch=READS_SCORE),
        "warning idle-hook/metric-not-found",
        "priority=75",
    ),
    "score that is looked for by another name": (
        hook(priority=75, after_train_epoch=READS_SCORE.replace("bbox_", "")),
        "warning idle-hook/metric-not-found",
        "bbox_mAP",
    ),
    "parameter group that a resume lacks": (
        hook(
            before_train_epoch="if runner.epoch == 2: runner.optimizer.add_param_group(dict("
            "params=runner.optimizer.param_groups[0]['params'].pop(), initial_lr=0.001))"
        ),
        "warning resume-crash",
        "optimizer's groups",
    ),
    "misspelt setting of NMS": (
        "model = dict(test_cfg=dict(rcnn=dict(nms=dict(iou_thresh=0.5))))",
        "error unknown-argument",
        "model.test_cfg.rcnn.nms.iou_thresh",
    ),
    "flip that nothing makes": (
        "steps = __import__('runpy').run_path('tiny.py')['test_pipeline']\n"
        "steps[1]['flip'] = True\ndel steps[1]['transforms'][1]\n"
        "data = dict(val=dict(pipeline=steps))",
        "warning pipeline-mismatch",
        "mirrored",
    ),
    "loss without its weights": (
        box_loss("error.sum() / n"),
        "warning miswired/loss-weight",
        "`weight`",
    ),
    "mean over all anchors": (
        box_loss("(error * w).mean()"),
        "warning miswired/loss-average",
        "`avg_factor`",
    ),
    "kernel that is drawn anew": (
        model(built="self.neck.fpn_convs[0].conv.weight.data.copy_(torch.eye(3))"),
        "warning overwritten-weights",
        "neck.fpn_convs.0.conv.weight",
    ),
    "one factor for a whole batch": (
        "data = dict(val=dict(samples_per_gpu=2))\n"
        + model(tested="if rescale: results[-1][:] = [boxes * 2 for boxes in results[-1]]"),
        "warning bad-detections/not-rescaled",
        "own scale_factor",
    ),
    "average that never forgets": (
        "custom_hooks = [dict(type='EMAHook')]",
        "warning short-run",
        "the initial ones",
    ),
    "checkpoints that delete each other": (
        "checkpoint_config = dict(type='OwnSaves', filename_tmpl='model.pth', max_keep_ckpts=1)",
        "warning no-checkpoints/all-deleted",
        "spares the newest",
    ),
    "loss with a weight of 0": (
        "model = dict(rpn_head=dict(loss_bbox=dict(loss_weight=0)))",
        "warning untrained-loss/always-zero",
        "loss_rpn_bbox",
    ),
    "optimizer that never steps": (
        "optimizer_config = dict(type='Optimises', code='optimizer.zero_grad(); loss.backward()')",
        "warning hook-effect/no-optimizer-step",
        "never steps",
    ),
    "rate that a hook keeps doubling": (
        "lr_config = None\n"
        + hook(before_train_iter="runner.optimizer.param_groups[0]['lr'] = 1.0"),
        "warning bad-rate/excessive",
        "where the config sets 0.01",
    ),
    "layer that the optimizer lacks": (
        hook(before_run="runner.optimizer.param_groups[0]['params'].pop()"),
        "warning unoptimised-parameter/not-in-optimizer",
        "fc",
    ),
    "boxes with their sides swapped": (
        model(tested="results[0][:] = [boxes[:, [2, 3, 0, 1, 4]] for boxes in results[0]]"),
        "warning bad-detections/not-corners",
        "left, top, right, bottom",
    ),
    "state that is no part of a checkpoint": (
        model(
            built="self.register_buffer('seen', torch.zeros(()))\n"
            "self._register_load_state_dict_pre_hook(lambda saved, *_: saved['seen'].zero_())",
            trained="self.seen += 1",
        ),
        "warning resume-differs/model",
        "seen",
    ),
    "optimizer that is not saved": (
        "auto_resume = True\ncheckpoint_config = dict(save_optimizer=False)",
        "warning resume-differs/optimizer",
        "save_optimizer",
    ),
    "the worst kept as the best": (
        "evaluation = dict(save_best='bbox_mAP', rule='less')",
        "warning imperfect-score/best-rule",
        "worst",
    ),
}


@pytest.mark.parametrize(("settings", "expected", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_named(alarms, settings, expected, cause):
    found = alarms(settings)
    assert cause in found.get(expected, ""), found


SOUND = {
    "late hook": TWELVE
    + hook(before_train_epoch="if runner.epoch > 7: model.backbone.requires_grad_(False)"),
    "hook that needs every step": LONG
    + hook(
        before_train_epoch="self.seen = []",
        after_train_iter="self.seen.append(1); self.seen[runner.inner_iter]",
    ),
    "hook that needs real steps": hook(
        before_run="self.maps = []; "
        "model.neck.register_forward_hook(lambda *call, kept=self.maps: kept.append(1))",
        after_train_iter="self.maps.pop(); self.maps.clear()",
    ),
    "hook that reads gradients": hook(after_train_iter="model.rpn_head.rpn_cls.bias.grad.norm()"),
    "hook that reads each checkpoint": hook(
        priority="LOWEST",
        after_train_epoch="saved = torch.load(f'{runner.work_dir}/epoch_{runner.epoch + 1}.pth'); "
        "assert saved['meta']['epoch'] == runner.epoch + 1",
    ),
    "hook that stops early": hook(after_train_epoch="runner._max_epochs = 2"),
    "ema and best": "custom_hooks = [dict(type='ExpMomentumEMAHook', priority=49)]\n"
    "evaluation = dict(save_best='auto')",
    "iterations with a hook": ITERATION_BASED + hook(after_train_iter="runner.outputs['loss']"),
    "coder that undoes itself": coder(back=0.2),
    "assigner that counts from 1": assigner(first=1),
    "score that is looked for in time": hook(priority=75, after_train_epoch=READS_SCORE),
    "loss with its weights and factor": box_loss("(error * w).sum() / n"),
    "loss with a count of its own": box_loss("(error * w).sum() / w.sum().clamp(min=1)"),
    "ranks that take turns": "custom_hooks = [dict(type='TakesTurns')]",
    "loss that is small at first": model(
        trained="losses = losses.update({k: v if k == 'loss_cls' else [x / 1e5 for x in v] "
        "if type(v) is list else v / 1e5 for k, v in losses.items()})"
    ),
    "tensor that is moved": model(
        trained="losses['loss_cls'] = losses['loss_cls'] + torch.zeros(1).to(img.device)"
    ),
    "own optimizer hook": "optimizer_config = dict(type='Optimises', "
    "code='loss.backward(); optimizer.step(); optimizer.zero_grad()')",
    "freezing before each epoch": hook(before_train_epoch="model.backbone.layer1.eval()"),
    "loss that is always there": model(trained="losses['loss_more'] = losses['loss_cls'] * 2"),
}


@pytest.mark.parametrize("settings", SOUND.values(), ids=SOUND)
def test_sound_code_raises_no_alarm(alarms, settings):
    assert alarms(settings) == {}


def test_one_run_tells_every_fault(alarms):
    Path("data/train/synthetic_0_3.jpg").write_bytes(b"\xff\xd8")
    settings = TWELVE + "evaluation = dict(metric='mAP')\noptimiser = dict(lr=1)\n"
    settings += model(built="self.spare = torch.nn.Linear(2, 2)")
    found = alarms(settings + hook(after_train_epoch="runner.epoch == 8 and runner.modle"))
    assert {key.partition("/")[0] for key in found} == {
        *("warning unread-setting", "error damaged-picture", "warning unused-parameter"),
        *("error unknown-metric", "error crash"),
    }


@pytest.mark.parametrize(
    ("devices", "expected"),
    [(1, {}), (2, {"error refused-by-ddp", "error refused-by-ddp/idle-parameter"})],
)
def test_a_late_freeze_is_a_fault_on_several_devices_only(alarms, devices, expected):
    assert set(alarms(SOUND["late hook"], world_size=devices)) == set(expected)


def test_layers_that_are_unfrozen_late_are_not_shared_between_devices(alarms):
    settings = (
        model(built="self.neck.requires_grad_(False)") + "ignore_findings = ['frozen-at-random']\n"
    )
    settings += hook(before_train_epoch="model.neck.requires_grad_(runner.epoch > 0)")
    assert "neck" in alarms(settings, world_size=2)["warning refused-by-ddp/unfrozen-later"]


def test_at_the_time_limit_the_run_skips_to_its_end_and_says_so(rehearse):
    slow = "__import__('time').sleep(0.01)"
    config = variant(SCRIPTED + LONG + hook(after_train_iter=slow))
    report = rehearse(config, "-o", "debug_config.steps=400", "-o", "debug_config.time_limit=1")
    assert "the hooks took more than 1 s" in str(report["untested"])
    assert {stage["status"] for stage in report["stages"]} == {"passed"}


def test_a_loss_that_is_switched_off_late_is_refused_on_several_devices(alarms):
    settings = hook(before_train_epoch="model.is_late = runner.epoch == 2")
    settings += model(trained="if self.is_late: losses['loss_bbox'] = img.new_zeros(())")
    assert (
        "no gradient reaches roi_head.bbox_head.fc_reg"
        in alarms(settings, world_size=2)["error refused-by-ddp"]
    )


def test_a_batch_that_shrinking_left_without_boxes_is_not_blamed_on_the_model(rehearse):
    """YOLOX then gives its box layers no gradient."""
    late = "affine = runner.data_loader.dataset.pipeline[1]; "
    late += "affine.min_bbox_size, affine.skip_filter = 999, runner.epoch != 1"
    note = "__import__('user_code').record(boxes=len(runner.data_batch['gt_bboxes'].data[0][0]))"
    settings = SCRIPTED + hook(before_train_epoch=late, before_train_iter=note)
    report = rehearse(variant(settings, base="tiny_yolox.py"))
    unpassed = [stage["name"] for stage in report["stages"] if stage["status"] != "passed"]
    assert unpassed == ["evaluate"]  # The config has no validation.
    assert "refused-by-ddp" not in str(report["findings"])
    assert [event["boxes"] for event in take_events()].count(0) > 0


def test_a_finding_can_be_silenced_but_a_crash_cannot(rehearse):
    settings = (
        SCRIPTED + FAULTS["unused layer"][0] + "ignore_findings = ['unused-parameter', 'crash']\n"
    )
    report = rehearse(variant(settings))
    assert (report["verdict"], report["silenced"][0]["code"]) == ("pass", "unused-parameter")
    assert rehearse(variant(settings + hook(after_run="1 / 0")))["verdict"] == "fail"


def test_the_terminal_explains_silence_and_strictness(cli):
    config = variant("optimiser = 1\nlr_config = dict(warmup_iters=500)")
    silence = "ignore_findings=[long-warmup,unread-seting]"
    output = cli("train", config, "--debug", "--strict", "-o", silence).output
    assert "Silenced by ignore_findings: long-warmup (1)" in output
    assert "No check has the code 'unread-seting'" in output
    assert "Verdict: fail, because of --strict" in output


@pytest.mark.parametrize(
    ("setting", "words"), [("=5", "dict("), (".steps=2.5", "whole"), (".step=9", "'steps'")]
)
def test_a_bad_budget_is_named(alarms, setting, words):
    assert words in alarms("", "-o", f"debug_config{setting}")["error bad-config"]


def test_a_rehearsal_does_not_pass_for_a_replay(train, cli):
    config = variant(SCRIPTED + "model = dict(neck=dict(type='FailsAtTheFifthCall'))")
    train(config=config, status=1)
    outcome = cli("train", "tiny.py", "--resume-from", "run/replay/step_5.pth")
    assert (outcome.status, "[cannot-resume]" in outcome.output) == (1, True)


def test_hooks_see_every_step_of_a_short_run_and_the_model_few(rehearse):
    settings = TWELVE + "custom_hooks = [dict(type='Recorder')]\n"
    settings += "model = dict(neck=dict(type='DryRunNeck'))"
    rehearse(variant(settings), "-o", "data.samples_per_gpu=1", "--world-size", "2")
    events = take_events()
    steps = [event for event in events if "iter" in event][:60]
    assert [(e["epoch"], e["inner"], e["iter"]) for e in steps] == [
        (*divmod(step, 5), step) for step in range(60)
    ]
    assert (steps[-1]["max_iters"], steps[-1]["lr"]) == (60, pytest.approx(0.0001))
    assert sum("place" in event for event in events) < 30


def test_the_curve_is_the_real_runs(train):
    config = variant("custom_hooks = [dict(type='Recorder')]")
    train(config=config)
    real = [(event["iter"], event["lr"]) for event in take_events()]
    assert odet.rehearse(config).learning_rates == real


@pytest.fixture
def weights(train):
    train("--no-validate")
    Path("run").rename("done")
    return torch.load("done/epoch_3.pth")["state_dict"]


def test_how_much_of_a_checkpoint_loads(alarms, weights):
    torch.save({f"student.{name}": value for name, value in weights.items()}, "other.pth")
    assert alarms("load_from = 'done/epoch_3.pth'") == {}
    found = alarms("load_from = 'other.pth'")["error partial-weights/none"]
    assert "fills 0.0%" in found
    assert "prefix 'student.'" in found
    init = "dict(_delete_=True, type='Pretrained', checkpoint='done/epoch_3.pth'{})"
    init = f"model = dict(backbone=dict(init_cfg={init}))"
    assert "prefix 'backbone.'" in alarms(init.format(""))["error partial-weights/none"]
    assert alarms(init.format(", prefix='backbone.'")) == {}


def test_resuming_a_finished_run(alarms, weights, train):
    assert "3 epochs" in alarms("resume_from = 'done/epoch_3.pth'")["warning nothing-to-train"]
    assert "nothing-to-train" in train("--resume-from", "done/epoch_3.pth")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", "overfit"),
        ("optimizer = dict(lr=1e-7)", "cannot-learn/flat-loss"),
        (model(trained="losses['loss_cls'] = -losses['loss_cls']"), "cannot-learn/unbounded-loss"),
    ],
    ids=["sound", "tiny rate", "wrong sign"],
)
def test_overfitting(rehearse, settings, expected):
    report = rehearse(
        variant(SCRIPTED + settings + "\ndebug_config = dict(overfit_steps=120)"), "--overfit"
    )
    assert report["stages"][-1]["name"] == "overfit"
    assert report["findings"][-1]["cause"] == expected


def test_overfitting_is_for_rehearsals(train):
    assert "--debug" in train("--overfit", status=2)
