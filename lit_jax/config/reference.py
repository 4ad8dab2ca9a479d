"""The config's fields with their meanings and defaults, read from the source of fields.py."""

import ast
import dataclasses
import inspect
import itertools
import shutil
import textwrap
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args, get_origin

from lit_jax.config.fields import DEFAULTS, Config


class Entry(NamedTuple):
    name: str  # dotted
    default: Any
    meaning: str  # with the choices, where they are few


def entries(section: Any = Config, prefix: str = "") -> Iterator[Entry]:
    """Yields every field, in the order of the source."""
    meanings = _meanings(section)
    for field in dataclasses.fields(section):
        name = prefix + field.name
        if dataclasses.is_dataclass(field.type):
            yield from entries(field.type, f"{name}.")
            continue
        meaning = meanings.get(field.name, "")
        choices = _choices(field.type)
        if meaning and len(choices) > 1:
            meaning += f" One of {', '.join(choices)}."
        yield Entry(name, DEFAULTS[name], meaning)


def as_flag(value: Any) -> str:
    """Returns a value as it is written after --config.NAME=."""
    return str(list(value) if isinstance(value, tuple) else value)


def help_text(word: str) -> str:
    """Describes the fields whose flag or meaning has this word. Every flag has `config`."""
    width = max(shutil.get_terminal_size().columns, 40)
    lines = []
    for name, default, meaning in entries():
        if word.lower() in f"--config.{name} {meaning}".lower():
            lines.append(f"--config.{name}={as_flag(default)}")
            lines += textwrap.wrap(meaning, width, initial_indent="    ", subsequent_indent="    ")
    return "\n".join(lines) or f"No field of the config mentions {word!r}. --help=config lists them all."


def _meanings(section: Any) -> dict[str, str]:
    """Returns the string under each field of a class. Python keeps none of them, so this reads the source."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    meanings = {}
    for field, below in itertools.pairwise(ast.iter_child_nodes(definition)):
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
            meanings[ast.unparse(field.target)] = " ".join(ast.literal_eval(below.value).split())
    return meanings


def _choices(annotation: Any) -> list[str]:
    """Returns the values of every `Literal` within a type."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]
