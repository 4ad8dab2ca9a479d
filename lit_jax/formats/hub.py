"""A folder, gs:// or a Hugging Face id -> files on disk. Only data is fetched: no pickles and no code."""

import hashlib
import re
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
import safetensors.numpy

from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax.models.two_tower import Weights

_TOKENIZER = ["tokenizer.json", "vocab.txt", "vocab.json", "merges.txt", "*piece*.model"]
_TOKENIZER += ["added_tokens.json", "special_tokens_map.json"]
_SETTINGS = ["*config.json", "model.json", "modules.json", "config_sentence_transformers.json", *_TOKENIZER]
_WEIGHTS = ["model.safetensors", "model-*.safetensors", "model.npz"]


def locate(name: str, weights: bool = True) -> Path:
    """The local folder of the model `name`, fetched if need be. A run's workdir stands for its model."""
    path, wanted = files.path(name), _SETTINGS + _WEIGHTS * weights
    wanted += [f"[0-9]*_*/{pattern}" for pattern in wanted]  # Sentence Transformers' modules, such as 2_Dense
    if path.name in ("model.safetensors", "model.npz", "model.json", "config.json") and path.is_file():
        path = path.parent
    if path.is_dir():
        if not (path / "model.json").is_file() and (path / "model/model.json").is_file():
            path /= "model"
        return _copy(path, wanted) if files.is_remote(path) else path
    if path.exists():
        raise InputError(f"{name} is not a model. Name a folder that holds a model.safetensors, an .npz or a hub id.")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"{name} does not exist.")
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))
    except Exception as error:  # the hub's client has no common base for its errors and its transport's
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"{name} is not a folder, and could not be fetched from huggingface.co: {reason}") from None


def _copy(folder: Path, wanted: list[str]) -> Path:
    """A bucket's folder in the cache, fetched once for each version."""
    listing = {name: stamp for name, stamp in files.listing(folder).items() if name.count("/") < 2}
    copy = files.cache_folder("models") / hashlib.sha256(f"{folder} {listing}".encode()).hexdigest()[:24]
    copy.mkdir(exist_ok=True)
    for name, stamp in listing.items():
        if any(fnmatch(name, pattern) for pattern in wanted) and not (copy / name).exists():
            (copy / name).parent.mkdir(exist_ok=True)
            files.copy_file(folder / name, copy / name, stamp)
    return copy


def read_weights(folder: Path) -> Weights:
    """The folder's safetensors, in float32."""
    shards = list(folder.glob("model.safetensors")) or sorted(folder.glob("model-*.safetensors"))
    if not shards:
        raise InputError(
            f"{folder} has no model.safetensors. Pickled weights (.bin, .pt) are never opened: "
            "load them in Transformers and call save_pretrained."
        )
    try:
        return {
            name: array.astype(np.float32, copy=False)
            for file in shards
            for name, array in safetensors.numpy.load_file(file).items()
        }
    except (safetensors.SafetensorError, OSError, TypeError, AttributeError) as error:
        raise InputError(f"The weights in {folder} are damaged: {error}.") from None
