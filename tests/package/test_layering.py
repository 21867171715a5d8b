"""Each folder uses only those listed before it, and no modules import each other in a circle."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import torchlass

PACKAGE = Path(torchlass.__file__).parent
PYTHON = [
    "_spec",
    "_build",
    "_runtime",
    "_plan",
    "_weights",
    "_ops",
    "_nn",
    "_convert",
    "_hub",
    "_stored",
    "_cli",
]
HEADERS = "core arch tile warp epilogue launch scheduler mainloop pass gemm reference"


def imports_of(path):
    """Those inside functions too. For `from a import b`, both a and a.b."""
    package = ".".join(path.parent.relative_to(PACKAGE.parent).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


IMPORTS = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): set(imports_of(path))
    for path in PACKAGE.glob("*/**/*.py")
}


def test_python_folders_are_layers():
    assert {module.split(".")[1] for module in IMPORTS} == set(PYTHON)
    for module, imported in IMPORTS.items():
        below = PYTHON[: PYTHON.index(module.split(".")[1]) + 1]
        used = {f"{name}.".split(".")[1] for name in imported if name.startswith("torchlass")}
        assert used <= set(below), module


def test_only_stored_files_need_what_is_kept_for_them():
    for module, imported in IMPORTS.items():
        assert "._stored" in module or not any("._stored" in name for name in imported), module


def test_no_import_circle():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())
    assert IMPORTS.keys() <= set(order)


def test_the_spec_needs_no_torch():
    for module, imported in IMPORTS.items():
        assert "._spec." not in module or "torch" not in {name.split(".")[0] for name in imported}


def test_header_folders_are_layers():
    headers, folders = list(Path(torchlass.get_include()).rglob("*.h")), HEADERS.split()
    assert {header.parent.name for header in headers} == set(folders)
    for header in headers:
        used = set(re.findall(r'#include "torchlass/(\w+)/', header.read_text()))
        assert used <= set(folders[: folders.index(header.parent.name) + 1]), header
