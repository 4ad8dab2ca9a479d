"""Changes to a tower's spec that are the same for the image side and the text side."""

import dataclasses
import logging
from typing import Any, TypeVar

from input_pipeline.errors import InputError
from lit_jax.config import TOKEN_HEADS, ImageConfig, TextConfig
from lit_jax.models import two_tower
from lit_jax.models.custom import CustomImageSpec, CustomTextSpec
from lit_jax.models.taps import Taps
from lit_jax.models.text import TextSpec
from lit_jax.models.vit import ViTSpec

log = logging.getLogger(__name__)

Record = TypeVar("Record")
Custom = TypeVar("Custom", CustomImageSpec, CustomTextSpec)


def overridden(record: Record, **changes: Any) -> Record:
    """Returns a dataclass with those changes that are not None. In a config, None keeps the tower's own value."""
    changes = {name: value for name, value in changes.items() if value is not None}
    return dataclasses.replace(record, **changes)  # type: ignore[type-var]


def with_traced_width(side: str, spec: Custom, *inputs: Any) -> Custom:
    """Returns the spec of a registered tower, with the width of the features that it gives for these inputs."""
    if two_tower.PARTS[side][spec.name].__module__.startswith("lit_jax."):
        raise InputError(f"{side}.family={spec.name} has no sizes of its own. Name such a model in {side}.init.")
    return dataclasses.replace(spec, width=two_tower.output_width(side, spec, *inputs))


def with_intermediate_features(side: str, spec: Any, section: ImageConfig | TextConfig, tokens: int) -> Any:
    """Returns the spec of a tower that also gives the intermediate features that a new head will read.

    Args:
        side: "image" or "text".
        spec: The tower's. Only a transformer has intermediate features.
        section: That side's settings.
        tokens: The most tokens that an input has.
    """
    if not isinstance(spec, ViTSpec | TextSpec):
        if section.feature_blocks:
            log.warning("%s.feature_blocks has no effect on a tower of the kind %s.", side, spec.kind)
        return spec

    blocks = _block_numbers(side, section.feature_blocks, spec.encoder.depth)
    if section.head in TOKEN_HEADS:
        if section.anchor_blocks > len(blocks):
            raise InputError(f"{side}.anchor_blocks={section.anchor_blocks} needs as many {side}.feature_blocks.")
        return dataclasses.replace(spec, taps=Taps(blocks, tokens, section.anchor_blocks))
    if section.feature_blocks:
        return dataclasses.replace(spec, taps=Taps(blocks))
    return dataclasses.replace(spec, taps=None)


def with_token_count(spec: Any, tokens: int) -> Any:
    """Returns a finished model's tower for inputs of another length. Its head stays, and pools any number of tokens."""
    if isinstance(spec, ViTSpec | TextSpec) and spec.taps and spec.taps.tokens:
        return dataclasses.replace(spec, taps=dataclasses.replace(spec.taps, tokens=tokens))
    return spec


def _block_numbers(side: str, feature_blocks: tuple[int, ...], depth: int) -> tuple[int, ...]:
    """Returns the distinct blocks in order, counted from the front. The last block is always among them."""
    deepest = max(feature_blocks, default=0)
    if deepest > depth:
        raise InputError(f"{side}.feature_blocks has {deepest}, but the {side} tower has {depth} blocks.")
    numbers = {depth}
    for block in feature_blocks:
        if block < 0:
            block = max(0, depth + 1 + block)
        numbers.add(block)
    return tuple(sorted(numbers))
