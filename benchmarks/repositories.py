"""Rehearse a folder of research repositories, and write the table of results.

The folder has the checkouts, set up as their READMEs say, and a `runs.toml` with a table for each:

    ["OWNER/NAME"]
    folder = "NAME/detection"      # Where the command is run. Default: NAME.
    command = "train configs/a.py" # Or "run tools/train.py configs/a.py". --debug is added.
    path = ["packages/old"]        # Optional folders of more packages, for PYTHONPATH.
    commit = "1a2b3c4"             # Optional for a git checkout.

For comparison, give one table the command "train mmdet::faster_rcnn/...", a folder with the data
alone, and `baseline = true`. A rehearsal runs the repository's code. Read it first.
"""

import argparse
import csv
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
import tomllib
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from rehearsal_time import peak_gib

RESULTS = Path(__file__).with_name("results") / "repositories.csv"


def rehearse(name: str, run: dict[str, Any], top: Path, out: Path) -> dict[str, Any]:
    folder = top / run.get("folder", name.rpartition("/")[2])
    command, *arguments = shlex.split(run["command"])
    place = f"--work-dir={out}" if command == "train" else f"--report-dir={out / 'debug'}"
    path = [os.environ.get("PYTHONPATH", ""), *(str(top / one) for one in run.get("path", ()))]
    seconds, silence, memory = _measured(
        [sys.executable, "-m", "odet", command, "--debug", place, *arguments],
        folder,
        os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))},
    )
    file = out / "debug" / "report.json"
    report = json.loads(file.read_bytes()) if file.exists() else {"stages": [], "findings": []}
    errors = [one["code"] for one in report["findings"] if one["severity"] == "error"]
    return {
        "repository": name,
        "commit": run.get("commit") or _commit(folder),
        "command": f"odet {run['command']}",
        "mmdet": report.get("stack", {}).get("mmdet", {}).get("version", ""),
        "stages passed": sum(stage["status"] == "passed" for stage in report["stages"]),
        "errors": " ".join(errors) if file.exists() else "no report",
        "processor seconds": round(seconds, 1),
        "longest silence": round(silence, 1),
        "GiB": round(memory, 1),
    }


def _measured(command: list[str], folder: Path, variables: dict[str, str]) -> tuple[float, ...]:
    """The processor seconds, the longest time without output through a pipe, and the peak GiB."""
    times = [time.perf_counter()]
    process = subprocess.Popen(
        command, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    while process.stdout and os.read(process.stdout.fileno(), 2**16):
        times.append(time.perf_counter())
    usage = os.wait4(process.pid, 0)[2]
    times.append(time.perf_counter())
    silence = max(end - start for start, end in pairwise(times))
    return usage.ru_utime + usage.ru_stime, silence, peak_gib(usage)


def _commit(folder: Path) -> str:
    command = ["git", "rev-parse", "--short", "HEAD"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="only these; the table keeps its other rows")
    parser.add_argument("--reports", type=Path, help="keep each one's report in this folder")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    runs = tomllib.loads((args.folder / "runs.toml").read_text())
    earlier = csv.DictReader(args.out.read_text().splitlines()) if args.out.exists() else ()
    rows: dict[str, dict[str, Any]] = {row["repository"]: row for row in earlier}
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.names or runs:
            out = (args.reports or Path(scratch)).absolute() / name.rpartition("/")[2]
            rows[name] = rehearse(name, runs[name], args.folder.absolute(), out)
            print(*(value for key, value in rows[name].items() if key != "command"), flush=True)
            with args.out.open("w", newline="") as file:
                writer = csv.DictWriter(file, rows[name], lineterminator="\n")
                writer.writeheader()
                writer.writerows(rows[key] for key in sorted(rows, key=str.lower))
    baselines = [rows.pop(name) for name in list(rows) if runs.get(name, {}).get("baseline")]
    passing = [float(row["processor seconds"]) for row in rows.values() if not row["errors"]]
    typical = median(passing or [0])
    print(f"{len(passing)} of {len(rows)} pass, in a median of {typical:.1f} processor seconds.")
    for row in baselines:
        print(f"That is {typical / float(row['processor seconds']):.2f} times {row['repository']}.")


if __name__ == "__main__":
    main()
