import os
import pickle
import re
from pathlib import Path

import pytest
from helpers import REPOSITORY, VALIDATION_IMAGES, read_json, variant

import odet
from odet.config.files import zoo_folder

FOR_SPEED = (
    "--amp --amp-level --amp-dtype --compile --fast-loader --multigrid -p --profiler-options "
    "--no-cpu-kernels"
)
OUR_FLAGS = {
    "train": "-o --debug --device --no-data-checks --nproc --odps --overwrite --pdb --strict "
    "--trust-checkpoint --world-size --overfit --max-iters --gpu-memory --no-virtual-gpu "
    "--watch --junit --resume " + FOR_SPEED,
    "test": "-o -w --weights --device --nproc --odps --pdb --trust-checkpoint --split --tile "
    "--tta --wait-time",
}
OF_A_TRAINED_MODEL = "-o --cfg-options --pdb --trust-checkpoint -w --weights"


def listed_flags(cli, command):
    options = cli(command, "--help").output.partition("options:")[2]
    return set(re.findall(r"(?:^  |, )(--?[a-z][\w-]*)", options, re.MULTILINE))


@pytest.mark.parametrize("command", OUR_FLAGS)
def test_the_flags_are_mmdetections_and_these_few(cli, command):
    """Each is permanent. Add one here only if it is meant to be."""
    stock_script = (zoo_folder().parent / "tools" / f"{command}.py").read_text()
    stock = set(re.findall(r"add_argument\(\s*'(--[\w-]+)'", stock_script))
    ours = {"-h", "--help", "--local-rank", *OUR_FLAGS[command].split()}
    assert listed_flags(cli, command) == stock | ours


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (
            "bench",
            "-o --cfg-options --pdb --trust-checkpoint --device --generated-inputs --steps "
            f"--warmup --out --gpu-memory {FOR_SPEED}",
        ),
        ("check", "-o --cfg-options --images --out --strict"),
        ("configs", "-o --cfg-options --diff --recipe --show"),
        ("export", f"{OF_A_TRAINED_MODEL} --format --out --images --pictures --batch-size"),
        (
            "predict",
            f"{OF_A_TRAINED_MODEL} --batch-size --device --ids-from --no-draw --out --threshold "
            "--tile",
        ),
        ("report", "--out"),
        ("explain", "--config"),
        ("convert", "--images --link --seed --skip-errors --split --format"),
    ],
)
def test_the_flags_of_our_own_commands(cli, command, flags):
    assert listed_flags(cli, command) == {"-h", "--help", *flags.split()}


def test_the_public_names():
    assert set(odet.__all__) == {
        *("Debug", "DebugMode", "debug_init", "odps_init", "load_config", "rehearse", "train"),
        *("predict", "setup", "OdetError", "TrainingConfig", "__version__"),
        *("Finding", "register_check"),
        *("Detector", "test", "check", "convert", "export", "report"),
    }


def test_import_help_and_plain_mistakes_load_no_torch(python):
    Path("bad.py").write_text("model = dict(")
    script = """
import contextlib, sys
from odet import *
from odet.cli import main
with contextlib.suppress(SystemExit):
    main(["--help"])
statuses = main(["train", "absent.py"]), main(["train", "bad.py", "--debug"])
print(statuses, "torch" in sys.modules)
"""
    assert python("-c", script).output.endswith("(2, 1) False\n")


def test_the_tools_scripts_train_and_test(python):
    trained = python(REPOSITORY / "tools/train.py", "tiny.py", "--device", "cpu", "--local_rank=0")
    tested = python(REPOSITORY / "tools/test.py", "tiny.py", "work_dirs/tiny/latest.pth")
    assert (trained.status, tested.status) == (0, 0), trained.output + tested.output
    assert tested.output.splitlines()[-1] in trained.output


def test_with_no_gpu_and_no_flag_it_rehearses_and_says_so(cli):
    outcome = cli("train", "tiny.py")
    lines = outcome.output.splitlines()
    assert outcome.status == 0
    assert "--device cpu" in lines[0]
    assert "--device cpu" in lines[-1]
    assert [path.name for path in Path("work_dirs/tiny").iterdir()] == ["debug"]


@pytest.mark.parametrize(
    "variables",
    [
        {"ODPS": "1"},
        {"SLURM_JOB_ID": "5"},
        {"RANK": "0", "WORLD_SIZE": "1"},
        {"RANK": "1", "WORLD_SIZE": "2", "NPROC_PER_NODE": "8"},
    ],
    ids=str,
)
def test_a_job_that_lost_its_gpu_fails(cli, project, variables):
    Path("bucket").mkdir()
    os.environ.update(variables, ODPS_BUCKET=str(project / "bucket"))
    outcome = cli("train", "tiny.py")
    assert (outcome.status, "no-gpu" in outcome.output) == (1, True)


@pytest.mark.parametrize("mode", [("--debug",), ("--device", "cpu")], ids=["rehearsal", "real"])
@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        (["tyni.py"], 2, ["tyni.py", "Did you mean 'tiny.py'"]),
        (["mmdet::yolox/yolox_tiny.py"], 2, ["yolox_tiny_8x8_300e_coco.py"]),
        (["syntax.py"], 1, ["syntax.py:2", "Syntax error"]),
        (["tiny.py", "-o", "model.neck.type=FNP"], 1, ["override model.neck.type", "'FPN'"]),
        (["tiny.py", "-o", "data.val.ann_file=cut.json"], 1, ["cut.json", "data.val.ann_file"]),
        (["tiny.py", "--work-dir", "tiny.py/run"], 1, ["tiny.py/run", "Choose another folder"]),
        (["tiny.py", "-o", "runner.max_iters=5"], 1, ["tiny.py:", ": runner", "either"]),
        (["name.py"], 1, ["name.py:1", "NameError"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_bad_input_gets_a_few_plain_lines(cli, mode, arguments, status, expected):
    Path("syntax.py").write_text("a = 1\nb = = 2\n")
    Path("name.py").write_text("a = b")
    Path("cut.json").write_text('{"images": [')
    outcome = cli("train", *mode, *arguments)
    assert outcome.status == status
    assert all(text in outcome.output for text in expected), outcome.output
    assert "Traceback" not in outcome.output
    assert len(outcome.output.splitlines()) <= 20


def test_a_bad_flag_value_an_absent_device_and_an_abbreviation_are_wrong_usage(cli):
    assert "--nproc 2" in cli("train", "tiny.py", "--gpus", "2").output
    assert cli("train", "tiny.py", "--deb").status == 2
    for device in ("cuda:7", "npu", "mps:3", "tpu"):
        outcome = cli("train", "tiny.py", "--device", device)
        assert (outcome.status, f"--device {device}" in outcome.output) == (2, True)
    os.environ["LESS_DATA"] = "maybe"
    outcome = cli("train", "tiny.py")
    assert (outcome.status, "LESS_DATA" in outcome.output) == (2, True)


def test_a_terminal_that_cannot_show_a_name_does_not_crash(python):
    Path("bad.py").write_text("chèvre = = 1", encoding="utf-8")
    outcome = python("-m", "odet", "train", "bad.py", "--debug", PYTHONIOENCODING="ascii")
    assert r"ch\xe8vre" in outcome.output
    assert "Verdict: fail" in outcome.output


def test_users_text_is_not_read_as_markup(cli):
    assert "[red]x[/bold]" in cli("train", "[red]x[/bold].py").output


def test_the_test_command_scores_saves_formats_and_draws(train, cli):
    train("-o", "runner.max_epochs=1")
    common = ("test", "tiny.py", "run/epoch_1.pth")
    outputs = ("--out", "out/results.pkl", "--show-dir", "drawn", "--work-dir", "scores")
    scored = cli(*common, "--eval", "proposal", "--fuse-conv-bn", *outputs)
    assert scored.status == 0, scored.output
    assert "AR@100" in read_json(next(Path("scores").glob("eval_*.json")))["metric"]
    assert len(pickle.loads(Path("out/results.pkl").read_bytes())) == VALIDATION_IMAGES
    assert len(list(Path("drawn").iterdir())) == VALIDATION_IMAGES
    assert cli(*common, "--show-dir", "data/val").status == 2
    assert cli(*common, "--format-only", "--eval-options", "jsonfile_prefix=out/coco").status == 0
    assert {entry["image_id"] for entry in read_json("out/coco.bbox.json")} == {1, 2, 3, 4, 5}


def test_the_test_command_refuses_another_models_weights(train, cli):
    train("-o", "runner.max_epochs=1")
    config = variant("model = dict(rpn_head=dict(feat_channels=16))")
    outcome = cli("test", config, "run/epoch_1.pth")
    assert (outcome.status, "rpn_head.rpn_conv.weight" in outcome.output) == (1, True)
