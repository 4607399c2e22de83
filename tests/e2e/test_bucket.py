"""Runs whose folder is on a bucket."""

import json
import os
import shutil
import tempfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import torch
from forked import run_ranks
from helpers import read_json, same_weights, variant
from strict_mount import strict_mount
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from trivial_model import FASTER_RCNN, use_trivial_model

from odet.storage.workspace import MAX_PENDING_UPLOADS

ACTS = "custom_hooks = [dict(type='Acts')]"
KEEPS_BEST = "evaluation = dict(save_best='bbox_mAP')\n"


@pytest.fixture(autouse=True)
def trivial_model(project):
    use_trivial_model()


@pytest.fixture
def mounted(bucket, tmp_path_factory):
    """Mounts the bucket strictly, with rclone's options, and returns the mount point."""
    with ExitStack() as stack:

        def make(*options):
            point = tmp_path_factory.mktemp("mount")
            try:
                stack.enter_context(strict_mount(bucket, point, *options))
            except OSError as error:
                pytest.skip(str(error))
            os.environ["ODPS_BUCKET"] = str(point)
            return point

        yield make


def checkpoints(folder):
    return sorted(file.name for file in folder.glob("*.pth"))


def logged(folder, mode):
    lines = (line for log in sorted(folder.glob("*.log.json")) for line in log.open())
    return [record for record in map(json.loads, lines) if record.get("mode") == mode]


def test_results_reach_the_bucket_past_a_real_work_dirs(cli, job, bucket):
    Path("work_dirs").mkdir()
    config = variant("runner = dict(max_epochs=1)\ncheckpoint_config = dict(out_dir='work_dirs/w')")
    job(config)
    folder = bucket / "work_dirs/variant"
    result = read_json(folder / "train_result.json")
    assert result["done_flag"]
    assert (folder / result["models"]["last_1"]["weights"]).is_file()
    assert checkpoints(bucket / "work_dirs/w/variant") == ["epoch_1.pth"]
    assert f"work_dir = {str(folder)!r}" in (folder / "variant.py").read_text()
    assert not [*Path("work_dirs").iterdir(), *Path(tempfile.gettempdir()).glob("odet-*")]
    assert "finished run" in job(config)
    job(config, "--overwrite", status=2)
    assert cli("test", config, "work_dirs/variant/latest.pth", "--odps").status == 0
    assert "warning [off-bucket" in job(config, "--work-dir", "local")


def test_linked_folders_and_all_of_a_hooks_files_are_uploaded(job, bucket):
    for name in ("ckpts", "real"):
        (bucket / name).mkdir()
    (bucket / "real/notes.txt").write_text("earlier")
    Path("link").symlink_to(bucket / "real")
    os.environ["ACT_AFTER_RUN"] = """
Path(runner.work_dir, "notes.txt").rename(Path(runner.work_dir, "notes.old"))
runner.save_checkpoint(f"{runner.work_dir}/ema", "epoch_9.pth")
"""
    config = variant(f"{ACTS}\ncheckpoint_config = dict(out_dir='pretrained', max_keep_ckpts=1)")
    job(config, "--work-dir", "link")
    assert checkpoints(bucket / "ckpts/real") == ["epoch_3.pth"]
    assert checkpoints(bucket / "real/ema") == ["epoch_9.pth"]
    assert (bucket / "real/notes.old").read_text() == "earlier"
    assert "finished run" in job(config, "--work-dir", "link")


def test_two_ranks_on_a_strict_mount(mounted, bucket):
    point = mounted()
    os.environ["ACT_BEFORE_TRAIN_EPOCH"] = """
if (runner.rank, runner.epoch) == (0, 1):  # One rank may save alone.
    runner.checkpoint_hook._save_checkpoint(runner)
"""
    config = variant(f"""{KEEPS_BEST}
data = dict(workers_per_gpu=1)
checkpoint_config = dict(max_keep_ckpts=1)
custom_hooks = [dict(type='KeepsDiary'), dict(type='Acts')]
log_config = dict(hooks=[dict(type='TextLoggerHook'), dict(type='TensorboardLoggerHook')])
""")
    outcomes = run_ranks(2, "train", config, "--device", "cpu", ODPS="1")
    assert [outcome.status for outcome in outcomes] == [0, 0], outcomes
    folder = bucket / "work_dirs/variant"
    result = read_json(folder / "train_result.json")
    assert checkpoints(folder) == [
        "best.pth",
        best := result["models"]["best"]["weights"],
        "epoch_3.pth",
    ]
    assert (folder / "best.pth").read_bytes() == (folder / best).read_bytes()
    assert [record["epoch"] for record in logged(folder, "val")] == [1, 2, 3]
    assert (folder / "diary_1.txt").read_text().split()[-1] == "18"
    assert any(file.stat().st_size > 100 for file in (folder / "tf_logs").iterdir())
    for outcome in outcomes:
        assert "off-bucket" not in outcome.output
        assert "Trying again" not in outcome.output
    assert "ERROR" not in Path(f"{point}.log").read_text()


def test_a_mount_is_recognised_without_odps(cli, train, mounted, bucket):
    folder = mounted() / "run"
    train("--work-dir", folder, "-o", "runner.max_epochs=2")
    train("--work-dir", folder, "--resume-from", folder / "epoch_1.pth")
    assert checkpoints(bucket / "run") == ["epoch_1.pth", "epoch_2.pth", "epoch_3.pth"]
    assert [checkpoints(moved) for moved in bucket.glob("run/replaced_*")] == [["epoch_2.pth"]]
    assert cli("test", "tiny.py", folder / "epoch_3.pth", "--work-dir", folder).status == 0
    assert len([*bucket.glob("run/eval_*")]) == 3  # The metrics, the log and the page.


def test_a_rehearsal_goes_through_the_bucket(job, mounted, bucket):
    point = mounted("-vv")
    detects = "model = dict(test_cfg=dict(rcnn=dict(score_thr=0)))"
    job(variant(KEEPS_BEST + detects, base=FASTER_RCNN), "--debug")
    debug = bucket / "work_dirs/variant/debug"
    assert {stage["status"] for stage in read_json(debug / "report.json")["stages"]} == {"passed"}
    assert "Resumed from" in (debug / "rehearsal.log").read_text()
    assert "epoch_1.pth" in Path(f"{point}.log").read_text()
    assert not [*bucket.rglob("*.pth")]

    (debug / "epoch_7.pth").write_text("of a run with debug flags")
    job("variant.py", "--debug")
    assert [*bucket.rglob("*.pth")] == [debug / "epoch_7.pth"]


@pytest.mark.parametrize("arguments", [(), ("--debug",)])
def test_a_read_only_bucket_is_refused_at_the_start(job, mounted, arguments):
    mounted("--read-only")
    assert "Read-only file system" in job("tiny.py", *arguments, status=1)


def test_too_little_room_is_reported_before_any_step(cli, job):
    config = variant(
        "checkpoint_config = dict(by_epoch=False)\nrunner = dict(max_epochs=10**12)\n"
        "ignore_findings = ['rate-schedule', 'odd-interval']",
        base=FASTER_RCNN,
    )
    assert "5000000000000 checkpoint(s)" in job(config, "--strict", status=1)
    cli("train", config, "--debug", "--work-dir", "run")
    assert [found["code"] for found in read_json("run/debug/report.json")["findings"]] == [
        "disk-full"
    ]
    fewer = cli("train", config, "--debug", "-o", "checkpoint_config.max_keep_ckpts=3")
    assert (fewer.status, "disk-full" in fewer.output) == (0, False), fewer.output


def test_logs_and_metrics_are_on_the_bucket_during_the_run(job, bucket):
    os.environ["ACT_BEFORE_TRAIN_EPOCH"] = f"""
folder, deadline = Path({str(bucket / "work_dirs/variant")!r}), time.monotonic() + 60
def holds(pattern, text):
    return any(text in file.read_text() for file in folder.glob(pattern))
while runner.epoch == 1 and not (
    holds("*.log", "Epoch(val) [1]") and holds("*.json", '"val"') and holds("*.json", "epoch_1.pth")
):
    assert time.monotonic() < deadline
    time.sleep(0.1)
"""
    assert "Finished" in job(variant(ACTS))


def test_a_checkpoint_never_overtakes_the_files_written_before_it(job, bucket):
    os.environ["ACT_BEFORE_TRAIN_EPOCH"] = f"""
folder = Path({str(bucket / "work_dirs/variant")!r})
if runner.epoch > 0:
    while not (folder / f"epoch_{{runner.epoch}}.pth").exists():
        time.sleep(0.001)
    assert (folder / "diary_0.txt").read_text().split()[-1] == str(runner.iter)
"""
    assert "Finished" in job(variant("custom_hooks = [dict(type='Acts'), dict(type='KeepsDiary')]"))


def test_an_outage_is_outlasted_with_a_bounded_backlog(job, bucket):
    away = bucket.with_name(f"{bucket.name}-away")
    os.environ["ACT_BEFORE_TRAIN_ITER"] = f"""
if runner.iter == 0:
    Path({str(bucket)!r}).rename({str(away)!r})
held = [file for file in Path(runner.work_dir).glob("*.pth") if not file.is_symlink()]
Path("held.txt").open("a").write(f"{{len(held)}} ")
"""
    is_over = threading.Event()

    def end_the_outage():
        while not is_over.wait(0.05):
            if (
                Path("held.txt").exists()
                and str(MAX_PENDING_UPLOADS) in Path("held.txt").read_text()
            ):
                is_over.wait(1.5)  # Time for many more steps, if training did not wait.
                away.rename(bucket)
                return

    threading.Thread(target=end_the_outage).start()
    try:
        job(variant(f"{ACTS}\ncheckpoint_config = dict(by_epoch=False)"))
    finally:
        is_over.set()
    assert max(map(int, Path("held.txt").read_text().split())) == MAX_PENDING_UPLOADS
    assert len(checkpoints(bucket / "work_dirs/variant")) == 15


def test_a_lost_bucket_fails_the_job_and_costs_no_checkpoint(job, bucket):
    os.environ["ODPS_RETRY_SECONDS"] = "1"
    os.environ["ACT_BEFORE_TRAIN_EPOCH"] = f"""
bucket = Path({str(bucket)!r})
if runner.epoch == 2:
    while [file.name for file in bucket.rglob("*.pth")] != ["epoch_2.pth"]:
        time.sleep(0.05)
    bucket.rename("away")
    bucket.mkdir()  # As a mount point is left.
"""
    output = job(variant(f"{ACTS}\ncheckpoint_config = dict(max_keep_ckpts=1)"), status=1)
    assert "storage-failed" in output
    assert "Finished" not in output
    assert checkpoints(Path("away/work_dirs/variant")) == ["epoch_2.pth"]
    assert not read_json("away/work_dirs/variant/train_result.json")["done_flag"]
    kept = Path(output.partition("This worker's copy is in ")[2].splitlines()[0].rstrip("."))
    assert torch.load(kept / "epoch_3.pth")["meta"]["epoch"] == 3


def test_a_cleaner_of_the_local_disk_deletes_nothing_on_the_bucket(job, bucket):
    os.environ["ACT_BEFORE_TRAIN_EPOCH"] = "Path(runner.work_dir, 'epoch_1.pth').unlink(True)"
    job(variant(ACTS))
    assert len(checkpoints(bucket / "work_dirs/variant")) == 3


def cut_short(content):
    return content[: len(content) // 2]


def one_bit_flipped(content):
    place = content.index(b"/data/0") + 200
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


@pytest.mark.parametrize("damage", [cut_short, one_bit_flipped])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(job, bucket, damage):
    job("tiny.py")
    newest = bucket / "work_dirs/tiny/epoch_3.pth"
    shutil.copy(newest, "whole.pth")
    newest.write_bytes(damage(newest.read_bytes()))
    output = job("tiny.py")
    assert f"note [damaged-checkpoint] {newest}" in output
    assert f"Resuming from {newest.with_name('epoch_2.pth')}" in output
    assert same_weights("whole.pth", newest)


def test_a_kill_during_the_first_upload_starts_afresh(job, bucket):
    os.environ["STOP_AT"] = "2"
    config = variant("custom_hooks = [dict(type='StopWhenAsked'), dict(type='KeepsDiary')]")
    job(config, status=130)
    del os.environ["STOP_AT"]
    folder = bucket / "work_dirs/variant"
    (folder / "epoch_1.pth").write_bytes(b"PK")
    assert "Finished" in job(config)
    assert (folder / "diary_0.txt").read_text().split()[:4] == ["1", "2", "1", "2"]


def test_a_kill_between_a_best_and_its_epoch_loses_neither(job, bucket):
    Path("scores.txt").write_text("0.1 0.2 0.9")
    config = variant(f"{KEEPS_BEST}data = dict(val=dict(type='ScriptedScores'))")
    job(config)
    folder = bucket / "work_dirs/variant"
    whole, result = checkpoints(folder), read_json(folder / "train_result.json")
    (folder / "epoch_3.pth").rename("whole.pth")
    shutil.copy(folder / "epoch_2.pth", folder / "best_bbox_mAP_epoch_2.pth")
    (folder / "train_result.json").write_text(json.dumps(result | dict(state="running", models={})))
    job(config)
    assert checkpoints(folder) == whole
    assert read_json(folder / "train_result.json")["models"] == result["models"]
    assert same_weights("whole.pth", folder / "epoch_3.pth")


def test_a_reader_of_the_result_on_a_mount_is_never_misled(bucket, mounted, job):
    mounted()
    config = variant(
        "checkpoint_config = dict(max_keep_ckpts=1)\nevaluation = dict(save_best='val_loss')",
        base=FASTER_RCNN,  # Slow enough for each checkpoint to be uploaded on its own.
    )
    # What the store itself holds, as a reader on another machine gets it.
    stored, seen, faults, done = bucket / "work_dirs/variant", set(), [], threading.Event()

    def poll():
        while not done.wait(0.002):
            with suppress(FileNotFoundError):
                text = (stored / "train_result.json").read_bytes()
                for model in json.loads(text)["models"].values():
                    seen.add(model["weights"])
                    is_whole = zipfile.is_zipfile(stored / model["weights"])
                    if not is_whole and text == (stored / "train_result.json").read_bytes():
                        faults.append(model["weights"])

    with ThreadPoolExecutor() as pool:
        polling = pool.submit(poll)
        try:
            job(config)
        finally:
            done.set()
        polling.result()
    assert faults == []
    assert len(seen) > 1


def test_tensorboard_on_a_bucket_shows_each_step_once_after_a_resume(job, bucket):
    config = variant(
        "log_config = dict(interval=1, hooks=[dict(type='TensorboardLoggerHook')])\n"
        "custom_hooks = [dict(type='StopWhenAsked')]\n"
        "no_validate = True\nrunner = dict(max_epochs=2)"
    )
    os.environ["STOP_AT"] = "9"
    job(config, status=130)
    del os.environ["STOP_AT"]
    job(config)
    events = EventAccumulator(str(bucket / "work_dirs/variant/tf_logs")).Reload()
    steps = [event.step for event in events.Scalars("train/loss")]
    assert sorted(set(steps)) == list(range(1, max(steps) + 1))
    assert steps.count(9) == 1
