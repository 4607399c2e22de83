"""Every kind of dataset: rehearsed with no data, and on a subset of data that is there."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import CLASSES, errors, variant
from mmdet.core import INSTANCE_OFFSET
from mmdet.datasets import build_dataset

from odet.data import synthetic
from odet.data.synthetic import SyntheticSpec

MASKS = """
model = dict(roi_head=dict(
    mask_roi_extractor=dict(type="SingleRoIExtractor", out_channels=8,
                            featmap_strides=[4, 8, 16, 32],
                            roi_layer=dict(type="RoIAlign", output_size=14)),
    mask_head=dict(type="FCNMaskHead", num_convs=1, in_channels=8, conv_out_channels=8,
                   num_classes=3)),
    train_cfg=dict(rcnn=dict(mask_size=28)), test_cfg=dict(rcnn=dict(mask_thr_binary=0.5)))
"""
WITH_MASKS = [
    "data.train.pipeline.1.with_mask=True",
    "data.train.pipeline.7.keys=[img,gt_bboxes,gt_labels,gt_masks]",
]
SHARES = ["data.train.pipeline.1.denorm_bbox=True"]
PLAIN = ("ann_file", "img_prefix")
OPEN_IMAGES = (*PLAIN, "label_file", "hierarchy_file", "meta_file", "image_level_ann_file")
# Its writer, the settings that it takes, its metric, and what else the config needs.
KINDS = {
    "CustomDataset": (synthetic.write_arrays, PLAIN, "mAP", "", []),
    "WIDERFaceDataset": (synthetic.write_xml, PLAIN, "mAP", "", []),
    "Objects365V2Dataset": (synthetic.write_plain, PLAIN, "bbox", "", []),
    "LVISV1Dataset": (synthetic.write_lvis, PLAIN, ["bbox", "segm"], MASKS, WITH_MASKS),
    "CityscapesDataset": (
        synthetic.write_cityscapes,
        PLAIN,
        ["bbox", "cityscapes"],
        MASKS,
        WITH_MASKS,
    ),
    "OpenImagesDataset": (synthetic.write_v6, OPEN_IMAGES, "mAP", "", SHARES),
    "OpenImagesChallengeDataset": (synthetic.write_challenge, OPEN_IMAGES, "mAP", "", SHARES),
}
NAMES = ("person", "rider", "car")
SHORT_SCHEDULE = """
runner, lr_config = dict(max_epochs=1), dict(warmup_iters=1, step=[])
debug_config = dict(steps=10, pipeline_draws=10)
"""
OWN_READER = """
from mmdet.datasets import DATASETS, CustomDataset

@DATASETS.register_module(force=True)
class Lines(CustomDataset):
    CLASSES = ("cat", "dog", "owl")

    def load_annotations(self, ann_file):
        return [eval(line) for line in open(ann_file)]
"""


@pytest.fixture(autouse=True)
def short_schedule(project):
    """The formats are the point here, so one epoch and small budgets will do."""
    with Path("tiny.py").open("a") as config:
        config.write(SHORT_SCHEDULE)


def graver_than_notes(report):
    return [found["code"] for found in report["findings"] if found["severity"] != "note"]


def config_of(kind, name=None):
    """With nine images in each split, of which a rehearsal keeps four."""
    write, takes, metric, more, overrides = KINDS[kind]
    splits = {}
    for split in ("train", "val"):
        files = write(SyntheticSpec(Path("own", split).absolute(), NAMES, 9))
        splits[split] = dict(type=name or kind, classes=NAMES, **{key: files[key] for key in takes})
    text = f"data = {splits}\nevaluation = dict(metric={metric!r})\n{more}"
    # The splits are drawn from one seed.
    return variant(f"{text}\nignore_findings = ['leak']"), *(f"-o{one}" for one in overrides)


@pytest.mark.parametrize("kind", KINDS)
def test_a_subset_is_evaluated_and_synthetic_data_takes_its_place(rehearse, kind):
    config = config_of(kind)
    with_data = rehearse(*config)
    shutil.rmtree("own")
    without = rehearse(*config)
    assert graver_than_notes(with_data) == [], with_data["findings"]
    assert graver_than_notes(without) == ["missing-data"], without["findings"]
    assert {stage["status"] for one in (with_data, without) for stage in one["stages"]} == {
        "passed"
    }


def test_a_subclass_gets_the_synthetic_data_of_its_base(rehearse):
    Path("own_lvis.py").write_text(
        "from mmdet.datasets import DATASETS, LVISV1Dataset\n"
        "DATASETS.register_module('OwnLvis', True, type('OwnLvis', (LVISV1Dataset,), {}))"
    )
    config = config_of("LVISV1Dataset", "OwnLvis")
    shutil.rmtree("own")
    report = rehearse(*config, "-o", "custom_imports.imports=own_lvis")
    assert graver_than_notes(report) == ["missing-data"]
    assert not any("load_annotations" in line for line in report["untested"])


@pytest.mark.parametrize(
    ("more", "verdict", "told"),
    [
        ("", "warn", "Lines.load_annotations: odet cannot generate its format"),
        (
            "    def get_ann_info(self, at): return self.data_infos[at]['own']",
            "fail",
            "KeyError: 'own'",
        ),
    ],
)
def test_a_subclass_with_a_format_of_its_own_reads_as_its_base(rehearse, more, verdict, told):
    Path(module := f"lines_{verdict}.py").write_text(OWN_READER + more)
    shutil.rmtree("data")
    settings = f"""
custom_imports = dict(imports=[{Path(module).stem!r}])
data = dict(train=dict(type="Lines"), val=dict(type="Lines"))
evaluation = dict(metric="mAP")
"""
    report = rehearse(variant(settings))
    assert (report["verdict"], graver_than_notes(report)) == (verdict, ["missing-data"])
    assert told in str(report)


COPIED_READER = """
from mmdet.datasets import DATASETS, CocoDataset, CustomDataset

@DATASETS.register_module(force=True)
class Copied(CustomDataset):
    load_annotations, _parse_ann_info = CocoDataset.load_annotations, CocoDataset._parse_ann_info

    def get_ann_info(self, index, with_crowds=False):
        return CocoDataset.get_ann_info(self, index)

    def prepare_train_img(self, index, with_crowds=False):
        self.get_ann_info(index, with_crowds=with_crowds)
        return super().prepare_train_img(index)

    def __getitem__(self, index):
        if self.test_mode:
            return self.prepare_test_img(index)
        return self.prepare_train_img(index, with_crowds=True)

    def evaluate(self, results, **settings):
        open(f"{self.data_root}/more.json")
"""


def test_a_copy_of_cocos_reader_gets_its_format_and_keeps_its_data_root(rehearse):
    Path("copied.py").write_text(COPIED_READER)
    split = "dict(type='Copied', data_root='away')"
    settings = f"custom_imports = dict(imports=['copied'])\ndata = dict(train={split}, val={split})"
    report = rehearse(variant(settings))
    assert [(one["code"], one["where"]) for one in errors(report)] == [
        ("missing-data", str(Path("away/more.json")))
    ]
    assert "load_annotations" not in " ".join(report["untested"])


def test_a_list_of_classes_may_be_away_with_the_data_but_not_alone(rehearse):
    overrides = [f"-odata.{split}.classes=data/classes.txt" for split in ("train", "val")]
    alone = rehearse("tiny.py", *overrides)
    shutil.rmtree("data")
    together = rehearse("tiny.py", *overrides)
    assert (alone["verdict"], graver_than_notes(alone)) == ("fail", ["missing-data"])
    assert (together["verdict"], graver_than_notes(together)) == ("warn", ["missing-data"])


@pytest.fixture
def panoptic():
    """Three of six images, and their ground truth in the form of results."""
    classes = (*CLASSES, "sky")
    files = synthetic.write_panoptic(SyntheticSpec(Path("own"), classes, 6, things=3))
    settings = {key: files[key] for key in (*PLAIN, "seg_prefix")}
    steps = [dict(type="LoadImageFromFile"), dict(type="LoadPanopticAnnotations")]
    common = dict(type="CocoPanopticDataset", classes=classes, pipeline=steps, max_pictures=3)
    maps = [
        sample["gt_semantic_seg"]
        for sample in map(build_dataset(common | settings).__getitem__, range(3))
    ]
    truth = [np.where(labels < 3, labels + INSTANCE_OFFSET, labels) for labels in maps]
    return build_dataset(common | settings | dict(test_mode=True)), truth


def test_panoptic_quality_of_the_truth_and_of_known_mistakes(panoptic):
    dataset, truth = panoptic

    def metrics():
        return dataset.evaluate([dict(pan_results=one.copy()) for one in truth], classwise=True)

    assert (metrics()["PQ"], metrics()["PQ_th"], metrics()["PQ_st"]) == (100, 100, 100)
    truth[0][truth[0] == INSTANCE_OFFSET] = 4  # One of three cats is missed.
    sky = np.flatnonzero(truth[1] == 3)
    truth[1].flat[sky[: len(sky) // 4]] = 4  # One of three skies loses a quarter.
    assert metrics()["RQ_th"] == pytest.approx(100 * (2 / 2.5 + 1 + 1) / 3)
    assert metrics()["PQ_st"] == pytest.approx(100 * 2.75 / 3, abs=0.01)
