"""Imports from a user's folder, kept apart from those of other folders that use the same module names.

Python has one sys.modules and one sys.path. While a folder's code is imported or called, they hold that folder's
modules and entries and no other folder's. An import statement that runs later, inside a function, arranges the same.
"""

import builtins
import importlib.util
import os
import pkgutil
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

_folders: list["SourceFolder"] = []
_active: ContextVar["SourceFolder | None"] = ContextVar("folder", default=None)
_lock = threading.RLock()


class SourceFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.sources: dict[Path, bytes] = {}  # As they were imported.
        self.names: set[str] = set()  # Of the top-level modules that it has imported.
        self.entries: list[str] = []  # What it and its code added to sys.path.
        self._shared: list[str] = []  # The rest of sys.path.
        self._siblings = {module.name for module in pkgutil.iter_modules([str(path)])} - {"__main__", "pyclever"}
        self._files: dict[Path, ModuleType] = {}
        self._hidden: dict[str, dict[str, ModuleType]] = {}  # Each top-level module, with its submodules.

    def load(self, path: Path) -> ModuleType:
        """Once, however many of its functions are named."""
        with _lock, self.activated():
            if path not in self._files:
                name = f"_pyclever_model_{path.stem.replace('.', '_')}"
                loader = _Loader(name, str(path), self)
                spec = ModuleSpec(name, loader, origin=str(path), loader_state=self)
                spec.has_location = True
                self.names.add(name)
                module = sys.modules[name] = importlib.util.module_from_spec(spec)
                loader.exec_module(module)
                self._files[path] = module
            return self._files[path]

    @contextmanager
    def activated(self) -> Iterator[None]:
        if _active.get() is self:
            yield
            return
        with _lock:
            displaced = self._displace_modules()
            added = {entry for folder in _folders for entry in folder.entries}
            others = [entry for entry in sys.path if entry in added]
            shared = self._shared = [entry for entry in sys.path if entry not in added]
            first = self.entries if str(self.path) in self.entries else [*self.entries, str(self.path)]
            sys.path[:] = dict.fromkeys([*first, *shared])
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)
            with _lock:
                self.entries = [entry for entry in sys.path if entry not in shared and not _installed(entry)]
                sys.path += [entry for entry in others if entry not in sys.path]
                for name, modules in displaced.items():
                    if _owner(modules[name]) is None or not (name in sys.modules or name in self._siblings):
                        _hide(name)
                        sys.modules.update(modules)

    def holds(self, location: Path) -> bool:
        """Whether a top-level module in this directory is its own."""
        entries = self.entries
        if _active.get() is self:
            entries = [str(self.path), *(entry for entry in sys.path if entry not in self._shared)]
        return not _installed(location) and any(Path(entry).resolve() == location for entry in entries)

    def import_statement(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        """The __import__ of its modules."""
        top = name.partition(".")[0]
        if not level and top in sys.modules and not _owner(sys.modules[top]) and top not in self._siblings | self.names:
            return builtins.__import__(name, globals, locals, fromlist, level)
        with _lock, self.activated():
            return builtins.__import__(name, globals, locals, fromlist, level)

    def _displace_modules(self) -> dict[str, dict[str, ModuleType]]:
        displaced = {}
        for name in self._siblings.union(*(folder.names for folder in _folders)):
            module = sys.modules.get(name)
            if module is not None and _owner(module) is not self and (_owner(module) or self._shadows(name, module)):
                displaced[name] = _hide(name)
            if name not in sys.modules:
                sys.modules.update(self._hidden.get(name, {}))
        return displaced

    def _shadows(self, name: str, module: ModuleType) -> bool:
        """Whether it has its own module in place of one that the calling program imported. Libraries always stay."""
        file = getattr(module, "__file__", None)
        if name in self.names or name not in self._siblings or file is None:
            return name in self.names
        return not _installed(file) and Path(file).resolve() not in (
            self.path / f"{name}.py",
            self.path / name / "__init__.py",
        )


def folder_of(file: Path) -> SourceFolder:
    """A new one if a source file was edited since it was imported."""
    with _lock:
        folder = next((one for one in reversed(_folders) if one.path == file.parent), None)
        if folder is None or not all(one.is_file() and one.read_bytes() == was for one, was in folder.sources.items()):
            importlib.invalidate_caches()
            _folders.append(folder := SourceFolder(file.parent))
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
        return folder


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, folder: SourceFolder) -> None:
        super().__init__(name, path)
        self._folder = folder

    def get_code(self, fullname: str) -> CodeType:
        """Never from a .pyc file, which misses an edit of the same size within the same second."""
        source = self._folder.sources[Path(self.path).resolve()] = self.get_data(self.path)
        return self.source_to_code(source, self.path)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": self._folder.import_statement}
        super().exec_module(module)


class _Finder:
    """Finds what Python would, and marks a folder's modules as its own."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        top = name.partition(".")[0]
        owner = None if path is None else _owner(sys.modules.get(top))
        if (path is not None and owner is None) or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        if owner is None:
            location = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or "")).parent.resolve()
            candidates = [active] if (active := _active.get()) else reversed(_folders)
            if (owner := next((folder for folder in candidates if folder.holds(location)), None)) is None:
                return None
        owner.names.add(top)
        spec.loader_state = owner
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, owner)
        return spec


def _owner(module: ModuleType | None) -> SourceFolder | None:
    state = getattr(getattr(module, "__spec__", None), "loader_state", None)
    return state if isinstance(state, SourceFolder) else None


def _hide(top: str) -> dict[str, ModuleType]:
    """Takes a module and its submodules out of sys.modules. Their folder keeps them."""
    modules = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == top}
    if owner := _owner(modules.get(top)):
        owner._hidden[top] = modules
    return modules


def _installed(location: str | Path) -> bool:
    path = Path(location)
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or path.is_relative_to(
        sysconfig.get_path("stdlib")
    )


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)
