"""Run a suite of models, defences and attacks, and write its report."""

import argparse
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

from pyclever.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", type=Path, metavar="SUITE", help="a TOML file")
    add("--out", required=True, type=Path, metavar="FOLDER", help="where the results go; the same command resumes")
    add("--overwrite", action="store_true", help="measure the suite's cells again")
    common.add_placing(add)


def run(arguments: argparse.Namespace) -> None:
    from pyclever.runs.files import to_json
    from pyclever.suites.api import bench

    options = {name: getattr(arguments, name) for name in ("device", "shard", "overwrite")}
    with redirect_stdout(sys.stderr) if arguments.json else nullcontext():  # A user's model may print.
        found = bench(arguments.suite, arguments.out, progress=not arguments.quiet, **options)
    if found.report is None:
        return
    if arguments.json:
        print(to_json({name: getattr(found, name) for name in ("complete", "failed", "cells", "summary")}, 2))
    else:
        print(f"{found.report.text}\nWrote results.csv, summary.csv and report.html in {found.folder}")
    if found.failed:
        raise ValueError(
            f"{found.failed} of the cells failed, and the report says why. Running again tries them again."
        )
