"""Submitting a job to a mock of PAI, through the real PyODPS."""

import ast
import json
import logging
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from helpers import REPOSITORY, read_json, variant
from mock_pai import INSTANCE, PROJECT, MockPai
from odps.config import option_context
from submitting import (
    CODE,
    commit_all,
    ignore_the_users_git_settings,
    members,
    project_files,
    write,
)

from odet.submit import pai
from odet.submit.archive import pack

BUCKET = "oss://images/team/?role_arn=acs:ram::1:role/pai&host=oss.invalid"
TARGET = ("--image", "torch26", "--bucket", BUCKET)
# Joined, so that this file holds none of them and can itself be packed.
KEY_ID, SECRET, TOKEN = (f"made-up/{kind}+0123" for kind in ("id", "secret", "token"))
KEY = {"ALIBABA_CLOUD_ACCESS_KEY_ID": KEY_ID, "ALIBABA_CLOUD_ACCESS_KEY_SECRET": SECRET}


@pytest.fixture(autouse=True)
def service(project, monkeypatch, tmp_path_factory):
    """The mock, which is all that this process can look up or connect to."""
    for name in list(os.environ):
        if re.match(r"ODPS_|ALIBABA_CLOUD_|\w+_proxy$", name, re.IGNORECASE):
            del os.environ[name]
    mock, strays = MockPai(), []
    os.environ.update(KEY, ODPS_ENDPOINT=mock.endpoint, ODPS_PROJECT_NAME=PROJECT)
    os.environ["PYODPS_DIR"] = str(tmp_path_factory.getbasetemp() / "pyodps")
    ignore_the_users_git_settings()

    def confined(call, address_in):
        def checked(*arguments, **options):
            if (address := address_in(arguments)) != mock.server_address:
                strays.append(address)
                raise OSError(f"{address} is not the mock")
            return call(*arguments, **options)

        return checked

    monkeypatch.setattr(socket, "getaddrinfo", confined(socket.getaddrinfo, lambda a: a[:2]))
    monkeypatch.setattr(socket.socket, "connect", confined(socket.socket.connect, lambda a: a[1]))
    yield mock
    mock.close()
    assert not strays


@pytest.fixture
def submit(cli, monkeypatch):
    """Submits without rehearsing, and requires the given exit status and that no key shows."""

    def run(*arguments, config="tiny.py", status=0, rehearse=False, with_odet=False):
        skip = () if rehearse else ("--no-rehearsal",)
        with monkeypatch.context() as patch:
            if not with_odet:  # odet and its MMCV take most of the time to pack.
                patch.setattr("odet.submit.archive._libraries", list)
            outcome = cli("submit", config, *TARGET, *skip, *arguments)
        assert outcome.status == status, outcome.output
        assert not any(secret in outcome.output for secret in (KEY_ID, SECRET, TOKEN))
        return outcome.output

    return run


def last_archive(service):
    return members(service.resources[service.jobs[-1]["script"].rpartition("/")[2]])


def unpack(archive, folder):
    for name, content in archive.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def test_the_flags_are_these_few_and_trains(cli):
    """Each is permanent."""
    options = cli("submit", "--help").output.partition("options:")[2]
    assert set(re.findall(r"(?:^  |, )(--[\w-]+)(?=  | [A-Z[])", options, re.MULTILINE)) == {
        *("--help", "--image", "--bucket", "--workers", "--gpus-per-worker"),
        *("--cores-per-worker", "--memory-per-worker", "--no-rehearsal", "--dry-run"),
    }


def test_a_dry_run_prints_what_a_submission_sends(submit, service, monkeypatch):
    commit_all()
    flags = ("--workers", 2, "--gpus-per-worker", 4, "--seed", 3)
    with monkeypatch.context() as bare:
        bare.setitem(sys.modules, "odps", None)
        for name in KEY:
            bare.delenv(name)
        dry = submit(*flags, "--dry-run", with_odet=True)
    assert not service.requests
    os.utime("tiny.py", (1, 1))
    write("work_dirs/tiny/debug/report.json")
    real = submit(*flags, with_odet=True)

    [job], [(name, content)] = service.jobs, service.resources.items()
    assert dict(re.findall(r"^  (\w+): (.+)", dry.partition("Request to")[2], re.MULTILINE)) == job
    assert job == {
        "algorithm": "algo_public/torch26",
        "script": f"odps://{PROJECT}/resources/{name}",
        "entryFile": "odet_job.py",
        "workerCount": "2",
        "cluster": '{"worker": {"gpu": 400}}',
        "buckets": BUCKET,
    }
    archive = members(content)
    assert f"{name}: {len(archive)} files, {len(content)} bytes" in dry
    assert {name: int(size) for size, name in re.findall(r"^ +(\d+) (.+)", dry, re.MULTILINE)} == {
        name: len(content) for name, content in archive.items() if not name.startswith("_odet/")
    }
    assert "runs: odet train tiny.py --seed 3 --odps --nproc 4\n" in dry
    assert f"wait {INSTANCE}" in real
    assert f"kill {INSTANCE}" in real


def test_a_large_archive_goes_in_parts_and_only_once(submit, service):
    with option_context({"resource_chunk_size": 2_000}):
        submit()
    first = len(service.requests)
    submit("--image", "team/torch27")
    assert project_files(last_archive(service)) == CODE
    assert sum(method == "POST" for method, *_ in service.requests[:first]) > 3
    assert sum(method == "POST" for method, *_ in service.requests[first:]) == 1
    assert service.jobs[-1]["algorithm"] == "team/torch27"


def test_the_archive_trains_on_a_worker_without_odet(submit, service, tmp_path_factory):
    awkward = 'it\'s "a  b" $HOME; \\d é'
    probe = """
import json, subprocess, sys, mmcv, odet
child = [sys.executable, "-c", "import odet; print(odet.__file__, end='')"]
files = [odet.__file__, mmcv.__file__, subprocess.check_output(child, cwd="/", text=True)]
json.dump({"files": files, "arguments": sys.argv[1:]}, open("probe.json", "w"))
"""
    write("probe.py", text=probe)
    Path("my configs").mkdir()
    settings = "custom_imports = dict(imports=['user_code', 'probe'])"
    variant(settings, "my configs/job.py", "../tiny.py")
    write(".gitignore", text="probe.json")
    commit = commit_all()
    flags = ["--device", "cpu", "-o", f"note={awkward}", "--cfg-options", "runner.max_epochs=1"]
    submit(
        *flags, "--work-dir", "work_dirs\\my run", config=".\\my configs\\job.py", with_odet=True
    )

    # An image: every installed package but odet and its MMCV.
    machine = tmp_path_factory.mktemp("machine")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", machine / "env"], check=True)
    [packages] = machine.glob("env/lib/*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "odet" not in package.name:
            (packages / package.name).symlink_to(package)
    shutil.copytree("data", machine / "bucket")
    code = unpack(last_archive(service), machine / "code")
    variables = {"ODPS_BUCKET": str(machine / "bucket"), "CUDA_VISIBLE_DEVICES": ""}

    def on_worker(*arguments):
        command = [machine / "env/bin/python", *arguments]
        return subprocess.run(command, cwd=machine, env=variables, capture_output=True, text=True)

    assert "No module named 'odet'" in on_worker("-c", "import odet").stderr
    done = on_worker(code / service.jobs[0]["entryFile"])
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[0].endswith(f"commit {commit}")
    assert read_json(machine / "bucket/work_dirs/my run/train_result.json")["done_flag"]
    seen = read_json(code / "probe.json")
    assert all(Path(file).is_relative_to(code / "_odet") for file in seen["files"])
    expected = ["train", "my configs/job.py", *flags, "--work-dir", "work_dirs/my run", "--odps"]
    assert seen["arguments"] == expected
    assert service.jobs[0]["cluster"] == '{"worker": {"gpu": 0}}'


def test_a_module_in_a_folder_that_the_script_adds_must_be_packed(submit, service, monkeypatch):
    write("above.py")
    write("detection/train.py", text="import argparse, sys\nsys.path.append('..')")
    shutil.copy("tiny.py", "detection")
    monkeypatch.chdir("detection")
    config = variant("custom_imports = dict(imports=['above'])")
    assert "outside the working directory" in submit(config=config, status=1)
    assert not service.requests


def test_the_entry_file_fails_plainly(project, python, tmp_path_factory):
    archive = members(pack(project, (), ["train", "absent.py"]).content)
    entry = unpack(archive, tmp_path_factory.mktemp("worker")) / "odet_job.py"
    ast.parse(entry.read_bytes(), feature_version=(3, 6))
    assert python(entry).status == 2
    as_old = (
        "import runpy, sys; sys.version_info = 3, 6; runpy.run_path(sys.argv[1], {}, '__main__')"
    )
    old = python("-c", as_old, entry)
    assert old.status == 1
    assert "too old: odet needs 3.11" in old.output


def test_it_rehearses_for_the_jobs_size_away_from_the_bucket(submit, service):
    os.environ["ODPS"] = "1"
    config = variant("auto_scale_lr = dict(enable=True, base_batch_size=2)")
    flags = ("--workers", 2, "--gpus-per-worker", 3, "--work-dir", "/data/oss_bucket_0/run")
    submit(*flags, config=config, rehearse=True)
    changes = read_json("work_dirs/variant/debug/report.json")["changes"]
    assert {"key": "optimizer.lr", "from": 0.01, "to": pytest.approx(0.06)} in changes
    assert len(service.jobs) == 1


def test_a_failed_rehearsal_stops_the_submission(submit, service):
    output = submit("-o", "model.neck.type=FNP", rehearse=True, status=1)
    assert "unknown-type" in output
    assert "Nothing was submitted" in output
    assert not service.requests


def test_only_code_is_packed(submit, service, tmp_path_factory):
    kept = ("lib/data/__init__.py", "lib/data/names.txt", "sets/reader.py", "models/__init__.py")
    write(*kept)
    write("pretrained/a.txt", "work_dirs/a/log.txt", "old/train_result.json", "old/notes.txt")
    write("lib/out/epoch_3.pth", "lib/out/saved.py", "models/epoch_1.pth", "x/debug/report.json")
    write("env/pyvenv.cfg", "env/a.py", "lib/__pycache__/a.pyc", "sets/a.json", "sets/val/1.jpg")
    write(".env", "lib/odps_config.ini", ".ossutilconfig", ".netrc", "a.pem", ".ssh/config")
    write("run.sh", text=f"export KEY={SECRET}")
    write("other.sh", text="export ID=LTAI" + "5t" * 10)
    write("elsewhere/train.json", "elsewhere/images/1.jpg")
    outside = tmp_path_factory.mktemp("outside")
    write(outside / "private.txt")
    links = {"away": outside, "notes": ".env", "again.sh": "run.sh", "loop": "loop", "too": "lib"}
    for link, target in links.items():
        Path(link).symlink_to(target)
    overrides = ("data.train.ann_file=elsewhere/train.json", "data.val.img_prefix=sets")
    output = submit("--cfg-options", *overrides, "data.train.img_prefix=elsewhere/images")

    copies = {"too/data/__init__.py", "too/data/names.txt"}
    assert project_files(last_archive(service)) == CODE | {*kept, *copies}
    assert "links out of the project: away" in output
    assert re.search(r"credentials: \.env, .*lib/odps_config\.ini", output)
    assert re.search(r"off-bucket.*\n.*elsewhere/train\.json", output)


def test_images_beside_the_code_are_left_out(submit, service):
    write("1.jpg", "more/2.png", "requirements.txt")
    submit("-o", "data.train.img_prefix=")
    assert project_files(last_archive(service)) == CODE | {"requirements.txt"}


def test_an_odet_installed_inside_the_project_is_packed(python):
    shutil.copytree(REPOSITORY / "odet", "env/site-packages/odet")
    write("env/pyvenv.cfg", "env/site-packages/odet/installed.py")
    write(".gitignore", text="env")
    commit_all()
    script = "from odet.submit.archive import Path, pack; print(*pack(Path.cwd(), (), []).sizes)"
    names = python("-c", script, PYTHONPATH="env/site-packages").output.split()
    assert project_files(names) == CODE | {".gitignore"}
    assert "_odet/odet/installed.py" in names


def test_what_cannot_be_packed_is_refused(submit, service):
    with Path("video.avi").open("wb") as sparse:
        sparse.truncate(300 * 2**20)
    assert "The largest: video.avi (300.0 MiB)" in submit(status=1)
    Path("video.avi").rename("odet_job.py")
    assert "[cannot-pack] odet_job.py" in submit(status=1)
    Path(".git").mkdir()
    assert "git status" in submit(status=1)
    assert not service.requests


def test_a_config_or_module_that_would_stay_behind_is_refused(submit, project, tmp_path_factory):
    outside = shutil.copy("tiny.py", tmp_path_factory.mktemp("outside"))
    write(".gitignore", text="private*")
    write("private.py", "private_hooks.py")
    commit_all()
    refusals = {
        outside: "outside the working directory",
        variant("", "far.py", os.path.relpath(outside)): "outside the working directory",
        variant("", "absolute.py", str(project / "tiny.py")): "absolute path",
        variant("", "child.py", ["tiny.py", "private.py"]): "private.py\n.*ignored by git",
        variant("custom_imports = dict(imports='private_hooks')"): "private_hooks.py",
        variant(f"key = {SECRET!r}", "keyed.py"): "keyed.py\n.*credentials",
    }
    for config, expected in refusals.items():
        assert re.search(rf"(?s)not-packed.*{expected}", submit(config=config, status=1))


@pytest.mark.parametrize("config", ["{}/tiny.py", "mmdet::yolox\\yolox_s_8x8_300e_coco.py"])
def test_the_config_is_named_as_the_worker_will_find_it(submit, project, config):
    for name in ("ODPS_ENDPOINT", "ODPS_PROJECT_NAME"):
        del os.environ[name]
    output = submit("--dry-run", "--work-dir=-x", config=config.format(project))
    name = config.removeprefix("{}/").replace("\\", "/")
    assert f"runs: {shlex.join(['odet', 'train', name, '--work-dir=-x', '--odps'])}" in output
    assert "odps://$ODPS_PROJECT_NAME/resources/" in output


def test_what_the_job_will_not_have_is_pointed_out(submit, service):
    write("local/coco/train.json", "start.pth")
    os.environ.update(LESS_DATA="1", MMDET_DATASETS="local/coco")
    output = submit("--work-dir", "run", "--resume-from", "start.pth")
    assert project_files(last_archive(service)) == CODE
    assert re.findall(r"^(\w+) \[([\w-]+)\S*\] (.*)", output, re.MULTILINE) == [
        ("warning", "off-bucket", "resume_from"),
        ("warning", "off-bucket", "run"),
        ("warning", "local-variable", "LESS_DATA"),
        ("note", "local-variable", "MMDET_DATASETS"),
    ]
    assert "Nothing was submitted" in submit("--strict", status=1)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--overwrite"], "--work-dir"),
        (["--pdb"], "no terminal"),
        (["--local_rank=0"], "platform"),
        (["--world-size", "8"], "--workers"),
        (["--device", "cuda:1"], "own GPU"),
        (["--device", "cpu", "--gpus-per-worker", "2"], "no GPU"),
        (["--seed", "x"], "'x' is not a number"),
        (["-o", "lr"], "KEY=VALUE"),
        (["--dry"], "unrecognized"),
        (["--workers", "0"], "1 or more"),
        (["--image", "registry.invalid/torch:2"], "PAI algorithm"),
        (["--bucket", "images"], "oss://BUCKET"),
        (["--bucket", "oss://b/?access_key_id=i&access_key_secret=hidden"], "role"),
        (["--bucket", "oss://i:hidden@b/"], "role"),
        (["--bucket", "oss://b/\x01id=i\x02key=hidden"], "role"),
        (["-o", f"key={SECRET}"], "holds a key"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_usage_is_refused_before_any_work(submit, service, arguments, expected):
    output = submit(*arguments, rehearse=True, status=2)
    assert expected in output
    assert "hidden" not in output
    assert not service.requests
    assert not Path("work_dirs").exists()


@pytest.mark.parametrize("name", [*KEY, "ODPS_ENDPOINT", "ODPS_PROJECT_NAME"])
def test_no_setting_has_a_default(submit, name):
    del os.environ[name]
    assert submit(rehearse=True, status=2).startswith(f"error [usage] {name}\n")


def test_plain_mistakes_load_neither_torch_nor_pyodps(python):
    script = f"""
import contextlib, sys
from odet.cli import main
with contextlib.suppress(SystemExit):
    main(["submit", "tiny.py", "--bucket", {BUCKET!r}])
statuses = [main(["submit", *words, *{TARGET}]) for words in (["no.py"], ["tiny.py", "--pdb"])]
loaded = {{"torch", "odps"}} & sys.modules.keys()
sys.modules["odps"] = None
statuses.append(main(["submit", "tiny.py", *{TARGET}]))
print(statuses, loaded, "torch" in sys.modules)
"""
    output = python("-c", script).output
    assert "required: --image" in output
    assert "pip install pyodps" in output
    assert output.endswith("[2, 2, 1] set() False\n")


@pytest.mark.parametrize(
    ("variables", "header"),
    [
        (KEY | {"ALIBABA_CLOUD_SECURITY_TOKEN": TOKEN}, "authorization-sts-token"),
        ({"ODPS_STS_ACCOUNT_FILE": "account.json"}, "authorization-sts-token"),
        ({"ODPS_BEARER_TOKEN": TOKEN}, "x-odps-bearer-token"),
    ],
    ids=["key and token", "account file", "bearer token"],
)
def test_tokens_reach_the_service_and_no_log(submit, service, caplog, variables, header):
    account = {"accessKeyId": KEY_ID, "accessKeySecret": SECRET, "securityToken": TOKEN}
    write("account.json", text=json.dumps(account))
    for name in KEY:
        del os.environ[name]
    os.environ.update(variables)
    caplog.set_level(logging.DEBUG)
    submit()
    assert {headers[header] for *_, headers in service.requests} == {TOKEN}
    assert TOKEN not in caplog.text
    assert "account.json" not in last_archive(service)


@pytest.mark.parametrize(
    ("refused", "step"),
    [
        (("GET", "/resources"), "Reaching the project"),
        (("POST", "/resources"), "Uploading the archive"),
        (("POST", "/instances"), "Starting the job"),
    ],
)
def test_a_refusal_is_a_finding_without_the_key(submit, service, refused, step):
    service.refuses, service.refusal = refused, f"Bad key {SECRET}."
    output = submit(status=1)
    assert f"[submit-failed] {service.endpoint}\n  {step} failed" in output
    assert "Bad key ***. ODPS ***:" in output


def test_a_silent_or_absent_service_is_a_finding(submit, service, monkeypatch):
    monkeypatch.setattr(pai, "_FIRST_ANSWER_SECONDS", 1)
    service.answers.clear()
    assert "timed out" in submit(status=1)
    assert len(service.requests) == 2
    service.answers.set()
    service.close()
    assert "Reaching the project failed. ConnectionError" in submit(status=1)


def test_a_faulty_config_does_not_show_the_key(submit):
    assert "key = '***" in submit(config=variant(f"key = '{SECRET}"), status=1)
