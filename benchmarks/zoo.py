"""Rehearse MMDetection's configs with no data, and keep the outcomes in results/zoo.csv.

One config of each family comes first. It pays for its own imports, and is timed against importing
torch and torchvision. Configs that the file has are skipped, so a stopped sweep can go on.
"""

import argparse
import csv
import json
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from rehearsal_time import measure, peak_gib

from odet.cli import main as odet_main
from odet.config.files import ZOO_PREFIXES
from odet.config.zoo import published_entries, zoo_entries
from odet.project.generation import GENERATIONS, choose_generation, generation
from odet.rehearsal.processes import import_all

RESULTS = Path(__file__).with_name("results") / "zoo.csv"
COLUMNS = ("config", "outcome", "gib", "ratio", "findings", "cause")
REHEARSE = ("train", "--debug", "--work-dir", ".")
TIMED_TOGETHER = 4  # Configs that share one timing of the imports.
Row = dict[str, str]


def read_rows() -> dict[str, Row]:
    if not RESULTS.exists():
        return {}
    with RESULTS.open(newline="", encoding="utf-8") as stream:
        return {row["config"]: row for row in csv.DictReader(stream)}


def record(row: Row) -> None:
    rows, draft = read_rows() | {row["config"]: row}, RESULTS.with_suffix(".part")
    RESULTS.parent.mkdir(exist_ok=True)
    with draft.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[name] for name in sorted(rows))
    draft.replace(RESULTS)
    print(*row.values(), flush=True)


def row_of(config: str, folder: str, gib: float) -> Row:
    """To pass, every stage must have run and passed."""
    row, file = {"config": config, "gib": f"{gib:.1f}"}, Path(folder, "debug", "report.json")
    if not file.exists():
        return row | {"outcome": "fail", "cause": "It left no report."}
    report = json.loads(file.read_bytes())
    statuses = {stage["status"] for stage in report["stages"]}
    errors = [one for one in report["findings"] if one["severity"] == "error"]
    grave = [one for one in report["findings"] if one["severity"] != "note"]
    retries = [one for one in report["findings"] if one["code"] == "shrunk-too-far"]
    return row | {
        "outcome": "pass" if statuses == {"passed"} and not errors else "fail",
        "findings": " ".join(sorted({one["code"] for one in grave + retries} - {"missing-data"})),
        "cause": errors[0]["message"].splitlines()[0] if errors else "",
    }


def representatives() -> set[str]:
    """Of each family, the first config that its metafile lists: as a rule, its baseline."""
    entries = [*published_entries().values(), *zoo_entries()]
    names = [entry.name for entry in reversed(entries) if is_of_generation(entry.name)]
    return set({name.partition("/")[0]: name for name in names}.values())


def is_of_generation(config: str) -> bool:
    return config.startswith(ZOO_PREFIXES[generation()])


def timed(configs: list[str]) -> list[Row]:
    imports, rows = measure("-c", "import torch, torchvision")[0], []
    for config in configs:
        with tempfile.TemporaryDirectory() as folder:
            seconds, gib = measure("-m", "odet", *REHEARSE, config, cwd=folder, may_fail=True)
            rows.append(row_of(config, folder, gib) | {"ratio": f"{seconds / imports:.1f}"})
    return rows


def time_each(configs: list[str], jobs: int) -> None:
    groups = (configs[at : at + TIMED_TOGETHER] for at in range(0, len(configs), TIMED_TOGETHER))
    with ThreadPoolExecutor(jobs) as pool:
        for rows in pool.map(timed, groups):
            for row in rows:
                record(row)


def start(config: str, folder: str) -> int:
    if pid := os.fork():
        return pid
    try:
        os.chdir(folder)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        odet_main([*REHEARSE, config])
    finally:
        os._exit(0)


def sweep(configs: list[str], jobs: int) -> None:
    import_all()
    running: dict[int, tuple[str, tempfile.TemporaryDirectory[str]]] = {}
    while configs or running:
        if configs and len(running) < jobs:
            config, folder = configs.pop(0), tempfile.TemporaryDirectory()
            running[start(config, folder.name)] = config, folder
        else:
            pid, _, usage = os.wait4(-1, 0)
            config, folder = running.pop(pid)
            with folder:
                record(row_of(config, folder.name, peak_gib(usage)))


def summarise(rows: list[Row]) -> None:
    outcomes = Counter(row["outcome"] for row in rows)
    print(f"Of {len(rows)}, {outcomes['pass']} pass and {outcomes['fail']} fail.")
    if families := [row for row in rows if row["ratio"]]:
        ratio = median(float(row["ratio"]) for row in families)
        most = max(float(row["gib"]) for row in families)
        print(f"{len(families)} families: median ratio {ratio:.1f}, at most {most} GiB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="as for `odet configs`")
    parser.add_argument("--jobs", type=int, default=1, help="set OMP_NUM_THREADS to suit")
    parser.add_argument("--again", action="store_true", help="also those that the file has")
    parser.add_argument("--generation", type=int, choices=GENERATIONS, default=2)
    parser.add_argument("--families", action="store_true", help="only one of each, and untimed")
    args = parser.parse_args()
    choose_generation(args.generation, "--generation")
    done, first = {} if args.again else read_rows(), representatives()
    listed = filter(is_of_generation, (entry.name for entry in zoo_entries(args.pattern)))
    configs = [config for config in listed if config not in done]
    of_families = [config for config in configs if config in first]
    if args.families:
        sweep(of_families, args.jobs)
    else:
        time_each(of_families, args.jobs)
        sweep([config for config in configs if config not in first], args.jobs)
    summarise([row for config, row in read_rows().items() if is_of_generation(config)])


if __name__ == "__main__":
    main()
