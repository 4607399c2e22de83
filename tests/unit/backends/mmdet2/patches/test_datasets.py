"""Stock datasets on ordinary files, and cut down to a subset."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TRAINING_IMAGES, VOC_DATA, variant
from mmdet.datasets import CustomDataset, build_dataset
from tiny_config import tiny_config

from odet import OdetError, load_config
from odet.backends.common.subsets import keep_few_images


def test_code_that_uses_np_int():
    annotation = dict(labels=np.array([2, 1]))
    dataset = CustomDataset.__new__(CustomDataset)
    dataset.data_infos = [dict(ann=annotation)]
    assert dataset.get_cat_ids(0) == [2, 1]


def test_voc_needs_no_year_in_its_path():
    assert len(build_dataset(load_config(variant(VOC_DATA)).data.train)) == TRAINING_IMAGES


def test_a_voc_list_with_a_bom_crlf_and_blank_lines():
    listing = Path("data/voc/train.txt")
    listing.write_bytes((listing.read_text().replace("\n", " \r\n") + "\r\n").encode("utf-8-sig"))
    assert len(build_dataset(load_config(variant(VOC_DATA)).data.train)) == TRAINING_IMAGES


def test_a_coco_file_with_a_bom():
    file = Path("data/train.json")
    content = json.loads(file.read_text().replace('"cat"', '"猫"'))
    file.write_bytes(json.dumps(content, ensure_ascii=False).encode("utf-8-sig"))
    dataset = build_dataset(tiny_config({"data.train.classes": ["猫"]}).data.train)
    assert (len(dataset), dataset.cat_ids) == (TRAINING_IMAGES, [1])


def test_only_a_dataset_that_lists_its_images_can_be_cut():
    assert len(build_dataset(tiny_config({"data.train.max_pictures": 3}).data.train)) == 3
    with pytest.raises(OdetError, match="data_infos") as caught:
        keep_few_images(torch.utils.data.TensorDataset(torch.ones(9)), 3)
    assert caught.value.finding.cause == "cannot-cut-data"


def test_a_pipeline_that_rejects_every_sample_is_given_up():
    dataset = build_dataset(tiny_config({"data.train.max_pictures": 3}).data.train)
    assert "img" in dataset[0]
    dataset.pipeline = lambda sample: None
    with pytest.raises(OdetError, match="rejected 300 samples") as caught:
        dataset[0]
    assert caught.value.finding.cause == "empty-split"
