import json
import shutil
from pathlib import Path

import pytest
from helpers import REPOSITORY
from submitting import (
    CODE,
    commit_all,
    git,
    ignore_the_users_git_settings,
    members,
    project_files,
    write,
)

from odet import OdetError
from odet.submit.archive import pack


@pytest.fixture(autouse=True)
def plain_git(project):
    ignore_the_users_git_settings()


@pytest.fixture
def without_odet(monkeypatch):
    """odet and its MMCV are most of an archive, and take most of the time to pack."""
    monkeypatch.setattr("odet.submit.archive._libraries", list)


@pytest.mark.usefixtures("without_odet")
def test_git_chooses_the_files_and_names_the_commit(project):
    def packed():
        archive = members(pack(project, (), []).content)
        manifest = json.loads(archive["odet_job.json"])
        return project_files(archive), manifest["commit"], manifest["dirty"]

    assert packed() == (CODE, None, False)
    write(".gitignore", "sub/.gitignore", text="*.tmp")
    write("sub/a.py", "sub/a.tmp", "a.tmp", "gone.py")
    commit_all("sub")
    git("init", "--quiet")
    tracked = CODE | {".gitignore", ".gitmodules", "sub/.gitignore", "sub/a.py"}
    git("submodule", "add", "./sub", "sub")
    assert packed() == (tracked | {"gone.py"}, None, True)
    commit = commit_all()
    write("work_dirs/run/log.txt")
    assert packed() == (tracked | {"gone.py"}, commit, False)
    write("new/b.py", "new/b.tmp", "sub/c.py")
    assert packed() == (tracked | {"gone.py", "new/b.py", "sub/c.py"}, commit, True)
    Path("gone.py").unlink()
    assert "gone.py" not in packed()[0]


@pytest.mark.usefixtures("without_odet")
def test_a_folder_that_an_outer_repository_ignores_is_packed(project):
    write(".gitignore", text="/scratch")
    write("scratch/a.py")
    commit_all()
    archive = pack(project / "scratch", (), [])
    assert (project_files(archive.sizes), archive.manifest["commit"]) == ({"a.py"}, None)


def test_odets_own_checkout_is_packed_with_one_odet(project):
    shutil.copytree(REPOSITORY / "odet", "odet")
    names = pack(project, (), []).sizes
    assert project_files(names) == CODE
    assert "_odet/odet/reporting/templates/base.css" in names
    assert "_odet/odet_frameworks/mmcv-1/LICENSE" in names


def test_a_name_that_the_archive_needs_is_refused(project):
    write("_odet/mine.py")
    with pytest.raises(OdetError, match="_odet: ") as raised:
        pack(project, (), [])
    assert raised.value.finding.cause == "cannot-pack"
