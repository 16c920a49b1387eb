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
    add("--norm", help="1, 2, inf; 0, whose eps counts elements; or flow, whose eps is in pixels (default: inf)")
    add("--eps", required=True, nargs="+", action=_Words, help="such as 8/255; several give a curve")
    add("--steps", type=int, help="of each gradient attack (default: 100)")
    add("--queries", type=int, help="of each attack that needs no gradients (default: 5000)")
    add("--restarts", type=int, help="tries of each attack that has a random start (default: 1)")
    add("--eot", type=int, help="for a random model, the draws behind each gradient (default: 20)")
    names = f"auto, {', '.join(ATTACKS)} or file.py:function"
    rules = "several give the worst case; to set their options, which some require, use a suite"
    add("--attack", nargs="+", default=["auto"], help=f"{attack_role}{names}; {rules} (default: auto)")
    add("--eight-bit", action="store_true", help="round the examples to 256 levels before they are judged")
    return add


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = add_threat(parser)
    common.add_certifying(parser, "add certified accuracy, and attack only what is not proved")
    add("--target", type=common.index_or_name, help="a class index, top2, least_likely or random (default: untargeted)")
    add("--top-k", type=int, metavar="K", help="an input is correct while its label is among the K first (default: 1)")
    add("--transform", metavar="SPEC", help="file.py:function, a step without gradients before the model")
    names = f"{', '.join(DEFENCES)} or file.py:function"
    add("--defence", nargs="+", metavar=("NAME", "OPTION=X"), help=f"{names}; such as: jpeg quality=50")
    add("--non-adaptive", dest="adaptive", action="store_false", help="attack blindly, without the defence")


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
