"""Compute CLEVER scores for a data set, attack each input, and report where the scores cannot be trusted."""

import argparse

from pyclever.cli import common, score


def add_arguments(parser: argparse.ArgumentParser) -> None:
    score.add_arguments(parser)
    common.add_keeping(parser)
    common.add_certifying(parser, "also compute a certified radius for each input")
    add = parser.add_argument_group("the attack").add_argument
    add("--steps", type=int, help="the number of iterations of the minimum-norm attack (default: 100)")
    add("--queries", type=int, help="the query budget of each round of the black-box search (default: 500)")


def run(arguments: argparse.Namespace) -> None:
    from pyclever.cli.session import execute

    execute(arguments, "audit", (*score.FLAGS, "steps", "queries", "certify"))
