import operator
import sys
import sysconfig
from pathlib import Path

import pytest

from odet.project.layout import enter_project, own_copy, project_folders, put_project_on_path


@pytest.fixture(autouse=True)
def _leaves_the_project():
    yield
    enter_project(None)


def files(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def test_the_fork_around_a_config_is_found_from_outside():
    files("paper/mmdet/__init__.py", "paper/configs/a/b.py")
    enter_project(Path("paper/configs/a/b.py"))
    assert own_copy("mmdet") == Path("paper/mmdet").resolve()


def test_the_search_ends_at_the_top_of_the_repository():
    files("other/mmdet/__init__.py", "other/paper/.git/HEAD", "other/paper/configs/b.py")
    enter_project(Path("other/paper/configs/b.py"))
    assert own_copy("mmdet") is None


def test_a_clone_of_a_framework_is_not_the_projects_own_copy():
    files("mmcv/setup.py", "mmcv/mmcv/__init__.py")
    assert own_copy("mmcv") is None


@pytest.mark.parametrize(
    "code",
    [
        "sys.path.append('../')",
        "sys.path.insert(0, os.path.join(os.getcwd(), os.pardir))",
        "here = osp.dirname(osp.abspath(__file__))\nsys.path.append(here + '/../..')",
        "os.sys.path.append(str(Path(__file__).resolve().parents[2]))",
        "try:\n    sys.path.append(str(Path(__file__).parent / '..' / '..'))\nexcept: pass",
    ],
)
def test_the_folder_that_a_script_adds_to_the_path_is_the_projects(code):
    files("paper/detection/tools/train.py", "paper/detection/a.py")
    others = "sys.path.append('absent')\nsys.path.append(find())\nsys.path.append(cwd('too many'))"
    Path("paper/detection/tools/train.py").write_text(f"import argparse\n{code}\n{others}")
    enter_project(Path("paper/detection/a.py"))
    assert project_folders() == [Path(one).resolve() for one in ("paper/detection", ".", "paper")]


@pytest.mark.parametrize(("call", "is_first"), [("insert(0, ", True), ("append(", False)])
def test_an_inserted_folder_comes_before_installed_packages(call, is_first):
    files("library/timm/__init__.py")
    Path("train.py").write_text(f"import argparse, sys\nsys.path.{call}'library')")
    enter_project(None)
    put_project_on_path()
    places = map(sys.path.index, (str(Path("library").resolve()), sysconfig.get_path("purelib")))
    assert operator.lt(*places) == is_first
