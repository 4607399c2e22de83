"""`odet convert`: no box is lost, and a split loses and repeats no image."""

import shutil
import tempfile
from pathlib import Path

import pytest
import samples
from helpers import read_json, variant
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO
from samples import ALL, HEIGHT, NAMES, TRUTH, WIDTH, expected, layout, write

import odet
from odet.data.annotations import Annotations, ImageRecord, Instance
from odet.data.formats.coco import write_coco


def converted(folder="new"):
    """By split and image, as pycocotools reads them."""
    splits = {}
    for file in Path(folder, "annotations").iterdir():
        coco, split = COCO(file), file.stem.removeprefix("instances_")
        splits[split] = {}
        for image in coco.imgs.values():
            assert Path(folder, "images", split, image["file_name"]).is_file()
            records = [
                (coco.cats[a["category_id"]], *a["bbox"]) for a in coco.imgToAnns[image["id"]]
            ]
            splits[split][Path(image["file_name"]).stem] = sorted(
                (category["name"], x, y, x + w, y + h) for category, x, y, w, h in records
            )
    return splits


@pytest.mark.parametrize("name", ["roboflow_coco", "voc_own", "ultralytics", "paddlex_labelme"])
def test_the_splits_stay_as_they_are(cli, name):
    root = layout(name)
    before = {file: file.read_bytes() for file in root.rglob("*.*")}
    assert cli("convert", root, "new").status == 0
    assert converted() == {split: expected(part) for split, part in TRUTH.items()}
    assert before == {file: file.read_bytes() for file in root.rglob("*.*")}
    assert cli("check", "new", "--strict").status == 0


def span(side):
    ends = st.lists(st.integers(0, 4 * side), min_size=2, max_size=2, unique=True)
    return ends.map(lambda quarters: sorted(quarter / 4 for quarter in quarters))


OBJECTS = st.builds(
    lambda label, xs, ys: (label, xs[0], ys[0], xs[1], ys[1]),
    st.integers(0, len(NAMES) - 1),
    span(WIDTH),
    span(HEIGHT),
)
STEMS = st.text("abé猫 .-_", min_size=0, max_size=4).map("p{}0".format)
WRITERS = {
    "coco": lambda folder, images: write(folder / "all.json", samples.coco(images)),
    "voc": samples.voc,
    "yolo": samples.yolo,
    "labelme": samples.labelme,
}


@pytest.mark.parametrize("form", WRITERS)
@settings(max_examples=6)
@given(images=st.dictionaries(STEMS, st.lists(OBJECTS, max_size=4), max_size=4))
def test_conversion_keeps_every_box(cli, form, images):
    root, images = Path(tempfile.mkdtemp(dir=".")), images | {"a": ALL["a"]}
    WRITERS[form](root / "old", images)
    samples.images(root / "old", images)
    samples.lines(root / "old/classes.txt", NAMES)
    assert cli("convert", root / "old", root / "new", "--skip-errors").status == 0
    assert converted(root / "new") == {"all": expected(images)}


def test_the_seed_decides_the_split_and_the_result_trains(cli, train):
    for folder, seed in (("new", 1), ("again", 1), ("other", 2)):
        assert (
            cli(
                "convert", "data/voc", folder, "--split", "train=80", "val=20", "--seed", seed
            ).status
            == 0
        )
    file = "annotations/instances_val.json"
    assert Path("new", file).read_bytes() == Path("again", file).read_bytes()
    assert converted()["val"] != converted("other")["val"]
    assert read_json(f"new/{file}")["info"]["odet"]["seed"] == 1
    config = """
def part(name):
    return dict(ann_file=f"new/annotations/instances_{name}.json", img_prefix=f"new/images/{name}",
                classes="new/classes.txt")
data = dict(train=part("train"), val=part("val"))
runner, lr_config = dict(max_epochs=1), dict(step=[], warmup_iters=1)"""
    train("--strict", config=variant(config))


def test_copies_stay_in_one_split_and_images_of_one_name_stay_apart(cli):
    for split in ("train", "val"):
        samples.voc(f"set/{split}", ALL)
        samples.images(f"set/{split}", ALL)
    for stem in "acd":
        shutil.copy(f"set/train/{stem}.jpg", "set/val")
    cli("convert", "set", "new", "--split", "train=0.5", "val=0.5", "--link")
    files = list(Path("new/images").glob("*/*"))
    assert {file.resolve() for file in files} == set(Path("set").absolute().glob("*/*.jpg"))
    assert sum(map(len, converted().values())) == 10
    outcome = cli("check", "new")
    assert (outcome.status, "leak" in outcome.output) == (0, False)


def test_what_else_a_coco_file_holds_is_kept(cli):
    content = samples.coco(ALL, first_id=0) | {"licenses": [{"name": "CC0"}], "info": {"year": 1}}
    content["annotations"][0].update(keypoints=[1, 2, 2], iscrowd=1, area=7, id=1)
    content["images"][0].update(license=0, file_name="../set/a.jpg")
    content["categories"][0].update(keypoints=["nose"])
    write("set/all.json", content)
    samples.images("set", ALL)
    assert cli("convert", "set/all.json", "new").status == 0
    result = read_json("new/annotations/instances_all.json")
    ids = {"id": 1, "image_id": 1, "category_id": 1, "segmentation": []}
    assert result["annotations"][0] == content["annotations"][0] | ids
    assert result["images"][0] == content["images"][0] | {"id": 1, "file_name": "a.jpg"}
    assert result["categories"][0] == content["categories"][0] | {"id": 1}
    assert (result["licenses"], result["info"]["year"]) == (content["licenses"], 1)


def test_ids_and_class_orders_that_converting_corrects_are_not_reported(cli):
    root = layout("coco_own")
    content = read_json(file := root / "annotations/instances_val2017.json")
    content["categories"].reverse()
    content["annotations"][0]["id"] = 2
    write(file, content)
    before, outcome = cli("check", root), cli("convert", root, "new")
    for code in ("duplicate-id", "class-order"):
        assert (code in before.output, code in outcome.output) == (True, False)
    assert converted() == {split: expected(part) for split, part in TRUTH.items()}


def test_an_error_stops_it_unless_the_user_goes_on(cli):
    write(layout("voc_own") / "Annotations/e.xml", "<annotation>")
    outcome = cli("convert", "set", "new")
    assert (outcome.status, "e.xml" in outcome.output, Path("new").exists()) == (1, True, False)
    assert "not-converted" in outcome.output
    assert "e.xml" in cli("convert", "set", "new", "--skip-errors").output
    assert list(converted()["val"]) == ["d"]


def test_two_labellings_of_an_image_are_not_pooled(cli):
    write("set/one.json", samples.coco(ALL))
    write("set/other.json", samples.coco(ALL | {"a": []}))
    samples.images("set", ALL)
    assert "set/a.jpg is labelled twice" in cli("convert", "set", "new", "--split", "all=1").output


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("data", 2, "new or an empty folder"),
        ("new --seed 1", 2, "Add --split"),
        ("new --split train=0.8 val=0.3", 2, "add up to 1.1"),
        ("new --split train=0.5 Train=0.5", 2, "Train=0.5"),
        ("new --split ../up=1", 2, "../up=1"),
        ("new --split " + " ".join(f"part{n}=5" for n in range(20)), 1, "only 15"),
        ("tiny.py/new", 1, "storage-failed"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(cli, arguments, status, cause):
    outcome = cli("convert", "data/voc", *arguments.split())
    assert (outcome.status, cause in outcome.output) == (status, True), outcome.output
    assert not Path("new").exists()


@pytest.mark.parametrize("file_format", ["yolo", "voc"])
def test_yolo_and_voc_come_back_with_every_box(file_format):
    done = odet.convert(layout("roboflow_coco"), "between", format=file_format)
    assert done.images == {split: len(part) for split, part in TRUTH.items()}
    assert odet.convert("between", "new").class_names == done.class_names
    assert converted() == {split: expected(part) for split, part in TRUTH.items()}


@pytest.mark.parametrize(("file_format", "boxes"), [("yolo", 2), ("voc", 3)])
def test_images_with_one_stem_keep_their_own_labels_and_a_crowd_is_reported(
    cli, file_format, boxes
):
    Path("source").mkdir()
    images = []
    for width, name in ((40, "a.jpg"), (50, "A.png")):
        Image.new("RGB", (width, 30), (width * 4, 0, 0)).save(f"source/{name}")
        images.append(ImageRecord(name, width, 30, [Instance("no: 1", (1, 2, width - 9, 10))]))
    images[0].instances.append(Instance("no: 1", (0, 15, 20, 15), crowd=True))
    write_coco(Annotations(["no: 1"], images), Path("source/train.json"))
    assert "  1 crowds" in cli("convert", "source", "between", "--format", file_format).output
    odet.convert("between", "new")
    found = converted()["train"]
    assert (found["a"][-1], found["A_2"]) == (("no: 1", 1, 2, 32, 12), [("no: 1", 1, 2, 42, 12)])
    assert sum(map(len, found.values())) == boxes


def test_yolo_keeps_polygons_if_every_object_is_one():
    odet.convert("data/val.json", "between", format="yolo")
    odet.convert("between", "new")
    before, after = (
        [one["segmentation"][0] for one in read_json(file)["annotations"]]
        for file in ("data/val.json", "new/annotations/instances_val.json")
    )
    assert sorted(after) == [pytest.approx(one, abs=0.01) for one in sorted(before)]
