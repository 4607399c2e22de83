"""The report on a run of MMDetection 3. This process, which has imported 2, reads it."""

import re
import signal
from pathlib import Path

import pytest
from helpers import read_json

from odet.reporting.run_files import read_run

KILLER = """
import os, signal, time
from pathlib import Path
from mmengine.hooks import Hook
from mmdet.registry import HOOKS

@HOOKS.register_module()
class Killer(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == 9 and (result := os.environ.get("KILL_AFTER")):
            while not (Path(result).exists() and "iter_5.pth" in Path(result).read_text()):
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)
"""
CONFIG = """
_base_ = "tiny3.py"
custom_imports = dict(imports=["killer"])
custom_hooks = [dict(type="Killer")]
model = dict(test_cfg=dict(score_thr=0))
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=13, val_interval=5)
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=5))
log_processor = dict(by_epoch=False)
odet_config = dict(val_loss=True)
"""


def test_a_job_that_was_killed_has_one_whole_history_on_the_bucket(cli, cli3, bucket):
    Path("killer.py").write_text(KILLER)
    Path("job.py").write_text(CONFIG)
    folder, command = bucket / "work_dirs/job", ("train", "job.py", "--odps", "--device", "cpu")
    cli3(*command, status=-signal.SIGKILL, KILL_AFTER=str(folder / "train_result.json"))
    assert cli("report", folder, "--out", "live.html").status == 0
    assert re.search(r"(?s)>running.*Best bbox_mAP.* at step 5<", Path("live.html").read_text())

    output = cli3(*command)
    assert len([*folder.glob("*/vis_data/scalars.json")]) == 2
    run = read_run(folder, "job")
    assert [step for step, _ in run.history.training["loss"]] == [2, 4, 6, 8, 10, 12]
    assert [step for step, _ in run.history.metrics["bbox_mAP"]] == [5, 10, 13]
    announced = float(re.findall(r"val_loss ([\d.]+)", output)[-1])
    assert run.last_of("val_loss").value == pytest.approx(announced, abs=1e-4)
    assert read_json(folder / "train_result.json")["metric"] == "coco/bbox_mAP"
    assert (run.metrics[0], [*run.class_ap]) == ("bbox_mAP", ["bbox_mAP", "AP50"])
    assert "launcher" not in run.history.config  # As odet has saved it, and not MMEngine.

    # The job has made its page from the mirror, so the first start's log has come back to it.
    assert cli("report", folder, "--out", "again.html").status == 0
    assert (folder / "report.html").read_text() == Path("again.html").read_text()
