"""Which weights train. Locked ones get no gradient, no decay and no optimizer state."""

import re

from input_pipeline.errors import InputError
from lit_jax.config import Config
from lit_jax.models import two_tower
from lit_jax.models.resnet import STATISTICS
from lit_jax.models.two_tower import ImageSpec, TwoTowerSpec, Weights

_BLOCK = re.compile(r"image\.(encoder\.blocks|blocks|stages\.\d+)\.\d+\.")
_AFTER_THE_BLOCKS = ("image.encoder.output_norm.", "image.output_norm.", "image.pool.")


def split(config: Config, spec: TwoTowerSpec, weights: Weights) -> tuple[Weights, Weights]:
    """(trained, locked). Heads and the scale always train, and BatchNorm's statistics never do."""
    towers = tuple(f"{side}." for side, letter in zip(("image", "text"), config.locking, strict=True) if letter == "L")
    spared: tuple[str, ...] = ()
    if count := config.image.trained_blocks:
        blocks = _blocks(spec.image)
        if count > len(blocks):
            raise InputError(f"image.trained_blocks={count}, but the image tower has {len(blocks)}.")
        towers += ("image.",)
        spared = (*blocks[-count:], *_AFTER_THE_BLOCKS)
    locked = {
        name: x
        for name, x in weights.items()
        if name.endswith(STATISTICS) or (name.startswith(towers) and not name.startswith(spared))
    }
    return {name: x for name, x in weights.items() if name not in locked}, locked


def _blocks(spec: ImageSpec) -> list[str]:
    """How the names in each block, or each unit of a ResNet, start. In order of depth."""
    stems = {match[0] for name in two_tower.part_shapes("image", spec) if (match := _BLOCK.match(name))}
    return sorted(stems, key=lambda stem: [int(number) for number in re.findall(r"\d+", stem)])
