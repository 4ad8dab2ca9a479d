"""Fails if a function of the source is too complex, or if an __init__.py holds logic."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

from radon.visitors import ComplexityVisitor

ROOT = Path(__file__).parents[1]
FOLDERS = ("lit_jax", "input_pipeline", "benchmarks", "configs", "docs", "launch", ".ci")
MAX_COMPLEXITY = 15


def faults(root: Path) -> Iterator[str]:
    """Yields a line for each fault in the source under `root`."""
    for folder in FOLDERS:
        for path in sorted((root / folder).rglob("*.py")):
            module = ast.parse(path.read_bytes())
            found = list(_complex_functions(module))
            if path.name == "__init__.py":
                found += _logic(module)
            for line, fault in found:
                yield f"{path.relative_to(root)}:{line}: {fault}"


def _complex_functions(module: ast.Module) -> Iterator[tuple[int, str]]:
    """Measures each function by itself, since radon's own listing leaves out those of nested classes."""
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            (function,) = ComplexityVisitor.from_ast(node).functions
            if function.complexity > MAX_COMPLEXITY:
                yield node.lineno, f"{node.name} has a complexity of {function.complexity}, over {MAX_COMPLEXITY}."


def _logic(module: ast.Module) -> Iterator[tuple[int, str]]:
    for statement in module.body:
        if not _only_names(statement):
            yield statement.lineno, "An __init__.py only lists names. Move this into a module."


def _only_names(statement: ast.stmt) -> bool:
    """Returns whether a statement is a docstring, an import, a literal, `__all__` or the hook for lazy imports."""
    match statement:
        case ast.Expr(ast.Constant()) | ast.Import() | ast.ImportFrom() | ast.FunctionDef(name="__getattr__"):
            return True
        case ast.If(test=ast.Name("TYPE_CHECKING"), orelse=[]):
            return all(map(_only_names, statement.body))
        case ast.Assign(targets=[ast.Name("__all__")]):
            return True
        case ast.Assign():
            return _is_literal(statement.value)
    return False


def _is_literal(value: ast.expr) -> bool:
    try:
        ast.literal_eval(value)
    except ValueError:
        return False
    return True


if __name__ == "__main__":
    sys.exit("\n".join(faults(ROOT)) or 0)
