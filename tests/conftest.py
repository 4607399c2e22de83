import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import odet
from odet.cli import main
from odet.data.formats.coco import write_coco
from odet.data.formats.voc import write_voc
from odet.data.synthetic import draw_synthetic_images
from odet.diagnostics import registry
from odet.flags import FLAG_NAMES, environment_restored

if "PYTEST_XDIST_WORKER" in os.environ:  # Threads that outnumber the cores spin against each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# A shell starts background jobs with Ctrl-C ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

odet.setup()  # Test modules import MMCV as they are collected.

import forked  # noqa: E402
import torch  # noqa: E402
from helpers import CLASSES, TRAINING_IMAGES, VALIDATION_IMAGES, Outcome, read_json  # noqa: E402

from odet.backends.mmdet2.patches.training import as_imported_with_gpu  # noqa: E402
from odet.engine.norms import norms_restored  # noqa: E402
from odet.virtual_gpu import virtual_gpu  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_gpu") and not torch.cuda.is_available():
        pytest.skip("needs a real GPU")


@pytest.fixture(autouse=True)
def some_gpu(request):
    """A test that needs a GPU gets the virtual one, unless there is a real one."""
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        with virtual_gpu(), as_imported_with_gpu():
            yield
    else:
        yield


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    shutil.copytree(Path(__file__).with_name("project"), folder, dirs_exist_ok=True)
    data = folder / "data"
    for seed, (split, count) in enumerate(
        {"train": TRAINING_IMAGES, "val": VALIDATION_IMAGES}.items()
    ):
        write_coco(
            draw_synthetic_images(data / split, CLASSES, count, seed), data / f"{split}.json"
        )
        annotations = draw_synthetic_images(data / "voc" / "JPEGImages", CLASSES, count, seed)
        write_voc(annotations, data / "voc" / "Annotations", data / "voc" / f"{split}.txt")
    return folder


@pytest.fixture(scope="session")
def learnt(template, tmp_path_factory):
    """The folder of a run that detects something. Copy it to change it."""
    folder = shutil.copytree(template, tmp_path_factory.mktemp("learnt"), dirs_exist_ok=True)
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        return folder / odet.train("learner.py", device="cpu")


@contextlib.contextmanager
def own_checks_forgotten():
    """A check that one test registers must not run in the next, and can be imported again."""
    yield
    for check in registry.registered_checks():
        if not check.is_builtin:
            del registry._checks[check.name]
            if check.function.__module__ and check.function.__module__.startswith("lab_"):
                sys.modules.pop(check.function.__module__, None)


@pytest.fixture(autouse=True)
def project(request, template, tmp_path, monkeypatch):
    """Each test works in its own copy of a user's project, on a machine that is no cluster."""
    shutil.copytree(template, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with environment_restored(), norms_restored(), own_checks_forgotten():
        prefixes = ("ODPS", "DRY_RUN", "RANK", "WORLD_SIZE", "SLURM_", "MASTER_", "MMDET_DATASETS")
        inherited = [name for name in os.environ if name.startswith(prefixes)]
        for name in (*FLAG_NAMES, *(f"ODET_{name}" for name in FLAG_NAMES), *inherited):
            os.environ.pop(name, None)
        os.environ["TORCH_HOME"] = str(tmp_path / "torch_home")
        os.environ["XDG_CACHE_HOME"] = str(tmp_path / ".cache")
        if not request.node.get_closest_marker("gpu"):
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        yield tmp_path


@pytest.fixture
def few_pipeline_draws(project):
    """For tests that leave the pipeline of `tiny.py` alone. Others sample it in full."""
    with (project / "tiny.py").open("a") as config:
        config.write("debug_config = dict(pipeline_draws=10)\n")


@pytest.fixture
def bucket(tmp_path_factory, monkeypatch):
    """A folder that stands for the bucket. The worker's own disk is `tempfile.gettempdir()`."""
    os.environ["ODPS_BUCKET"] = str(folder := tmp_path_factory.mktemp("bucket"))
    os.environ["TMPDIR"] = str(tmp_path_factory.mktemp("disk"))
    monkeypatch.setattr(tempfile, "tempdir", os.environ["TMPDIR"])
    return folder


@pytest.fixture
def job(cli, bucket):
    """Trains on the CPU under ODPS, and requires the given exit status."""

    def run(config, *arguments, status=0):
        outcome = cli("train", config, "--odps", "--device", "cpu", *arguments)
        assert outcome.status == status, outcome.output
        return outcome.output

    return run


@pytest.fixture
def cli(capsys):
    """Runs an `odet` command in this process, which has paid for the imports already."""

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        captured = capsys.readouterr()
        return Outcome(status, captured.out + captured.err)

    return run


@pytest.fixture
def cli3():
    """Runs a command with MMDetection 3, requires its exit status, and returns its output."""

    def run(*arguments, status=0, **variables):
        outcome = forked.run(*arguments, generation=3, **variables)
        assert outcome.status == status, outcome.output
        return outcome.output

    return run


@pytest.fixture
def train(cli):
    """Trains on the CPU, into the folder `run`, and requires the given exit status."""

    def run(*arguments, config="tiny.py", status=0):
        outcome = cli("train", config, "--device", "cpu", "--work-dir", "run", *arguments)
        assert outcome.status == status, outcome.output
        return outcome.output

    return run


@pytest.fixture
def rehearse(cli):
    """Rehearses into the folder `run`, and returns the report."""

    def run(config, *arguments, expects_failed_check=False):
        outcome = cli("train", config, "--debug", "--work-dir", "run", *arguments)
        report = read_json("run/debug/report.json")
        assert outcome.status == (report["verdict"] == "fail"), outcome.output
        assert f"Verdict: {report['verdict']}" in outcome.output
        assert "Traceback" not in outcome.output
        assert expects_failed_check or "[check-failed]" not in outcome.output, outcome.output
        assert [path.name for path in Path("run").iterdir()] == ["debug"]
        assert not list(Path("run").rglob("*.pth"))
        return report

    return run


@pytest.fixture
def python():
    """Runs a fresh interpreter."""

    def run(*arguments, stdin="", **variables):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            input=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | variables,
            timeout=600,
        )
        return Outcome(done.returncode, done.stdout)

    return run
