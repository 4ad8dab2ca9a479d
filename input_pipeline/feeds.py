"""What fills a batch: decoded images and packed tokens, or their features from a store."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np
from jaxtyping import Int

from input_pipeline.batches import HostSampler, ImageFeed, Images, Readable, Text, TextFeed
from input_pipeline.embeddings import external
from input_pipeline.embeddings.captions import Captions
from input_pipeline.embeddings.store import Store
from input_pipeline.images.augment import Augmentation
from input_pipeline.images.decoding import Preprocessing
from input_pipeline.images.loader import Request, load_batches
from input_pipeline.io import columns
from input_pipeline.sampler import LaneSampler, Purpose, Sampler, generator
from input_pipeline.text import corpus, packing
from input_pipeline.text.tokenizer import RaggedTokens, Tokenizer

BYTES_AT_ONCE = 1 << 26
TYPICAL_MICROBATCHES = 64  # from which the packed shape is chosen


class LiveFeed(Protocol):
    """A feed of pixels or tokens, for a tower that runs in the step."""

    def from_store(self, store: Store) -> ImageFeed | TextFeed:
        """Returns the feed that gives that tower's stored features of the same inputs instead."""


@dataclasses.dataclass(frozen=True)
class LiveImages:
    """Pixels: decoded, resized and augmented."""

    preprocessing: Preprocessing
    augmentation: Augmentation = dataclasses.field(default_factory=Augmentation)

    def __call__(self, sampler: HostSampler, steps: range) -> Iterator[tuple[Images, Readable]]:
        def request(step: int) -> Request:
            rng = generator(sampler.order.seed, Purpose.AUGMENTATION, step)
            return Request(sampler(step).image, self.augmentation.draw(rng, sampler.rows))

        images = sampler.pairs.pictures
        loaded = load_batches(images, map(request, steps), self.preprocessing, self.augmentation)
        for step, (pixels, faults) in zip(steps, loaded, strict=True):
            yield pixels, images.unreadable.note_faults(sampler(step).image, faults)

    def from_store(self, store: Store) -> ImageFeed:
        return StoredImages(store)


@dataclasses.dataclass(frozen=True)
class StoredImages:
    """A locked image tower's features."""

    store: Store

    def __call__(self, sampler: HostSampler, steps: range) -> Iterator[tuple[Images, Readable]]:
        row_of = self.store.find(sampler.pairs.pictures.identities)
        return _read_ahead(self.store, lambda step: row_of[sampler(step).image], steps, sampler.steps_at_once)


class ExternalImages:
    """The embeddings that a source holds in place of images."""

    def __call__(self, sampler: HostSampler, steps: range) -> Iterator[tuple[Images, Readable]]:
        return StoredImages(external.store_of(sampler.pairs.pictures))(sampler, steps)


@dataclasses.dataclass(frozen=True)
class StoredTexts:
    """A locked text tower's features."""

    store: Store

    def __call__(self, sampler: HostSampler, steps: range) -> Iterator[list[Text]]:
        row_of = self.store.find(Captions.of(sampler.pairs).identities)
        row_of = np.append(row_of, -1)  # for a text that an image lacks, whose number is -1
        read = _read_ahead(self.store, lambda step: row_of[sampler(step).texts.T], steps, sampler.steps_at_once)
        return (list(texts) for texts, _ in read)


def _read_ahead(
    store: Store, rows_of: Callable[[int], np.ndarray], steps: range, at_once: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each step's features, and which were found. A thread reads ahead, which hides a bucket's delays."""
    if not steps:
        return

    def read(some: range) -> list[tuple[np.ndarray, np.ndarray]]:
        by_step = [rows_of(step) for step in some]
        features = store.read(np.concatenate(by_step, axis=None))
        ends = np.cumsum([rows.size for rows in by_step])
        parts = np.split(features, ends[:-1])
        return [(part.reshape(*rows.shape, -1), rows >= 0) for part, rows in zip(parts, by_step, strict=True)]

    step_bytes = rows_of(steps[0]).size * store.provenance.row_bytes
    at_once = int(np.clip(BYTES_AT_ONCE // step_bytes, 1, at_once))
    with ThreadPoolExecutor(1) as thread:
        current = thread.submit(read, steps[:at_once])
        for first in range(at_once, len(steps), at_once):
            coming = thread.submit(read, steps[first : first + at_once])
            yield from current.result()
            current = coming
        yield from current.result()


class LiveTexts:
    """Tokens: a host's captions are tokenized once, and packed for each step into a shape that all hosts agree on.

    Attributes:
        histogram: How many of all hosts' captions have each number of tokens.
        truncated: The fraction of them that are cut short.
        unknown: The fraction of their tokens that the vocabulary lacks.
        shape: The usual shape of a packed microbatch.
    """

    def __init__(
        self,
        sampler: HostSampler,
        tokenizer: Tokenizer,
        random_windows: bool = False,
        tokens: RaggedTokens | None = None,
    ) -> None:
        """`tokens` are those that `corpus.tokenize` gives for the sampler's pairs, if they are at hand."""
        self.tokenizer = tokenizer
        self.random_windows = random_windows
        self.tokens = tokens or corpus.tokenize(tokenizer, sampler.pairs)

        ids = self.tokens.ids
        unknown = 0
        for rows in columns.chunks(len(ids)):
            unknown += int(np.count_nonzero(ids[rows] == tokenizer.vocabulary.unknown))
        lengths = np.diff(self.tokens.offsets[:-1])  # without the empty caption at the end
        unknowns, histograms = zip(*sampler.host.gather([unknown, np.bincount(lengths).tolist()]), strict=True)

        self.histogram = np.array([sum(counts) for counts in itertools.zip_longest(*histograms, fillvalue=0)])
        self.truncated = float(self.histogram[tokenizer.framing.room + 1 :].sum() / self.histogram.sum())
        all_tokens = int(self.histogram @ np.arange(len(self.histogram)))
        self.unknown = sum(unknowns) / max(1, all_tokens)

        self._shapes = self._choose_shapes(sampler)
        self.shape = next(iter(self._shapes.values()))

    def __call__(self, sampler: HostSampler, steps: range) -> Iterator[list[packing.PackedText]]:
        placed = (self.place(sampler, step) for step in steps)
        agreed = sampler.host.largest(placed, max(4, sampler.steps_at_once))
        return (self._pack(sampler, step, starts, last_starts) for (step, starts), last_starts in agreed)

    def from_store(self, store: Store) -> TextFeed:
        return StoredTexts(store)

    def place(self, sampler: HostSampler, step: int) -> tuple[tuple[int, list[np.ndarray]], list[int]]:
        """Finds where each caption starts in its microbatch.

        Returns:
            The step with those starts for each of an image's texts, and then the last start for each of them.
        """
        texts = _in_microbatches(sampler, step)
        starts = []
        for number, pairs in enumerate(texts):
            width = self._shape(number, len(texts)).width
            starts.append(np.stack([packing.place(lengths, width) for lengths in self._lengths(pairs)]))
        return (step, starts), [int(each.max()) for each in starts]

    def _pack(
        self, sampler: HostSampler, step: int, starts: list[np.ndarray], last_starts: list[int]
    ) -> list[packing.PackedText]:
        texts = sampler(step).texts.T
        shifts = self._window_shifts(sampler, step, len(texts))
        packed = []
        for number, pairs in enumerate(texts):
            tokens = self.tokenizer.frame(self.tokens, self._captions(pairs), shifts[number])
            shape = packing.holding(self._shape(number, len(texts)), last_starts[number])
            packed.append(packing.pack_parts(tokens, starts[number], shape))
        return packed

    def _window_shifts(self, sampler: HostSampler, step: int, texts: int) -> list[np.ndarray | None]:
        """Draws where the window lies in each caption that is too long. Without random windows it is at the start."""
        if not self.random_windows:
            return [None] * texts
        rng = generator(sampler.order.seed, Purpose.SUBSEQUENCE, step)
        return list(rng.random((texts, sampler.order.batch_size))[:, sampler.rows])

    def _shape(self, number: int, texts: int) -> packing.Shape:
        return self._shapes.get(f"{number} of {texts}", self.shape)

    def _captions(self, pairs: np.ndarray) -> np.ndarray:
        """Replaces each missing text by the empty caption, which follows the last."""
        empty = len(self.tokens.offsets) - 2
        return np.where(pairs < 0, empty, pairs)

    def _lengths(self, pairs: np.ndarray) -> np.ndarray:
        captions = self._captions(pairs)
        return self.tokenizer.framing.lengths(self.tokens.offsets[captions + 1] - self.tokens.offsets[captions])

    def _choose_shapes(self, sampler: HostSampler) -> dict[str, packing.Shape]:
        """Chooses a shape for each of an image's texts, from typical microbatches of every host."""
        most_tokens = np.array([len(self.histogram) - 1])
        widths = packing.widths_for(int(self.tokenizer.framing.lengths(most_tokens)[0]))
        rows_needed = collections.defaultdict(list)  # for each text: [microbatch, width]
        for texts in _typical_microbatches(sampler):
            for number, lengths in enumerate(self._lengths(texts)):
                by_width = [packing.rows_needed(lengths, width) for width in widths]
                rows_needed[f"{number} of {len(texts)}"].append(by_width)

        by_host = sampler.host.gather(rows_needed)
        shapes = {}
        for text in rows_needed:
            by_width = np.concatenate([needed[text] for needed in by_host]).T.tolist()
            shapes[text] = packing.choose_shape(dict(zip(widths, by_width, strict=True)), sampler.microbatches)
        return shapes


def _in_microbatches(sampler: HostSampler, step: int) -> Int[np.ndarray, "texts microbatches rows"]:
    texts = sampler(step).texts.T
    return texts.reshape(len(texts), -1, sampler.order.batch_size // sampler.microbatches)


def _typical_microbatches(sampler: HostSampler) -> Iterator[Int[np.ndarray, "texts rows"]]:
    size = sampler.order.batch_size // sampler.microbatches
    pairs = len(sampler.pairs)
    rng = generator(0, Purpose.SAMPLE)  # not the run's seed, so that seeds share a compilation
    # A lane draws on few blocks at a time, so its steps are taken from far apart.
    spacing = 101 if isinstance(sampler.order, LaneSampler) else 1
    for number in range(TYPICAL_MICROBATCHES):
        if isinstance(sampler.order, Sampler) and not sampler.joint:
            yield rng.choice(pairs, size, replace=size > pairs)[None]
        else:
            microbatches = _in_microbatches(sampler, spacing * number)
            yield microbatches[:, rng.integers(microbatches.shape[1])]
