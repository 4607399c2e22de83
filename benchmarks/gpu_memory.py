"""Compare the predicted GPU memory with the zoo's published figures, in results/gpu_memory.csv.

Those are MMCV's logged peak of allocated megabytes, divided by 1,000, from runs on several GPUs.
The configs are taken family by family in turn. Those that the file has are skipped.
"""

import argparse
import csv
import multiprocessing
import tempfile
from collections import defaultdict
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np

import odet
from odet.config.zoo import Entry, published_entries
from odet.rehearsal.processes import import_all

RESULTS = Path(__file__).with_name("results") / "gpu_memory.csv"
COLUMNS = ("config", "published", "predicted", "cause")


def family_by_family() -> list[Entry]:
    families = defaultdict(list)
    for entry in published_entries().values():
        if entry.memory:
            families[entry.family].append(entry)
    return [entry for entry in chain(*zip_longest(*families.values())) if entry]


def predict(entry: Entry) -> dict[str, object]:
    from odet.diagnostics.tracebacks import describe
    from odet.engine.log import logging_to
    from odet.rehearsal.full_size import take_full_size_steps
    from odet.storage.loading import loading_policy

    row = {"config": entry.name, "published": entry.memory}
    with (
        tempfile.TemporaryDirectory() as scratch,
        loading_policy(trust=False, download=False),
        logging_to(None, "ERROR"),
    ):
        try:
            cfg, splits = odet.load_config(entry.name), ["train", "val"]
            record = take_full_size_steps(cfg, Path(scratch), world_size=8, synthetic_splits=splits)
        except Exception as error:
            return row | {"cause": describe(error).splitlines()[0][:200]}
    return row | {"predicted": f"{record.peak().total() / 2**20 / 1000:.2f}"}


def read_rows() -> list[dict[str, str]]:
    with RESULTS.open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def summarise(rows: list[dict[str, str]]) -> None:
    predicted = [row for row in rows if row["predicted"]]
    errors = np.array([float(row["predicted"]) / float(row["published"]) - 1 for row in predicted])
    families = {row["config"].partition("/")[0] for row in predicted}
    print(f"{len(predicted)} of {len(rows)} configs were predicted, in {len(families)} families.")
    print(f"Median error {np.median(abs(errors)):.1%}, with sign {np.median(errors):+.1%}.")
    print(f"Within 15%: {np.mean(abs(errors) <= 0.15):.0%}.")
    print(f"Nine in ten are at most {np.quantile(errors, 0.9):.0%} too high.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, help="stop when the file has this many configs")
    args = parser.parse_args()
    if not RESULTS.exists():
        RESULTS.write_text(",".join(COLUMNS) + "\n", encoding="utf-8")
    done = {row["config"] for row in read_rows()}
    entries = [entry for entry in family_by_family()[: args.count] if entry.name not in done]
    import_all()
    with (
        multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool,
        RESULTS.open("a", newline="", encoding="utf-8", buffering=1) as stream,
    ):
        for row in pool.imap(predict, entries):
            csv.DictWriter(stream, COLUMNS, lineterminator="\n").writerow(row)
            print(*row.values(), flush=True)
    summarise(read_rows())


if __name__ == "__main__":
    main()
