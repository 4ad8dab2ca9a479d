"""Our own format: one folder that loads offline.

model.json          the format version, the architecture, the preprocessing and the framing of captions
model.safetensors   float32 weights
tokenizer.json or sentencepiece.model
README.md           the model card

The settings and the weights each hold their own checksum, so that either file can be replaced in one step. Version 1
had none, and a file without one is taken as it is.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic
import safetensors.numpy

from input_pipeline.errors import InputError, StorageError
from input_pipeline.images.decoding import Preprocessing
from input_pipeline.io import checksums, files
from input_pipeline.text import vocabulary
from input_pipeline.text.tokenizer import Framing, Tokenizer
from lit_jax.formats import hub, model_card
from lit_jax.formats.bundle import Bundle, check_weights
from lit_jax.models import two_tower

FORMAT_VERSION = 2
SETTINGS = "model.json"
WEIGHTS = "model.safetensors"
CHECKSUM = "checksum"
_WEIGHTS_CHECKSUM = "lit_jax.crc32"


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
    """Writes a model folder. Whenever this is killed, the folder holds the old model or the new one, whole.

    Only while a model of other settings replaces the old one is there a moment when it holds none.
    """
    old = folder.with_name(f".{folder.name}.old")
    with staging(folder) as staged:
        write_settings(model, staged)
        weights = {name: np.asarray(weight, np.float32) for name, weight in model.weights.items()}
        save_weights(weights, staged / WEIGHTS, {_WEIGHTS_CHECKSUM: checksums.of_arrays(weights)})
        (staged / model_card.FILE).write_bytes(model_card.render(model, facts).encode())
        if (before := _meaning(folder)) and before == _meaning(staged):
            for file in sorted(staged.iterdir(), reverse=True):  # the card, which tells of the weights, comes last
                (files.copy_file if files.is_remote(folder) else os.replace)(file, folder / file.name)
        elif files.is_remote(folder):
            (folder / SETTINGS).unlink(missing_ok=True)
            files.copy_folder(staged, folder, last=SETTINGS)
        else:
            if folder.exists():
                files.remove_folder(old)
                folder.rename(old)
            staged.rename(folder)
        files.remove_folder(old)


def _meaning(folder: Path) -> Settings | None:
    """A folder's settings whatever their version, or None if it has none that can be read."""
    try:
        return dataclasses.replace(_read_settings(folder / SETTINGS), format_version=FORMAT_VERSION)
    except StorageError:
        raise
    except InputError:
        return None


@contextlib.contextmanager
def staging(folder: Path, what: str = "the model") -> Iterator[Path]:
    """An empty local folder in which to prepare `folder`. It lies beside a local one, so that it can be renamed.

    A full disk within the block is a `StorageError` that calls the folder `what`.
    """
    remote = files.is_remote(folder)
    staged = Path(tempfile.mkdtemp()) if remote else folder.with_name(f".{folder.name}.partial")
    with files.writing(what, staged, "TMPDIR") if remote else files.writing(what, folder):
        files.remove_folder(staged)  # what a killed process left
        staged.mkdir(parents=True)
        try:
            yield staged
        except files.StorageError as error:  # the user knows the folder, not the staged file
            raise (error.__cause__ if error.__cause__ and not remote else error) from None
        finally:
            files.remove_folder(staged)


def write_settings(model: Bundle, folder: Path) -> None:
    """Writes model.json and the vocabulary: all that gives the weights their meaning."""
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
    record = dataclasses.asdict(settings)
    files.write_json(folder / SETTINGS, record | {CHECKSUM: _checksum(record)})
    (folder / pieces.file_name).write_bytes(content)


def _checksum(record: dict[str, Any]) -> str:
    """A checksum of the values, so that other indentation or line ends do no harm."""
    return checksums.of_bytes(json.dumps(record, sort_keys=True).encode())


def save_weights(weights: two_tower.Weights, path: Path, metadata: dict[str, str] | None = None) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors makes its file private
    arrays = {name: np.asarray(weight, np.float32, order="C") for name, weight in weights.items()}
    safetensors.numpy.save_file(arrays, path, metadata)
    path.chmod(mode)


def read(folder: Path, weights: bool = True) -> Bundle:
    """Reads a model folder, without its weights if `weights` is False. A damaged file is an `InputError`."""
    settings = _read_settings(folder / SETTINGS)
    path = folder / settings.vocabulary
    if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() != settings.vocabulary_sha256:
        raise InputError(f"{path} is damaged, or is not the vocabulary that this model was trained with.")
    tokenizer, found = Tokenizer(vocabulary.read(path), settings.framing), {}
    if weights:
        expected = two_tower.shapes(settings.architecture)  # first, as it may need code that the user must import
        check_weights(folder, found := _read_weights(folder), expected)
    return Bundle(settings.architecture, found, settings.preprocessing, tokenizer)


def _read_settings(path: Path) -> Settings:
    record = files.read_versioned(path, FORMAT_VERSION)
    if CHECKSUM in record and record.pop(CHECKSUM) != _checksum(record):
        raise InputError(
            f"{path} is damaged: it does not match its checksum. Copy or export the model again. "
            f'If you edited the file on purpose, remove its "{CHECKSUM}".'
        )
    try:
        return pydantic.TypeAdapter(Settings).validate_python(record)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from None


def _read_weights(folder: Path) -> two_tower.Weights:
    weights, path = hub.read_weights(folder), folder / WEIGHTS
    if path.is_file():
        with safetensors.safe_open(path, "numpy") as file:
            recorded = (file.metadata() or {}).get(_WEIGHTS_CHECKSUM)
        if recorded is not None and recorded != checksums.of_arrays(weights):
            raise InputError(f"{path} is damaged: it does not match its checksum. Copy or export the model again.")
    return weights
