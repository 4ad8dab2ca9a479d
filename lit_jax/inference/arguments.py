"""What a user passes to a `Model`, as checked lists. No message prints an argument's contents."""

import os
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from PIL import Image

from input_pipeline.errors import InputError
from input_pipeline.text.tokenizer import MAX_CHARACTERS

_SINGLE = (str, bytes, bytearray, memoryview, os.PathLike, Image.Image)


def listed(items: Any) -> list[Any]:
    """Makes a list of one image or text, of any iterable of them, or of an array of pixels or features."""
    if isinstance(items, _SINGLE) or hasattr(items, "read"):
        return [items]
    if hasattr(items, "__array__"):
        items = np.asarray(items)
        if items.ndim == 0:
            return [items.item()]
        if not _is_batch(items):
            return [items]
    if isinstance(items, Iterable):
        return list(items)
    return [items]


def _is_batch(array: np.ndarray) -> bool:
    """Tells whether an array holds several texts, paths, images or embeddings, and not the pixels of one image."""
    holds_objects = array.dtype.kind in "OSU"
    holds_images = array.ndim == 4
    holds_embeddings = array.ndim == 2 and _is_float(array)
    return holds_objects or holds_images or holds_embeddings


def texts(items: str | Iterable[str], what: str = "Texts") -> list[str]:
    """Makes a list of strings within the caption limit. `what` names them in an error."""
    found = listed(items)
    for place, text in enumerate(found):
        if not isinstance(text, str):
            raise InputError(f"{what} must be strings, but item {place} is of type {type(text).__name__}.")
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"{what} have a limit of {MAX_CHARACTERS:,} characters. Item {place} has {len(text):,}.")
    return found


def external_features(items: Any, width: int) -> Float[np.ndarray, "n width"]:
    """Checks image embeddings that were computed elsewhere, and returns them in float32."""
    rows = listed(items)
    if all(isinstance(row, list | tuple) or hasattr(row, "__array__") for row in rows):
        arrays = [np.asarray(row) for row in rows]
        if all(_is_float(row) and row.shape == (width,) for row in arrays):
            with np.errstate(over="ignore"):
                features = np.array(arrays, np.float32).reshape(-1, width)
            if np.isfinite(features).all():
                return features
    raise InputError(
        "This model was trained on image embeddings computed elsewhere, and has no image tower. "
        f"Embed the images in the same way, and give finite floats [n, {width}]."
    )


def _is_float(array: np.ndarray) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)  # NumPy does not count bfloat16
