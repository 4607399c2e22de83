"""`odet export`"""

import argparse
from typing import get_args

from odet.cli import shared
from odet.config.extras import ExportFormat
from odet.config.load import parse_assignments
from odet.inference.commands import start_export
from odet.inference.requests import ExportRequest
from odet.runtime.options import Options

SUMMARY = "Write a trained model as ONNX, or only its weights."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_trained_arguments(parser)
    shared.add_checkpoint_argument(parser)
    parser.add_argument(
        "--format", choices=get_args(ExportFormat), default="onnx", help="default: onnx"
    )
    parser.add_argument(
        "--out", type=shared.path, metavar="FOLDER", help="default: export, in the run folder"
    )
    parser.add_argument(
        "--batch-size",
        type=shared.positive,
        metavar="N",
        help="write an ONNX graph that takes N images at once",
    )
    parser.add_argument(
        "--images",
        "--pictures",  # The earlier name.
        type=shared.path,
        nargs="+",
        default=[],
        help="check the ONNX file on these files or folders; default: validation images",
    )


def run(args: argparse.Namespace) -> int:
    request = ExportRequest(
        file_format=args.format, out=args.out, images=args.images, batch_size=args.batch_size
    )
    options = Options(
        overrides=parse_assignments(args.assignments),
        trust_checkpoint=args.trust_checkpoint,
        pdb=args.pdb,
    )
    start_export(args.config, shared.weights(args), request, options)
    return 0
