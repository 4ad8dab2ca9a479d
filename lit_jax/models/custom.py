"""The specs of towers that are not ours: the user's own modules, and none at all."""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Int

from input_pipeline.errors import InputError
from input_pipeline.text.packing import PackedText
from lit_jax.models.layers import Compute


@dataclasses.dataclass(frozen=True)
class CustomImageSpec:
    """What a module given to `register_image_tower` is built from."""

    name: str
    size: int  # of an image's side, in pixels
    options: dict[str, Any] = dataclasses.field(hash=False)  # the config's image.options
    width: int = 0  # of its features. It is found by tracing the module, which therefore cannot read it.
    kind: Literal["custom"] = "custom"


@dataclasses.dataclass(frozen=True)
class CustomTextSpec:
    """What a module given to `register_text_tower` is built from."""

    name: str
    vocab_size: int
    max_tokens: int
    options: dict[str, Any] = dataclasses.field(hash=False)  # the config's text.options
    width: int = 0  # as for images
    kind: Literal["custom"] = "custom"

    def unpack(self, text: PackedText) -> tuple[Int[Array, "n max_tokens"], Bool[Array, "n max_tokens"]]:
        """Returns packed captions one to a row: their ids, padded with 0, and a mask that is True for real tokens."""
        position = jnp.arange(self.max_tokens)
        mask = position < text.length[:, None]
        ids = jnp.ravel(text.ids).take(text.start[:, None] + position, mode="clip")
        return jnp.where(mask, ids, 0), mask


@dataclasses.dataclass(frozen=True)
class ExternalSpec:
    """In place of an image tower: the user precomputed the images' features elsewhere. It has no weights."""

    width: int
    kind: Literal["external"] = "external"


class External(nnx.Module):
    def __init__(self, spec: ExternalSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec

    def __call__(self, pixels: Array, compute: Compute) -> Array:
        raise InputError(
            "This model was trained on image embeddings computed elsewhere, and has no image tower. "
            'Embed images in the same way, and pass the result to model.project("image", features).'
        )
