"""The model that a run starts from: pretrained or random towers, heads and the scale.

image_side.py, text_side.py and head_specs.py choose its parts. This file gives them their weights.
"""

import dataclasses
import logging
import math
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from input_pipeline.errors import InputError
from input_pipeline.images.decoding import Preprocessing
from input_pipeline.pairs import Pairs
from input_pipeline.text.tokenizer import Framing
from lit_jax import formats, sharding
from lit_jax.config import Config, LossConfig
from lit_jax.formats import Bundle, ImageTower, TextTower
from lit_jax.losses.registry import LOSSES
from lit_jax.models import positions, two_tower
from lit_jax.models.text import TextSpec
from lit_jax.models.two_tower import AnyTextSpec, ImageSpec, TwoTowerSpec, Weights
from lit_jax.models.vit import ViTSpec
from lit_jax.training import adaptation
from lit_jax.training.init import head_specs, image_side, text_side

log = logging.getLogger(__name__)


class Outline(NamedTuple):
    """A model without its weights and vocabulary."""

    spec: TwoTowerSpec
    preprocessing: Preprocessing
    framing: Framing


def outline(config: Config) -> Outline:
    """Returns what `assemble` would build, from settings alone. A learned vocabulary counts as text.vocab_size."""
    finished = formats.load_model(config.init, weights=False) if config.init else None
    image = image_side.choose(config, finished, weights=False)
    text = text_side.choose(config, None, finished, weights=False)
    return Outline(_spec(config, finished, image.spec, text.spec), image.preprocessing, text.tokenizer.framing)


def assemble(config: Config, pairs: Pairs | None, mesh: Mesh | None = None) -> Bundle:
    """Returns the model at step 0.

    Args:
        config: The run's settings.
        pairs: Those from whose captions a new vocabulary is learned.
        mesh: If it shards the weights, random ones are made in their shards.
    """
    finished = formats.load_model(config.init) if config.init else None
    image = image_tower(config, finished, mesh)
    text = text_tower(config, pairs, finished, mesh)
    spec = _spec(config, finished, image.spec, text.spec)

    weights = {"log_scale": np.float32(math.log(config.loss.initial_scale))}
    if spec.logit_bias:
        weights["logit_bias"] = np.float32(config.loss.initial_bias)
    weights |= _random("image_head", spec.image_head, config.seed, mesh)
    weights |= _random("text_head", spec.text_head, config.seed, mesh)
    if finished and config.adapt.strength:
        weights |= adaptation.published_weights(finished)
    elif finished:
        weights = {name: finished.weights.get(name, weight) for name, weight in weights.items()}
    return Bundle(spec, image.weights | text.weights | weights, image.preprocessing, text.tokenizer)


def check_logit_bias(config: Config) -> None:
    """Refuses to give `init` the default bias, which suits only a new model. At CLIP's scale, all pairs would match."""
    if not (config.init and LOSSES[config.loss.name].bias) or config.loss.initial_bias != LossConfig().initial_bias:
        return
    if not formats.load_model(config.init, weights=False).spec.logit_bias:
        raise InputError(
            f"{config.init} was not trained with the sigmoid loss, so it has no logit bias. Set "
            "--config.loss.name=softmax, or give a bias that suits its scale with --config.loss.initial_bias."
        )


def image_tower(config: Config, finished: Bundle | None, mesh: Mesh | None = None) -> ImageTower:
    """Returns the image tower alone. `finished` is the model that `config.init` names."""
    tower = image_side.choose(config, finished)
    return dataclasses.replace(tower, weights=_weights("image", tower, config.locking[0], config.seed, mesh))


def text_tower(config: Config, pairs: Pairs | None, finished: Bundle | None, mesh: Mesh | None = None) -> TextTower:
    """Returns the text tower alone. The arguments are those of `assemble` and `image_tower`."""
    tower = text_side.choose(config, pairs, finished)
    return dataclasses.replace(tower, weights=_weights("text", tower, config.locking[1], config.seed, mesh))


def _spec(config: Config, finished: Bundle | None, image: ImageSpec, text: AnyTextSpec) -> TwoTowerSpec:
    image_head, text_head = head_specs.choose(config, finished, image, text)
    return TwoTowerSpec(image, text, image_head, text_head, logit_bias=LOSSES[config.loss.name].bias)


def _weights(side: str, tower: ImageTower | TextTower, letter: str, seed: int, mesh: Mesh | None) -> Weights:
    """Returns random weights for u. For L and U they are the pretrained ones, with positions for the run's sizes."""
    spec = tower.spec
    if letter == "u":
        return _random(side, spec, seed, mesh)
    if not tower.weights:  # a registered tower is pretrained if its constructor loads weights
        return _random(side, spec, 0, mesh)

    weights = {name: tower.weights[name] for name in two_tower.part_shapes(side, spec)}  # without an unused pool
    table = weights.get(f"{side}.positions")
    if table is None:
        return weights
    if isinstance(spec, ViTSpec):
        weights["image.positions"] = positions.resize_grid(table, spec)
    elif isinstance(spec, TextSpec) and len(table) < spec.positions:
        log.warning("The text tower must relearn its %d positions, interpolated to %d.", len(table), spec.positions)
        weights["text.positions"] = positions.interpolate(table, spec.positions)
    return weights


def _random(part: str, spec: two_tower.Part, seed: int, mesh: Mesh | None) -> Weights:
    """Returns new weights. Under FSDP they are made in their shards, and no device or host ever holds them whole."""
    if mesh is None or mesh.shape["fsdp"] == 1:
        return jax.device_get(two_tower.random_weights(part, spec, seed))
    shardings = sharding.in_shards(two_tower.part_shapes(part, spec), mesh)
    return jax.jit(lambda: two_tower.random_weights(part, spec, seed), out_shardings=shardings)()
