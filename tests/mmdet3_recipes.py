"""Compile a recipe in a process of MMDetection 3, and save what a test asks about it.

The arguments are the name of a function here, the recipe's file, and the file for the answer.
"""

import pickle
import sys
from pathlib import Path

import torch
from mmdet.registry import PARAM_SCHEDULERS

import odet
from odet.config.sections import Section, plain
from odet.config.settings import runner_settings
from odet.data.detections import Detections
from odet.framework import framework
from odet.seeding import seed_host

STEPS_PER_EPOCH = 5


def config(cfg):
    return plain(Section.of(cfg).values)


def rates(cfg):
    """The learning rate's factor at each step, with the schedulers stepped as MMEngine does."""
    lr, loop = cfg.optim_wrapper.optimizer.lr, runner_settings(Section.of(cfg))
    optimizer = torch.optim.SGD([torch.zeros(1)], lr)
    steps = loop.get("max_iters") or loop["max_epochs"] * STEPS_PER_EPOCH
    schedulers, found = [], []
    for one in plain(cfg.param_scheduler):
        end = loop["max_epochs"] if one.get("by_epoch", True) else steps
        implied = dict(optimizer=optimizer, epoch_length=STEPS_PER_EPOCH, end=end)
        schedulers.append(PARAM_SCHEDULERS.build(one, default_args=implied))
    for step in range(1, steps + 1):
        found.append(optimizer.param_groups[0]["lr"] / lr)
        optimizer.step()
        for one in schedulers:
            if not one.by_epoch or step % STEPS_PER_EPOCH == 0:
                one.step()
    return found


def samples(cfg):
    """Of some training samples: the image's shape, the boxes, and the boxes around the masks."""
    seed_host(0)
    dataset, found = framework().build_training_split(cfg), []
    for index in range(12):
        sample = dataset[index % len(dataset)]
        objects = sample["data_samples"].gt_instances
        around = objects.masks.get_bboxes("hbox").numpy()
        found.append((sample["inputs"].shape[1:], objects.bboxes.numpy(), around))
    return found


def metrics(cfg):
    """Those of detections that are each a little further off their box."""
    dataset, results = framework().build_evaluation_split(cfg, "test"), []
    for index in range(len(dataset)):
        truth = framework().ground_truth(dataset, index)
        boxes, labels = truth.boxes + index % 4, truth.labels
        found = Detections(boxes, 1 / (1 + boxes[:, 0] + boxes[:, 1] / 7), labels)
        result = framework().as_result(found, 3, dataset, index)
        results.append(framework().with_masks_encoded(result))
    return framework().evaluate_test_split(cfg, dataset, results, (), {})


if __name__ == "__main__":
    question, recipe, file = sys.argv[1:]
    try:
        answer = globals()[question](odet.load_config(recipe))
    except odet.OdetError as error:
        answer = f"Refused: {error}"
    Path(file).write_bytes(pickle.dumps(answer))
