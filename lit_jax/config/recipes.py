"""Recipes: Python files whose `get_config()` returns an ml_collections `ConfigDict`."""

import contextlib
import dataclasses
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ml_collections

from input_pipeline.errors import InputError
from lit_jax.config.fields import OPEN_FIELDS, Config, flatten


class Computed(ml_collections.FieldReference):
    """A field whose value is `function` of other fields, overrides included, until it is set itself."""

    def __init__(self, function: Callable[..., Any], *references: ml_collections.FieldReference) -> None:
        super().__init__((function, references), object)  # as the value, which is all that a copy keeps

    def get(self) -> Any:
        function, references = super().get()
        return function(*(reference.get() for reference in references))


def defaults() -> ml_collections.ConfigDict:
    """Every field at its default. It is locked against typos: add fields of your own under `config.unlocked()`."""
    config = ml_collections.ConfigDict(dataclasses.asdict(Config()), type_safe=False).lock()
    for name, value in flatten(config).items():
        if name not in OPEN_FIELDS:  # so that a field that is None can be referred to, and any can take any type
            assign(config, name, ml_collections.FieldReference(value, object))
    return config


def assign(config: ml_collections.ConfigDict, name: str, value: Any) -> None:
    """Sets a field by its dotted name."""
    section, _, leaf = name.rpartition(".")
    (config[section] if section else config)[leaf] = value


def shipped_recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "configs"  # wheel or clone
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def recipe(name: str) -> ml_collections.ConfigDict:
    """The config of a recipe.

    Args:
        name: A Python file or a shipped recipe's bare name. `name:arg` calls its `get_config(arg)`.

    Raises:
        InputError: There is no such recipe, or running it fails.
    """
    shipped, (file, *argument) = shipped_recipes(), [name] if Path(name).is_file() else name.split(":", 1)
    path = Path(file) if Path(file).is_file() else shipped.get(file.removeprefix("configs/").removesuffix(".py"))
    if path is None:
        raise InputError(f"{file} is neither a file nor a shipped recipe. Those are: {', '.join(shipped)}.")
    if path.suffix != ".py":
        raise InputError(f"{file} is not a recipe, which is a Python file with a get_config().")
    with users_file(path) as names:
        config = names["get_config"](*argument) if "get_config" in names else None
    if not isinstance(config, ml_collections.ConfigDict):
        raise InputError(f"{path} needs a get_config() that returns a ConfigDict, such as lit_jax.config.defaults().")
    return config


@contextlib.contextmanager
def users_file(path: Path) -> Iterator[dict[str, Any]]:
    """Runs a Python file, which may import its neighbours, and yields its names. A fault is reported by its line."""
    sys.path.append(folder := str(path.absolute().parent))
    try:
        yield runpy.run_path(str(path))
    except InputError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise InputError(f"{path}{f', line {lines[-1]}' if lines else ''}: {' '.join(str(error).split())}") from None
    finally:
        del sys.path[-1 - sys.path[::-1].index(folder)]
