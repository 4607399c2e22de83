"""`odet predict`"""

import argparse

from odet.cli import shared
from odet.config.load import parse_assignments
from odet.inference.commands import start_prediction
from odet.inference.requests import (
    DEFAULT_BATCH_SIZE,
    DEFAULT_THRESHOLD,
    DetectionSettings,
    PredictionRequest,
)
from odet.inference.trained import names_weights, run_folder_named
from odet.runtime.options import Options

SUMMARY = "Detect objects in images and videos with a trained model."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_trained_arguments(parser)
    parser.add_argument(
        "images", nargs="+", metavar="IMAGES", help="images, videos, folders of images, or patterns"
    )
    shared.add_tile_argument(parser)
    parser.add_argument(
        "--out", type=shared.path, metavar="FOLDER", help="default: predict, in the run folder"
    )
    parser.add_argument(
        "--threshold",
        type=float,
        help="the lowest score to keep; default: the one with the best validation F1, "
        f"or {DEFAULT_THRESHOLD}",
    )
    parser.add_argument(
        "--batch-size",
        type=shared.positive,
        default=DEFAULT_BATCH_SIZE,
        metavar="N",
        help=f"default: {DEFAULT_BATCH_SIZE}",
    )
    parser.add_argument("--no-draw", action="store_true", help="write only the JSON file")
    parser.add_argument(
        "--ids-from",
        type=shared.path,
        metavar="FILE",
        help="give images and classes the ids of this COCO file, to evaluate against it",
    )
    parser.add_argument("--device", help=shared.DEVICES)


def run(args: argparse.Namespace) -> int:
    weights, images = args.weights, args.images
    # After a config, the first of the images may be its checkpoint.
    needs_weights = not (weights or run_folder_named(args.config))
    if needs_weights and names_weights(images[0]):
        weights, *images = images
    request = PredictionRequest(
        images=list(map(shared.path, images)),
        out=args.out,
        settings=DetectionSettings(
            threshold=args.threshold, tile=args.tile, batch_size=args.batch_size
        ),
        draw=not args.no_draw,
        ids_from=args.ids_from,
    )
    options = Options(
        overrides=parse_assignments(args.assignments),
        device=args.device,
        trust_checkpoint=args.trust_checkpoint,
        pdb=args.pdb,
    )
    predictions = start_prediction(args.config, weights, request, options)
    return 1 if predictions.unreadable else 0
