"""Our own format: one folder that loads offline.

model.json          the format version, the architecture, the preprocessing and the framing of captions
model.safetensors   float32 weights
tokenizer.json or sentencepiece.model
README.md           the model card
"""

import contextlib
import dataclasses
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import pydantic
import safetensors.numpy

from input_pipeline.errors import InputError
from input_pipeline.images import Preprocessing
from input_pipeline.io import files
from input_pipeline.text import vocabulary
from input_pipeline.text.tokenizer import Framing, Tokenizer
from lit_jax.formats import hub, model_card
from lit_jax.formats.bundle import Bundle, check_weights
from lit_jax.models import two_tower

FORMAT_VERSION = 1
SETTINGS = "model.json"
WEIGHTS = "model.safetensors"


@pydantic.with_config(extra="forbid")
@dataclasses.dataclass(frozen=True)
class Settings:
    format_version: int
    architecture: two_tower.TwoTowerSpec
    preprocessing: Preprocessing
    framing: Framing
    vocabulary: Literal["tokenizer.json", "sentencepiece.model"]
    vocabulary_sha256: str  # another vocabulary of the same size would load, and give nonsense


def is_one(folder: Path) -> bool:
    return (folder / SETTINGS).is_file()


def write(model: Bundle, folder: Path, facts: model_card.Facts | None = None) -> None:
    """Whenever this is killed, the folder holds the old model or the new one, whole.

    Only while a model of other settings replaces the old one is there a moment when it holds none.
    """
    with staging(folder) as staged:
        write_settings(model, staged)
        save_weights(model.weights, staged / WEIGHTS)
        (staged / model_card.FILE).write_bytes(model_card.render(model, facts).encode())
        if is_one(folder) and (folder / SETTINGS).read_bytes() == (staged / SETTINGS).read_bytes():
            for file in sorted(staged.iterdir(), reverse=True):  # the card, which tells of the weights, comes last
                (files.copy_file if files.is_remote(folder) else os.replace)(file, folder / file.name)
        elif files.is_remote(folder):
            (folder / SETTINGS).unlink(missing_ok=True)
            files.copy_folder(staged, folder, last=SETTINGS)
        else:
            old = folder.with_name(f".{folder.name}.old")
            if folder.exists():
                files.remove_folder(old)
                folder.rename(old)
            staged.rename(folder)
            files.remove_folder(old)


@contextlib.contextmanager
def staging(folder: Path, what: str = "the model") -> Iterator[Path]:
    """An empty local folder in which to prepare `folder`. It lies beside a local one, so that it can be renamed.

    A full disk within the block is a `WriteError` that calls the folder `what`.
    """
    remote = files.is_remote(folder)
    staged = Path(tempfile.mkdtemp()) if remote else folder.with_name(f".{folder.name}.partial")
    with files.writing(what, staged, "TMPDIR") if remote else files.writing(what, folder):
        files.remove_folder(staged)  # what a killed process left
        staged.mkdir(parents=True)
        try:
            yield staged
        except files.WriteError as error:  # the user knows the folder, not the staged file
            raise (error.__cause__ if error.__cause__ and not remote else error) from None
        finally:
            files.remove_folder(staged)


def write_settings(model: Bundle, folder: Path) -> None:
    """All that gives the weights their meaning."""
    pieces = model.tokenizer.vocabulary
    content = pieces.to_bytes()
    settings = Settings(
        FORMAT_VERSION,
        model.spec,
        model.preprocessing,
        model.tokenizer.framing,
        pieces.file_name,  # type: ignore[arg-type]
        hashlib.sha256(content).hexdigest(),
    )
    files.write_json(folder / SETTINGS, dataclasses.asdict(settings))
    (folder / pieces.file_name).write_bytes(content)


def save_weights(weights: two_tower.Weights, path: Path, metadata: dict[str, str] | None = None) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors makes its file private
    arrays = {name: np.asarray(weight, np.float32, order="C") for name, weight in weights.items()}
    safetensors.numpy.save_file(arrays, path, metadata)
    path.chmod(mode)


def read(folder: Path, weights: bool = True) -> Bundle:
    try:
        settings = pydantic.TypeAdapter(Settings).validate_python(
            files.read_versioned(folder / SETTINGS, FORMAT_VERSION)
        )
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{folder / SETTINGS}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from None
    path = folder / settings.vocabulary
    pieces = vocabulary.read(path)
    if hashlib.sha256(path.read_bytes()).hexdigest() != settings.vocabulary_sha256:
        raise InputError(f"{path} is not the vocabulary that this model was trained with.")
    found = hub.read_weights(folder) if weights else {}
    if weights:
        check_weights(folder, found, two_tower.shapes(settings.architecture))
    return Bundle(settings.architecture, found, settings.preprocessing, Tokenizer(pieces, settings.framing))
