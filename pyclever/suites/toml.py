"""Parsing a suite file, within limits. The parser's memory grows with the square of a key's parts."""

import re
import tomllib
from pathlib import Path
from typing import Any

from pyclever.loaders.data.sheets import read_text
from pyclever.runs.schema import is_nested_beyond

_MOST_BYTES, _MOST_DEPTH = 2**20, 32
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){%d}""" % _MOST_DEPTH)  # noqa: UP031


def read_suite_text(path: Path) -> str:
    if path.is_file() and path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path} is over 1 MB, the limit for a suite file")
    return read_text(path)


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    if key := _LONG_KEY.search(text):
        line = text.count("\n", 0, key.start()) + 1
        raise ValueError(f"{path}, line {line}: a dotted key may have at most {_MOST_DEPTH} parts")
    too_deep = ValueError(f"{path} nests lists or tables more than {_MOST_DEPTH} deep, which is the limit")
    try:
        values = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    if is_nested_beyond(values, _MOST_DEPTH):
        raise too_deep
    return values
