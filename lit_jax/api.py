"""Training from Python."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from input_pipeline.io import files
from lit_jax.config import Config, build, check_for_mode, recipe
from lit_jax.model import Model, load
from lit_jax.modes import auto
from lit_jax.training import run
from lit_jax.training.data import open_data


def train(
    pairs: Any,
    config: str | os.PathLike[str] | ConfigDict | Config = "lit_small",
    eval: Any = None,
    workdir: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    callbacks: Sequence[Callable[[int, dict[str, float]], bool | None]] = (),
) -> Model:
    """Trains a model on image-caption pairs.

        model = lit_jax.train([("dog.jpg", "a dog on a beach"), ...], overrides={"steps": 100})

    Args:
        pairs: A source's path, a list of (image, caption), a pandas or Arrow table, or a Hugging Face Dataset.
            An image is a path, a Pillow image, an array or a file's bytes. None: the config's `data.train`.
        config: A shipped recipe's name, a recipe's file, a `ConfigDict` or a `Config`.
        eval: Held-out pairs, in any of the forms of `pairs`.
        workdir: Keeps the model, checkpoints, embedding store and report, and lets the same call resume.
            None: nothing stays on disk.
        overrides: Fields to change, by dotted name, such as {"optimizer.learning_rate": 1e-3}.
        callbacks: Each is called as `callback(step, metrics)` for every logged step and every evaluation.
            One that returns True ends the run there.

    Returns:
        The trained model. Its `results` are what results.json holds.

    Raises:
        InputError: The data, the config or the workdir is at fault, or training diverged.
    """
    changes, in_memory = dict(overrides or {}), {}
    for name, source in {"train": pairs, "eval": eval}.items():
        if isinstance(source, str | os.PathLike):
            changes[f"data.{name}"] = str(source)
        elif source is not None:
            changes[f"data.{name}"], in_memory[name] = f"<{name} pairs in memory>", source
    if isinstance(config, str | os.PathLike):
        config = recipe(os.fspath(config))
    built = build(config, changes)
    check_for_mode(built, "train", config, changes)
    with contextlib.nullcontext(workdir) if workdir else tempfile.TemporaryDirectory(prefix="lit_jax_") as place:
        folder = files.path(str(place))
        if built.auto.minutes:
            auto.train(built, folder, in_memory=in_memory, callbacks=callbacks, show=bool(workdir))
        else:
            run.train(built, folder, data=open_data(built, folder, in_memory), callbacks=callbacks, show=bool(workdir))
        return load(str(folder))
