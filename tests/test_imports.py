"""Imports point one way."""

import ast
from pathlib import Path

ROOT = Path(__file__).parent.parent
LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__"},
    {"experiments"},
    {"jobs"},
    {"reports"},
    {"training"},
    {"runs"},
    {"models"},
    {"data", "core"},
    {"reporting"},
    {"runtime"},
    {"settings"},
    {"files"},
    {"errors"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                package, *rest = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if package == "audoformer":
                    yield rest[0] if rest else "__init__"


def test_each_part_imports_only_from_below():
    for file in (ROOT / "audoformer").rglob("*.py"):
        own = file.relative_to(ROOT / "audoformer").parts[0].removesuffix(".py")
        assert [part for part in imported_parts(file) if part != own and DEPTH[part] <= DEPTH[own]] == [], (
            file
        )


def test_the_core_knows_no_model_and_no_file():
    parts = {part for file in (ROOT / "audoformer/core").rglob("*.py") for part in imported_parts(file)}
    assert parts <= {"core", "errors"}


def test_the_kernels_never_import_the_trainer():
    files = list((ROOT / "kernels" / "audoformer_kernels").rglob("*.py"))
    assert files and [file for file in files if any(imported_parts(file))] == []
