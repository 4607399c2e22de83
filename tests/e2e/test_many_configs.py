"""`odet train --debug` with several configs, and with folders of them."""

import re
from pathlib import Path

import pytest
from helpers import read_json

from odet.config.zoo import experiments

TINY = "_base_ = '../tiny.py'\n"
COUNTS_IMPORTS = """
import os, sys
with open("seen.txt", "a") as file:
    print(os.getpid(), "odet.rehearsal.run" in sys.modules, "LEFT" in os.environ, file=file)
os.environ["LEFT"] = "1"
"""


def write(**files):
    for name, text in files.items():
        path = Path("configs", *name.split("__")).with_suffix(".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def table(output):
    rows = output.rpartition("Errors and warnings")[2].split("\n\n")[0].splitlines()[1:]
    return {
        name: (verdict, codes)
        for name, verdict, _, codes, _ in (re.split(" {2,}", row) for row in rows)
    }


def test_each_config_has_a_process_and_no_fault_stops_the_others(python):
    Path("counts.py").write_text(COUNTS_IMPORTS)
    counted = "custom_imports = dict(imports=['counts'])\n"
    write(
        a_sound=TINY + counted,
        b_typo=TINY + "model = dict(neck=dict(type='FPNN'))\n" + counted,
        c_syntax="model = dict(",
        d_killed=TINY + "import os, signal; os.kill(os.getpid(), signal.SIGKILL)",
        e_away=TINY + "data = dict(train=dict(ann_file='absent.json'))",
    )
    outcome = python("-m", "odet", "train", "configs", "--debug", "--world-size", "1")
    assert table(outcome.output) == {
        "configs/a_sound.py": ("pass", "-"),
        "configs/b_typo.py": ("fail", "unknown-type"),
        "configs/c_syntax.py": ("fail", "bad-config"),
        "configs/d_killed.py": ("fail", "crash"),
        "configs/e_away.py": ("warn", "missing-data"),
    }
    assert (outcome.status, outcome.output.splitlines()[-1]) == (1, "1 pass, 1 warn, 3 fail")
    assert "Did you mean 'FPN'" in outcome.output
    assert "e_away.py: warn. Queue the job once you have confirmed" in outcome.output
    assert "ended by SIGKILL" in outcome.output
    assert read_json("work_dirs/a_sound/debug/report.json")["verdict"] == "pass"
    first, second = map(str.split, Path("seen.txt").read_text().splitlines())
    assert first[0] != second[0]
    assert first[1:] == second[1:] == ["True", "False"]


def test_namesakes_get_folders_of_their_own_and_flags_reach_all(python):
    write(tiny=TINY)
    flags = "--debug", "--work-dir", "out", "-o", "data.train.ann_file=absent.json"
    lenient = python("-m", "odet", "train", "tiny.py", "configs/tiny.py", *flags)
    assert (lenient.status, lenient.output.splitlines()[-1]) == (0, "0 pass, 2 warn, 0 fail")
    assert sorted(path.parts[1] for path in Path("out").rglob("report.json")) == ["tiny", "tiny.2"]
    strict = python("-m", "odet", "train", "configs", "--strict", *flags)
    assert (strict.status, "warning [missing-data]" in strict.output) == (1, True)


def test_ctrl_c_still_gives_the_table_and_leaves_no_stand_ins(python):
    Path("stop.py").write_text("""
import os, signal, time
from mmcv.runner import HOOKS, Hook

@HOOKS.register_module()
class Stop(Hook):
    def before_run(self, runner):
        for process in (os.getppid(), os.getpid()):
            os.kill(process, signal.SIGINT)
        time.sleep(60)
""")
    stops = "custom_imports = dict(imports=['stop'])\ncustom_hooks = [dict(type='Stop')]"
    write(a="model = dict(", b=TINY + stops, c=TINY)
    Path("temporary").mkdir()
    outcome = python(
        "-m", "odet", "train", "configs", "--debug", TMPDIR=str(Path("temporary").absolute())
    )
    assert (outcome.status, table(outcome.output)) == (
        130,
        {"configs/a.py": ("fail", "bad-config")},
    )
    assert "1 fail, 2 not done" in outcome.output
    assert not list(Path("temporary").glob("odet-*"))


def test_only_scripts_and_incomplete_bases_are_left_out():
    write(
        schedule="runner = dict(max_epochs=1)",
        parent=TINY,
        child="_base_ = ['parent.py', 'schedule.py']",
        forgotten="model = dict()",
        plots="import matplotlib",
        circle="_base_ = 'circle.py'",
    )
    for name in ("_base_/unused.py", "__init__.py", ".ipynb_checkpoints/child.py"):
        Path("configs", name).parent.mkdir(exist_ok=True)
        Path("configs", name).touch()
    found, left_out = experiments(["configs", "configs\\child.py"])
    assert found == [f"configs/{name}.py" for name in ("child", "circle", "forgotten", "parent")]
    assert left_out == [f"configs/{name}.py" for name in ("_base_/unused", "plots", "schedule")]


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (["tiny.py", "tiny_yolox.py"], "Add --debug"),
        (["tiny.py", "tinny.py", "--debug"], "Did you mean 'tiny.py'"),
        (["tiny.py", "tiny_yolox.py", "--debug", "--pdb"], "--pdb"),
        (["tiny.py", "tiny_yolox.py", "--debug", "--nproc", "2"], "--nproc"),
        (["", "--debug"], "no such config"),
        (["data", "--debug"], "no .py or .yaml file"),
        (["mmdet::_base_", "--debug"], "only bases"),
    ],
)
def test_wrong_usage(cli, arguments, told):
    outcome = cli("train", *arguments)
    assert (outcome.status, told in outcome.output) == (2, True), outcome.output
