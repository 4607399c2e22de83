"""Each setting changes what a run does."""

from pathlib import Path

import pytest
import torch
from helpers import read_json, recipe, same_weights, take_events, variant
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from odet import TrainingConfig, load_config
from odet.backends.mmdet2.build import build_runner
from odet.backends.mmdet2.datasets import build_datasets
from odet.config.sections import Section
from odet.config.settings import scale_learning_rate


def runner_of(**settings):
    cfg = load_config(TrainingConfig(model="tiny.py", output_dir="run", **settings))
    scale_learning_rate(Section.of(cfg), 1)
    return build_runner(cfg, build_datasets(cfg), torch.device("cpu"))


def weights_after_two_steps(**settings):
    runner = runner_of(max_iters=2, eval_strategy="no", **settings)
    runner.run_workflow()
    return torch.cat([p.detach().flatten() for p in runner.model.parameters()])


def test_each_setting_changes_the_weights():
    changes = [
        dict(seed=8),
        dict(lr=0.02),
        dict(auto_scale_lr=True),
        dict(optimizer=dict(momentum=0.5)),
        dict(loss="GIoULoss"),
        dict(loss=dict(rpn_cls=dict(loss_weight=2))),
        dict(gradient_accumulation_steps=2),
        dict(max_grad_norm=0.01),
        dict(image_size=160),
        dict(batch_size=3),
    ]
    unchanged = weights_after_two_steps()
    assert torch.equal(weights_after_two_steps(), unchanged)
    for settings in changes:
        changed = weights_after_two_steps(**settings)
        assert changed.isfinite().all(), settings
        assert not torch.equal(changed, unchanged), settings


def test_the_loaders_settings_and_frozen_norms():
    runner = runner_of(
        **dict(batch_size=4, val_batch_size=-1, dataloader_num_workers=1, freeze_bn=True),
        **dict(dataloader_pin_memory=True, dataloader_drop_last=True, val_loss=True, epoch_num=1),
    )
    loader, norm = runner.train_loader, runner.model.module.backbone.norm1
    evaluation = next(hook for hook in runner.hooks if hasattr(hook, "loss_loader"))
    drawn = [index for step in range(len(loader)) for index, _ in loader.draws_at(step)]
    assert len(set(drawn)) == len(drawn) == sum(loader.sampler.group_sizes // 4 * 4) < 10
    assert (loader.num_workers, loader.pin_memory, evaluation.dataloader.batch_size) == (1, True, 4)
    assert not evaluation.loss_loader.drop_last
    before = {name: value.clone() for name, value in norm.state_dict().items()}
    runner.run_workflow()
    assert all(torch.equal(value, before[name]) for name, value in norm.state_dict().items())
    assert len(evaluation.latest_results) == 5


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_pinning_reaches_inside_a_batch():
    batch = next(iter(runner_of(dataloader_pin_memory=True).train_loader))
    assert batch["img"].data[0].is_pinned()


def test_what_is_evaluated_saved_and_logged_and_when(cli):
    name = recipe(
        """
        train: {output_dir: 'out\\a', overwrite_output_dir: true, step_num: 9, eval_steps: 4}
        metric: [proposal, bbox]
        overrides: {model.test_cfg.rcnn.score_thr: 0}
        print_steps: 3
        model_checkpoint: {every_n_iteration: 2, keep_last: 2, save_best: AR@300}
        tensorboard: {comment: first}
        device: cpu
        """
    )
    for _ in range(2):
        outcome = cli("train", name)
        assert outcome.status == 0, outcome.output
    result = read_json("out/a/train_result.json")
    assert sorted(file.name for file in Path("out/a").glob("iter*")) == ["iter_8.pth", "iter_9.pth"]
    assert (result["metric"], result["models"]["last_1"]["score"]) == ("AR@300", None)
    events = EventAccumulator("out/a/tf_logs/first").Reload()
    assert [event.step for event in events.Scalars("val/AR@300")] == [4, 8]
    assert [event.step for event in events.Scalars("train/loss")] == [3, 6, 9]


def test_epochs_between_evaluations_and_saves_and_a_resume(train):
    model = variant("custom_hooks = [dict(type='Recorder')]")
    text = "eval_interval: 2\nmodel_checkpoint: {every_n_epoch: 2}\n"
    assert train(config=recipe(text, model)).count(" val ") == 1
    assert sorted(file.name for file in Path("run").glob("epoch*")) == [
        "epoch_2.pth",
        "epoch_3.pth",
    ]
    Path("run/epoch_3.pth").rename("unbroken.pth")
    take_events()
    train(config=recipe(f"{text}resume_from: run/epoch_2.pth", model))
    assert {event["epoch"] for event in take_events()} == {2}
    assert same_weights("unbroken.pth", "run/epoch_3.pth")


def test_pretrained_weights_arrive_and_a_head_of_other_classes_starts_afresh(train):
    donor = runner_of(seed=1).model.module
    meta = {"CLASSES": ("ant", "bee", "fly")}
    torch.save({"state_dict": donor.state_dict(), "meta": meta}, "whole.pth")
    torch.save(donor.backbone.state_dict(), "backbone.pth")
    assert torch.equal(
        runner_of(pretrained_backbone="backbone.pth").model.module.backbone.conv1.weight,
        donor.backbone.conv1.weight,
    )
    text = "data: data/voc\nclasses: [owl]\npretrained: whole.pth\nmax_iters: 1\nlr: 1e-12"
    output = train(config=recipe(text))
    assert "recipe.yaml:4: pretrained" in output
    assert "Its heads have 3 classes, not 1, so they start afresh" in output
    trained = torch.load("run/latest.pth")["state_dict"]
    assert torch.allclose(trained["rpn_head.rpn_conv.weight"], donor.rpn_head.rpn_conv.weight)
