"""Score a data set, and write results.csv and a summary."""

import argparse

from pyclever.cli import common

FLAGS = (
    "norm",
    "radius",
    "target",
    "batches",
    "samples",
    "tolerance",
    "screen",
    "anchor",
    "order",
    "transform",
    "backend",
    "engine",
)


def radius(text: str) -> float | str:
    return text if text == "auto" else common.number(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_arguments(parser)
    add = parser.add_argument_group("the score").add_argument
    add("--norm", help="1, 2 or inf (default: 2)")
    add("--radius", type=radius, help="of the ball, such as 2 or 8/255; auto finds one for each input (default: auto)")
    add("--target", type=common.index_or_name, help="a class index, top2, least_likely or random (default: untargeted)")
    add("--batches", type=int, help="maxima to fit (default: 50)")
    add("--samples", type=int, help="points in a batch (default: 64)")
    add(
        "--tolerance",
        type=float,
        help="such as 0.05: stop sampling an input once its score is unlikely to fall by more",
    )
    add("--no-screen", dest="screen", action="store_false", help="give every rival the full budget")
    add("--no-anchor", dest="anchor", action="store_false", help="ignore the gradient at the input, as the paper does")
    add("--order", type=int, help="2 for the second-order score of a smooth model in L2 (default: 1)")
    add("--transform", metavar="SPEC", help="file.py:function, a step without gradients before the model")
    add("--backend", help="auto, native, triton or reference (default: auto)")
    add("--engine", help="how gradients are computed; plain runs the model as it is (default: auto)")


def run(arguments: argparse.Namespace) -> None:
    from pyclever.cli.session import execute

    execute(arguments, "score", FLAGS)
