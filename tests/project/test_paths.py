"""Modules and files that the source names in strings, where a move would break them in silence."""

import ast
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

from distdebug.model import paths
from distdebug.rank.core import channel, frames

PACKAGE = Path(paths.PACKAGE_FOLDER)
TOP = "|".join(module.name for module in pkgutil.iter_modules([str(PACKAGE)]))
DOTTED = re.compile(rf"\bdistdebug\.(?:{TOP})(?:\.\w+)+")
FROM_IMPORT = re.compile(r"from (distdebug[\w.]*) import (\w+)")


def strings():
    for file in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value


NAMES = sorted(
    {name for text in strings() for name in DOTTED.findall(text)}
    | {".".join(parts) for text in strings() for parts in FROM_IMPORT.findall(text)}
)


def test_the_search_finds_both_forms():
    assert "distdebug.rank.debugger.stops.breakpoint_hook" in NAMES
    assert "distdebug.supervisor.guardian.main" in NAMES


@pytest.mark.parametrize("name", NAMES)
def test_a_dotted_name_in_a_string_resolves(name):
    assert pkgutil.resolve_name(name) is not None


def test_the_files_that_are_run_by_path_exist():
    assert Path(paths.BOOT_FILE).samefile(importlib.util.find_spec("distdebug.rank.boot").origin)
    assert Path(paths.INVENTORY_FILE).is_file()
    assert Path(paths.TERMINAL_SHIM_FILE).is_file()


def test_the_channels_frames_are_recognised():
    assert frames.is_channel(channel.__file__)


def test_the_map_of_the_source_lists_each_file_and_names_only_files_that_exist():
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    listed, folders = set(), []
    for line in page.partition("## The source")[2].split("```")[1].strip().splitlines():
        del folders[(len(line) - len(line.lstrip())) // 2 :]
        if line.split()[0].endswith("/"):
            folders.append(line.split()[0])
        else:
            listed.add("".join(folders) + line.partition(":")[0].strip() + ".py")
    files = {str(file.relative_to(PACKAGE)) for file in PACKAGE.rglob("*.py")}
    assert listed == {file for file in files if not file.endswith("/__init__.py")}
    for name in re.findall(r"`([\w/]+\.py)`", page):
        assert any(f"/{file}".endswith(f"/{name}") for file in files), name
