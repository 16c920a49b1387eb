"""Short names that tell models apart."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import PureWindowsPath

from pyclever.plotting.axes import clipped

_SHORT, _LONGEST = 16, 28
_SEPARATORS = "-_/\\ "
_WORD = re.compile(r"[^-_/\\ ]*[-_/\\ ]*")  # With the separators that follow it.
# A file of weights with such a name is known by its folder.
_GENERIC = re.compile(r"(pytorch_)?(model|weights?|checkpoint|ckpt|state_dict|best|last|latest|final|[-_])+", re.I)


def weights_name(path: str) -> str:
    file = PureWindowsPath(path)  # It splits at either slash, and a run may come from another system.
    return f"{file.parent.name}/{file.stem}" if _GENERIC.fullmatch(file.stem) and file.parent.name else file.stem


def spec_name(spec: str) -> str:
    """From --model: the function without its file, or a hub's model without its library and its owner."""
    last = PureWindowsPath(spec.rpartition(":")[2])
    return weights_name(str(last)) if last.suffix in (".pt", ".pt2", ".pth", ".onnx") else last.name or spec


def without_word(name: str, word: str) -> str:
    return "".join(one for one in _WORD.findall(name) if one.strip(_SEPARATORS) != word).strip(_SEPARATORS)


def shortened(names: Sequence[str]) -> list[str]:
    """Long names lose the words that all of them begin or end with, and then their middles, while they stay apart."""
    best = list(names)
    for shorter in (_without_shared_words, lambda some: [clipped(name, _LONGEST) for name in some]):
        if max(map(len, best), default=0) > _SHORT and len(set(found := shorter(best))) == len(set(best)):
            best = found
    return best


def _without_shared_words(names: Sequence[str]) -> list[str]:
    """A name keeps a letter, so that `epoch_10` does not become `10`."""
    return next((found for found in _cuts(names) if all(re.search(r"[^\W\d_]", name) for name in found)), list(names))


def _cuts(names: Sequence[str]) -> Iterator[list[str]]:
    """From the shortest to the longest."""
    words = [[word for word in _WORD.findall(name) if word] for name in names]
    head, tail = (_shared([some[::step] for some in words]) for step in (1, -1))
    for start in range(head, -1, -1) if len(set(names)) > 1 else ():
        yield ["".join(some[start : max(start, len(some) - tail)]).strip(_SEPARATORS) for some in words]


def _shared(words: Sequence[Sequence[str]]) -> int:
    """How many words all begin with."""
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*words, strict=False)))
