"""A host's share of each global batch, as a function of (seed, step)."""

import collections
import dataclasses
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped

from input_pipeline.augment import Augmentation
from input_pipeline.dataset import Pairs
from input_pipeline.embeddings.store import Store
from input_pipeline.images import Preprocessing
from input_pipeline.io import columns
from input_pipeline.loader import Request, load_batches
from input_pipeline.sampler import MixtureSampler, Purpose, Sampler, generator
from input_pipeline.text import packing, yfcc
from input_pipeline.text.corpus import tokenize_all
from input_pipeline.text.tf_corpus import tokenize_in_graph
from input_pipeline.text.tokenizer import Tokenizer, Tokens

Images = Shaped[np.ndarray, "batch ..."]  # uint8 pixels, or stored embeddings
Readable = Bool[np.ndarray, " batch"]


class Inputs(NamedTuple):
    """A batch as one model reads it."""

    image: Images
    text: packing.PackedText
    more_texts: tuple[packing.PackedText, ...] = ()  # each has a loss of its own

    @property
    def texts(self) -> tuple[packing.PackedText, ...]:
        return self.text, *self.more_texts


class Batch(NamedTuple):
    student: Inputs
    teacher: Inputs | None
    valid: Readable
    group: Int[np.ndarray, " batch"]
    example: Int[np.ndarray, " batch"]
    epoch: Int[np.ndarray, " batch"]
    has_text: Bool[np.ndarray, "batch texts"] | None = None  # None: every image has the one


@dataclasses.dataclass(frozen=True)
class Plan:
    """Which pairs make each step, and which of them are this host's."""

    pairs: Pairs
    sampler: Sampler | MixtureSampler
    parts: int = 1  # microbatches in a global batch, over all devices
    host: int = 0
    hosts: int = 1
    joint: bool = False  # a YFCC image comes with its title, description and tags, and not with one of them

    def mine(self, count: int) -> slice:
        return slice(count * self.host // self.hosts, count * (self.host + 1) // self.hosts)

    @property
    def rows(self) -> slice:
        return self.mine(self.sampler.batch_size)

    def images(self, step: int) -> Int[np.ndarray, " rows"]:
        return self.pairs.image[self.sampler(step).pair[self.rows]]

    def texts(self, step: int) -> Int[np.ndarray, "batch texts"]:
        """For the global batch, the pairs whose captions go with each image. -1 is a text that it lacks."""
        drawn = self.sampler(step).pair
        if not self.joint or self.pairs.kinds is None or (plain := self.pairs.kinds[drawn] < 0).all():
            return drawn[:, None]
        texts = self._by_kind[self.pairs.image[drawn]]
        texts[plain] = -1
        texts[plain, 0] = drawn[plain]
        return texts

    @functools.cached_property
    def _by_kind(self) -> Int[np.ndarray, "images texts"]:
        table = np.full((len(self.pairs.images), len(yfcc.KINDS)), -1, np.int32)
        for kind in yfcc.KINDS:
            pairs = np.flatnonzero(self.pairs.kinds == kind)
            table[self.pairs.image[pairs], kind] = pairs
        return table


@dataclasses.dataclass(frozen=True)
class StoredImages:
    store: Store

    def __call__(self, plan: Plan, steps: range) -> Iterator[tuple[Images, Readable]]:
        row_of = self.store.find(plan.pairs.images.identities)

        def read(step: int) -> tuple[Images, Readable]:
            rows = row_of[plan.images(step)]
            return self.store.read(rows), rows >= 0

        with ThreadPoolExecutor(1) as thread:  # a step ahead, so that reading goes on while the texts are packed
            reading = (thread.submit(read, step) for step in steps)
            current = next(reading, None)
            while current is not None:
                coming = next(reading, None)
                yield current.result()
                current = coming


@dataclasses.dataclass(frozen=True)
class LiveImages:
    preprocessing: Preprocessing
    augmentation: Augmentation = dataclasses.field(default_factory=Augmentation)

    def __call__(self, plan: Plan, steps: range) -> Iterator[tuple[Images, Readable]]:
        def request(step: int) -> Request:
            rng = generator(plan.sampler.seed, Purpose.AUGMENTATION, step)
            return Request(plan.images(step), self.augmentation.draw(rng, plan.rows))

        images = plan.pairs.images
        loaded = load_batches(images, map(request, steps), self.preprocessing, self.augmentation)
        for step, (pixels, faults) in zip(steps, loaded, strict=True):
            yield pixels, images.unreadable.sift(plan.images(step), faults)


class Texts:
    """A source's captions, cut into pieces once and packed for each step."""

    def __init__(self, plan: Plan, tokenizer: Tokenizer, random_windows: bool = False) -> None:
        self.plan, self.tokenizer, self.random_windows = plan, tokenizer, random_windows
        self.pieces = (tokenize_in_graph if plan.pairs.in_graph else tokenize_all)(tokenizer, plan.pairs.captions)
        counts = np.diff(self.pieces.offsets[:-1])
        self.histogram = np.bincount(counts)  # of the captions' lengths in pieces
        self.truncated = float(self.histogram[tokenizer.framing.room + 1 :].sum() / len(counts))

        longest = int(self._frame(np.array([counts.argmax()])).lengths[0])
        samples = collections.defaultdict(list)
        for texts in self._typical_parts():
            for place, pairs in enumerate(texts.T):
                samples[texts.shape[1], place].append(self._frame(pairs).lengths)
        self._shapes = {key: packing.choose_shape(lengths, longest) for key, lengths in samples.items()}
        self.shape = next(iter(self._shapes.values()))

    @property
    def unknown(self) -> float:
        """The share of all pieces that the vocabulary has no token for."""
        ids, token = self.pieces.ids, self.tokenizer.vocabulary.unknown
        return sum(np.count_nonzero(ids[rows] == token) for rows in columns.chunks(len(ids))) / max(1, len(ids))

    def __call__(self, step: int) -> list[packing.PackedText]:
        plan, texts = self.plan, self.plan.texts(step).T
        shifts = generator(plan.sampler.seed, Purpose.SUBSEQUENCE, step).random(texts.shape)
        return [
            packing.pack_parts(
                self._frame(pairs, shifts[place] if self.random_windows else None),
                plan.parts,
                self._shapes.get((len(texts), place), self.shape),
                plan.mine(plan.parts),
            )
            for place, pairs in enumerate(texts)
        ]

    def _frame(self, pairs: Int[np.ndarray, " n"], shift: np.ndarray | None = None) -> Tokens:
        return self.tokenizer.frame(self.pieces, np.where(pairs < 0, len(self.plan.pairs), pairs), shift)

    def _typical_parts(self) -> list[Int[np.ndarray, "rows texts"]]:
        plan, size = self.plan, self.plan.sampler.batch_size // self.plan.parts
        if isinstance(plan.sampler, MixtureSampler) or plan.joint:
            return [plan.texts(step)[:size] for step in range(64)]
        rng = generator(0, Purpose.SAMPLE)  # not the run's seed, so that seeds share a compilation
        return [rng.choice(len(plan.pairs), size, replace=False)[:, None] for _ in range(64)]


class Feed(NamedTuple):
    """Where one model's inputs come from."""

    images: StoredImages | LiveImages
    texts: Texts


def batches(plan: Plan, steps: range, student: Feed, teacher: Feed | None = None) -> Iterator[Batch]:
    feeds = [student] if teacher is None else [student, teacher]
    for step, images in zip(steps, zip(*(feed.images(plan, steps) for feed in feeds), strict=True), strict=True):
        texts = [feed.texts(step) for feed in feeds]
        inputs = [Inputs(image, text, tuple(more)) for (image, _), (text, *more) in zip(images, texts, strict=True)]
        pair, example, epoch = (column[plan.rows] for column in plan.sampler(step))
        yield Batch(
            student=inputs[0],
            teacher=None if teacher is None else inputs[1],
            valid=np.all([readable for _, readable in images], axis=0),
            group=plan.pairs.group[plan.pairs.image[pair]].astype(np.int32),
            example=example.astype(np.int32),
            epoch=epoch.astype(np.int32),
            has_text=plan.texts(step)[plan.rows] >= 0 if inputs[0].more_texts else None,
        )
