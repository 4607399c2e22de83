"""`odet test`"""

import argparse
from pathlib import Path

from odet.cli import shared
from odet.config.load import parse_assignments
from odet.evaluation import start_test
from odet.evaluation.request import SPLITS, EvaluationRequest
from odet.inference.requests import DetectionSettings
from odet.runtime.options import Options

SUMMARY = "Evaluate a trained model on one of its config's splits."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_trained_arguments(parser)
    shared.add_checkpoint_argument(parser)
    parser.add_argument("--split", choices=SPLITS, default="test", help="default: test")
    shared.add_tile_argument(parser)
    parser.add_argument("--fuse-conv-bn", action="store_true", help="fold BN into convolutions")
    parser.add_argument(
        "--tta", action="store_true", help="use test-time augmentation (MMDetection 3)"
    )

    results = parser.add_argument_group("results (default: evaluate with the config's metric)")
    use = results.add_mutually_exclusive_group()
    use.add_argument("--eval", nargs="+", metavar="METRIC", help="such as bbox, segm or mAP")
    use.add_argument(
        "--format-only", action="store_true", help="write the results in the dataset's own format"
    )
    shared.add_assignments(
        results,
        "--eval-options",
        "--options",
        dest="eval_options",
        help="arguments for the dataset's evaluate or format_results, or for each metric",
    )
    results.add_argument("--work-dir", help="write a log, the metrics and a page of errors here")
    results.add_argument("--out", type=_pickle_file, metavar="FILE.pkl", help="save the results")
    results.add_argument("--show", action="store_true", help="show each image in a window")
    results.add_argument(
        "--wait-time", type=float, metavar="SECONDS", help="how long --show shows each image"
    )
    results.add_argument("--show-dir", type=Path, help="draw the images into this folder")
    results.add_argument(
        "--show-score-thr",
        type=float,
        default=0.3,
        help="draw boxes above this score (default: 0.3)",
    )

    shared.add_device_arguments(parser)
    exchange = parser.add_argument_group("how ranks gather their results")
    exchange.add_argument("--tmpdir", help="through this shared folder")
    exchange.add_argument(
        "--gpu-collect", action="store_true", help="through collectives, the default"
    )


def _pickle_file(text: str) -> Path:
    if not text.endswith((".pkl", ".pickle")):
        raise argparse.ArgumentTypeError(f"{text!r} does not end in .pkl or .pickle")
    return Path(text)


def run(args: argparse.Namespace) -> int:
    weights = shared.weights(args)
    if count := shared.enter_job(args):
        return shared.launch(count, args)
    options = Options(
        overrides=parse_assignments(args.assignments),
        work_dir=args.work_dir,
        device=shared.device_name(args),
        trust_checkpoint=args.trust_checkpoint,
        pdb=args.pdb,
    )
    request = EvaluationRequest(
        split=args.split,
        settings=DetectionSettings(tile=args.tile),
        metrics=args.eval,
        eval_options=parse_assignments(args.eval_options),
        format_only=args.format_only,
        pickle_file=args.out,
        show=args.show,
        wait_time=args.wait_time,
        show_dir=args.show_dir,
        show_score_thr=args.show_score_thr,
        tta=args.tta,
        fuse_bn=args.fuse_conv_bn,
        exchange_folder=None if args.gpu_collect else args.tmpdir,
    )
    start_test(args.config, weights, request, options)
    return 0
