"""The examples of the manual work as they are written."""

import re
import sys
from pathlib import Path

import pytest

import real
from manual import DOCS, blocks, follow

HOW_TO = sorted((DOCS / "how-to").glob("*.md"))


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name, module in list(sys.modules.items()):  # Two pages may each have a net.py.
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def read(path):
    """The page, unless something that it needs is missing."""
    page = path.read_text(encoding="utf-8")
    for need in ", ".join(re.findall(r"^<!-- needs: (.+) -->$", page, re.M)).split(", "):
        if need == "downloads" and real.DATA is None:
            pytest.skip("set PYCLEVER_TEST_DATA to run the examples that download a model")
        elif need not in ("", "downloads"):
            pytest.importorskip(need)
    return page


@pytest.mark.parametrize("path", HOW_TO, ids=lambda path: path.stem)
def test_a_how_to_page(path):
    page = read(path)
    assert any(block.language in ("python", "sh") and not (block.not_run or block.file) for block in blocks(page))
    follow(page)


def test_blocks_share_a_folder_and_their_variables():
    page = """Save it as `write.py`.
```python title="write.py"
import sys, pathlib
pathlib.Path(sys.argv[1]).write_text("21")
```
```sh
python write.py \\
  first.txt  # A comment.
```
```sh
for name in second.txt; do cp first.txt $name; done
```
```python
number = int(open("second.txt").read())
```
<!-- not run: it needs a GPU -->
```python
number = 0
```
```python
number *= 2
print("the   answer is", number, "today")
```
```text
the answer is 41.9 ...
```
<!-- exit status: 1 -->
```sh
pyclever report missing
```
"""
    assert follow(page)["number"] == 42
    assert Path("first.txt").exists()


@pytest.mark.parametrize(
    ("page", "error", "words"),
    [
        ("```sh\npyclever report missing\n```", AssertionError, "exit status 1, not 0"),
        ("```sh\nfalse | cat\ntrue\n```", AssertionError, "exit status 1, not 0"),
        ("<!-- exit status: 3 -->\n```sh\ntrue\n```", AssertionError, "exit status 0, not 3"),
        ("```python\nprint('yes')\n```\n```text\nno\n```", AssertionError, "the page shows 'no'"),
        ("```toml\na = 1\n```", AssertionError, "mark it as not run"),
        ('```toml title="a.toml"\na = 1\n```', AssertionError, "must name `a.toml`"),
        ("- A list\n\n  ```sh\n  false\n  ```", AssertionError, "indented"),
        ("<!-- not run: slow -->\n```sh\npyclever info --wrong\n```", SystemExit, "2"),
        ("<!-- not run: slow -->\n```python\ndef\n```", SyntaxError, "invalid syntax"),
    ],
)
def test_a_wrong_example_fails(page, error, words):
    with pytest.raises(error, match=words):
        follow(page)
