"""Rank models by clean and robust accuracy, and show their runs, in one HTML file."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", type=Path, metavar="SOURCE", help="a run's or a suite's folder, or a CSV of figures")
    add("--out", type=Path, metavar="FILE", help="the HTML file; without it, only the text is printed")
    add("--names", nargs="+", metavar="NAME", help="what to call each source (default: its model, or its folder)")
    add("--force", action="store_true", help="compare runs whose threat models or inputs differ")


def run(arguments: argparse.Namespace) -> None:
    from pyclever.reporting import report
    from pyclever.runs.files import to_json

    found = report(arguments.sources, arguments.out, names=arguments.names, force=arguments.force)
    if arguments.json:
        print(to_json({"sections": found.sections}, 2))
    else:
        print(found.text + (f"\nWrote {arguments.out}" if arguments.out else "\n--out FILE.html adds the charts."))
