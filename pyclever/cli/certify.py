"""Compute a certified radius for each input of a data set, or the certified accuracy at one eps."""

import argparse
from typing import Any

from pyclever.cli import common

FLAGS = ("norm", "eps", "target", "method", "samples", "confidence")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_arguments(parser)
    add = parser.add_argument_group("the certificate").add_argument
    add("--norm", help="the norm of the radius: 1, 2 or inf (default: inf, or 2 with --sigma)")
    add(
        "--eps",
        type=common.number,
        help="certify only this radius, such as 8/255 (default: search for the largest radius that can be certified)",
    )
    add(
        "--target",
        type=common.index_or_name,
        help="certify against one class only: a class index, top2, least_likely or random (default: all classes)",
    )
    add(
        "--method",
        help="the method of bound propagation: interval, crown or alpha-crown (default: crown, or smoothing with "
        "--sigma)",
    )
    add = parser.add_argument_group("randomised smoothing, for any model").add_argument
    add(
        "--sigma",
        type=common.number,
        help="certify the classifier smoothed with Gaussian noise of this standard deviation",
    )
    add("--samples", type=int, help="the number of noisy copies of each input (default: 10000)")
    add(
        "--confidence",
        type=common.number,
        help="the probability with which each certified radius holds (default: 0.999)",
    )


def run(arguments: argparse.Namespace) -> None:
    from pyclever.cli.session import execute
    from pyclever.runs.kinds.building import DefenceSpec

    if arguments.sigma is not None:
        arguments.norm = arguments.norm or "2"
    elif arguments.method == "smoothing" or arguments.samples is not None or arguments.confidence is not None:
        raise ValueError(
            "--method smoothing, --samples and --confidence need --sigma, the standard deviation of the noise"
        )

    def setup(*_: object) -> tuple[DefenceSpec | None, dict[str, Any]]:
        return None if arguments.sigma is None else DefenceSpec("smoothing", {"sigma": arguments.sigma}), {}

    execute(arguments, "certify", FLAGS, setup)
