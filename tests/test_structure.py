"""The check with which CI limits the complexity of functions, and keeps logic out of __init__.py."""

import runpy
import textwrap

import pytest

from tests.toys import ROOT

pytest.importorskip("radon", reason="needs the lint group")
faults = runpy.run_path(str(ROOT / ".ci/structure.py"))["faults"]


def faults_of(root, name, source):
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_text(source)
    return list(faults(root))


def function(branches):
    return "def choose(x):\n" + "".join(f"    if x == {number}:\n        return 1\n" for number in range(branches))


@pytest.mark.parametrize("around", ["if True:", "class Outer:", "def outer():"])
def test_a_function_may_have_fifteen_paths_wherever_it_stands(tmp_path, around):
    def nested(branches):
        return f"{around}\n{textwrap.indent(function(branches), '    ')}"

    assert faults_of(tmp_path, "docs/script.py", nested(14)) == []
    assert faults_of(tmp_path, "docs/script.py", nested(15)) == [
        "docs/script.py:2: choose has a complexity of 16, over 15."
    ]


@pytest.mark.parametrize("logic", ["def f(): pass", "class C: pass", "x = f()", "f()", "if x:\n    import y"])
def test_an_init_file_only_lists_names(tmp_path, logic):
    names = '"""A package."""\nfrom a import b\n__version__ = "1"\n__all__ = ["b"]\n'
    assert faults_of(tmp_path, "lit_jax/__init__.py", names) == []
    (fault,) = faults_of(tmp_path, "lit_jax/__init__.py", names + logic)
    assert fault.startswith("lit_jax/__init__.py:5: ")
