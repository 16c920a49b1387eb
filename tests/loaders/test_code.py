import importlib
import pickle
import sys

import pytest

from pyclever.loaders.code import called, load_function


@pytest.fixture(autouse=True)
def _own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace("WHO", repr(folder.name)))
    return f"{folder}/net.py:build"


EAGER = "\ndef build():\n    return lambda: NAME\n"
LAZY = "def build():\n    def model():\n        {}\n        return NAME\n    return model\n"
LAYOUTS = {
    "module": {"net.py": "from arch import NAME" + EAGER, "arch.py": "NAME = WHO"},
    "package": {
        "net.py": "from parts import NAME" + EAGER,
        "parts/__init__.py": "from .arch import NAME",
        "parts/arch.py": "NAME = WHO",
    },
    "no __init__": {"net.py": "from parts.arch import NAME" + EAGER, "parts/arch.py": "NAME = WHO"},
    "own sys.path": {
        "net.py": "import os, sys\nsys.path.append(os.path.dirname(__file__) + '/src')\nfrom arch import NAME" + EAGER,
        "src/arch.py": "NAME = WHO",
    },
    "importlib": {
        "net.py": "import importlib\ndef build():\n    m = importlib.import_module('arch')\n    return lambda: m.NAME",
        "arch.py": "NAME = WHO",
    },
    "in the model": {"net.py": LAZY.format("from arch import NAME"), "arch.py": "NAME = WHO"},
    "in a sibling's model": {
        "net.py": "from parts.outer import build",
        "parts/__init__.py": "",
        "parts/outer.py": LAZY.format("from .arch import NAME"),
        "parts/arch.py": "from settings import NAME",
        "settings.py": "NAME = WHO",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_folder_gets_its_own_modules(tmp_path, layout):
    specs = [write(tmp_path / name, LAYOUTS[layout]) for name in "ab"]
    for spec in specs:  # A suite checks all its files before it builds any model.
        load_function(spec)
    models = [called(spec, {}) for spec in specs * 2]
    assert [model() for model in models] == list("abab")


def test_importlib_in_a_model_finds_the_folder_that_was_loaded_last(tmp_path):
    files = {
        "net.py": LAZY.format("import importlib; NAME = importlib.import_module('arch').NAME"),
        "arch.py": "NAME = WHO",
    }
    assert [called(write(tmp_path / name, files), {})() for name in "aba"] == list("aba")


def test_a_missing_module_is_not_taken_from_another_folder(tmp_path):
    assert called(write(tmp_path / "a", LAYOUTS["module"]), {})() == "a"
    with pytest.raises(ValueError, match="No module named 'arch'"):
        load_function(write(tmp_path / "b", {"net.py": LAYOUTS["module"]["net.py"]}))


def test_the_calling_programs_module_of_the_same_name_is_neither_used_nor_replaced(tmp_path):
    write(tmp_path / "script", {"host_arch.py": "NAME = WHO"})
    sys.path.insert(0, str(tmp_path / "script"))
    own = importlib.import_module("host_arch")
    files = {"net.py": LAZY.format("from host_arch import NAME"), "host_arch.py": "NAME = WHO"}
    assert called(write(tmp_path / "a", files), {})() == "a"
    assert sys.modules.pop("host_arch") is own


def test_a_module_runs_once_until_it_is_edited(tmp_path):
    spec = write(tmp_path / "a", {"net.py": "from arch import build", "arch.py": "def build(): return 1"})
    first = load_function(spec)
    load_function(write(tmp_path / "b", LAYOUTS["module"]))
    assert load_function(spec) is first
    (tmp_path / "a" / "arch.py").write_text("def build(): return 2")
    assert called(spec, {}) == 2


def test_a_siblings_objects_pickle_after_another_folder_is_loaded(tmp_path):
    found = called(write(tmp_path / "a", {"net.py": "from rare import build", "rare.py": "class build: pass"}), {})
    load_function(write(tmp_path / "b", LAYOUTS["module"]))
    assert type(pickle.loads(pickle.dumps(found))) is type(found)
