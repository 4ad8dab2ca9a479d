"""Recipes: Python files whose `get_config()` returns an ml_collections `ConfigDict`."""

import dataclasses
import runpy
import traceback
from pathlib import Path

import ml_collections

from input_pipeline.errors import InputError
from lit_jax.config.fields import Config


def defaults() -> ml_collections.ConfigDict:
    return ml_collections.ConfigDict(dataclasses.asdict(Config()), type_safe=False).lock()


def shipped_recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "configs"  # wheel or clone
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def recipe(name: str) -> ml_collections.ConfigDict:
    """The config of a recipe file, or of a shipped recipe by its bare name."""
    shipped = shipped_recipes()
    path = Path(name) if Path(name).is_file() else shipped.get(name.removeprefix("configs/").removesuffix(".py"))
    if path is None:
        raise InputError(f"{name} is neither a file nor a shipped recipe. Those are: {', '.join(shipped)}.")
    if path.suffix != ".py":
        raise InputError(f"{name} is not a recipe, which is a Python file with a get_config().")
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        config = get_config() if get_config else None
    except InputError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise InputError(f"{path}{f', line {lines[-1]}' if lines else ''}: {' '.join(str(error).split())}") from None
    if not isinstance(config, ml_collections.ConfigDict):
        raise InputError(f"{path} needs a get_config() that returns a ConfigDict, such as lit_jax.config.defaults().")
    return config
