"""A Griffe extension that adapts the docstrings, which are written for help(), to the API pages."""

import re
from typing import Any

import griffe

import pyclever

_SHARED_ENTRY = re.compile(r"^    (\w+(?:, \w+)+): (.*(?:\n        .*)*)", re.MULTILINE)
_PAGE = re.compile(r"docs/([\w/-]+\.md)")
_FUNCTION = re.compile(rf"(?<![\w.`])(?:pyclever\.)?({'|'.join(pyclever.__all__)})\(\)")


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text, heading, examples = obj.docstring.value.partition("\nExample:\n")
            obj.docstring.value = _linked(_one_name_an_entry(text)) + heading.replace("Example", "Examples") + examples

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        """A method without a docstring would be left out. This way its signature is shown."""
        func.docstring = func.docstring or griffe.Docstring("", parent=func)

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        """Hides the constructors that are not public: those of the results, and those that a class method calls."""
        cls.decorators = [one for one in cls.decorators if one.callable_path != "dataclasses.dataclass"]
        if cls.name in ("ClipAligner", "NeuralRejection", "Shield"):
            cls.del_member("__init__")


def _one_name_an_entry(text: str) -> str:
    """Griffe would read "x, y: As for ..." as the argument x of the type y."""
    return _SHARED_ENTRY.sub(lambda entry: "\n".join(f"    {name}: {entry[2]}" for name in entry[1].split(", ")), text)


def _linked(text: str) -> str:
    return _FUNCTION.sub(r"[`\1()`][pyclever.\1]", _PAGE.sub(r"[\1](../\1)", text))
