"""How large a candidate's batches are, how long it trains, and about how many seconds that takes."""

import dataclasses
import functools
import math
import re
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from input_pipeline.pairs import Pairs
from input_pipeline.text.packing import PackedText
from input_pipeline.text.tokenizer import Tokenizer
from lit_jax import features
from lit_jax.config import Config
from lit_jax.models import two_tower
from lit_jax.models.layers import Compute
from lit_jax.planning import cost
from lit_jax.training.init import head_fit, initial_model

EFFICIENCY = 0.7  # of a large matrix product's rate, which towers reach on a CPU
START_SECONDS = 20.0  # to load, compile and write a model
DECODE_SECONDS = 1e-3  # an image's, which is the limit on an accelerator
UPDATE_COST = 1500  # the FLOPs that take as long as an update of one weight, which waits for memory
ANCHOR_COST = 8  # a step of anchor pooling, in forward passes of its products


@dataclasses.dataclass(frozen=True)
class Sample:
    """What decides the candidates: the data's size, and some of its captions."""

    pairs: int
    images: int
    groups: int
    captions: tuple[str, ...]

    @classmethod
    def of(cls, pairs: Pairs) -> "Sample":
        some = np.linspace(0, len(pairs) - 1, min(len(pairs), 2000)).astype(int)
        return cls(
            len(pairs), len(pairs.pictures), len(np.unique(pairs.group)), tuple(pairs.captions.take(some).to_pylist())
        )

    def lengths(self, tokenizer: Tokenizer) -> np.ndarray:
        return np.diff(tokenizer.tokenize(self.captions).offsets)

    def unknown(self, tokenizer: Tokenizer) -> float:
        """The share of the captions' tokens that a vocabulary lacks."""
        ids = tokenizer.tokenize(self.captions).ids
        return np.count_nonzero(ids == tokenizer.vocabulary.unknown) / max(1, len(ids))

    def whole_words(self, tokenizer: Tokenizer) -> float:
        """The share of the captions' words that are one known token, as most are in the vocabulary's own language."""
        words = re.findall(r"[^\W\d_]{2,}", " ".join(self.captions))
        ids, offsets = tokenizer.tokenize(words)
        single = offsets[:-1][np.diff(offsets) == 1]
        return np.count_nonzero(ids[single] != tokenizer.vocabulary.unknown) / len(words) if words else 1.0


def batch_and_steps(pairs: float, devices: int) -> tuple[int, int]:
    """Few pairs are seen many times in small batches, and millions twice in large ones. 30,000 get 300 steps of 256."""
    batch = 2 ** int(math.log2(max(2, min(2.5 * pairs**0.5, pairs / 3, 8192))))
    batch = devices * max(1, batch // devices)
    return batch, math.ceil(max(2 * pairs, 445 * pairs**0.5) / batch)


class Work(NamedTuple):
    """FLOPs of one image and of one caption through their towers, and of a pair through the heads in a step."""

    image: float
    text: float
    heads: float
    update: float  # of a text tower that trains, in a step


def work(config: Config, sample: Sample, tokenizer: Tokenizer) -> Work:
    model = initial_model.outline(config)
    framing, spec = model.framing, model.spec
    length = math.ceil(framing.lengths(sample.lengths(tokenizer)).mean())
    heads = sum(
        ANCHOR_COST * x.tokens * x.token_width * (x.outputs - x.linear_outputs)
        for x in (spec.image_head, spec.text_head)
    )
    weights = sum(like.size for like in two_tower.part_of(two_tower.shapes(spec), "text").values())
    return Work(*_tower_flops(spec, model.preprocessing.size, length), heads, UPDATE_COST * weights)


@functools.cache
def _tower_flops(spec: two_tower.TwoTowerSpec, size: int, length: int) -> tuple[float, float]:
    weights, like = two_tower.shapes(spec), jax.ShapeDtypeStruct
    tokens = PackedText(*[like((1, length), np.int32)] * 2, *[like((1,), np.int32)] * 2)  # type: ignore[arg-type]
    text = jax.make_jaxpr(two_tower.text_features, (0, 3))(spec.text, weights, tokens, Compute())
    if spec.image.kind == "external":
        return 0, cost.flops(text)
    pixels = like((1, size, size, 3), np.uint8)
    image = jax.make_jaxpr(two_tower.image_features, (0, 3))(spec.image, weights, pixels, Compute())
    return cost.flops(image), cost.flops(text)


def seconds(config: Config, work: Work, sample: Sample, rate: float, stored: float = 0.0) -> float:
    """A run's time at `rate` FLOP/s. `stored` is the share of the images that its store already has."""
    data, steps = config.data, config.steps or 0
    image, text = max(work.image / rate / EFFICIENCY, DECODE_SECONDS * bool(work.image)), work.text / rate / EFFICIENCY
    used = used_share(config)
    evaluations = 1 + (steps > 0) + len(config.blend) + steps // (config.eval_every or steps + 1)
    seen, total = steps * config.batch_size, START_SECONDS
    sides = features.choose(config, Path())
    if sides.image.runs_tower:
        total += image * (3 * seen + evaluations * data.eval_share * sample.images)
    else:
        total += image * max(0, used - stored) * sample.images
    if not sides.text.runs_tower:
        total += text * used * sample.pairs
    else:
        fitted = min(head_fit.SAMPLE, data.share * sample.pairs) * (config.head_init == "closed_form")
        total += text * (fitted + 3 * seen + evaluations * data.eval_share * sample.pairs) + steps * work.update / rate
    return total + seen * work.heads / rate / EFFICIENCY


def used_share(config: Config) -> float:
    """The share of the data that a run reads, held-out pairs included."""
    trains = bool(config.steps) or config.head_init == "closed_form"
    return config.data.eval_share + trains * config.data.share * (1 - config.data.eval_share)
