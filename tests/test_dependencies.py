"""Every package that we import is declared, and does not merely arrive with another."""

import ast
import importlib.metadata
import re
import sys
import tomllib

import pytest

from tests.toys import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OURS = {"lit_jax", "input_pipeline", "configs", "benchmarks", "tests"}
EXAMPLES = ROOT / "lit_jax/formats/export/examples"  # they run inside an export, whose card says what to install


def normal(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def imported(folder):
    """Top-level module -> a file that imports it, at its top or within a function."""
    found = {}
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())) if EXAMPLES not in path.parents else ():
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                found |= {name.partition(".")[0]: str(path.relative_to(ROOT)) for name in names}
    return {name: path for name, path in found.items() if name not in OURS | sys.stdlib_module_names}


@pytest.fixture(scope="module")
def providers():
    return importlib.metadata.packages_distributions()


@pytest.mark.parametrize("folder", ["lit_jax", "input_pipeline", "configs"])
def test_every_import_of_a_shipped_package_is_a_dependency(folder, providers):
    declared = set(map(normal, PROJECT["dependencies"]))
    extras = PROJECT["optional-dependencies"]  # an optional package's extra has the module's name
    found = {name: path for name, path in imported(folder).items() if name not in extras}
    assert found
    assert not {x: path for x, path in found.items() if declared.isdisjoint(map(normal, providers.get(x, [x])))}
