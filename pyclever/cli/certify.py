"""Prove a radius for each input of a data set, or certified accuracy at one eps."""

import argparse
from typing import Any

from pyclever.cli import common

FLAGS = ("norm", "eps", "target", "method", "samples", "confidence")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_arguments(parser)
    add = parser.add_argument_group("the proof").add_argument
    add("--norm", help="1, 2 or inf (default: inf, and 2 with --sigma)")
    add("--eps", type=common.number, help="the one radius to prove, such as 8/255 (default: find the largest)")
    add(
        "--target", type=common.index_or_name, help="a class index, top2, least_likely or random (default: all classes)"
    )
    add("--method", help="interval, crown or alpha-crown (default: crown, and smoothing with --sigma)")
    add = parser.add_argument_group("randomised smoothing, for any model").add_argument
    add("--sigma", type=common.number, help="certify the classifier smoothed with Gaussian noise of this size")
    add("--samples", type=int, help="noisy copies of each input (default: 10000)")
    add("--confidence", type=common.number, help="the probability that a radius holds (default: 0.999)")


def run(arguments: argparse.Namespace) -> None:
    from pyclever.cli.session import execute
    from pyclever.runs.kinds.building import DefenceSpec

    if arguments.sigma is not None:
        arguments.norm = arguments.norm or "2"
    elif arguments.method == "smoothing" or arguments.samples is not None or arguments.confidence is not None:
        raise ValueError("--method smoothing, --samples and --confidence need --sigma, the size of the noise")

    def setup(*_: object) -> tuple[DefenceSpec | None, dict[str, Any]]:
        return None if arguments.sigma is None else DefenceSpec("smoothing", {"sigma": arguments.sigma}), {}

    execute(arguments, "certify", FLAGS, setup)
