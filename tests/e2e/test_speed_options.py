"""Training with mixed precision, compilation, the fast loader, multigrid and the CPU kernels."""

import os
import platform
from collections import Counter
from pathlib import Path
from unittest.mock import MagicMock, Mock

import pytest
import torch
from helpers import (
    REPOSITORY,
    read_json,
    recipe,
    same_weights,
    take_events,
    variant,
)
from torch import nn

from odet import load_config
from odet.backends.mmdet2.build import build_runner
from odet.backends.mmdet2.datasets import build_datasets
from odet.config.extras import Extras
from odet.engine.speed import kernels
from odet.engine.speed.kernels import tune
from odet.engine.speed.precision import cpu_has_bf16
from odet.runtime import session

ADAM = "optimizer = dict(_delete_=True, type='AdamW', lr=1e-3)"
MULTIGRID = """
odet_config = dict(multigrid=True)
runner = dict(max_epochs=4)
lr_config = dict(step=[3], warmup=None)
evaluation = dict(interval=4)
"""


LARGER = ("-o", "data.train.pipeline.2.img_scale=(256,256)")
STEADY = (*LARGER, "-o", "data.train.pipeline.2.ratio_range=None")


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ("odet_config = dict(amp_loss_scale=128)", 128),
        ("optimizer_config = dict(type='GradientCumulativeOptimizerHook', cumulative_iters=5)", 0),
    ],
    ids=["fixed", "dynamic"],
)
def test_fp16_is_scaled_and_resumes_exactly(train, settings, scale):
    os.environ["CPU"] = "0"  # It would choose bf16.
    flags = ("--amp-dtype", "fp16", "-o", "runner.max_epochs=2", "--no-validate")
    train(*flags, config=variant(settings))
    train(*flags, "--resume-from", "run/epoch_1.pth", "--work-dir", "new", config="variant.py")
    assert same_weights("run/epoch_2.pth", "new/epoch_2.pth")
    saved = torch.load("new/epoch_2.pth")["meta"]["fp16"]["loss_scaler"]["scale"]
    assert saved == scale if scale else saved > 128


def test_a_recipe_for_fp16_rehearses_trains_and_tests_on_a_cpu(rehearse, train, cli):
    config = recipe("speed: {amp_loss_scale: 512, compile: true, channels_last: true}")
    report = rehearse(config, "--device", "cpu")
    assert report["verdict"] != "fail"
    assert {"fp16: needs a GPU", "compilation: it takes minutes"} <= set(report["untested"])
    assert cpu_has_bf16() != ("mixed precision: this CPU has no bf16" in report["untested"])
    trained = train(
        "-o", "compile=False", "-o", "epoch_num=1", "-o", "val_loss=True", config=config
    )
    assert "in bf16" in trained
    assert load_config("run/recipe.py").odet_config.amp_dtype == "bf16"
    assert cli("test", "run").status == 0


def test_adam_is_fused_but_its_checkpoint_does_not_say_so(train):
    train(config=variant(f"{ADAM}\nrunner = dict(max_epochs=2)\nno_validate = True"))
    train("--resume-from", "run/epoch_1.pth", "--work-dir", "new", config="variant.py")
    assert same_weights("run/epoch_2.pth", "new/epoch_2.pth")
    assert torch.load("new/epoch_2.pth")["optimizer"]["param_groups"][0]["fused"] is None
    for overrides, fused in (({}, True), ({"optimizer.foreach": True}, None)):
        cfg = load_config("variant.py", {"work_dir": "run", **overrides})
        runner = build_runner(cfg, build_datasets(cfg), torch.device("cpu"))
        assert runner.optimizer.param_groups[0]["fused"] is fused


def test_a_run_with_the_fast_loader_rehearses_trains_and_tests(rehearse, train, cli):
    config = variant("odet_config = dict(fast_loader=True, val_loss=True)")
    report = rehearse(config)
    assert {stage["status"] for stage in report["stages"]} == {"passed"}
    assert "slow-pipeline" not in train("-o", "runner.max_epochs=1", config=config)
    assert read_json("run/train_result.json")["done_flag"]
    assert cli("test", "run").status == 0


def test_a_pipeline_that_the_fast_loader_cannot_take_is_named_and_runs(train):
    output = train("--fast-loader", "--max-iters", 1, "-o", "data.train.pipeline.5.pad_val=9")
    assert "slow-pipeline" in output
    assert "its Pad has a custom pad_val" in output


@pytest.mark.parametrize("kept", [0, 40])
def test_the_fast_loader_names_a_damaged_image(train, kept):
    file = next(Path("data/train").iterdir())
    file.write_bytes(file.read_bytes()[:kept])
    assert file.name in train("--fast-loader", "--no-data-checks", status=1)


@pytest.mark.parametrize("flags", [(), ("--fast-loader",)], ids=str)
def test_size_batch_learning_rate_and_statistics_follow_the_multigrid_cycles(train, flags):
    train(*STEADY, *flags, config=variant(f"{MULTIGRID}custom_hooks = [dict(type='RecordsGrid')]"))
    steps = take_events()
    assert [len(step["images"]) for step in steps] == [8, 4, 4, 8, 4, 2, 8, 4, 2, 2, 2, 2]
    assert {(len(s["images"]), s["side"]) for s in steps} == {(8, 128), (4, 192), (2, 256)}
    assert [step["lr"] for step in steps] == pytest.approx([0.02] * 5 + [0.01] * 4 + [0.001] * 3)
    assert [step["norm_batches"] for step in steps] == [2, 4, 6, 8, 10, *range(11, 18)]
    assert set(Counter(name for step in steps for name in step["images"]).values()) == {5}


def test_multigrid_resumes_exactly_with_any_number_of_workers(train):
    saves = "checkpoint_config = dict(interval=2, by_epoch=False)"
    config = variant(f"{MULTIGRID}{saves}\nno_validate = True")
    train(*LARGER, "--deterministic", config=config)
    for start, workers in (("iter_2", 0), ("iter_6", 2)):
        resume = ("--resume-from", f"run/{start}.pth", "--work-dir", start)
        more = ("-o", f"data.workers_per_gpu={workers}")
        train(*LARGER, "--deterministic", *resume, *more, config=config)
        assert same_weights("run/iter_12.pth", f"{start}/iter_12.pth")


def test_multigrid_rehearses_with_no_new_finding(rehearse):
    config = variant("custom_hooks = [dict(type='Recorder')]")
    reports = [rehearse(config, *flags) for flags in ((), ("--multigrid",))]
    assert {stage["status"] for stage in reports[1]["stages"]} == {"passed"}
    plain, multigrid = ({one["code"] for one in report["findings"]} for report in reports)
    assert multigrid == plain


@pytest.mark.parametrize("instructions", ["AVX2", "ALL"])
def test_narrow_strided_convolutions_get_true_gradients_in_channels_last(python, instructions):
    outcome = python(REPOSITORY / "tests/narrow_layers.py", ONEDNN_MAX_CPU_ISA=instructions)
    assert outcome.status == 0, outcome.output


def test_all_but_the_roi_head_is_compiled_and_gives_the_same_loss():
    graphs = []

    def backend(graph, inputs):
        graphs.append({str(node.target) for node in graph.graph.nodes})
        return graph

    def losses(**settings):
        cfg = load_config("tiny.py", {"work_dir": "run", "odet_config": settings})
        runner = build_runner(cfg, build_datasets(cfg), torch.device("cpu"))
        step = runner.model.train().train_step(runner.train_loader.batch_at(0), None)
        step["loss"].backward()
        return step["log_vars"]

    with torch.compiler.set_stance(force_backend=backend):
        compiled = losses(compile=True)
    torch.compiler.reset()
    assert compiled == pytest.approx(losses(), rel=1e-4)
    assert sum(any("conv2d" in name for name in graph) for graph in graphs) >= 3
    assert not any("linear" in name for graph in graphs for name in graph)


def test_a_narrow_strided_convolution_is_kept_from_the_compiler():
    compiled = []

    def backend(graph, inputs):
        compiled.extend(tuple(one.shape) for one in inputs if isinstance(one, nn.Parameter))
        return graph

    class Backbone(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.narrow = nn.Conv2d(3, 4, 3, bias=False), nn.Conv2d(4, 32, 1, 2)

        def forward(self, images):
            return self.narrow(self.stem(images))

    tune(model := nn.Sequential(Backbone()), Extras(compile=True), torch.device("cpu"))
    with torch.compiler.set_stance(force_backend=backend):
        model(torch.randn(2, 3, 16, 16))
    torch.compiler.reset()
    assert compiled == [(4, 3, 3, 3)]


@pytest.mark.skipif(
    not (torch.backends.mkl.is_available() and platform.libc_ver()[0] == "glibc"),
    reason="needs MKL and glibc",
)
@pytest.mark.parametrize(
    ("flags", "recorded", "uses"),
    [((), "winograd, keep_freed_memory", 2), (("--no-cpu-kernels",), "none", 0)],
    ids=["on", "off"],
)
def test_cpu_kernels_are_recorded_and_later_commands_obey_the_run(
    train, cli, monkeypatch, flags, recorded, uses
):
    wide = "dict(in_channels=256, feat_channels=256)"  # Winograd takes only wide layers.
    config = variant(
        f"model = dict(neck=dict(out_channels=256), rpn_head={wide}, roi_head=dict("
        "bbox_roi_extractor=dict(out_channels=256), bbox_head=dict(in_channels=256)))"
    )
    train(*flags, "--max-iters", 1, "--no-validate", config=config)
    (checkpoint,), (log,) = Path("run").glob("iter_*.pth"), Path("run").glob("*.log")
    assert torch.load(checkpoint)["meta"]["env_info"].endswith(f"CPU kernels: {recorded}")
    assert f"CPU kernels: {recorded}" in log.read_text()

    spies = {"use_winograd": Mock(), "freed_memory_kept": MagicMock()}
    monkeypatch.setattr(kernels, "use_winograd", spies["use_winograd"])
    monkeypatch.setattr(session, "freed_memory_kept", spies["freed_memory_kept"])
    assert cli("test", "run").status == 0
    assert cli("predict", "run", min(Path("data/val").iterdir())).status == 0
    assert [spy.call_count for spy in spies.values()] == [uses, uses]
