"""A program written against a release keeps working: additions pass, and removals and changes fail."""

import ast
import re
import shutil
from pathlib import Path

import pytest

from tests.releases.interface import CALLED, GIVEN, broken, interface
from tests.releases.samples import INTERFACE

PINNED = {"command run", "command run --chat", "command run --chat: a switch", "command run argument0: required"}


def test_the_releases_interface_is_kept(unpacked, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "copy"))
    pinned = set(Path(INTERFACE).read_text().splitlines())
    breaks = broken(pinned, interface(Path("artifact")))
    assert not breaks, "\n".join(breaks)


@pytest.mark.parametrize(
    ("removed", "added", "breaks"),
    [
        (None, "command run --new", False),
        (None, "command new --image: required", False),
        ("command run argument0: required", None, False),
        ("command run --chat", None, True),
        ("command run --chat: a switch", "command run --chat: takes a value", True),
        (None, "command run --new: required", True),
        (None, "command run --chat: required", True),
    ],
)
def test_what_counts_as_a_break(removed, added, breaks):
    assert bool(broken(PINNED, (PINNED - {removed}) | ({added} - {None}))) == breaks


def test_every_name_that_the_docs_import_is_pinned():
    pages = "".join(path.read_text() for path in (Path(__file__).parents[2] / "docs").glob("*.md"))
    imports = [ast.parse(line).body[0] for line in re.findall(r"(?m)^from adamk\S* import .*", pages)]
    names = {f"{node.module}:{alias.name}" for node in imports for alias in node.names}
    assert names and names <= {re.sub(r"(:\w+)\..*", r"\1", name) for name in (*CALLED, *GIVEN)}
