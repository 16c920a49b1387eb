"""Score a data set, attack it, and say where the scores are wrong."""

import argparse

from pyclever.cli import common, score


def add_arguments(parser: argparse.ArgumentParser) -> None:
    score.add_arguments(parser)
    common.add_keeping(parser)
    common.add_certifying(parser, "also prove a radius for each input")
    add = parser.add_argument_group("the attack").add_argument
    add("--steps", type=int, help="of the minimum-norm attack (default: 100)")
    add("--queries", type=int, help="of each round of the black-box search (default: 500)")


def run(arguments: argparse.Namespace) -> None:
    from pyclever.cli.session import execute

    execute(arguments, "audit", (*score.FLAGS, "steps", "queries", "certify"))
