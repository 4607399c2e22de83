"""The wheel, and environments that already hold some MMCV or MMDetection."""

import hashlib
import os
import shutil
import threading
import zipfile
from base64 import b64encode
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import REPOSITORY

from odet.diagnostics.packages import package_folder
from odet.project.generation import bundled


def test_the_wheel_carries_both_generations_and_shadows_none(python):
    built = python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", REPOSITORY)
    assert built.status == 0, built.output
    (wheel,) = Path("dist").glob("odet-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    for release in ("mmcv-1", "mmcv-2", "mmdet-2", "mmdet-3"):
        files = (f"{release[:-2]}/version.py", "LICENSE")
        assert {f"odet_frameworks/{release}/{file}" for file in files} <= set(names)
    assert {"odet/reporting/templates/base.css", "odet/diagnostics/codes.toml"} <= set(names)
    assert "odet/starters/atss_r18.py" in names
    assert not any(name.startswith(("mmcv/", "mmdet/", "mmengine/")) for name in names)


def test_an_installation_of_one_generation_is_used_for_it_and_spares_the_other(python):
    for name in ("mmcv", "mmdet"):
        shutil.copytree(bundled(name, 3), f"site/{name}", ignore=shutil.ignore_patterns(".mim"))
    script = """
import sys; from importlib.util import find_spec; from odet.project import generation
generation.choose_generation(int(sys.argv[1]) or None, ""); generation.put_frameworks_on_path()
print(*(find_spec(name).origin for name in ("mmcv", "mmdet")))
"""
    found = {wanted: python("-c", script, wanted, PYTHONPATH="site").output for wanted in (0, 2, 3)}
    theirs = [str(Path("site", name, "__init__.py").absolute()) for name in ("mmcv", "mmdet")]
    assert found[0].split() == found[3].split() == theirs
    assert found[2].split() == [str(bundled(name, 2) / "__init__.py") for name in ("mmcv", "mmdet")]


def test_the_users_mmcv_full_is_used_and_odet_only_fills_its_gaps(python):
    shutil.copytree(package_folder("mmcv"), "site/mmcv")
    Path("site/mmcv/_ext.py").write_text("""
def get_compiler_version(): return "theirs"
def nms(*args, **kwargs): raise RuntimeError("their own complaint")
def roi_pool_forward(*args, **kwargs):
    raise RuntimeError("roi_pool_forward_impl: implementation for device cpu not found.")
""")
    script = """
import odet, torch; odet.setup(); import mmcv; from mmcv import ops
print(mmcv.__file__, ops.get_compiler_version(), sep="\\n")
print(ops.roi_pool(torch.full((1, 1, 2, 2), 7.0), torch.zeros(1, 5), 1).item(), flush=True)
ops.nms(torch.rand(1, 4), torch.rand(1), 0.5)
"""
    lines = python("-c", script, PYTHONPATH="site").output.splitlines()
    assert lines[:3] == [str(Path("site/mmcv/__init__.py").absolute()), "theirs", "7.0"]
    assert lines[-1] == "RuntimeError: their own complaint"


def test_an_opencv_that_needs_a_desktop_is_named(python):
    Path("site").mkdir()
    Path("site/cv2.py").write_text("raise ImportError('libGL.so.1: no such file', name='cv2')")
    outcome = python("-m", "odet", "train", "tiny.py", "--device", "cpu", PYTHONPATH="site")
    assert (outcome.status, "opencv-python-headless" in outcome.output) == (1, True)
    assert "wrong-stack" in outcome.output


@pytest.fixture
def private_index(tmp_path):
    """A local index that wants a password, with a made-up archive of MMCV. Yields its address."""
    Path("mmcv-1.7.2/mmcv").mkdir(parents=True)
    for name in ("mmcv/__init__.py", "LICENSE", "LICENSES.md", "setup.py"):
        Path("mmcv-1.7.2", name).touch()
    archive = Path(shutil.make_archive("index/mmcv/mmcv-1.7.2", "gztar", ".", "mmcv-1.7.2"))
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()

    class Guarded(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] == "Basic " + b64encode(b"lab:s3cret").decode():
                super().do_GET()
            else:
                self.send_error(401)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Guarded, directory="index")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", digest
        server.shutdown()


@pytest.mark.parametrize(
    ("variables", "is_found"),
    [
        (dict(PIP_INDEX_URL="http://{}", NETRC="netrc", PIP_VERBOSE="1"), True),
        (
            dict(
                PIP_INDEX_URL="http://{}/empty", UV_INDEX="lab=http://lab:s3cret@{}", PIP_QUIET="1"
            ),
            True,
        ),
        (dict(PIP_INDEX_URL="http://lab:s3cret@{}/empty"), False),
    ],
    ids=["netrc", "uv", "not there"],
)
def test_the_build_fetches_mmcv_wherever_pip_would(python, private_index, variables, is_found):
    address, digest = private_index
    Path("netrc").write_text("machine 127.0.0.1 login lab password s3cret")
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        del os.environ[name]
    script = (
        f"import runpy, pathlib; fetch = runpy.run_path({str(REPOSITORY / 'hatch_build.py')!r})"
    )
    script += f"['fetch']; print(fetch('mmcv==1.7.2', {digest!r}, pathlib.Path('data').absolute()))"
    given = {name: value.format(address) for name, value in variables.items()}
    outcome = python("-c", script, PIP_CONFIG_FILE=os.devnull, PIP_RETRIES="0", **given)
    assert (outcome.status == 0, "s3cret" in outcome.output) == (is_found, False), outcome.output
