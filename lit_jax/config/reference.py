"""The config's fields with their meanings and defaults, read from the source of fields.py."""

import ast
import dataclasses
import inspect
import itertools
import shutil
import textwrap
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from lit_jax.config.fields import Config


class Entry(NamedTuple):
    name: str  # dotted
    default: Any
    meaning: str  # with the choices, where they are few


def entries(section: Any = Config, prefix: str = "") -> Iterator[Entry]:
    """Every field, in the order of the source."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    meanings = {
        ast.unparse(field.target): " ".join(ast.literal_eval(below.value).split())
        for field, below in itertools.pairwise(ast.iter_child_nodes(definition))
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }
    defaults = section()
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            yield from entries(field.type, f"{prefix}{field.name}.")
        else:
            meaning, choices = meanings.get(field.name, ""), _choices(field.type)
            listed = f" One of {', '.join(choices)}." if meaning and len(choices) > 1 else ""
            yield Entry(prefix + field.name, getattr(defaults, field.name), meaning + listed)


def as_flag(value: Any) -> str:
    """A value as it is written after --config.NAME=."""
    return str(list(value) if isinstance(value, tuple) else value)


def help_text(word: str) -> str:
    """The fields whose flag or meaning has this word. Every flag has `config`."""
    width, lines = shutil.get_terminal_size().columns, []
    for name, default, meaning in entries():
        if word.lower() in f"--config.{name} {meaning}".lower():
            lines.append(f"--config.{name}={as_flag(default)}")
            lines += textwrap.wrap(meaning, max(width, 40), initial_indent="    ", subsequent_indent="    ")
    return "\n".join(lines) or f"No field of the config mentions {word!r}. --help=config lists them all."


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    parts = get_args(annotation)[: 1 if get_origin(annotation) is Annotated else None]
    return [choice for part in parts for choice in _choices(part)]
