"""What tests share besides fixtures: ways to write a user's files, and to read a run's."""

import json
import textwrap
from dataclasses import dataclass
from pathlib import Path

import torch

REPOSITORY = Path(__file__).parents[1]
CLASSES = ("cat", "dog", "owl")
TRAINING_IMAGES, VALIDATION_IMAGES = 10, 5


@dataclass
class Outcome:
    status: int
    output: str


def variant(settings_text, name="variant.py", base="tiny.py"):
    """Writes a config that inherits from another, and returns its name."""
    Path(name).write_text(f"_base_ = {base!r}\n{settings_text}\n", encoding="utf-8")
    return name


def take_events():
    """What the user's code has recorded since the last call."""
    lines = Path("events.jsonl").read_text().splitlines()
    Path("events.jsonl").unlink()
    return [json.loads(line) for line in lines]


def read_json(path):
    return json.loads(Path(path).read_bytes())


def contents(folder):
    """Every file of a run, its debug folder aside."""
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def same_weights(first, second):
    one, other = (torch.load(path)["state_dict"] for path in (first, second))
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


VOC_DATA = """
def voc(name):
    return dict(type="VOCDataset", ann_file=f"data/voc/{name}.txt", img_prefix="data/voc")
data = dict(train=voc("train"), val=voc("val"), test=voc("val"))
evaluation = dict(metric="mAP", save_best="auto")
"""
ITERATION_BASED = """
runner = dict(_delete_=True, type="IterBasedRunner", max_iters=12)
checkpoint_config = dict(interval=4)
evaluation = dict(interval=6)
lr_config = dict(step=[9])
"""


def recipe(text="", model="tiny.py", name="recipe.yaml"):
    """Writes a recipe, and returns its name."""
    Path(name).write_text(f"model: {model}\n{textwrap.dedent(text)}\n", encoding="utf-8")
    return name


SCRIPTED = "custom_imports = dict(imports=['user_code', 'scripted'])\n"
# Where no cause is asked for. A search undoes settings, and so runs the zoo's model at full width.
NO_SEARCH = ("-o", "debug_config.search_work=1")


def hook(**settings):
    """A config's line for a hook that runs the code which is given for each stage."""
    return f"custom_hooks = [{ {'type': 'Does', **settings} }]\n"


def errors(report):
    return [finding for finding in report["findings"] if finding["severity"] == "error"]
