"""A mask and a scale, as the commands and the suites give them: an .npy file, or the names of features."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pyclever.arguments import number_in
from pyclever.loaders.data.arrays import read_array


def mask_in(words: Sequence[str]) -> Any:
    return read_array(Path(words[0])) if _is_file(words) else list(words)


def scale_in(words: Sequence[str]) -> Any:
    if _is_file(words):
        return read_array(Path(words[0]))
    units: dict[str, float] = {}
    for word in words:
        name, _, value = word.rpartition("=")
        if name in units:
            raise ValueError(f"--scale names {name!r} twice")
        try:
            units[name] = number_in(value if name else "")
        except ValueError:
            raise ValueError(f"--scale takes one .npy file, or units such as age=10; got {word!r}") from None
    return units


def _is_file(words: Sequence[str]) -> bool:
    return len(words) == 1 and words[0].lower().endswith(".npy")
