"""Projects that add to MMDetection from outside, and have a training script of their own."""

import sys
import textwrap
from pathlib import Path

import pytest
import torch
from helpers import errors, read_json, variant

import odet
from odet.backends.common.registries import all_registries
from odet.config import registrations
from odet.diagnostics.findings import OdetError
from odet.project.layout import enter_project

SCRIPT = """
import argparse
from mmcv import Config
from mmdet.apis import train_detector
from mmdet.datasets import build_dataset
from mmdet.models import build_detector
import paper_code

def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("config")
    cfg = Config.fromfile(parser.parse_args().config)
    cfg.student, cfg.work_dir, cfg.gpu_ids, cfg.device = cfg.pop("model"), "out", [0], "cpu"
    model = build_detector(cfg.student)
    model.init_weights()
    train_detector(model, [build_dataset(cfg.data.train)], cfg, validate=True, meta={})

if __name__ == "__main__":
    main()
"""
NECK = """
from mmdet.models import NECKS, necks

@NECKS.register_module()
class {name}(necks.FPN):
    {body}
"""


@pytest.fixture(autouse=True)
def _forgets_the_project():
    held = [(registry, dict(registry.module_dict)) for registry in all_registries()]
    yield
    for registry, classes in held:
        kept = {k: v for k, v in registry.module_dict.items() if "paper" not in v.__module__}
        registry._module_dict = kept | classes
    for name in [name for name in sys.modules if name.startswith(("paper", "apex"))]:
        del sys.modules[name]
    enter_project(None)


def neck(name="PaperNeck", body="pass", file="paper_code.py", top=""):
    Path(file).write_text(top + NECK.format(name=name, body=body))
    return variant(f"model = dict(neck=dict(type={name!r}))")


def codes(report):
    return {finding["code"] for finding in report["findings"]}


def test_the_module_that_registers_a_type_is_found(rehearse):
    report = rehearse(neck())
    (note,) = (finding for finding in report["findings"] if finding["code"] == "found-classes")
    assert (errors(report), "paper_code, for PaperNeck" in note["message"]) == ([], True)


def test_a_type_in_two_modules_is_not_guessed(rehearse):
    neck(file="paper_copy.py")
    (error,) = errors(rehearse(neck()))
    assert "paper_code.py:5, paper_copy.py:5" in error["message"]


def test_a_script_is_not_run_for_its_class(rehearse):
    config = neck(top="import argparse\nargs = argparse.ArgumentParser().parse_args()\n")
    Path("train.py").write_text(SCRIPT)
    report = rehearse(config)
    assert "only in a script" in errors(report)[0]["message"]
    assert ("paper_code" in sys.modules, "own-script" in codes(report)) == (False, True)


def test_the_class_that_the_script_imports_wins_over_the_frameworks(rehearse):
    config = neck("FPN", "def forward(self, maps): raise LookupError('of the paper')")
    Path("train.py").write_text(SCRIPT)
    report = rehearse(config)
    assert (errors(report)[0]["where"], "replaced-class" in codes(report)) == (
        "paper_code.py:6",
        True,
    )


def test_a_class_that_needs_an_absent_package_to_be_registered_says_so():
    top = "try:\n import absent_one\nexcept ImportError:\n absent_one = None\n"
    config = neck()
    inside = textwrap.indent(Path("paper_code.py").read_text(), " ")
    Path("paper_code.py").write_text(f"{top}if absent_one:{inside}")
    with pytest.raises(OdetError, match=":9 registers 'PaperNeck' only") as caught:
        odet.load_config(config)
    assert "`pip install absent_one`" in caught.value.finding.remedy


def test_the_line_that_changes_a_needed_tensor_in_place_is_named(rehearse):
    body = """def forward(self, maps):
        levels = [level.relu() for level in super().forward(maps)]
        levels[0][:, 0] *= 2
        return levels"""
    (error,) = errors(rehearse(neck(body=body)))
    assert (error["where"], "in place" in error["message"]) == ("paper_code.py:8", True)


def test_a_hook_may_change_the_loss_of_a_dry_step_in_place(rehearse):
    Path("paper_code.py").write_text("""
from mmcv.runner import HOOKS, OptimizerHook

@HOOKS.register_module()
class PaperHook(OptimizerHook):
    def after_train_iter(self, runner):
        runner.outputs["loss"] /= 2
        super().after_train_iter(runner)
""")
    report = rehearse(variant("optimizer_config = dict(type='PaperHook')"))
    assert (errors(report), "PaperHook" in " ".join(report["untested"])) == ([], False)


def test_all_missing_packages_are_named_at_once(rehearse):
    Path("paper_tools.py").write_text("import absent_two\ntry:\n import spare\nexcept: pass\n")
    (error,) = errors(rehearse(neck(top="import absent_one\nimport paper_tools\n")))
    assert (error["code"], error["where"]) == ("missing-module", "paper_code.py:1")
    assert "`pip install absent_one absent_two`" in error["remedy"]


def test_a_base_in_an_absent_checkout_comes_from_the_zoo(rehearse):
    source = Path("tiny.py").read_text().replace("mmdet::", "thirdparty/mmdetection/configs/")
    Path("paper.py").write_text(source)
    report = rehearse("paper.py")
    assert (errors(report), "base-from-zoo" in codes(report)) == ([], True)


def test_an_extension_that_is_not_built_fails_where_it_is_called(rehearse):
    Path("setup.py").write_text("setup(ext_modules=[CUDAExtension('paper_ext', ['a.cu'])])")
    body = "def forward(self, maps): return paper_ext.pool(maps)"
    (error,) = errors(rehearse(neck(body=body, top="import paper_ext")))
    assert (error["code"], error["where"]) == ("missing-extension", "paper_code.py:6")
    assert "paper_ext.pool" in error["message"]


OWN_RUNNER = """
import torch, apex
from mmcv.runner import RUNNERS, EpochBasedRunner

@RUNNERS.register_module()
class PaperRunner(EpochBasedRunner):
    def save_checkpoint(self, out_dir, filename_tmpl="epoch_{}.pth", **settings):
        content = dict(meta=dict(epoch=self.epoch + 1), amp=apex.amp.state_dict(), own=self.epoch)
        torch.save(content, f"{out_dir}/{filename_tmpl.format(self.epoch + 1)}")

    def resume(self, file):
        print("It resumes with", self.load_checkpoint(file)["own"])
"""


def test_a_runner_that_saves_by_itself_is_rehearsed_and_resumed(rehearse, train):
    Path("paper_code.py").write_text(OWN_RUNNER)
    config = variant("runner = dict(type='PaperRunner', max_epochs=2)")
    report = rehearse(config)
    assert {stage["status"] for stage in report["stages"]} == {"passed"}
    assert "replaced-extension" in codes(report)
    train("--no-validate", "--max-iters=5", config=config)
    assert "It resumes with 0" in train("--no-validate", "--auto-resume", config=config)
    saved = torch.load("run/epoch_2.pth")
    assert (saved["own"], saved["meta"]["odet"]["progress"]["epoch"]) == (1, 2)


def test_a_stage_that_is_never_reached_is_no_plain_pass(rehearse):
    body = "def save_checkpoint(self, *args, **kwargs): super().current_lr()"
    Path("paper_code.py").write_text(OWN_RUNNER.partition("    def save")[0] + f"    {body}\n")
    report = rehearse(variant("runner = dict(type='PaperRunner')"))
    assert (report["verdict"], "skipped-stage" in codes(report)) == ("warn", True)


def test_weights_that_the_rehearsal_goes_without_are_no_fault_of_the_model(rehearse):
    body = """def __init__(self, pretrained, **settings):
        super().__init__(**settings)
        first, *_ = load_checkpoint(self, "https://example.invalid/teacher.pth")["state_dict"]
        load_checkpoint(self, pretrained.strip())"""
    neck(body=body, top="from mmcv.runner import load_checkpoint\n")
    report = rehearse(variant("model = dict(neck=dict(type='PaperNeck', pretrained='absent.pth'))"))
    assert (errors(report), "check-failed" in codes(report)) == ([], False)
    assert any("teacher.pth" in line for line in report["untested"])


def test_a_class_that_requires_its_init_cfg_is_not_blamed_for_absent_weights(rehearse):
    neck(body="def __init__(self, **given): super().__init__(**given); assert self.init_cfg")
    weights = "init_cfg=dict(type='Pretrained', checkpoint='absent.pth')"
    report = rehearse(variant(f"model = dict(neck=dict(type='PaperNeck', {weights}))"))
    assert (errors(report), "missing-checkpoint" in codes(report)) == ([], True)


def rehearse_script(cli, *arguments):
    outcome = cli("run", "--debug", "--report-dir", "reports", *arguments)
    assert "Traceback" not in outcome.output
    return read_json("reports/report.json"), outcome


def script():
    Path("train.py").write_text(SCRIPT)
    return "train.py", neck()


def test_the_run_that_a_script_starts_is_rehearsed(cli):
    report, outcome = rehearse_script(cli, *script())
    assert {stage["status"] for stage in report["stages"]} == {"passed"}, outcome.output
    assert (outcome.status, list(Path().rglob("*.pth"))) == (0, [])


def test_a_late_fault_in_a_scripts_run_is_found(cli):
    name, config = script()
    late = variant("custom_hooks = [dict(type='FailsInLastEpoch')]", "late.py", config)
    report, outcome = rehearse_script(cli, name, late)
    assert (outcome.status, "no_such_head" in errors(report)[0]["message"]) == (1, True)


OWN_LOOP = """
import mmcv, torch
from mmdet.datasets import build_dataloader, build_dataset
from mmdet.models import build_detector
from mmdet.utils import get_root_logger

cfg = mmcv.Config.fromfile("tiny.py")
model = mmcv.parallel.MMDataParallel(build_detector(cfg.model).cuda())
loader = build_dataloader(build_dataset(cfg.data.train), 2, 0, dist=False)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
log = get_root_logger()
runner = mmcv.runner.EpochBasedRunner(model, None, optimizer, "out", log, max_epochs=2)
runner.register_training_hooks(cfg.lr_config, {}, dict(interval=1), cfg.log_config)
runner.register_hook(mmcv.runner.CheckpointHook(1, out_dir="copies"))
runner.run([loader], [("train", 1)])
"""


def test_a_scripts_own_folders_are_spared_and_its_own_length_is_rehearsed(cli):
    Path("train.py").write_text(OWN_LOOP)
    Path("out").mkdir()
    Path("out/epoch_1.pth").write_text("days of training")
    report, outcome = rehearse_script(cli, "train.py")
    assert not errors(report), outcome.output
    assert [file.read_text() for file in Path("out").iterdir()] == ["days of training"]
    assert not Path("copies").exists()
    assert {"key": "runner.max_epochs", "from": 3, "to": 2} in report["changes"]
    assert "--" not in " ".join(report["untested"])


def test_a_flag_that_odet_run_lacks_is_refused(cli):
    outcome = cli("run", "--debug", "--overfit", *script())
    assert (outcome.status, "--overfit" in outcome.output) == (2, True)


def test_a_script_without_a_runner_cannot_be_rehearsed(cli):
    Path("plain.py").write_text("print('done')")
    assert errors(rehearse_script(cli, "plain.py")[0])[0]["code"] == "cannot-rehearse-script"


def test_without_debug_a_script_trains_by_itself(python):
    name, config = script()
    short = variant("runner = dict(max_epochs=1)", "short.py", config)
    outcome = python("-m", "odet", "run", name, short)
    assert outcome.status == 0, outcome.output
    assert "odet" not in torch.load("out/epoch_1.pth", weights_only=False)["meta"]


@pytest.mark.parametrize("words", [["absent.py"], ["--report-dir", "reports", "tiny.py"]])
def test_wrong_usage_of_run_is_refused(cli, words):
    assert cli("run", *words).status == 2


def test_a_model_that_always_rescales_raises_no_alarm(rehearse):
    Path("paper_code.py").write_text("""
from mmdet.models import DETECTORS, FasterRCNN

@DETECTORS.register_module()
class PaperDetector(FasterRCNN):
    def simple_test(self, img, img_metas, rescale=False):
        return super().simple_test(img, img_metas, rescale=True)
""")
    assert "bad-detections" not in codes(rehearse(variant("model = dict(type='PaperDetector')")))


def test_the_project_is_not_searched_for_a_stock_config(monkeypatch):
    searches = []
    monkeypatch.setattr(registrations, "python_files", lambda: searches.append(True) or [])
    odet.load_config("mmdet::mask_rcnn/mask_rcnn_r50_fpn_1x_coco.py")
    assert searches == []
