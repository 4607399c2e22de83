from pathlib import Path

import pytest

import odet


@pytest.fixture(autouse=True)
def run():
    """A run folder whose files are empty, because each call is refused before it reads them."""
    Path("run").mkdir()
    for name in ("saved.py", "latest.pth"):
        Path("run", name).touch()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("test tiny.py", "with -w"),
        ("test run -o test_split=val", "a recipe's setting"),
        ("test data", "not a run folder"),
        ("export run/latest.pth -w b.pth", "names the weights already"),
        ("export run --format weights --batch-size 2", "Only an ONNX export"),
        ("predict data/val.json run", "Name the model first"),
        ("predict run data/*.gif", "no image or video matches"),
        ("predict run data/val --tile 8", "32 pixels or more"),
        ("export run a.pth -w b.pth", "Name one checkpoint"),
        ("export run --format weights --images data/val", "Only an ONNX export"),
        ("export run --format weights --pictures data/val", "Only an ONNX export"),
        ("predict run absent", "no such file"),
        ("predict run data/voc/Annotations", "holds no image"),
        ("predict run data/val --threshold 30", "from 0 to 1"),
        ("predict run data/val --out found.json", "Name a folder"),
        ("report data", "no run's log"),
        ("report run --out tiny.py", ".html"),
    ],
)
def test_wrong_usage_is_refused(cli, arguments, said):
    outcome = cli(*arguments.split())
    assert (outcome.status, said in outcome.output) == (2, True), outcome.output
    assert "[usage]" in outcome.output


def test_predict_takes_its_images_under_one_name():
    with pytest.raises(TypeError, match="only one"):
        odet.predict("run", images="data/val", pictures="data/train")
    with pytest.raises(odet.OdetError, match="No image is given"):
        odet.predict("run")
