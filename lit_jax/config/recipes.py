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
    """Returns every field at its default. It is locked against typos: add your own under `config.unlocked()`."""
    config = ml_collections.ConfigDict(dataclasses.asdict(Config()), type_safe=False).lock()
    for name, value in flatten(config).items():
        if name not in OPEN_FIELDS:  # so that a field that is None can be referred to, and any can take any type
            assign(config, name, ml_collections.FieldReference(value, object))
    return config


def assign(config: ml_collections.ConfigDict, name: str, value: Any) -> None:
    """Sets a field by its dotted name."""
    section, _, leaf = name.rpartition(".")
    if section:
        config = config[section]
    config[leaf] = value


def shipped_recipes() -> dict[str, Path]:
    """Returns the file of each recipe that comes with lit_jax, by name."""
    package = Path(__file__).parents[1]
    folder = package / "recipes"
    if not folder.is_dir():  # this is a clone, and not the wheel
        folder = package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def recipe(name: str) -> ml_collections.ConfigDict:
    """Returns the config of a recipe.

    Args:
        name: A Python file or a shipped recipe's bare name. `name:arg` calls its `get_config(arg)`.

    Raises:
        InputError: There is no such recipe, or running it fails.
    """
    file, *arguments = name.split(":", 1)
    if Path(name).is_file():  # a file's own name may have a colon
        file, arguments = name, []
    path = _find(file)
    config = None
    with _users_code(path):
        names = runpy.run_path(str(path))
        if "get_config" in names:
            config = names["get_config"](*arguments)
    if not isinstance(config, ml_collections.ConfigDict):
        raise InputError(f"{path} needs a get_config() that returns a ConfigDict, such as lit_jax.config.defaults().")
    return config


def run_file(path: Path) -> None:
    """Runs a Python file of the user's, for what it registers."""
    with _users_code(path):
        runpy.run_path(str(path))


def _find(file: str) -> Path:
    path = Path(file)
    if path.is_file():
        if path.suffix != ".py":
            raise InputError(f"{file} is not a recipe, which is a Python file with a get_config().")
        return path
    shipped = shipped_recipes()
    name = file.removeprefix("configs/").removesuffix(".py")
    if name not in shipped:
        raise InputError(f"{file} is neither a file nor a shipped recipe. Those are: {', '.join(shipped)}.")
    return shipped[name]


@contextlib.contextmanager
def _users_code(path: Path) -> Iterator[None]:
    """Lets a file's code import its neighbours, and reports a fault in it by its line."""
    folder = str(path.absolute().parent)
    added = folder not in sys.path
    if added:
        sys.path.append(folder)
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}, line {frames[-1].lineno}" if frames else str(path)
        message = " ".join(str(error).split())
        raise InputError(f"{place}: {message}") from None
    finally:
        if added:
            sys.path.remove(folder)
