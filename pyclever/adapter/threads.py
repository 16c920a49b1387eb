"""Sharing modules and process-wide settings between threads that measure at the same time."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

_changed = threading.Condition()
_held: dict[int, Counter[int]] = {}  # For each thread, the ids of its objects.
_wanted: dict[int, Collection[int]] = {}  # For each thread that waits.
_settings: dict[Hashable, tuple[ExitStack, list[int]]] = {}  # What undoes each, and the threads that need it.


@contextmanager
def exclusive(ids: Collection[int]) -> Iterator[None]:
    """Wait until no other thread holds any of these objects, and hold them all. A thread may take its own again."""
    me = threading.get_ident()
    with _changed:
        _wanted[me] = ids
        try:
            # A thread that waits for this one stands still until this one lets go, so its objects are safe to use.
            _changed.wait_for(lambda: all(_waits_for(other, me, set()) for other in _holders(ids, me)))
        finally:
            del _wanted[me]
        _held.setdefault(me, Counter()).update(ids)
    try:
        yield
    finally:
        with _changed:
            _held[me] -= Counter(ids)
            if not _held[me]:
                del _held[me]
            _changed.notify_all()


def _holders(ids: Collection[int], me: int) -> list[int]:
    return [thread for thread, theirs in _held.items() if thread != me and not theirs.keys().isdisjoint(ids)]


def _waits_for(thread: int, me: int, seen: set[int]) -> bool:
    holders = set(_holders(_wanted.get(thread, ()), thread)) - seen
    return me in holders or any(_waits_for(other, me, seen | holders) for other in holders)


@contextmanager
def shared(name: Hashable, setting: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """A process-wide setting, made by the first thread that needs it and undone by the last."""
    me = threading.get_ident()
    with _changed:
        if name not in _settings:
            undo = ExitStack()
            undo.enter_context(setting())
            _settings[name] = undo, []
        _settings[name][1].append(me)
    try:
        yield
    finally:
        with _changed:
            _settings[name][1].remove(me)
            if not _settings[name][1]:
                _settings.pop(name)[0].close()


def is_only_thread() -> bool:
    """A progress bar's monitor does not count."""
    return all(one is threading.current_thread() or type(one).__name__ == "TMonitor" for one in threading.enumerate())


def _forget_other_threads() -> None:
    """A forked child has only the thread that forked, and the others would never let go."""
    global _changed
    me, _changed = threading.get_ident(), threading.Condition()
    _wanted.clear()
    for thread in _held.keys() - {me}:
        del _held[thread]
    for name, (undo, threads) in list(_settings.items()):
        threads[:] = [thread for thread in threads if thread == me]
        if not threads:
            del _settings[name]
            undo.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
