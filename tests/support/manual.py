"""Reads and runs the examples of the README and of docs/. docs/development.md has the conventions."""

import io
import os
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from pyclever.cli.main import build_parser, main

DOCS = Path(__file__).parents[2] / "docs"

_BLOCK = re.compile(
    r"(?:^<!-- (?:not run: (?P<not_run>[^\n]+)|exit status: (?P<status>\d+)) -->\n+)?"
    r'^```(?P<language>\w*)(?: title="(?P<file>[^"\n]+)")?\n(?P<text>.*?)^```$',
    re.M | re.S,
)


@dataclass
class Block:
    text: str
    language: str
    file: str | None
    not_run: str | None
    status: int


def blocks(page):
    found = [Block(**{**one.groupdict(), "status": int(one["status"] or 0)}) for one in _BLOCK.finditer(page)]
    assert 2 * len(found) == page.count("```"), "a block is indented, or its first line has an unknown form"
    return found


def examples(page, heading, language):
    """The blocks of code between a heading and the next."""
    section = re.search(rf"^#+ {heading}\n(.*?)(?=^##|\Z)", (DOCS / page).read_text(encoding="utf-8"), re.M | re.S)
    return [block.text for block in blocks(section[1]) if block.language == language]


def follow(page):
    """Does what the page tells its reader to do, in the working folder. Returns the variables of its Python blocks."""
    names, printed = {"__name__": "__main__"}, ""
    for block in blocks(page):
        if block.not_run:
            check_syntax(block)
        elif block.file:
            assert f"`{block.file}`" in page, f"GitHub does not show a title, so the text must name `{block.file}`"
            Path(block.file).parent.mkdir(parents=True, exist_ok=True)
            Path(block.file).write_text(block.text, encoding="utf-8")
        elif block.language == "text":
            _check_output(block.text, printed)
        else:
            printed = _run(block, names)
    return names


def check_syntax(block):
    if block.language == "python":
        compile(block.text, "<example>", "exec")
    elif block.language == "sh":
        subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
        for line in _lines(block.text):
            if line.startswith("pyclever ") and _is_plain(line):
                build_parser().parse_args(shlex.split(line, comments=True)[1:])


def _run(block, names):
    assert block.language in ("python", "sh"), f"give this block a title, or mark it as not run:\n{block.text}"
    output = io.StringIO()
    try:
        with redirect_stdout(output), redirect_stderr(output):
            if block.language == "python":
                exec(compile(block.text, "<example>", "exec"), names)
            else:
                status = _shell(block.text)
                assert status == block.status, f"exit status {status}, not {block.status}, from:\n{block.text}"
    finally:
        print(block.text, output.getvalue(), sep="\n")
    return output.getvalue()


def _shell(text):
    """The exit status, as of `bash -e`. Plain commands run in this process, because importing PyTorch takes seconds."""
    if not all(map(_is_plain, _lines(text))):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        options = {"env": {**os.environ, "PATH": path}, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(["bash", "-eo", "pipefail", "-c", text], text=True, **options)
        print(done.stdout)
        return done.returncode
    for line in _lines(text):
        program, *arguments = shlex.split(line, comments=True)
        if program == "python":
            with patch.object(sys, "argv", arguments):
                runpy.run_path(arguments[0], run_name="__main__")
        elif status := main(arguments):
            return status
    return 0


def _lines(text):
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in text.replace("\\\n", " ").splitlines())
    return [line for line in lines if line]


def _is_plain(line):
    return re.match(r"pyclever |python \S+\.py\b", line) and not re.search(r"[|&;<>$`*?(){}~]", line)


def _check_output(shown, printed):
    """Numbers and spacing differ between machines, so only the words are compared."""

    def words(text):
        return " ".join(re.sub(r"-?\d[\d.,]*(e[-+]?\d+)?", " 0 ", text).split())

    for part in re.split(r"\.\.\.|\n", shown):
        assert words(part) in words(printed), f"the page shows {part!r}, but the example printed:\n{printed}"
