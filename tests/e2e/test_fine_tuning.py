"""Start from an earlier run: its best checkpoint, its classes, and the settings that go with it."""

import io
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import SCRIPTED, hook, read_json, recipe, variant
from trivial_model import FASTER_RCNN, use_trivial_model
from weights_server import publish, serving

import odet
from odet import OdetError, load_config
from odet.storage.result_file import find_checkpoint

SCORED = "evaluation = dict(save_best='bbox_mAP')\ndata = dict(val=dict(type='ScriptedScores'))\n"
STOPS = "custom_hooks = [dict(type='StopWhenAsked')]\n"
ONE_STEP = "data: data/voc\nmax_iters: 1\neval_strategy: no\n"


@pytest.fixture(autouse=True)
def trivial_model(project):
    use_trivial_model()
    Path("scores.txt").write_text("0.2 0.9 0.1")


def best_is(folder, epoch):
    named = Path(folder, f"best_bbox_mAP_epoch_{epoch}.pth")
    return Path(folder, "best.pth").read_bytes() == named.read_bytes()


def weights(file):
    return torch.load(file)["state_dict"]


def test_best_pth_follows_the_run_and_whatever_replaces_it(train, cli):
    config = variant(SCORED)
    train(config=config)
    assert best_is("run", 2)
    assert find_checkpoint("run/best.pth") == "run/best_bbox_mAP_epoch_2.pth"
    assert "would delete" in train("--overwrite", "-o", "load_from=run/best.pth", status=2)

    Path("scores.txt").write_text("0.3 0.4 0.5")
    train("--resume-from", "run/epoch_1.pth", config=config)
    assert Path("run/best.pth").read_bytes() == Path(find_checkpoint("run/best.pth")).read_bytes()
    train("--overwrite", "-o", "runner.max_epochs=1")  # It keeps no best.
    assert not Path("run/best.pth").exists()


@pytest.mark.parametrize("written", ["before the run", "by a hook"])
def test_a_best_pth_of_the_users_is_left_alone(train, written):
    Path("run").mkdir()
    writes = "runner.iter == 7 and open('run/best.pth', 'w').write('mine')"
    if written == "before the run":
        Path("run/best.pth").write_text("mine")
    hooks = hook(after_train_iter=writes) * (written == "by a hook")
    assert "leaves it alone" in train(config=variant(SCORED + SCRIPTED + hooks))
    assert Path("run/best.pth").read_text() == "mine"
    assert find_checkpoint("run/best.pth") == "run/best.pth"


def test_on_a_bucket_a_restart_mends_a_best_pth_that_a_kill_cut_short(job, bucket):
    config, folder = variant(SCORED + STOPS), bucket / "work_dirs/variant"
    os.environ["STOP_AT"] = "12"
    job(config, status=130)
    assert best_is(folder, 2)
    (folder / "best.pth").write_bytes(b"PK")
    assert find_checkpoint(str(folder / "best.pth")) == str(folder / "best_bbox_mAP_epoch_2.pth")
    del os.environ["STOP_AT"]
    Path("scores.txt").write_text("0.1")
    job(config)
    assert best_is(folder, 2)
    assert not [*folder.glob(".*")]


def test_a_run_folder_from_before_best_pth_answers_to_that_name(train):
    train("-o", "runner.max_epochs=2", config=variant(SCORED))
    result = read_json("run/train_result.json")
    del result["best_copy"]
    Path("run/train_result.json").write_text(json.dumps(result))
    Path("run/best.pth").unlink()
    assert find_checkpoint("run/best.pth") == "run/best_bbox_mAP_epoch_2.pth"
    train("--resume-from", "run/best.pth", config="variant.py")
    assert best_is("run", 2)


def test_a_run_folders_classes_are_carried_over_by_name(train):
    train("--work-dir", "first", config=variant(SCORED))
    voc = Path("data/voc/Annotations")
    for file in voc.iterdir():
        file.write_text(file.read_text().replace(">dog<", ">fox<"))
    (first,) = sorted(voc.iterdir())[:1]
    first.write_text(first.read_text().replace(">fox<", ">bat<"))
    text = f"{ONE_STEP}pretrained: first\nclasses: [owl, fox, bat, cat]\nfreeze: head"
    assert load_config(recipe(text)).load_from == "first/best_bbox_mAP_epoch_2.pth"
    output = train(config=recipe(text))
    assert "note [other-classes] recipe.yaml:5: pretrained" in output
    for line in ("by name: owl, cat.", "afresh: fox, bat.", "Dropped: dog.", "layers: head."):
        assert line in output
    assert "other-classes/carried-over" in output
    assert "partial-weights" not in output
    old, new = weights("first/best.pth"), weights("run/latest.pth")
    assert torch.equal(new["head.weight"][[0, 3]], old["head.weight"][[2, 0]])
    assert not torch.equal(new["backbone.0.weight"], old["backbone.0.weight"])


def saved_with(classes):
    """A stock checkpoint of the trivial model, whose head's bias holds each class's label."""
    bias = torch.arange(len(classes), dtype=torch.float)
    head = {"head.weight": torch.rand(len(classes), 4), "head.bias": bias}
    torch.save({"meta": {"CLASSES": classes}, "state_dict": head}, stream := io.BytesIO())
    return stream.getvalue()


@pytest.mark.parametrize(
    ("saved", "configured", "labels", "said"),
    [
        (("owl", "cat", "dog"), None, [1, 2, 0], "by name: cat, dog, owl."),
        (("dog", "cat", "bird"), None, [1, 0, 2], "renamed: bird as owl."),
        (("Katze", "Hund", "Eule"), None, [0, 1, 2], ""),
        # Stock training labelled these in the COCO file's order, whatever order it saved.
        (("owl", "cat", "dog"), ("owl", "cat", "dog"), [0, 1, 2], ""),
    ],
)
def test_a_configs_load_from_goes_by_name_too(train, saved, configured, labels, said):
    Path("old.pth").write_bytes(saved_with(saved))
    text = (
        "load_from = 'old.pth'\nno_validate = True\nodet_config = dict(freeze='head', max_iters=1)"
    )
    classes = f"\ndata = dict(train=dict(classes={configured}))" * bool(configured)
    output = train(config=variant(text + classes))
    assert weights("run/latest.pth")["head.bias"].tolist() == labels
    assert (said in output, "other-classes" in output) == (True, bool(said))


def test_a_model_that_insists_on_its_classes_loads_as_it_is(train):
    Path("old.pth").write_bytes(saved_with(("owl", "cat", "dog")))
    Path("fixed.py").write_text(
        "from trivial_model import DETECTORS, TrivialDetector\n"
        "@DETECTORS.register_module()\nclass HasThree(TrivialDetector):\n"
        "    def __init__(self, num_classes, **more):\n"
        "        assert num_classes == 3, 'three prompts'\n"
        "        super().__init__(num_classes, **more)\n"
    )
    text = "custom_imports = dict(imports=['fixed'])\nmodel = dict(type='HasThree')"
    output = train("--max-iters", 1, "-o", "load_from=old.pth", config=variant(text))
    assert "other-classes/not-carried" in output
    assert "three prompts" in output


def test_published_weights_are_fetched_once_and_carried_over(train, tmp_path, monkeypatch):
    with serving(saved_with(("ant", "owl", "dog", "cat"))) as server:
        publish(server, tmp_path / "wheel/configs", monkeypatch, Path("tiny.py").read_text())
        text = f"{ONE_STEP}pretrained: true\nfreeze: [Linear]"
        train(config=recipe(text, "mmdet::family/model.py"))
    assert server.requests == 1
    assert weights("run/latest.pth")["head.bias"].tolist() == [3, 2, 1]


def test_a_folder_without_a_checkpoint_is_refused():
    with pytest.raises(OdetError, match=r"yaml:2: pretrained: This run folder holds no checkpoint"):
        load_config(recipe("pretrained: data"))


def test_frozen_modules_keep_their_statistics_too(train):
    train(config=recipe("freeze: backbone\neval_strategy: no\nepoch_num: 2"))
    first, last = weights("run/epoch_1.pth"), weights("run/epoch_2.pth")
    assert {name for name in first if not torch.equal(first[name], last[name])} == {
        "head.weight",
        "head.bias",
    }
    assert "Did you mean 'backbone'" in train(
        "--overwrite", config=recipe("freeze: backbon"), status=1
    )
    assert "nothing would learn" in train(
        "--overwrite", config=recipe("freeze: backbone, head"), status=1
    )


def test_images_without_boxes_are_trained_on_if_asked(train):
    content = read_json("data/train.json")
    content["annotations"] = [one for one in content["annotations"] if one["image_id"] > 4]
    Path("data/train.json").write_text(json.dumps(content))
    counts = []
    for keeps in ("false", "true"):
        train(config=recipe(f"keep_empty_images: {keeps}\nmax_iters: 1\neval_strategy: no"))
        counts.append(torch.load("run/latest.pth")["meta"]["odet"]["settings"]["training pictures"])
        shutil.rmtree("run")
    assert counts == ["6", "10"]


def test_all_the_augmentation_at_once_passes_a_rehearsal(rehearse):
    text = """
        data: {dataset_dir: data/voc, tile_size: 96}
        augmentation: {flips: both, scale_jitter: 0.3, color_jitter: 0.2, mosaic: 0.5}
    """
    report = rehearse(recipe(text, FASTER_RCNN))
    assert [one for one in report["findings"] if one["severity"] != "note"] == []


def test_validation_and_odet_test_detect_in_the_same_tiles(learnt, train):
    text = f"""
        pretrained: {learnt}
        tile_size: 200
        max_iters: 1
        lr: 1e-9
        metric: [bbox, segm]
    """
    Path("tiny.py").write_text(Path(FASTER_RCNN).read_text())
    train(config=recipe(text, "learner.py"))
    validated = read_json("run/train_result.json")["models"]["best"]["scores"]
    metrics = [
        odet.test("run", device="cpu", overrides=overrides).metrics
        for overrides in ({}, {"odet_config.tile_size": None})
    ]
    for name in ("bbox_mAP_50", "segm_mAP_50"):
        assert 0 < validated[name] == pytest.approx(metrics[0][name], abs=1e-3) != metrics[1][name]
