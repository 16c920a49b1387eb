"""The tables of attacks and defences in the docs, from their records. Running this file rewrites them."""

import re
from pathlib import Path

from pyclever.attacks.registry import ATTACKS
from pyclever.defences.registry import DEFENCES
from pyclever.threat.norms import norm_name

DOCS = Path(__file__).parents[2] / "docs"


def options(record):
    shown = {name: "" if usual is None else f"={usual!r}" for name, (usual, _) in record.options.items()}
    return ", ".join(f"`{name}{value.removesuffix('.0')}`" for name, value in shown.items())


def attack_row(name, record):
    needs = {"gradients": record.needs_gradients, "video": record.needs_video}
    norms, budget = ", ".join(map(norm_name, record.norms)), f"`{record.budget}`" if record.budget else ""
    return f'`"{name}"`', record.summary, norms, budget, ", ".join(filter(needs.get, needs)), options(record)


def defence_row(name, record):
    ways = ["gradients" if record.has_gradients else "BPDA", *["EOT"] * bool(record.random)]
    return f"`{name}`", options(record), record.summary + " Only for videos." * record.needs_video, " and ".join(ways)


def table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def pages():
    """Each page's path, and its text with the table up to date."""
    tables = {
        "attacks.md": table(
            ["`attack`", "method", "norms", "limited by", "needs", "options"],
            map(attack_row, ATTACKS, ATTACKS.values()),
        ),
        "defences.md": table(
            ["defence", "options", "what it does", "the adaptive attack uses"],
            map(defence_row, DEFENCES, DEFENCES.values()),
        ),
    }
    for name, text in tables.items():
        before, _, after = re.split(r"<!-- /?records -->\n", (DOCS / name).read_text(encoding="utf-8"))
        yield DOCS / name, f"{before}<!-- records -->\n{text}<!-- /records -->\n{after}"


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text, encoding="utf-8")
