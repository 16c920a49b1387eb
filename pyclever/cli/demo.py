"""Train four small networks on scikit-learn's digits, certify, score and attack them, and write a report."""

import argparse
import sys
from pathlib import Path

_TRAINING = {"Ordinary": 0.0, "Adversarial 0.03": 0.03, "Adversarial 0.1": 0.1, "Adversarial 0.2": 0.2}
_EPS = (0.05, 0.1, 0.15)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = "for the runs and report.html, which replace earlier ones (default: pyclever-demo)"
    parser.add_argument("--out", type=Path, default=Path("pyclever-demo"), metavar="FOLDER", help=where)


def run(arguments: argparse.Namespace) -> None:
    import pyclever
    from pyclever.loaders.data.digits import load_digits, train_network
    from pyclever.runs.files import to_json

    training, held_out = load_digits()
    folders, names = [], []
    for name, eps in _TRAINING.items():
        how = f"on L∞ examples at {eps}" if eps else "on 8 × 8 digits"
        print(f"Training a network {how}, then measuring it on {len(held_out[0])}...", file=sys.stderr)
        model = train_network(*training, eps=eps)
        for command, options in (
            ("attack", {"eps": _EPS, "attack": "apgd-t", "steps": 20}),
            ("audit", {"batches": 20, "samples": 32, "steps": 30, "queries": 10}),
            ("certify", {}),
        ):
            folders.append(arguments.out / f"{command}-{eps}")
            names.append(name)
            pyclever.run(command, model, held_out, folders[-1], norm="inf", overwrite=True, **options)
    page = arguments.out / "report.html"
    found = pyclever.report(folders, page, names=names)
    if arguments.json:
        print(to_json({"report": str(page), "sections": found.sections}, 2))
    else:
        print(f"\n{found.text.partition('Paired differences')[0]}")
        print(f"{found.text[found.text.rindex(found.sections[-1]['title']) :]}\nOpen {page} for the charts.")
