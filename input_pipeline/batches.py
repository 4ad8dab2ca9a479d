"""A host's share of each global batch, as a function of (seed, step)."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped

from input_pipeline.embeddings.identities import Identities
from input_pipeline.embeddings.store import Store
from input_pipeline.images.augment import Augmentation
from input_pipeline.images.decoding import Preprocessing
from input_pipeline.images.loader import Request, load_batches
from input_pipeline.io import columns
from input_pipeline.lanes import Lanes
from input_pipeline.pairs import Pairs
from input_pipeline.sampler import LaneSampler, MixtureSampler, Purpose, Sampler, generator
from input_pipeline.text import packing, yfcc
from input_pipeline.text.corpus import tokenize
from input_pipeline.text.tokenizer import RaggedTokens, Tokenizer

Images = Shaped[np.ndarray, "batch ..."]  # uint8 pixels, or stored embeddings
Text = packing.PackedText | Shaped[np.ndarray, "batch width"]  # tokens, or stored embeddings
Readable = Bool[np.ndarray, " batch"]

STRETCH_ROWS, STRETCH_BYTES = 1 << 14, 1 << 26


class Inputs(NamedTuple):
    """A batch as one model reads it."""

    image: Images
    text: Text
    more_texts: tuple[Text, ...] = ()  # each has a loss of its own

    @property
    def texts(self) -> tuple[Text, ...]:
        return self.text, *self.more_texts


class Batch(NamedTuple):
    student: Inputs
    teacher: Inputs | None
    valid: Readable
    group: Int[np.ndarray, " batch"]
    example: Int[np.ndarray, " batch"]
    epoch: Int[np.ndarray, " batch"]
    has_text: Bool[np.ndarray, "batch texts"] | None = None  # None: every image has the one


class Rows(NamedTuple):
    """This host's rows of one step."""

    texts: Int[np.ndarray, "rows texts"]  # the pairs whose captions go with each image. -1 is a text that it lacks.
    image: Int[np.ndarray, " rows"]
    example: Int[np.ndarray, " rows"]
    epoch: Int[np.ndarray, " rows"]


@dataclasses.dataclass(frozen=True)
class Plan:
    """Which pairs make this host's rows of each step."""

    pairs: Pairs  # of this host's lanes
    sampler: Sampler | MixtureSampler | LaneSampler
    parts: int = 1  # microbatches in a global batch, over all devices
    lanes: Lanes = dataclasses.field(default_factory=Lanes)
    joint: bool = False  # a YFCC image comes with its title, description and tags, and not with one of them
    always_joint: bool = False  # even in a step in which this host's lanes draw none, as another's may

    @property
    def rows(self) -> slice:
        return self.lanes.host.share(self.sampler.batch_size)

    @property
    def stretch(self) -> int:
        """How many steps are read from a store at once, and agreed on with the other hosts."""
        return int(np.clip(STRETCH_ROWS // (self.rows.stop - self.rows.start), 1, 32))

    def __call__(self, step: int) -> Rows:
        return self._recent(step)

    @functools.cached_property
    def _recent(self) -> Callable[[int], Rows]:
        """Images and texts ask for the same steps, each ahead by its own number."""
        return functools.lru_cache(3 * self.stretch + 16)(self._draw)

    def _draw(self, step: int) -> Rows:
        pair, example, epoch = self.sampler(step)
        texts, image = pair[:, None], self.pairs.picture[pair]
        kinds = self.pairs.kinds if self.joint else None
        if kinds is not None and (not (plain := kinds[pair] < 0).all() or self.always_joint):
            texts = self._by_kind[image]
            texts[plain] = -1
            texts[plain, 0] = pair[plain]
        mine = slice(self.rows.start - self.sampler.first_row, self.rows.stop - self.sampler.first_row)
        return Rows(*(column[mine].copy() for column in (texts, image, example, epoch)))

    @functools.cached_property
    def _by_kind(self) -> Int[np.ndarray, "images texts"]:
        table = np.full((len(self.pairs.pictures), len(yfcc.KINDS)), -1, columns.index_type(len(self.pairs)))
        for kind in yfcc.KINDS:
            pairs = np.flatnonzero(self.pairs.kinds == kind)
            table[self.pairs.picture[pairs], kind] = pairs
        return table


def _read_ahead(
    store: Store, rows_of: Callable[[int], np.ndarray], steps: range, stretch: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each step's embeddings, and which were found. A thread stays a stretch ahead, which hides a bucket's delays."""

    def read(some: range) -> list[tuple[np.ndarray, np.ndarray]]:
        each = list(map(rows_of, some))
        parts = np.split(
            store.read(np.concatenate(each, axis=None)), np.cumsum([rows.size for rows in each[:-1]], 0, int)
        )
        return [(part.reshape(*rows.shape, -1), rows >= 0) for part, rows in zip(parts, each, strict=True)]

    if steps:
        stretch = int(np.clip(STRETCH_BYTES // (rows_of(steps[0]).size * store.provenance.row_bytes), 1, stretch))
    with ThreadPoolExecutor(1) as thread:
        reading = (thread.submit(read, steps[n : n + stretch]) for n in range(0, len(steps), stretch))
        current = next(reading, None)
        while current is not None:
            coming = next(reading, None)
            yield from current.result()
            current = coming


@dataclasses.dataclass(frozen=True)
class StoredImages:
    store: Store

    def __call__(self, plan: Plan, steps: range) -> Iterator[tuple[Images, Readable]]:
        row_of = self.store.find(plan.pairs.pictures.identities)
        return _read_ahead(self.store, lambda step: row_of[plan(step).image], steps, plan.stretch)


@dataclasses.dataclass(frozen=True)
class StoredTexts:
    """A locked text tower's outputs, in place of `Texts`."""

    plan: Plan
    store: Store
    identities: Identities  # of the plan's captions

    def __call__(self, steps: range) -> Iterator[list[Text]]:
        row_of = np.append(self.store.find(self.identities), -1)  # the last, for a text that an image lacks
        read = _read_ahead(self.store, lambda step: row_of[self.plan(step).texts.T], steps, self.plan.stretch)
        return (list(texts) for texts, _ in read)


@dataclasses.dataclass(frozen=True)
class LiveImages:
    preprocessing: Preprocessing
    augmentation: Augmentation = dataclasses.field(default_factory=Augmentation)

    def __call__(self, plan: Plan, steps: range) -> Iterator[tuple[Images, Readable]]:
        def request(step: int) -> Request:
            rng = generator(plan.sampler.seed, Purpose.AUGMENTATION, step)
            return Request(plan(step).image, self.augmentation.draw(rng, plan.rows))

        images = plan.pairs.pictures
        loaded = load_batches(images, map(request, steps), self.preprocessing, self.augmentation)
        for step, (pixels, faults) in zip(steps, loaded, strict=True):
            yield pixels, images.unreadable.note_faults(plan(step).image, faults)


class Texts:
    """A host's captions, tokenized once and packed for each step into a shape that all hosts agree on."""

    def __init__(
        self, plan: Plan, tokenizer: Tokenizer, random_windows: bool = False, tokens: RaggedTokens | None = None
    ) -> None:
        """`tokens` are those that `tokenize` gives for the plan's captions, if they are at hand."""
        self.plan, self.tokenizer, self.random_windows = plan, tokenizer, random_windows
        self.tokens = tokens or tokenize(tokenizer, plan.pairs)
        ids, token = self.tokens.ids, tokenizer.vocabulary.unknown
        unknown = sum(int(np.count_nonzero(ids[rows] == token)) for rows in columns.chunks(len(ids)))
        lengths = np.bincount(np.diff(self.tokens.offsets[:-1])).tolist()
        unknowns, histograms = zip(*plan.lanes.host.gather([unknown, lengths]), strict=True)

        # Of all hosts' captions: how many have each number of tokens, and the shares of two kinds of loss.
        self.histogram = np.sum(list(itertools.zip_longest(*histograms, fillvalue=0)), axis=1)
        self.truncated = float(self.histogram[tokenizer.framing.room + 1 :].sum() / self.histogram.sum())
        self.unknown = sum(unknowns) / max(1, int(self.histogram @ np.arange(len(self.histogram))))

        self._shapes = self._choose_shapes(int(tokenizer.framing.lengths(np.array([len(self.histogram) - 1]))[0]))
        self.shape = next(iter(self._shapes.values()))

    def __call__(self, steps: range) -> Iterator[list[packing.PackedText]]:
        placed = self.plan.lanes.host.largest(map(self.place, steps), max(4, self.plan.stretch))
        return (self._pack(*step, last_starts) for step, last_starts in placed)

    def place(self, step: int) -> tuple[tuple[int, list[np.ndarray]], list[int]]:
        """The step with where each text starts in each of this host's microbatches, and each text's last start."""
        texts = self._in_parts(step)
        starts = [
            np.stack([packing.place(part, self._shape(len(texts), n).width) for part in self._lengths(pairs)])
            for n, pairs in enumerate(texts)
        ]
        return (step, starts), [int(each.max()) for each in starts]

    def _pack(self, step: int, starts: list[np.ndarray], last_starts: list[int]) -> list[packing.PackedText]:
        plan, texts, packed = self.plan, self.plan(step).texts.T, []
        shifts: Any = [None] * len(texts)
        if self.random_windows:
            rng = generator(plan.sampler.seed, Purpose.SUBSEQUENCE, step)
            shifts = rng.random((len(texts), plan.sampler.batch_size))[:, plan.rows]
        for n, pairs in enumerate(texts):
            tokens = self.tokenizer.frame(self.tokens, self._caption(pairs), shifts[n])
            shape = packing.holding(self._shape(len(texts), n), last_starts[n])
            packed.append(packing.pack_parts(tokens, starts[n], shape))
        return packed

    def _shape(self, texts: int, n: int) -> packing.Shape:
        return self._shapes.get(f"{n} of {texts}", self.shape)

    def _in_parts(self, step: int) -> Int[np.ndarray, "texts parts rows"]:
        texts = self.plan(step).texts.T
        return texts.reshape(len(texts), -1, self.plan.sampler.batch_size // self.plan.parts)

    def _caption(self, pairs: np.ndarray) -> np.ndarray:
        return np.where(pairs < 0, len(self.plan.pairs), pairs)  # the empty one, after the last

    def _lengths(self, pairs: np.ndarray) -> np.ndarray:
        caption = self._caption(pairs)
        return self.tokenizer.framing.lengths(self.tokens.offsets[caption + 1] - self.tokens.offsets[caption])

    def _choose_shapes(self, longest: int) -> dict[str, packing.Shape]:
        """One for each of an image's texts, from typical microbatches of every host."""
        widths, needs = packing.widths_for(longest), collections.defaultdict(list)
        for texts in self._typical_parts():
            for n, lengths in enumerate(self._lengths(texts)):
                needs[f"{n} of {len(texts)}"].append([packing.rows_needed(lengths, width) for width in widths])
        hosts = self.plan.lanes.host.gather(needs)
        rows = {text: np.concatenate([host[text] for host in hosts]).T.tolist() for text in needs}
        return {
            text: packing.choose_shape(dict(zip(widths, rows[text], strict=True)), self.plan.parts) for text in rows
        }

    def _typical_parts(self) -> Iterator[Int[np.ndarray, "texts rows"]]:
        plan, size = self.plan, self.plan.sampler.batch_size // self.plan.parts
        rng = generator(0, Purpose.SAMPLE)  # not the run's seed, so that seeds share a compilation
        for number in range(64):
            if isinstance(plan.sampler, Sampler) and not plan.joint:
                yield rng.choice(len(plan.pairs), size, replace=size > len(plan.pairs))[None]
            else:  # a lane draws on few blocks at a time, so its steps are taken from far apart
                parts = self._in_parts(number if plan.lanes.count == 1 else 101 * number)
                yield parts[:, rng.integers(parts.shape[1])]


class Feed(NamedTuple):
    """Where one model's inputs come from."""

    images: StoredImages | LiveImages
    texts: Texts | StoredTexts


def batches(plan: Plan, steps: range, *feeds: Feed) -> Iterator[Batch]:
    """This host's rows of each step, for the student and, with a second feed, its teacher."""

    def batch(step: int, *models: tuple[tuple[Images, Readable], Sequence[Text]]) -> Batch:
        student, *teacher = (Inputs(image, text, tuple(more)) for (image, _), (text, *more) in models)
        rows = plan(step)
        return Batch(
            student=student,
            teacher=teacher[0] if teacher else None,
            valid=np.all([readable for (_, readable), _ in models], axis=0),
            group=plan.pairs.group[rows.image].astype(np.int32),
            example=rows.example.astype(np.int32),  # only a seed for random numbers, so it may wrap
            epoch=rows.epoch.astype(np.int32),
            has_text=rows.texts >= 0 if student.more_texts else None,
        )

    return map(batch, steps, *(zip(feed.images(plan, steps), feed.texts(steps), strict=True) for feed in feeds))
