"""A model for other libraries and servers. Every export is one folder, with a card that shows its use."""

import dataclasses
import logging
import shutil
from collections.abc import Collection
from pathlib import Path

import jax
import numpy as np

from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax import __version__
from lit_jax.formats import model_card, model_folder
from lit_jax.formats.bundle import Bundle
from lit_jax.formats.export import dual_encoder, npz, onnx, open_clip, savedmodel, stablehlo
from lit_jax.formats.export.graphs import check_finite
from lit_jax.formats.export.target import Target, Unrepresentable

__all__ = ["FORMATS", "check_finite", "check_output", "export"]

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
SETTINGS = "export.json"
FORMATS: dict[str, Target] = {
    "open_clip": open_clip,
    "transformers": dual_encoder,
    "npz": npz,
    "savedmodel": savedmodel,
    "stablehlo": stablehlo,
    "onnx": onnx,
}


def export(model: Bundle, format: str, output: Path, facts: model_card.Facts | None = None) -> None:
    """Writes `model` in one of `FORMATS` to the new or empty folder `output`, which appears whole or not at all.

    `facts` about its training go into the model card. Raises `InputError` if the format cannot hold the model, or
    if its embeddings are not finite.
    """
    check_output(format, output)
    target, remote = FORMATS[format], files.is_remote(output)
    output = output if remote else output.resolve()
    try:
        target.check(model)
        check_finite(model)
        with model_folder.staging(output, "the export") as staged:
            target.write(model, staged, output)
            files.write_json(staged / SETTINGS, _settings(model, format))
            card = model_card.render(model, facts, target.USAGE, library=format)
            (staged / model_card.FILE).write_bytes(card.encode())
            if remote:
                files.copy_folder(staged, output, last=SETTINGS)
            elif output.is_mount() or output == Path.cwd():  # these have to stay
                for entry in sorted(staged.iterdir(), key=lambda entry: entry.name == SETTINGS):
                    shutil.move(entry, output)
            else:
                staged.rename(output)
    except Unrepresentable as reason:
        able = ", ".join(name for name in FORMATS if name != format and _can(name, model)) or "only lit_jax"
        raise InputError(f"{format} cannot hold this model: {reason}. These formats can: {able}.") from None
    except InputError:  # a full disk has its own message
        raise
    except OSError as error:
        raise InputError(f"{output} cannot be written: {error.strerror or error}.") from None
    log.info("Exported to %s. Its %s shows how to use it.", output, model_card.FILE)


def check_output(format: str, output: Path, formats: Collection[str] = FORMATS) -> None:
    """Raises `InputError` for an unknown format or an `output` that is taken, before any model is loaded."""
    if format not in formats:
        raise InputError(f"There is no format {format}. Choose one of: {', '.join(formats)}.")
    if output.is_file() or (output.is_dir() and any(output.iterdir())):
        raise InputError(f"{output} already exists, and an export overwrites nothing. Name a new or empty folder.")


def _can(format: str, model: Bundle) -> bool:
    try:
        FORMATS[format].check(model)
    except Unrepresentable:
        return False
    return True


def _settings(model: Bundle, format: str) -> dict[str, object]:
    """The content of export.json: all that a consumer needs beside the towers."""
    return {
        "format_version": FORMAT_VERSION,
        "format": format,
        "lit_jax_version": __version__,
        "jax_version": jax.__version__,
        "embedding_width": model.spec.text_head.outputs,
        "logit_scale": float(np.exp(model.weights["log_scale"])),
        "logit_bias": float(model.weights.get("logit_bias", 0)),
        "preprocessing": None if model.spec.image.kind == "external" else dataclasses.asdict(model.preprocessing),
        "framing": dataclasses.asdict(model.tokenizer.framing),
    }
