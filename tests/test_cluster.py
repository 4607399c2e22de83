import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from conftest import read_json, same_weights

from odet import OdetError, odps_init
from odet.cluster.launchers import adopt_launcher, rank, world_size

TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1")


@pytest.fixture
def bucket(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bucket")
    os.environ["ODPS_BUCKET"] = str(folder)
    return folder


def test_odps_init_links_what_is_absent(bucket, caplog, monkeypatch):
    from todd import logger

    monkeypatch.setattr(logger, "propagate", True)
    odps_init()
    odps_init()
    assert Path("pretrained").readlink() == bucket / "ckpts"
    assert Path("work_dirs").resolve(strict=True) == bucket / "work_dirs"
    assert not Path("data").is_symlink()
    assert "Left data alone" in caplog.text
    assert "Linked pretrained" in caplog.text


def test_a_missing_bucket_is_named():
    os.environ["ODPS_BUCKET"] = "nowhere"
    with pytest.raises(OdetError, match=r"nowhere: .* ODPS_BUCKET"):
        odps_init()


def test_results_reach_the_bucket_past_a_real_work_dirs(cli, bucket):
    Path("work_dirs").mkdir()
    command = ("train", "tiny.py", "--odps", "--device", "cpu", "-o", "runner.max_epochs=1")
    assert cli(*command).status == 0
    folder = bucket / "work_dirs" / "tiny"
    assert read_json(folder / "train_result.json")["done_flag"]
    assert not [
        *Path("work_dirs").iterdir(),
        *folder.glob("*.log.json"),
        *folder.glob("latest.pth"),
    ]
    assert "finished run" in cli(*command).output
    assert cli(*command, "--overwrite").status == 2
    assert cli("test", "tiny.py", "work_dirs/tiny/epoch_1.pth", "--odps").status == 0
    assert "off-bucket" in cli(*command, "--work-dir", "local").output


@pytest.mark.parametrize(
    ("launcher", "variables"),
    [
        ("slurm", dict(SLURM_PROCID="3", SLURM_NTASKS="4", SLURM_LOCALID="1", MASTER_ADDR="::1")),
        (
            "mpi",
            {
                f"OMPI_COMM_WORLD_{k}": v
                for k, v in dict(RANK="3", SIZE="4", LOCAL_RANK="1").items()
            },
        ),
    ],
)
def test_a_launchers_variables_are_translated(launcher, variables):
    with pytest.raises(OdetError, match=f"--launcher {launcher}"):
        adopt_launcher(launcher)
    os.environ.update(variables)
    adopt_launcher(launcher)
    assert (rank(), world_size(), os.environ["LOCAL_RANK"]) == (3, 4, "1")


def test_two_ranks_train_resume_and_predict_as_one_process_does(python, cli):
    def on_two_ranks(*arguments):
        outcome = python(*TORCHRUN, "-m", "odet", *arguments, "--device", "cpu")
        assert outcome.status == 0, outcome.output
        return outcome.output

    output = on_two_ranks(
        "train", "tiny.py", "--launcher", "pytorch", "--diff-seed", "--work-dir", "a"
    )
    assert output.count("Finished") == 1
    assert read_json("a/train_result.json")["progress"]["iter"] == 9
    on_two_ranks("train", "a/tiny.py", "--resume-from", "a/epoch_1.pth", "--work-dir", "b")
    assert same_weights("a/epoch_3.pth", "b/epoch_3.pth")

    test = ("test", "tiny.py", "a/epoch_3.pth", "--out")
    cli(*test, "one.pkl")
    on_two_ranks(*test, "gathered.pkl")
    on_two_ranks(*test, "through_files.pkl", "--tmpdir", "data")
    assert Path("data/val.json").exists()
    one, *others = (
        pickle.loads(Path(f"{n}.pkl").read_bytes()) for n in ("one", "gathered", "through_files")
    )
    for other in others:
        for expected, actual in zip(one, other, strict=True):
            np.testing.assert_allclose(np.vstack(actual), np.vstack(expected), atol=1e-3)
