"""Attack a labelled data set, and report clean and robust accuracy."""

import argparse
from typing import Any

from pyclever.attacks.registry import ATTACKS
from pyclever.cli import common
from pyclever.defences.registry import DEFENCES

FLAGS = ("norm", "eps", "attack", "steps", "queries", "restarts", "eot", "eight_bit")


def add_threat(parser: argparse.ArgumentParser, attack_role: str = "") -> Any:
    """The flags of any command that attacks. Returns the function that adds more to their group."""
    common.add_arguments(parser)
    common.add_keeping(parser)
    add = parser.add_argument_group("the attack").add_argument
    add(
        "--norm",
        help="the threat model's norm: 1, 2, inf, 0 (eps is the number of changed elements) or flow (eps is a "
        "displacement in pixels) (default: inf)",
    )
    add(
        "--eps",
        required=True,
        nargs="+",
        action=_Words,
        help="the perturbation budget, such as 8/255; several values give a curve of accuracy against eps",
    )
    add("--steps", type=int, help="the number of iterations of each gradient-based attack (default: 100)")
    add("--queries", type=int, help="the query budget of each black-box attack, per input (default: 5000)")
    add("--restarts", type=int, help="the number of runs of each attack that starts at a random point (default: 1)")
    add(
        "--eot",
        type=int,
        help="for a random model, the number of draws over which each gradient is averaged (default: 20)",
    )
    names = f"one or more of auto, {', '.join(ATTACKS)} or file.py:function"
    rules = (
        "with several attacks, the worst case for each input counts; attack options, which universal and transfer "
        "require, can be set only in a suite file"
    )
    add("--attack", nargs="+", default=["auto"], help=f"{attack_role}{names}; {rules} (default: auto)")
    add(
        "--eight-bit",
        action="store_true",
        help="round the adversarial examples to 8 bits (256 levels) before checking whether they fool the model",
    )
    return add


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = add_threat(parser)
    common.add_certifying(parser, "also report certified accuracy, and attack only the inputs that are not certified")
    add(
        "--target",
        type=common.index_or_name,
        help="the attack's target: a class index, top2, least_likely or random (default: untargeted)",
    )
    add(
        "--top-k",
        type=int,
        metavar="K",
        help="count an input as correct if its label is among the K largest logits (default: 1)",
    )
    add(
        "--transform",
        metavar="SPEC",
        help="a non-differentiable preprocessing step, as file.py:function; attacks use BPDA for it",
    )
    names = f"{', '.join(DEFENCES)} or file.py:function"
    add(
        "--defence",
        nargs="+",
        metavar=("NAME", "OPTION=X"),
        help=f"a defence and its options, such as: jpeg quality=50. NAME is {names}",
    )
    add(
        "--non-adaptive",
        dest="adaptive",
        action="store_false",
        help="compute the attack on the undefended model, and then test its examples on the defended one",
    )


def run(arguments: argparse.Namespace) -> None:
    from pyclever.cli.session import execute
    from pyclever.loaders.code import load_function
    from pyclever.runs.kinds.building import DefenceSpec

    name, *words = arguments.defence or [None]
    options = dict(map(_option, words))

    def setup(*_: object) -> tuple[DefenceSpec | None, dict[str, Any]]:
        return None if name is None else DefenceSpec(load_function(name) if ":" in name else name, options), {}

    execute(arguments, "attack", (*FLAGS, "transform", "target", "top_k", "adaptive", "certify"), setup)


def _option(word: str) -> tuple[str, Any]:
    name, _, value = word.partition("=")
    try:
        return name, int(value) if value.isdecimal() else common.number(value)
    except ValueError:
        raise ValueError(f"--defence takes one name, and then options such as quality=50; got {word!r}") from None


class _Words(argparse.Action):
    """Takes values apart at commas, unless those may be decimal ones."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, flag: Any = None
    ) -> None:
        words = []
        for value in values:
            whole = all(part.isdecimal() for part in value.split(","))
            if whole and value.count(",") == 1:
                parser.error(
                    f"{flag} {value} is ambiguous: write decimals with a point, and separate values with spaces"
                )
            words += [part for part in value.split(",") if part]
        setattr(namespace, self.dest, words)
