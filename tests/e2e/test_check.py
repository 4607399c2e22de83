"""`odet check` as a command, its limits, and the checks as a part of each run."""

import re
import shutil
import struct
import sys
import zlib
from pathlib import Path

import pytest
import samples
from data_checks import IMAGE, edited, leak_into_training
from helpers import CLASSES, read_json, variant
from samples import NAMES, layout, write

from odet import Finding, register_check
from odet.data.formats.coco import write_coco
from odet.data.images import users_cache
from odet.data.synthetic import draw_synthetic_images


def test_a_folder_is_summed_up_and_left_as_it_is(cli):
    root = layout("cvat_yolo")
    before = {file: file.read_bytes() for file in root.rglob("*.*")}
    outcome = cli("check", root)
    result = read_json("work_dirs/set/check/check.json")
    assert (outcome.status, result["version"], result["pictures_opened"]) == (0, 1, 5)
    assert "work_dirs/set/check/check.html" in outcome.output
    train, val = result["splits"]
    assert (train["pictures"], train["pictures_without_boxes"], train["boxes"]) == (3, 1, 3)
    assert val["classes"] == dict.fromkeys(NAMES, 1)
    assert {b["from"]: b["boxes"] for b in val["box_sizes"] if b["boxes"]} == {16: 1, 32: 2}
    assert before == {file: file.read_bytes() for file in root.rglob("*.*")}


def test_strict_fails_on_a_warning(cli):
    samples.draw(IMAGE)
    assert [cli("check", "tiny.py", *flag).status for flag in ([], ["--strict"])] == [0, 1]


def test_a_configs_test_split_is_checked_where_it_is_its_own(cli):
    write("data/test.json", "{")
    assert (
        "data/test.json"
        in cli("check", "tiny.py", "-o", "data.test.ann_file=data/test.json").output
    )
    outcome = cli("check", "tiny.py", "-o", "data.test.ann_file=later.json")
    assert (outcome.status, "data.test: not on this machine" in outcome.output) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("nowhere", 2, "no such file or folder"),
        ("nowhere.py", 2, "nowhere.py"),
        ("data/voc/train.txt", 2, "Give a folder"),
        ("data -o a=1", 2, "change a config"),
        ("data --images nowhere", 2, "--images"),
        ("tiny.py --images data", 2, "img_prefix"),
        ("tiny.py -o data.val.ann_file=nowhere", 1, "data.val.ann_file"),
    ],
)
def test_a_mistake_is_named(cli, arguments, status, cause):
    outcome = cli("check", *arguments.split())
    assert (outcome.status, cause in outcome.output) == (status, True), outcome.output


def test_a_folder_without_annotations_still_gets_its_report(cli):
    assert cli("check", "data/train", "--out", "out").status == 1
    (finding,) = read_json("out/check.json")["findings"]
    assert finding["cause"] == "missing-annotations/none-found"
    assert "annotations of objects were found there" in finding["message"]


def test_findings_are_counted_placed_and_silenced_by_cause(cli):
    with edited() as content:
        for record in content["annotations"][:2]:
            record["image_id"] = 99
        content["annotations"][2]["category_id"] = 99
    head = "model = dict(roi_head=dict(bbox_head=dict(num_classes=80)))"
    config = variant(f"{head}\nignore_findings = ['unknown-id/category', 'dropped-data']")
    assert cli("check", config, "--out", "out").status == 1
    result = read_json("out/check.json")
    assert [(one["code"], one["where"], one["count"]) for one in result["findings"]] == [
        ("class-count", "variant.py:2: model.roi_head.bbox_head.num_classes", 1),
        ("unknown-id", "data/train.json", 2),
    ]
    assert "Silenced by ignore_findings: unknown-id" in result["untested"][0]
    assert users_cache().is_file()


def test_check_json_has_every_fault_with_its_file_and_box(cli):
    with edited() as content:
        for record in content["annotations"][:12]:
            record["bbox"][2] = 0
        for record in content["annotations"][12:19]:
            record["category_id"] = 99
        content["annotations"][19]["bbox"][0] = float("nan")
    output = cli("check", "tiny.py", "--out", "out").output
    assert "and 7 more, which `odet check` lists in check.json" in output
    assert "NaN" not in Path("out/check.json").read_text()
    faults = {one["code"]: one["faults"] for one in read_json("out/check.json")["findings"]}
    files = {image["id"]: Path("data/train", image["file_name"]) for image in content["images"]}
    assert [(f["file"], Path(f["image"]), f["place"], f["bbox"]) for f in faults["empty-box"]] == [
        ("data/train.json", files[record["image_id"]], record["id"], record["bbox"])
        for record in content["annotations"][:12]
    ]
    assert len(faults["unknown-id"]) == 7
    assert faults["bad-record"][0]["bbox"][0] is None
    assert len(faults["dropped-data"]) == 2  # The images that are left with no box.


def test_a_folder_and_its_recipe_agree_on_one_empty_box(cli, rehearse):
    root = layout("voc_own")
    file = sorted(root.rglob("*.xml"))[0]
    file.write_text(re.sub(r"<(x|y)(min|max)>[^<]*", r"<\1\2>5", file.read_text(), count=4))
    write("mine.yaml", f"model: tiny.py\ndata:\n  dataset_dir: {root}\n")
    for source in (root, "mine.yaml"):
        cli("check", source, "--out", f"{source}.out")
    results = [read_json(f"{source}.out/check.json") for source in (root, "mine.yaml")]
    said = [
        [
            (one["severity"], one["faults"])
            for one in result["findings"]
            if one["code"] == "empty-box"
        ]
        for result in (*results, rehearse("mine.yaml"))
    ]
    assert said[0] == said[1] == said[2] != []


def test_one_class_without_its_comma(cli, train):
    config = variant("data = dict(train=dict(classes=('cat')))")
    outputs = [cli(*words).output for words in (("check", config), ("train", config, "--debug"))]
    for output in (*outputs, train(config=config, status=1)):
        assert "data.train.classes" in output
        assert "('cat',) with the comma" in output


def png_of_zeros(side):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0)
    pixels = zlib.compress(bytes((side // 8 + 1) * side), 1)
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory limit")
def test_files_past_the_limits_are_refused_in_little_memory_and_without_torch(python):
    root = layout("roboflow_voc")
    (root / "train/a.jpg").write_bytes(png_of_zeros(32_000))
    laughs = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    write(
        root / "val/d.xml", f'<!DOCTYPE a [<!ENTITY e0 "ha">{laughs}]><annotation>&e9;</annotation>'
    )
    write("secret.txt", "a secret")
    entity = f'<!DOCTYPE a [<!ENTITY x SYSTEM "{Path("secret.txt").absolute()}">]>'
    write(root / "val/e.xml", f"{entity}<annotation><filename>&x;</filename></annotation>")
    write(root / "val/f.xml", "<annotation>" + "<a>" * 10**6)
    write(root / "val/g.xml", "<annotation>" + " " * 2**24)
    write(root / "deep.json", '{"images": ' + "[" * 10**6)
    script = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
from odet.cli import main
status = main(["check", "set"])
print("status", status, {"torch", "mmcv", "mmdet", "matplotlib"} & sys.modules.keys())
"""
    output = python("-c", script, OPENBLAS_NUM_THREADS="1").output
    assert "status 1 set()" in output
    assert "a.jpg: it has more than 150,000,000 pixels" in output
    assert "Annotation files that cannot be read: 4." in output
    for cause in ("XML entities", "too long a text", "limit of 16 MB", "nested too deeply"):
        assert cause in output
    assert "a secret" not in output


@pytest.fixture
def rehearse_data(cli):
    """A rehearsal that ends after its data stage, since its model cannot be built."""

    def run(*arguments):
        cli("train", "tiny.py", "--debug", "--work-dir", "run", "-o", "model.type=No", *arguments)
        return read_json("run/debug/report.json")

    return run


def test_a_rehearsal_reports_every_fault_of_the_data_at_once(rehearse_data):
    IMAGE.write_bytes(IMAGE.read_bytes()[:100])
    Path("data/val/synthetic_1_4.jpg").unlink()
    samples.draw("data/val/synthetic_1_3.jpg", (320, 240), orientation=6)
    report = rehearse_data()
    failed = [stage["name"] for stage in report["stages"] if stage["status"] == "failed"]
    assert failed == ["data", "build"]
    codes = {finding["code"] for finding in report["findings"]}
    assert codes == {"damaged-picture", "missing-data", "exif-orientation", "unknown-type"}
    assert "switched off" in rehearse_data("--no-data-checks")["untested"][0]


def test_a_rehearsal_checks_the_validation_data_where_only_that_is(rehearse_data):
    shutil.rmtree("data/train")
    Path("data/val/synthetic_1_4.jpg").unlink()
    assert "synthetic_1_4.jpg" in str(rehearse_data()["findings"])


def test_a_rehearsal_says_what_its_budget_left_and_the_next_goes_on(rehearse_data):
    write_coco(draw_synthetic_images(Path("data/train"), CLASSES, 25), Path("data/train.json"))
    first, second = (rehearse_data("-o", "debug_config.image_megabytes=1") for _ in range(2))
    assert "10 of 30 images: 20 fitted in 1 MB" in str(first["untested"])
    assert "fitted" not in str(second["untested"])
    assert not users_cache().exists()


def test_a_real_run_checks_the_annotations_first_unless_told_not_to(train):
    leak_into_training("{}".format, shutil.copy)
    assert "in data/train.json too: 3." in train("--strict", status=1)
    with edited() as content:
        for record in content["annotations"]:
            record["bbox"] = [0.1, 0.1, 0.5, 0.5]
    assert "fractions of the image" in train(status=1)
    assert not list(Path("run").glob("*.pth"))
    config = variant("no_data_checks = True\nrunner = dict(max_epochs=1)")
    assert "fractions" not in train(config=config)


def test_a_users_data_check_runs_in_every_command(cli, train, rehearse_data):
    @register_check(stage="data", codes={"no-owls": "This lab keeps no owls."})
    def no_owls(context):
        context.not_tested("the night shots")
        val = context.data.splits[-1]
        owls = sum(one.class_name == "owl" for image in val.images for one in image.instances)
        message = f"{owls} owls, seed {context.cfg.get('seed')}"
        yield Finding("no-owls", "error", val.name, message, "Let them go.")

    assert "5 owls, seed 7" in str(rehearse_data()["findings"])
    assert "5 owls, seed 7" in train(status=1)
    assert "5 owls, seed None" in cli("convert", "data/voc", "new").output
    assert not Path("new").exists()
    for source, seed in (("tiny.py", 7), ("data/voc", None)):
        assert cli("check", source, "--out", "out").status == 1
        result = read_json("out/check.json")
        assert [one["message"] for one in result["findings"]] == [f"5 owls, seed {seed}"]
        assert result["untested"] == ["the night shots"]
