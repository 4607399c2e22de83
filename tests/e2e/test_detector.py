"""Use a trained model from Python, on large images and on videos."""

import shutil
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import CLASSES, read_json
from mmdet.apis import inference_detector, init_detector
from PIL import Image
from weights_server import publish, serving

import odet
from odet.data.detections import Detections
from odet.inference.video import VideoReader, writing_video


@pytest.fixture
def best(learnt):
    return learnt / read_json(learnt / "train_result.json")["models"]["best"]["weights"]


@pytest.fixture
def image():
    Image.open(min(Path("data/val").iterdir())).save("image.png")
    return "image.png"


def test_every_kind_of_input_gets_mmdetections_own_detections(learnt, best, image):
    stock = init_detector(odet.load_config(learnt / "learner.py"), str(best), "cpu")
    expected = Detections.of(inference_detector(stock, image))
    detector, bgr = odet.Detector(learnt, threshold=0), cv2.imread(image)
    results = detector([image, Path(image), Image.open(image), bgr[..., ::-1]])
    assert (len(results), detector([]), len(expected) > 0) == (4, [], True)
    for found in (*results, detector(bgr, bgr=True)):
        assert found.boxes == pytest.approx(expected.boxes, abs=1e-3)
        assert found.scores == pytest.approx(expected.scores, abs=1e-5)
        assert (found.labels.tolist(), found.class_names) == ([*expected.labels], [*CLASSES])
        assert np.array_equal(found.masks, expected.masks)
    assert np.array_equal(bgr, cv2.imread(image))
    assert found.draw(image) == found.draw(bgr, bgr=True) != Image.open(image).convert("RGB")

    detector.threshold = 1
    assert detector(image).masks.shape == (0, *bgr.shape[:2])
    assert len(detector(image).to_supervision()) == 0
    with pytest.raises(odet.OdetError, match=r"tiny\.py.*cannot read this file as an image"):
        detector([image, "tiny.py"])


def test_a_checkpoint_alone_an_export_and_published_weights_are_the_same_model(
    cli, learnt, best, image, monkeypatch, project
):
    in_run = odet.Detector(best)
    assert (
        in_run.threshold == read_json(learnt / "train_result.json")["models"]["best"]["threshold"]
    )
    shutil.copy(best, "alone.pth")
    exported = odet.export(learnt, format="weights", out="out")
    assert "ann_file" not in torch.load(exported)["meta"]["config"]
    with pytest.raises(odet.OdetError, match="--trust-checkpoint"):  # For its custom_imports.
        odet.Detector("alone.pth")
    from_export = odet.Detector(exported, trust_checkpoint=True)
    assert np.array_equal(from_export(image).boxes, in_run(image).boxes)

    assert cli("predict", "alone.pth", "data/v*/*", "--no-draw", "--trust-checkpoint").status == 0
    with serving(best.read_bytes()) as server:
        publish(server, project / "wheel/configs", monkeypatch, (learnt / "learner.py").read_text())
        assert cli("predict", "mmdet::family/model.py", "data/val", "--no-draw").status == 0
    alone, published = (
        read_json(f"work_dirs/{n}/predict/predictions.json") for n in ("alone", "model")
    )
    assert alone["annotations"] == published["annotations"] != []

    torch.save(torch.load(best)["state_dict"], "bare.pth")
    with pytest.raises(odet.OdetError, match="holds no config"):
        odet.Detector("bare.pth")


def test_tiles_find_in_a_large_image_what_the_model_finds_in_a_small_one(cli, learnt, image):
    small = cv2.imread(image)
    height, width = small.shape[:2]
    cv2.imwrite("large.png", cv2.copyMakeBorder(small, 0, 0, 0, 9 * width, cv2.BORDER_REFLECT))
    assert "pass --tile" in cli("predict", learnt, "large.png", "--out", "out", "--no-draw").output
    output = cli(
        "predict", learnt, "large.png", "--out", "out", "--tile", f"{width}x{height}"
    ).output
    assert "--tile" not in output
    assert Image.open("out/drawn/large.png.jpg").size == (10 * width, height)

    found = odet.Detector(learnt, tile=(width, height))("large.png")
    assert len(found) == len(read_json("out/predictions.json")["annotations"])
    assert found.masks.shape == (len(found), height, 10 * width)
    assert found.boxes[:, 0].max() > 8 * width
    for box, mask in zip(found.boxes, found.masks, strict=True):
        columns = np.flatnonzero(mask.any(0))
        assert ((columns > box[0] - 3) & (columns < box[2] + 3)).all()


def test_test_returns_its_table_and_writes_the_page_for_any_split(cli, learnt):
    whole = odet.test(learnt, metrics=["bbox", "segm"])
    assert (list(whole.classes), whole.page) == ([*CLASSES], None)
    by_class = [row["bbox_mAP"] for row in whole.classes.values() if row["boxes"]]
    assert np.mean(by_class) == pytest.approx(whole.metrics["bbox_mAP"], abs=1e-3)
    assert odet.test(learnt, metrics=["bbox", "segm"], tile=5000).metrics == pytest.approx(
        whole.metrics, abs=0.01
    )

    trained_on = odet.test(learnt, split="train", work_dir="out")
    boxes = len(read_json("data/train.json")["annotations"])
    assert sum(row["boxes"] for row in trained_on.classes.values()) == boxes
    assert "The worst images" in trained_on.page.read_text(encoding="utf-8")
    output = cli(
        "test", learnt, "--split", "val", "--tile", 400, "--show-dir", "drawn", "--eval", "bbox"
    ).output
    assert ["class", "boxes", "bbox_mAP", "AP50", "precision", "recall"] in map(
        str.split, output.splitlines()
    )
    assert len(list(Path("drawn").iterdir())) == 5


def test_a_video_gets_each_frames_detections_and_a_drawn_copy(cli, learnt):
    with writing_video(Path("clip:1.MOV"), 10) as add:
        for file in sorted(Path("data/val").iterdir()):
            add(Image.open(file).convert("RGB").resize((96, 64)))
    Path("broken.mp4").write_bytes(Path("clip:1.MOV").read_bytes()[:500])
    done = odet.predict(learnt, ["clip:1.MOV", "broken.mp4", "data/val"], out="out", threshold=0.1)
    assert (done.images, done.frames, done.unreadable) == (5, 5, [Path("broken.mp4")])

    content, detector = read_json(done.file), odet.Detector(learnt, threshold=0.1)
    assert [one["id"] for one in content["images"]] == [*range(1, 11)]
    with closing(VideoReader(Path("clip:1.MOV"))) as video:
        for number, ((pixels, _), frame) in enumerate(
            zip(video, content["images"][5:], strict=True)
        ):
            assert (frame["frame"], frame["time"]) == (number, number / 10)
            scores = [a["score"] for a in content["annotations"] if a["image_id"] == frame["id"]]
            assert scores == pytest.approx(detector(pixels, bgr=True).scores, abs=1e-4)
    assert [file.name for file in Path("out/drawn").glob("*.mp4")] == ["clip:1.MOV.mp4"]
    with closing(VideoReader(Path("out/drawn/clip:1.MOV.mp4"))) as drawn:
        assert (len(list(drawn)), drawn.rate, drawn.shortfall()) == (5, 10, None)
    refused = cli("predict", learnt, "broken.mp4", "--out", "out")
    assert (refused.status, "[damaged-video]" in refused.output) == (1, True)


def test_a_video_that_is_cut_short_gets_a_warning():
    writer = cv2.VideoWriter("cut.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (96, 64))
    for frame in np.random.default_rng(0).integers(0, 256, (20, 64, 96, 3), np.uint8):
        writer.write(frame)
    writer.release()
    Path("cut.avi").write_bytes((content := Path("cut.avi").read_bytes())[: len(content) // 2])
    with closing(VideoReader(Path("cut.avi"))) as video:
        assert 0 < len(list(video)) < 15
        assert "of its 2.0 seconds" in video.shortfall().message


def test_check_and_report_return_their_results(learnt):
    result = odet.check("data/val.json", out="checked")
    assert result.to_dict() == read_json("checked/check.json")
    assert odet.check("tiny.py", overrides={"data.val.ann_file": "tiny.py"}).verdict == "fail"
    assert "Validation" in odet.report(learnt, out="page.html").read_text(encoding="utf-8")
