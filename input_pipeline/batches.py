"""A host's rows of each global batch, as a function of (seed, step)."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Int, Shaped

from input_pipeline.host import Host
from input_pipeline.io import columns
from input_pipeline.pairs import Pairs
from input_pipeline.sampler import LaneSampler, MixtureSampler, Sampler
from input_pipeline.text import packing, yfcc

Images = Shaped[np.ndarray, "batch ..."]  # uint8 pixels, or features
Text = packing.PackedText | Shaped[np.ndarray, "batch width"]  # tokens, or features
Readable = Bool[np.ndarray, " batch"]

ROWS_AT_ONCE = 1 << 14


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
    caption: Int[np.ndarray, "batch texts"]  # equal captions have equal numbers, on all hosts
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
class HostSampler:
    """Draws the pairs that make this host's rows of each step."""

    pairs: Pairs  # those that this host holds
    order: Sampler | MixtureSampler | LaneSampler
    microbatches: int = 1  # in a global batch, over all devices
    host: Host = dataclasses.field(default_factory=Host)
    joint: bool = False  # a YFCC image comes with its title, description and tags, and not with one of them
    always_joint: bool = False  # even in a step in which this host draws no YFCC image, as another host may

    @property
    def rows(self) -> slice:
        """This host's rows of a global batch."""
        return self.host.rows_of(self.order.batch_size)

    @property
    def steps_at_once(self) -> int:
        """How many steps are read from a store together, and agreed on with the other hosts."""
        rows = self.rows.stop - self.rows.start
        return int(np.clip(ROWS_AT_ONCE // rows, 1, 32))

    def __call__(self, step: int) -> Rows:
        return self._recent(step)

    @functools.cached_property
    def _recent(self) -> Callable[[int], Rows]:
        """Images and texts ask for the same steps, each ahead by its own number."""
        return functools.lru_cache(3 * self.steps_at_once + 16)(self._draw)

    def _draw(self, step: int) -> Rows:
        pair, example, epoch = self.order(step)
        first_row = self.order.first_row
        mine = slice(self.rows.start - first_row, self.rows.stop - first_row)
        # Copies, so that the cache does not hold the other hosts' rows.
        return Rows(
            texts=self._texts_of(pair)[mine].copy(),
            image=self.pairs.picture[pair[mine]],
            example=example[mine].copy(),
            epoch=epoch[mine].copy(),
        )

    def _texts_of(self, pair: Int[np.ndarray, " rows"]) -> Int[np.ndarray, "rows texts"]:
        if not self.joint or self.pairs.kinds is None:
            return pair[:, None]
        plain = self.pairs.kinds[pair] < 0  # an ordinary caption, from another source than YFCC
        if plain.all() and not self.always_joint:
            return pair[:, None]
        texts = self._by_kind[self.pairs.picture[pair]]
        texts[plain] = -1
        texts[plain, 0] = pair[plain]
        return texts

    @functools.cached_property
    def _by_kind(self) -> Int[np.ndarray, "images texts"]:
        """The pairs that hold each image's title, description and tags."""
        table = np.full((len(self.pairs.pictures), len(yfcc.KINDS)), -1, columns.index_type(len(self.pairs)))
        for kind in yfcc.KINDS:
            pairs = np.flatnonzero(self.pairs.kinds == kind)
            table[self.pairs.picture[pairs], kind] = pairs
        return table


class ImageFeed(Protocol):
    def __call__(self, sampler: HostSampler, steps: range, /) -> Iterator[tuple[Images, Readable]]:
        """Yields each step's images, and which of them could be read."""


class TextFeed(Protocol):
    def __call__(self, sampler: HostSampler, steps: range, /) -> Iterator[Sequence[Text]]:
        """Yields each step's texts: one batch of them, or several where an image has several."""


class Feed(NamedTuple):
    """Where one model's inputs come from. `input_pipeline.feeds` has the choices."""

    images: ImageFeed
    texts: TextFeed


def batches(sampler: HostSampler, steps: range, student: Feed, teacher: Feed | None = None) -> Iterator[Batch]:
    """Returns this host's rows of each step."""
    # The feeds start here, and not at the first batch, so that all hosts open their channels in the same order.
    streams = [_inputs(student, sampler, steps)]
    if teacher is not None:
        streams.append(_inputs(teacher, sampler, steps))
    return map(functools.partial(_batch, sampler), steps, *streams)


def _inputs(feed: Feed, sampler: HostSampler, steps: range) -> Iterator[tuple[Inputs, Readable]]:
    both = zip(feed.images(sampler, steps), feed.texts(sampler, steps), strict=True)
    return ((Inputs(image, texts[0], tuple(texts[1:])), readable) for (image, readable), texts in both)


def _batch(
    sampler: HostSampler, step: int, student: tuple[Inputs, Readable], teacher: tuple[Inputs, Readable] | None = None
) -> Batch:
    rows = sampler(step)
    inputs, valid = student
    batch = Batch(
        student=inputs,
        teacher=None,
        valid=valid.copy(),
        group=sampler.pairs.group[rows.image].astype(np.int32),
        caption=_caption_numbers(sampler.pairs, rows.texts),
        example=rows.example.astype(np.int32),  # only a seed for random numbers, so it may wrap
        epoch=rows.epoch.astype(np.int32),
    )
    if teacher is not None:
        teacher_inputs, teacher_valid = teacher
        batch = batch._replace(teacher=teacher_inputs, valid=valid & teacher_valid)
    if inputs.more_texts:
        batch = batch._replace(has_text=rows.texts >= 0)
    return batch


def _caption_numbers(pairs: Pairs, texts: Int[np.ndarray, "rows texts"]) -> Int[np.ndarray, "rows texts"]:
    """Hashes each caption, whatever its letter case and spacing. The number of a missing text is never read."""
    captions = pairs.captions.take(np.maximum(texts, 0).ravel()).to_pylist()
    hashes = [zlib.crc32(" ".join(caption.casefold().split()).encode()) for caption in captions]
    return np.array(hashes, np.uint32).view(np.int32).reshape(texts.shape)
