"""`odet convert`"""

import argparse

from odet.cli import shared
from odet.dataset_tools.requests import FORMATS, ConvertOptions, bad_share

SUMMARY = "Convert annotations to COCO, YOLO or VOC in a new folder, and split them if asked."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", type=shared.path, help="a folder of annotations, a COCO file or a data.yaml"
    )
    parser.add_argument("out", type=shared.path, help="a new or empty folder")
    parser.add_argument("--format", choices=FORMATS, default="coco", help="default: coco")
    shared.add_images_argument(parser)
    shared.add_assignments(
        parser,
        "--split",
        dest="shares",
        metavar="NAME=SHARE",
        help="pool all images and split them anew, such as train=0.8 val=0.2",
    )
    parser.add_argument("--seed", type=shared.seed, help="for --split; default: 0")
    parser.add_argument("--link", action="store_true", help="link to the images, not copy them")
    parser.add_argument(
        "--skip-errors", action="store_true", help="convert what can be read, despite errors"
    )


def run(args: argparse.Namespace) -> int:
    options = ConvertOptions(
        file_format=args.format,
        split=_shares(args.shares),
        seed=args.seed,
        links=args.link,
        skips_errors=args.skip_errors,
    )
    from odet.dataset_tools.convert import convert  # Slow to import.

    convert(args.source, args.images, args.out, options)
    return 0


def _shares(assignments: list[str]) -> dict[str, float]:
    shares: dict[str, float] = {}
    for assignment in assignments:
        name, _, text = assignment.partition("=")
        if name in shares:
            raise bad_share(assignment)
        try:
            shares[name] = float(text.removesuffix("%"))
        except ValueError:
            raise bad_share(assignment) from None
    return shares
