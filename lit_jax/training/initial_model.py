"""The model that a run starts from: pretrained or random towers, heads and the scale."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from input_pipeline.dataset import Pairs
from input_pipeline.embeddings import external
from input_pipeline.errors import InputError
from input_pipeline.images import Preprocessing
from input_pipeline.sampler import Purpose, generator
from input_pipeline.text import learn_vocabulary
from input_pipeline.text.tokenizer import Framing, Tokenizer
from input_pipeline.text.vocabulary import Placeholder, Vocabulary
from lit_jax import formats
from lit_jax.config import Config, ImageConfig
from lit_jax.formats import Bundle, ImageTower, TextTower
from lit_jax.models import positions, sizes, two_tower
from lit_jax.models.mixer import MixerSpec
from lit_jax.models.text import TextSpec
from lit_jax.models.two_tower import ExternalSpec, HeadSpec, ImageSpec, TwoTowerSpec, Weights
from lit_jax.models.vit import ViTSpec

log = logging.getLogger(__name__)

Record = TypeVar("Record")
Random = Callable[[str, two_tower.Part, int], Weights]  # (part, spec, seed) -> new weights


class Outline(NamedTuple):
    spec: TwoTowerSpec
    preprocessing: Preprocessing
    framing: Framing


def outline(config: Config) -> Outline:
    """What `assemble` would build, from settings alone. A learned vocabulary counts as text.vocab_size."""
    finished = formats.load_model(config.init, weights=False) if config.init else None
    image = _choose_image(config, finished, functools.partial(formats.load_image_tower, weights=False))
    text = _choose_text(config, finished, functools.partial(formats.load_text_tower, weights=False), None)
    return Outline(_spec(config, finished, image.spec, text.spec), image.preprocessing, text.tokenizer.framing)


def assemble(config: Config, pairs: Pairs, random: Random | None = None) -> Bundle:
    """The model at step 0. A new vocabulary is learned from the captions of `pairs`; `random` makes new weights."""
    random = random or _random
    finished = formats.load_model(config.init) if config.init else None
    image, text = image_tower(config, finished, random), _text_tower(config, finished, pairs, random)
    spec = _spec(config, finished, image.spec, text.spec)

    weights = {"log_scale": np.float32(math.log(config.loss.initial_scale))}
    if spec.logit_bias:
        weights["logit_bias"] = np.float32(config.loss.initial_bias)
    for part in ("image_head", "text_head"):
        weights |= random(part, getattr(spec, part), config.seed)
    if finished:
        weights = {name: finished.weights.get(name, weight) for name, weight in weights.items()}
        if spec.logit_bias and not finished.spec.logit_bias:
            log.warning("%s was not trained with the sigmoid loss. --config.loss.name=softmax suits it.", config.init)
    return Bundle(spec, image.weights | text.weights | weights, image.preprocessing, text.tokenizer)


def image_tower(config: Config, finished: Bundle | None, random: Random | None = None) -> ImageTower:
    tower = _choose_image(config, finished, formats.load_image_tower)
    if config.locking[0] == "u":
        return _with(tower, weights=(random or _random)("image", tower.spec, config.seed))
    weights = {name: tower.weights[name] for name in two_tower.part_shapes("image", tower.spec)}  # no idle pool
    if isinstance(tower.spec, ViTSpec):
        weights["image.positions"] = positions.resize_grid(weights["image.positions"], tower.spec)
    return _with(tower, weights=weights)


def _text_tower(config: Config, finished: Bundle | None, pairs: Pairs, random: Random) -> TextTower:
    tower = _choose_text(config, finished, formats.load_text_tower, pairs)
    if config.locking[1] == "u":
        return _with(tower, weights=random("text", tower.spec, config.seed))
    table = tower.weights.get("text.positions", ())
    if len(table) < tower.spec.positions:
        log.warning(
            "Stretching the text tower's %d positions to %d, which it must relearn.", len(table), tower.spec.positions
        )
        return _with(tower, weights=tower.weights | {"text.positions": positions.stretch(table, tower.spec.positions)})
    return tower


def _choose_image(config: Config, finished: Bundle | None, load: Callable[[str], ImageTower]) -> ImageTower:
    """The run's spec and preprocessing, with the weights as they were loaded."""
    image, random = config.image, config.locking[0] == "u"
    if width := external.width_of(config.data.train):
        if finished and finished.spec.image.width != width:
            raise InputError(
                f"The embeddings in {config.data.train} are {width} wide, "
                f"but {config.init} takes {finished.spec.image.width}."
            )
        return ImageTower(ExternalSpec(width), {}, Preprocessing(1))
    if finished:
        tower = finished.image
    elif random and image.variant:
        preprocessing = Preprocessing(224, interpolation="bicubic" if image.family == "clip" else "bilinear")
        tower = ImageTower(sizes.image_tower(image.family, image.variant, 224), {}, preprocessing)
    else:
        tower = load(str(image.init))
    preprocessing = _with(tower.preprocessing, size=image.size, resize=image.resize)
    return ImageTower(_adapt_image(tower.spec, image, preprocessing.size, random), tower.weights, preprocessing)


def _adapt_image(spec: ImageSpec, image: ImageConfig, size: int, random: bool) -> ImageSpec:
    depth = image.depth if random else None
    if image.pooling == "first" and not getattr(spec, "class_token", False):
        raise InputError("image.pooling=first needs a class token, which this image tower does not have.")
    if not isinstance(spec, ViTSpec | MixerSpec):
        if depth is not None:
            raise InputError("image.depth counts the blocks of a ViT or Mixer, and this image tower is neither.")
        return spec
    if size < spec.patch:
        raise InputError(f"image.size={size} is smaller than the tower's patches of {spec.patch} pixels.")
    if isinstance(spec, ViTSpec):
        return _with(spec, size=size, pooling=image.pooling, encoder=_with(spec.encoder, depth=depth))
    if size // spec.patch != spec.grid and not random:
        raise InputError(f"image.size={size}, but a Mixer's weights fit only its own {spec.size} pixels.")
    return _with(spec, size=size, depth=depth)


def _choose_text(
    config: Config, finished: Bundle | None, load: Callable[[str], TextTower], pairs: Pairs | None
) -> TextTower:
    """The run's spec and tokenizer, with the weights as they were loaded."""
    text, random = config.text, config.locking[1] == "u"
    if finished:
        tower = finished.text
    elif random and text.variant:
        pieces = _vocabulary(config, pairs)
        length = text.max_tokens or 64
        fill = _fill(pieces) if text.family == "plain" else None
        spec = sizes.text_tower(text.family, text.variant, pieces.size, length)
        tower = TextTower(spec, {}, Tokenizer(pieces, Framing(length, pieces.start, pieces.end, fill)))
    else:
        tower = load(str(text.init))
        if random and text.tokenizer:
            pieces, old = _vocabulary(config, pairs), tower.tokenizer.framing
            framing = Framing(old.max_tokens, pieces.start, pieces.end, None if old.fill is None else _fill(pieces))
            tower = TextTower(_with(tower.spec, vocab_size=pieces.size), {}, Tokenizer(pieces, framing))

    framing = _with(tower.tokenizer.framing, max_tokens=text.max_tokens, end=None if text.end_token else ())
    tokenizer, spec = Tokenizer(tower.tokenizer.vocabulary, framing), _with(tower.spec, pooling=text.pooling)
    if random:
        spec = _with(spec, encoder=_with(spec.encoder, depth=text.depth))
    if spec.positions and (random or framing.max_tokens > spec.positions):
        spec = _with(spec, positions=framing.max_tokens)
    if (spec.causal and spec.pooling == "first") or (not spec.encoder.depth and spec.pooling != "mean"):
        raise InputError(f"This text tower's {spec.pooling} token sees no other. Set --config.text.pooling=mean.")
    if tokenizer.vocabulary.size > spec.vocab_size:
        raise InputError(f"The tokenizer has {tokenizer.vocabulary.size} ids, but its tower only {spec.vocab_size}.")
    return TextTower(spec, tower.weights, tokenizer)


def _fill(pieces: Vocabulary) -> int:
    """LiT's plain transformer has no padding mask. It reads the end token in every remaining slot."""
    return (0, *pieces.end)[-1]


def _vocabulary(config: Config, pairs: Pairs | None) -> Vocabulary:
    """Without `pairs`, one that would be learned is only outlined."""
    name = config.text.tokenizer or config.text.init or "wordpiece"
    if name not in learn_vocabulary.LEARNERS:
        return formats.load_vocabulary(name)
    if pairs is None:
        smallest = learn_vocabulary.LEARNERS[name](["a"], 16)
        return Placeholder(config.text.vocab_size, smallest.start, smallest.end)
    count = min(len(pairs), learn_vocabulary.MAX_CAPTIONS)
    sample = np.sort(generator(0, Purpose.SAMPLE).choice(len(pairs), count, replace=False))
    return learn_vocabulary.LEARNERS[name](pairs.captions.take(sample).to_pylist(), config.text.vocab_size)


def _spec(config: Config, finished: Bundle | None, image: ImageSpec, text: TextSpec) -> TwoTowerSpec:
    heads = (finished.spec.image_head, finished.spec.text_head) if finished else _heads(config, image.width, text.width)
    return TwoTowerSpec(image, text, *heads, logit_bias=config.loss.name == "sigmoid")


def _heads(config: Config, image_width: int, text_width: int) -> tuple[HeadSpec, HeadSpec]:
    sides = {"image": (config.image.head, image_width), "text": (config.text.head, text_width)}
    bare = {side: width for side, (kind, width) in sides.items() if kind == "none"}
    shared = config.embed_dim or next(iter(bare.values()), image_width)
    for side, width in bare.items():
        if width != shared:
            raise InputError(
                f"The {side} tower is {width} wide, but the shared space is {shared}. "
                f"Give it a head with --config.{side}.head=linear."
            )
    image, text = (HeadSpec(kind, width, shared, config.head_bias) for kind, width in sides.values())
    return image, text


def _random(part: str, spec: two_tower.Part, seed: int) -> Weights:
    return jax.device_get(two_tower.random_weights(part, spec, seed))


def _with(record: Record, **changes: Any) -> Record:
    """`record` with those changes that are not None."""
    changes = {name: value for name, value in changes.items() if value is not None}
    return dataclasses.replace(record, **changes)  # type: ignore[type-var]
