"""`odet check`"""

import argparse

from odet.cli import shared
from odet.config.load import parse_assignments

SUMMARY = "Check every annotation and image of a config or a folder."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="CONFIG_OR_FOLDER",
        help="a config or a recipe; or a folder of annotations, a COCO file or a data.yaml",
    )
    shared.add_images_argument(parser)
    shared.add_override_arguments(parser)
    parser.add_argument(
        "--out",
        type=shared.path,
        metavar="FOLDER",
        help="for check.json and check.html; default: work_dirs/<name>/check",
    )
    parser.add_argument("--strict", action="store_true", help="count warnings as errors")


def run(args: argparse.Namespace) -> int:
    from odet.dataset_tools.check import check_data  # Slow to import.

    source, overrides = str(shared.path(args.source)), parse_assignments(args.assignments)
    result = check_data(source, args.images, overrides, args.out, strict=args.strict)
    return 1 if result.verdict == "fail" else 0
