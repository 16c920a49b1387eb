"""The description of the objects that a run measures: their code, options and weights, each under a path."""

import os
from collections import deque
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from pyclever.errors import warn
from pyclever.runs.bytecode import is_users
from pyclever.runs.parts import VARIABLE, WEIGHTS, Values, parts_of

Entries = dict[str, str | None]  # None marks state, such as a counter or a cache: it changes while the run works.
_MOST_PARTS = 500_000
_SHOWN = 3


class Description:
    """Ranks run one script, whose variables may depend on the rank. So only the first rank describes those."""

    def __init__(self, roots: Mapping[str, Any], *, first_rank: bool) -> None:
        self._roots, self._first_rank, self._values = dict(roots), first_rank, Values()
        self.entries: Entries = dict(self._read())

    def mark_state(self, *, measuring: bool) -> None:
        """Look again, after the objects have been called."""
        now = self._read()
        changed = [path for path in {**self.entries, **now} if self.entries.get(path, "") not in (None, now.get(path))]
        if measuring and (trained := [path for path in changed if path.endswith(WEIGHTS) and path in self.entries]):
            warn(f"The {trained[0]} changed during the run, so the inputs were not all measured with the same weights.")
        self.entries |= dict.fromkeys(changed)

    def differences(self, stored: Entries) -> str:
        return differences_between(stored, self.entries)

    def merged(self, stored: Entries) -> Entries:
        return {**self.entries, **stored, **{path: None for path, text in self.entries.items() if text is None}}

    def _read(self) -> dict[str, str]:
        found: dict[str, str] = {}
        seen: dict[int, tuple[Any, str]] = {}  # It holds each object, whose id could otherwise be used again.
        waiting = deque((path, thing, False) for path, thing in self._roots.items())
        while waiting:
            path, thing, variable = waiting.popleft()
            if len(found) + len(waiting) > _MOST_PARTS:
                raise ValueError(
                    f"to detect changes on resuming, a run describes at most {_MOST_PARTS:,} objects that the model, "
                    f"the defence and the attack refer to, but there are more, such as {path:.200}. Keep large "
                    "collections out of their attributes and of the variables that they use."
                )
            if (text := self._values.text(thing)) is not None:
                if not variable or self._is_compared(path, thing):
                    found[path] = text
            elif id(thing) in seen:
                found[path] = f"the same as {seen[id(thing)][1]}"
            else:
                found[path], parts = parts_of(thing)
                if parts:
                    seen[id(thing)] = thing, path
                own = is_users(type(thing))
                for suffix, part in parts.items():
                    inherited = variable and suffix.startswith("[")
                    waiting.append(
                        (path + suffix, part, inherited or suffix.startswith(VARIABLE) or (own and suffix[0] == "."))
                    )
        return found

    def _is_compared(self, path: str, value: Any) -> bool:
        """Of a variable or an attribute in the user's code. A model's files may move, as its weights identify it."""
        if not (self._first_rank or hasattr(value, "shape")):
            return False
        in_model = path.startswith("model") and ".defence[" not in path
        location = isinstance(value, PurePath) or (isinstance(value, str) and (os.sep in value or not value))
        return not (in_model and location)


def differences_between(stored: Entries, entries: Entries) -> str:
    """Empty if there is none. A path that one side lacks has a parent that differs, or is new in this release."""
    pairs = ((path, stored.get(path), new) for path, new in entries.items())
    found = [_worded(path, old, new) for path, old, new in pairs if old and new and old != new]
    return "; ".join(found[:_SHOWN]) + (f"; and {len(found) - _SHOWN} more" if found[_SHOWN:] else "")


def _worded(path: str, old: str, new: str) -> str:
    if old.startswith("code #") and new.startswith("code #"):
        return f"{path} has other code"
    return f"{path} changed" if "#" in old + new else f"{path} was {old} and is now {new}"
