"""The worked examples in docs/."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, heading, language):
    """The blocks of code between a heading and the next."""
    section = re.search(rf"^#+ {heading}\n(.*?)(?=^##|\Z)", (DOCS / page).read_text(encoding="utf-8"), re.M | re.S)
    return re.findall(rf"```{language}\n(.*?)```", section[1], re.S)
