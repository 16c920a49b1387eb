"""The user's own functions, from file.py:function or package.module:function. This runs their code."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from pyclever.errors import first_line

LIBRARIES = ("timm", "torchvision", "hf", "open_clip", "hf-hub", "local-dir")


def is_function(spec: str) -> bool:
    """Whether it has the form of one, and names neither a library's model nor a file that exists."""
    source, _, name = spec.rpartition(":")
    return bool(source) and name.isidentifier() and spec.partition(":")[0] not in LIBRARIES and not os.path.exists(spec)


def called(spec: str, options: Mapping[str, Any]) -> Any:
    function = load_function(spec)
    try:
        return function(**options)
    except Exception as error:
        how = f"with {', '.join(options)}" if options else "without arguments"
        raise ValueError(f"{spec}, called {how}, raised {first_line(error)}") from error


def load_function(spec: str) -> Callable[..., Any]:
    """What file.py:function or package.module:function names."""
    source, _, name = spec.rpartition(":")
    if not source or not name.isidentifier():
        raise ValueError(
            f"cannot read {spec!r}: write file.py:function, package.module:function or another form that --help lists"
        )
    module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    function = getattr(module, name, None)
    if not callable(function):
        raise ValueError(f"{source} has no function {name!r}")
    return function


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise FileNotFoundError(f"the file {path} does not exist")
    return _imported(path.resolve(), path.read_bytes())


@cache
def _imported(path: Path, content: bytes) -> ModuleType:
    """Once for each content, however many of its functions are named."""
    spec = importlib.util.spec_from_file_location(f"_pyclever_model_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ValueError(f"Python cannot import {path}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # As for a script: it may import the files beside it.
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise ValueError(f"importing {path} raised {first_line(error)}") from error
    return module
