"""A table as a LaTeX tabular, for the package booktabs. Any text compiles, and stays text."""

import re
import unicodedata
from collections.abc import Iterable

from pyclever.errors import printable
from pyclever.reports.blocks import Table, TableCell

_COMMANDS = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}", "'": r"\textquotesingle{}"},
    **{'"': r"{\ttfamily\char34}", "…": r"\dots{}", "–": r"\textendash{}", "—": r"\textemdash{}"},
    **{"∞": r"$_\infty$", "×": r"$\times$", "−": "$-$", "→": r"$\rightarrow$", "≤": r"$\leq$", "≥": r"$\geq$"},
    **{"±": r"$\pm$", "ß": r"\ss{}", "æ": r"\ae{}", "Æ": r"\AE{}", "œ": r"\oe{}", "Œ": r"\OE{}", "ø": r"\o{}"},
    **{"Ø": r"\O{}", "ł": r"\l{}", "Ł": r"\L{}", "ε": r"$\varepsilon$", "λ": r"$\lambda$", "ℓ": r"$\ell$"},  # noqa: RUF001
    **{letter: f"$\\{unicodedata.name(letter).split()[-1].lower()}$" for letter in "αβγδζηθκμπρστφω"},
}
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
# XeLaTeX and LuaLaTeX take any character. pdfLaTeX stops at one that it has no font for, so it gets the code point.
_OTHER = r"\providecommand{\pycleverchar}[2]{\ifdefined\Umathcode#1\else[U+#2]\fi}%"
_WIDEST = 45  # A column with longer text is wrapped.


def as_latex(table: Table, comments: list[str]) -> str:
    columns = "".join(_alignment(column) for column in zip(*table.rows, strict=True))
    head, *body = (_row(row) for row in (map(TableCell, table.header), *table.rows))
    lines = [f"\\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
    definitions = [_OTHER] if any(r"\pycleverchar" in line for line in lines) else []
    notes = [f"% {printable(text)}" for text in comments if text]
    return "\n".join([*notes, *definitions, *lines, r"\end{tabular}"]) + "\n"


def escaped(text: str) -> str:
    found = "".join(map(_character, unicodedata.normalize("NFC", printable(text))))
    return re.sub(r"([-,])(?=\1)", r"\1{}", found)  # These would join into a dash or a quotation mark.


def _character(character: str) -> str:
    if character in _COMMANDS or character.isascii():
        return _COMMANDS.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return f"\\pycleverchar{{{character}}}{{{ord(character):04X}}}"


def _alignment(column: tuple[TableCell, ...]) -> str:
    if any(cell.value is not None for cell in column):
        return "r"
    return r"p{0.45\linewidth}" if max(len(cell.text) for cell in column) > _WIDEST else "l"


def _row(cells: Iterable[TableCell]) -> str:
    texts = (cell.text if cell.value is None else re.sub(r"(?<![a-z])-(?=\d|inf)", "−", cell.text) for cell in cells)
    line = " & ".join(map(escaped, texts))
    # After the end of a row or a rule, a bracket or a star would be read as its argument.
    return ("{}" if line.lstrip().startswith(("[", "*")) else "") + line + r" \\"
