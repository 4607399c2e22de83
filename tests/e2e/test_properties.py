"""Rules that must hold for all inputs, tried on seeded random ones."""

import shutil
from itertools import count
from pathlib import Path

import forked
import pytest
import samples
from fuzz_readers import fuzz
from helpers import same_weights, variant
from hypothesis import given
from hypothesis import strategies as st
from trivial_model import use_trivial_model

from odet.data.formats.voc import write_voc
from odet.data.layouts import read_folder

sides = st.integers(4, 200).map(lambda quarters: quarters / 4)
names = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=6)
boxes = st.lists(st.tuples(names, st.tuples(sides, sides, sides, sides)), min_size=1, max_size=4)


@given(st.lists(boxes, min_size=1, max_size=3))
def test_converting_and_back_keeps_every_box(cli, labelled):
    def every_box(folder):
        ([split], _) = read_folder(Path(folder))
        return split.annotations, samples.as_read(split.annotations)

    for folder in ("set", "coco", "back"):
        shutil.rmtree(folder, ignore_errors=True)
    for number, objects in enumerate(labelled):
        samples.draw(f"set/{number}.png")
        shapes = [
            {"label": name, "shape_type": "rectangle", "points": [[x, y], [x + w, y + h]]}
            for name, (x, y, w, h) in objects
        ]
        samples.write(f"set/{number}.json", {"shapes": shapes})
    assert cli("convert", "set", "coco").status == 0
    annotations, converted = every_box("coco")
    write_voc(annotations, Path("back"), Path("unused.txt"))
    assert every_box("set")[1] == converted == every_box("back")[1]
    assert sum(map(len, converted.values())) == sum(map(len, labelled))


def test_no_damage_to_a_file_crashes_its_reader():
    assert fuzz(seed=0, rounds=600) == {}


KILLER = """
import itertools, os, sys

CHANGES = ("os.rename", "os.remove", "os.symlink", "os.link", "os.mkdir", "os.rmdir")
seen = itertools.count()

def watch(event, arguments):
    is_change = event in CHANGES or (event == "open" and arguments[2] & os.O_CREAT)
    if is_change and "run/" in str(arguments[:2]) and next(seen) == int(os.environ["DIES_AT"]):
        os._exit(9)

if "DIES_AT" in os.environ:
    sys.addaudithook(watch)
"""


@pytest.mark.parametrize("flags", [[], ["--overwrite"]], ids=["new", "overwriting"])
def test_a_run_that_dies_at_any_file_operation_leaves_a_folder_that_resumes(train, flags):
    """The process ends as if killed, just before each change to the run folder in turn."""
    use_trivial_model()
    Path("killer.py").write_text(KILLER)
    config = variant(
        "runner = dict(max_epochs=2)\nlr_config = dict(step=[1])\n"
        "checkpoint_config = dict(max_keep_ckpts=1)\nevaluation = dict(save_best='auto')\n"
        "custom_imports = dict(imports=['user_code', 'trivial_model', 'killer'])"
    )
    train("--work-dir", "unbroken", config=config)
    for operation in count():
        shutil.rmtree("run", ignore_errors=True)
        if flags:
            shutil.copytree("unbroken", "run", symlinks=True)
        command = ("train", config, "--device", "cpu", "--work-dir", "run", *flags)
        if (status := forked.run(*command, DIES_AT=str(operation)).status) != 9:
            break
        train("--auto-resume", config=config)
        assert same_weights("unbroken/epoch_2.pth", "run/epoch_2.pth"), operation
        assert same_weights("unbroken/best.pth", "run/best.pth"), operation
    assert (status, operation > 30) == (0, True)
