"""Put a classifier behind Multi-Shield, and measure it clean, under a non-adaptive attack and under an adaptive one."""

import argparse
from typing import Any

from pyclever.cli import attack, common

_ALIGNER = "ViT-B-32/laion2b_s34b_b79k"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = attack.add_threat(parser, "the non-adaptive attack: ")
    add("--non-adaptive", dest="adaptive", action="store_false", help="skip the adaptive attack, which is the slow one")
    group = parser.add_argument_group("the shield")
    add = group.add_argument
    add(
        "--aligner",
        "--clip",
        default=_ALIGNER,
        metavar="NAME",
        help=f"an open_clip or Hugging Face model, its folder, or file.py:function (default: {_ALIGNER})",
    )
    add("--aligner-vision", metavar="NAME", help="a Hugging Face vision tower that was fine-tuned apart from it")
    add(
        "--template",
        action="append",
        help='such as "a drawing of a {}."; may be repeated (default: "a photo of a {}.")',
    )
    level = group.add_mutually_exclusive_group().add_argument
    level("--threshold", type=float, default=0.0, help="reject above this rejection score (default: 0)")
    level(
        "--rejection-rate",
        type=common.number,
        metavar="SHARE",
        help="set the threshold to reject this share of the clean inputs",
    )
    add(
        "--baselines",
        metavar="PATH",
        help="training data: fit both kinds of Neural Rejection, and compare",
    )


def run(arguments: argparse.Namespace) -> None:
    import torch

    from pyclever.cli.session import execute
    from pyclever.defences.shield.multi import MultiShield
    from pyclever.loaders.pairing import DataSpec, ModelAndData, load_aligner
    from pyclever.runs.kinds.building import DefenceSpec

    def setup(pair: ModelAndData, data: DataSpec, device: torch.device) -> tuple[DefenceSpec, dict[str, Any]]:
        fitting = DataSpec(arguments.baselines, as_stored=data.as_stored, size=data.size)
        training = fitting.read(pair.loaded) if arguments.baselines else None
        aligner = load_aligner(arguments.aligner, pair, data, device, arguments.template, arguments.aligner_vision)
        shield = DefenceSpec(MultiShield, {"aligner": aligner, "threshold": arguments.threshold})
        return shield, {"training": training, "rejection_rate": arguments.rejection_rate}

    execute(arguments, "shield", (*attack.FLAGS, "adaptive"), setup)
