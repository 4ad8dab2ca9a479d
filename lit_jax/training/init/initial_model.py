"""The model that a run starts from: pretrained or random towers, heads and the scale."""

import dataclasses
import logging
import math
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from input_pipeline.embeddings import external
from input_pipeline.errors import InputError
from input_pipeline.images.decoding import Preprocessing
from input_pipeline.pairs import Pairs
from input_pipeline.sampler import Purpose, generator
from input_pipeline.text import learn_vocabulary
from input_pipeline.text.packing import PackedText
from input_pipeline.text.tokenizer import Framing, Tokenizer
from input_pipeline.text.vocabulary import Placeholder, Vocabulary
from lit_jax import formats, sharding
from lit_jax.config import Config, ImageConfig, TextConfig
from lit_jax.config.checks import TOKEN_HEADS
from lit_jax.formats import Bundle, ImageTower, TextTower
from lit_jax.losses.registry import LOSSES
from lit_jax.models import positions, sizes, two_tower
from lit_jax.models.custom import CustomImageSpec, CustomTextSpec
from lit_jax.models.layers import Compute, Dropout
from lit_jax.models.mixer import MixerSpec
from lit_jax.models.taps import Taps
from lit_jax.models.text import TextSpec
from lit_jax.models.two_tower import AnyTextSpec, ExternalSpec, HeadSpec, ImageSpec, TwoTowerSpec, Weights
from lit_jax.models.vit import ViTSpec

log = logging.getLogger(__name__)

Record = TypeVar("Record")


class Outline(NamedTuple):
    spec: TwoTowerSpec
    preprocessing: Preprocessing
    framing: Framing


def outline(config: Config) -> Outline:
    """What `assemble` would build, from settings alone. A learned vocabulary counts as text.vocab_size."""
    finished = formats.load_model(config.init, weights=False) if config.init else None
    image = _choose_image(config.image, config.locking[0], config.data.train, finished, weights=False)
    text = _choose_text(config.text, config.locking[1], None, finished, weights=False)
    return Outline(_spec(config, finished, image.spec, text.spec), image.preprocessing, text.tokenizer.framing)


def assemble(config: Config, pairs: Pairs | None, mesh: Mesh | None = None) -> Bundle:
    """The model at step 0. A new vocabulary is learned from the captions of `pairs`. See `_random` for `mesh`."""
    finished = formats.load_model(config.init) if config.init else None
    image = image_tower(config, finished, mesh)
    text = text_tower(config, pairs, finished, mesh)
    spec = _spec(config, finished, image.spec, text.spec)

    weights = {"log_scale": np.float32(math.log(config.loss.initial_scale))}
    if spec.logit_bias:
        weights["logit_bias"] = np.float32(config.loss.initial_bias)
    for part in ("image_head", "text_head"):
        weights |= _random(part, getattr(spec, part), config.seed, mesh)
    if finished:
        weights = {name: finished.weights.get(name, weight) for name, weight in weights.items()}
        if spec.logit_bias and not finished.spec.logit_bias:
            log.warning("%s was not trained with the sigmoid loss. --config.loss.name=softmax suits it.", config.init)
    weights = image.weights | text.weights | weights
    return Bundle(spec, weights, image.preprocessing, text.tokenizer)


def image_tower(config: Config, finished: Bundle | None, mesh: Mesh | None = None) -> ImageTower:
    """The image tower alone. `finished` is the model that `config.init` names."""
    tower = _choose_image(config.image, config.locking[0], config.data.train, finished)
    return _with(tower, weights=_weights("image", tower, config.locking[0], config.seed, mesh))


def text_tower(config: Config, pairs: Pairs | None, finished: Bundle | None, mesh: Mesh | None = None) -> TextTower:
    tower = _choose_text(config.text, config.locking[1], pairs, finished)
    return _with(tower, weights=_weights("text", tower, config.locking[1], config.seed, mesh))


def _weights(side: str, tower: ImageTower | TextTower, letter: str, seed: int, mesh: Mesh | None) -> Weights:
    """Random weights for u. For L and U the pretrained ones, with their positions fitted to the run's sizes."""
    spec = tower.spec
    if letter == "u" or not tower.weights:  # a user's tower is pretrained if its constructor loads weights
        return _random(side, spec, seed if letter == "u" else 0, mesh)
    weights = {name: tower.weights[name] for name in two_tower.part_shapes(side, spec)}  # without an unused pool
    table = weights.get(f"{side}.positions")
    if table is not None and isinstance(spec, ViTSpec):
        weights["image.positions"] = positions.resize_grid(table, spec)
    if table is not None and isinstance(spec, TextSpec) and len(table) < spec.positions:
        log.warning(
            "Stretching the text tower's %d positions to %d, which it must relearn.", len(table), spec.positions
        )
        weights["text.positions"] = positions.interpolate(table, spec.positions)
    return weights


def _choose_image(
    image: ImageConfig, letter: str, source: str | None, finished: Bundle | None, weights: bool = True
) -> ImageTower:
    """The run's spec and preprocessing, with any pretrained weights as they were loaded."""
    if width := external.width_of(source):
        if finished and finished.spec.image.width != width:
            raise InputError(
                f"The embeddings in {source} are {width} wide, but init takes {finished.spec.image.width}."
            )
        return ImageTower(ExternalSpec(width), {}, Preprocessing(1))
    if finished:
        tower = finished.image
    elif image.is_custom:
        size = image.size or 224
        pixels = jax.ShapeDtypeStruct((1, size, size, 3), np.uint8)
        spec = _measured("image", CustomImageSpec(image.family, size, image.options), pixels, Compute())
        tower = ImageTower(spec, {}, Preprocessing(size))
    elif letter == "u" and image.variant:
        preprocessing = Preprocessing(224, interpolation="bicubic" if image.family == "clip" else "bilinear")
        tower = ImageTower(sizes.image_tower(image.family, image.variant, 224), {}, preprocessing)
    else:
        tower = formats.load_image_tower(str(image.init), weights)
    preprocessing = _with(tower.preprocessing, size=image.size, resize=image.resize)
    adapted = _adapt_image(tower.spec, image, preprocessing.size, letter == "u")
    return ImageTower(_tapped("image", adapted, image, finished), tower.weights, preprocessing)


def _adapt_image(spec: ImageSpec, image: ImageConfig, size: int, random: bool) -> ImageSpec:
    if isinstance(spec, CustomImageSpec):
        if size != spec.size:
            raise InputError(f"image.size={size}, but the image tower {spec.name!r} was made for {spec.size} pixels.")
        return spec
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
    text: TextConfig, letter: str, pairs: Pairs | None, finished: Bundle | None, weights: bool = True
) -> TextTower:
    """The run's spec and tokenizer, with any pretrained weights as they were loaded."""
    random = letter == "u"
    if finished:
        tower = finished.text
    elif text.is_custom or (random and text.variant):
        vocabulary, length = _vocabulary(text, pairs), text.max_tokens or 64
        framing = Framing(
            length, vocabulary.start, vocabulary.end, _fill(vocabulary) if text.family == "plain" else None
        )
        if text.is_custom:
            tokens, numbers = jax.ShapeDtypeStruct((1, length), np.int32), jax.ShapeDtypeStruct((1,), np.int32)
            custom = CustomTextSpec(text.family, vocabulary.size, length, text.options)
            spec = _measured("text", custom, PackedText(*[tokens] * 2, *[numbers] * 2), Compute(), Dropout())  # type: ignore[arg-type]
        else:
            spec = sizes.text_tower(text.family, str(text.variant), vocabulary.size, length)
        tower = TextTower(spec, {}, Tokenizer(vocabulary, framing))
    else:
        tower = formats.load_text_tower(str(text.init), weights)
        if random and text.tokenizer:
            vocabulary, old = _vocabulary(text, pairs), tower.tokenizer.framing
            fill = None if old.fill is None else _fill(vocabulary)
            tokenizer = Tokenizer(vocabulary, Framing(old.max_tokens, vocabulary.start, vocabulary.end, fill))
            tower = TextTower(_with(tower.spec, vocab_size=vocabulary.size), {}, tokenizer)

    own = tower.tokenizer.framing
    framing = _with(own, max_tokens=text.max_tokens, end=None if text.end_token else ())
    if own.fill is not None and own.max_tokens != framing.max_tokens and not random:
        log.warning(
            "This text tower has no padding mask and was trained on %d tokens, so text.max_tokens=%d changes all its "
            "embeddings. --config.text.max_tokens=None keeps them.",
            own.max_tokens,
            framing.max_tokens,
        )
    tokenizer = Tokenizer(tower.tokenizer.vocabulary, framing)
    if tokenizer.vocabulary.size > tower.spec.vocab_size:
        raise InputError(
            f"The tokenizer has {tokenizer.vocabulary.size} ids, but its tower only {tower.spec.vocab_size}."
        )
    adapted = _adapt_text(tower.spec, text, framing.max_tokens, random)
    tower = TextTower(_tapped("text", adapted, text, finished, framing.max_tokens), tower.weights, tokenizer)
    return tower if text.prefix is None else tower.with_prefix(text.prefix)


def _adapt_text(spec: AnyTextSpec, text: TextConfig, max_tokens: int, random: bool) -> AnyTextSpec:
    if isinstance(spec, CustomTextSpec):
        if max_tokens > spec.max_tokens:
            raise InputError(f"text.max_tokens={max_tokens}, but the text tower {spec.name!r} takes {spec.max_tokens}.")
        return spec
    spec = _with(spec, pooling=text.pooling, encoder=_with(spec.encoder, depth=text.depth if random else None))
    if spec.positions and (random or max_tokens > spec.positions):
        spec = _with(spec, positions=max_tokens)
    if (spec.causal and spec.pooling == "first") or (not spec.encoder.depth and spec.pooling in ("first", "last")):
        raise InputError(f"This text tower's {spec.pooling} token sees no other. Set --config.text.pooling=mean.")
    return spec


def _tapped(side: str, spec: Any, tower: ImageConfig | TextConfig, finished: Bundle | None, length: int = 0) -> Any:
    """The spec with the taps that its head needs. A text has at most `length` tokens."""
    if not isinstance(spec, ViTSpec | TextSpec):
        if tower.feature_blocks and not finished:
            log.warning("%s.feature_blocks has no effect on a tower of the kind %s.", side, spec.kind)
        return spec
    depth, length = spec.encoder.depth, spec.length + spec.registers if isinstance(spec, ViTSpec) else length
    if finished:  # its head stays, and takes any number of tokens
        return _with(spec, taps=_with(spec.taps, tokens=length)) if spec.taps and spec.taps.tokens else spec
    if (deepest := max((0, *tower.feature_blocks))) > depth:
        raise InputError(f"{side}.feature_blocks has {deepest}, but the {side} tower has {depth} blocks.")
    blocks = tuple(sorted({max(0, depth + 1 + block) if block < 0 else block for block in (*tower.feature_blocks, -1)}))
    taps = Taps(blocks)
    if tower.head in TOKEN_HEADS:
        if tower.anchor_blocks > len(blocks):
            raise InputError(f"{side}.anchor_blocks={tower.anchor_blocks} needs as many {side}.feature_blocks.")
        taps = Taps(blocks, length, tower.anchor_blocks)
    return dataclasses.replace(spec, taps=taps if tower.feature_blocks or taps.tokens else None)


def _measured(side: str, spec: CustomImageSpec | CustomTextSpec, *inputs: Any) -> Any:
    """The spec of a user's tower, with the width of its features."""
    if two_tower.PARTS[side][spec.name].__module__.startswith("lit_jax."):
        raise InputError(f"{side}.family={spec.name} has no sizes of its own. Name such a model in {side}.init.")
    return dataclasses.replace(spec, width=two_tower.output_width(side, spec, *inputs))


def _fill(vocabulary: Vocabulary) -> int:
    """LiT's plain transformer has no padding mask. It reads the end token in every remaining slot."""
    return (0, *vocabulary.end)[-1]


def _vocabulary(text: TextConfig, pairs: Pairs | None) -> Vocabulary:
    """The named vocabulary, or one learned from `pairs`. Without pairs, a placeholder of the right size."""
    name = text.tokenizer or text.init or "wordpiece"
    if name not in learn_vocabulary.LEARNERS:
        return formats.load_vocabulary(name)
    if pairs is None:
        smallest = learn_vocabulary.LEARNERS[name](["a"], 16)
        return Placeholder(text.vocab_size, smallest.start, smallest.end)
    count = min(len(pairs), learn_vocabulary.MAX_CAPTIONS)
    sample = np.sort(generator(0, Purpose.SAMPLE).choice(len(pairs), count, replace=False))
    return learn_vocabulary.LEARNERS[name](pairs.captions.take(sample).to_pylist(), text.vocab_size)


def _spec(config: Config, finished: Bundle | None, image: ImageSpec, text: AnyTextSpec) -> TwoTowerSpec:
    if finished:
        heads = _reading(image, finished.spec.image_head), _reading(text, finished.spec.text_head)
    else:
        heads = _heads(config, image, text)
    return TwoTowerSpec(image, text, *heads, logit_bias=LOSSES[config.loss.name].bias)


def _reading(tower: Any, head: HeadSpec) -> HeadSpec:
    """The head, told of the tokens in this tower's features."""
    if head.kind not in TOKEN_HEADS:
        return head
    if not getattr(tower, "taps", None):
        raise InputError(
            f"The head {head.kind} pools a transformer's tokens, which a tower of the kind {tower.kind} does not give. "
            "--config=lit_fast:closed_form takes any tower."
        )
    tokens = {"tokens": tower.taps.tokens, "token_blocks": tower.taps.token_blocks, "token_width": tower.encoder.width}
    head = _with(head, inputs=tower.width, **tokens)
    if not head.anchors or (head.kind == "anchors" and head.linear_outputs):
        raise InputError(f"embed_dim={head.outputs} does not divide among the anchors of {head.token_blocks} blocks.")
    return head


def _heads(config: Config, image_tower: ImageSpec, text_tower: AnyTextSpec) -> tuple[HeadSpec, HeadSpec]:
    sides = {"image": (config.image.head, image_tower.width), "text": (config.text.head, text_tower.width)}
    bare = {side: width for side, (kind, width) in sides.items() if kind == "none"}
    shared = config.embed_dim or next(iter(bare.values()), getattr(image_tower, "encoder", image_tower).width)
    for side, width in bare.items():
        if width != shared:
            raise InputError(
                f"The {side} tower is {width} wide, but the shared space is {shared}. "
                f"Give it a head with --config.{side}.head=linear."
            )
    image, text = (
        _reading(tower, HeadSpec(kind, width, shared, config.head_bias, config.head_options))
        for tower, (kind, width) in zip((image_tower, text_tower), sides.values(), strict=True)
    )
    for part, head in {"image_head": image, "text_head": text}.items():
        if (width := two_tower.output_width(part, head, jax.ShapeDtypeStruct((1, head.inputs), np.float32))) != shared:
            raise InputError(f"The head {head.kind!r} returns {width} features, where spec.outputs asks for {shared}.")
    return image, text


def _random(part: str, spec: two_tower.Part, seed: int, mesh: Mesh | None) -> Weights:
    """New weights. Under FSDP they are made in their shards, and no device or host ever holds them whole."""
    if mesh is None or mesh.shape["fsdp"] == 1:
        return jax.device_get(two_tower.random_weights(part, spec, seed))
    shardings = sharding.in_shards(two_tower.part_shapes(part, spec), mesh)
    return jax.jit(lambda: two_tower.random_weights(part, spec, seed), out_shardings=shardings)()


def _with(record: Record, **changes: Any) -> Record:
    """`record` with those changes that are not None."""
    changes = {name: value for name, value in changes.items() if value is not None}
    return dataclasses.replace(record, **changes)  # type: ignore[type-var]
