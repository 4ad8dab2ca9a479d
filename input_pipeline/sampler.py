"""(seed, step) -> which examples. Nothing is iterated, so nothing has to be checkpointed."""

import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from input_pipeline.io.columns import index_type

BLOCK = 1024  # neighbours on disk stay together in blocks,
WINDOW = 1024  # and this many blocks are shuffled together, so that reads stay nearly sequential
STREAMED_WINDOW = 128  # where blocks are fetched into a bounded cache
STRETCHES = 64  # of a batch's rows. In a streamed lane each has its own blocks, so a host fetches only its share.


class Purpose(enum.IntEnum):
    """Keeps the random streams of one seed apart. The numbers decide every run's batches: never change them."""

    BLOCKS = 1
    WINDOW = 2
    CAPTION = 3
    SUBSEQUENCE = 4
    AUGMENTATION = 5
    SHARE = 6
    NOISE = 7
    SAMPLE = 8
    HOLD_OUT = 9
    TAGS = 10


def generator(seed: int, purpose: Purpose, *place: int) -> np.random.Generator:
    return np.random.default_rng([seed, purpose, *place])


class Sample(NamedTuple):
    """Rows of one batch."""

    pair: Int[np.ndarray, " batch"]
    example: Int[np.ndarray, " batch"]  # what an epoch visits once: the pair, or its image
    epoch: Int[np.ndarray, " batch"]


class Sampler:
    """Epochs follow each other without a gap, so a batch may span two, and no example is dropped."""

    first_row = 0  # of the global batch, in what a call returns

    def __init__(
        self,
        image: Int[np.ndarray, " pairs"],
        batch_size: int,
        seed: int,
        by_image: bool,
        streamed: bool = False,
        place: tuple[int, ...] = (),
        share: float = 1.0,
        lanes: int = 1,
    ) -> None:
        """`place` keeps the random streams of sources and of lanes apart. `share` is a source's part of the rows."""
        self.batch_size, self.seed, self.by_image = batch_size, seed, by_image
        self.examples, self._place, self._share = len(image), place, share
        if by_image:
            self._pairs = np.argsort(image, kind="stable").astype(index := index_type(len(image)))
            counts = np.bincount(image).astype(index)
            self._captions = counts[counts > 0]
            self._first = self._captions.cumsum(dtype=index) - self._captions
            self.examples = len(self._first)
        streamed = streamed and self.examples * lanes > STREAMED_WINDOW * BLOCK
        self._most = max(2, (STREAMED_WINDOW if streamed else WINDOW) // lanes)  # blocks in a window
        self._in_stretches = streamed and lanes == 1
        self._blocks = functools.lru_cache(2)(self._permute_blocks)
        self._window = functools.lru_cache(2)(self._shuffle_window)

    def __call__(self, step: int) -> Sample:
        return self.at(step * self.batch_size + np.arange(self.batch_size), step)

    def at(self, positions: Int[np.ndarray, " n"], step: int) -> Sample:
        """The examples at these rising positions in the endless run of epochs."""
        epoch, position = np.divmod(positions, self.examples)
        example = np.concatenate([self._look_up(e, position[epoch == e]) for e in range(epoch[0], epoch[-1] + 1)])
        if not self.by_image:
            return Sample(example, example, epoch)
        drawn = self._generator(Purpose.CAPTION, step).integers(self._captions[example], dtype=np.int64)
        return Sample(self._pairs[self._first[example] + drawn], example, epoch)

    def _generator(self, purpose: Purpose, *place: int) -> np.random.Generator:
        return generator(self.seed, purpose, *place, *self._place)

    def _look_up(self, epoch: int, position: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        _, starts = self._blocks(epoch)
        window = np.searchsorted(starts, position, side="right") - 1
        return np.concatenate([self._window(epoch, w)[position[window == w] - starts[w]] for w in np.unique(window)])

    def _permute_blocks(self, epoch: int) -> tuple[list[np.ndarray], Int[np.ndarray, " windows"]]:
        """Each window's blocks, by their first example, and the position at which each window starts."""
        blocks = self._generator(Purpose.BLOCKS, epoch).permutation(np.arange(0, self.examples, BLOCK))
        windows = np.array_split(blocks, -(-len(blocks) // self._most))  # evenly: a short last window would mix badly
        sizes = [np.minimum(BLOCK, self.examples - window).sum() for window in windows]
        return windows, np.cumsum(sizes) - sizes

    def _shuffle_window(self, epoch: int, window: int) -> Int[np.ndarray, " n"]:
        windows, starts = self._blocks(epoch)
        examples, rng = (
            (windows[window][:, None] + np.arange(BLOCK)).ravel(),
            self._generator(Purpose.WINDOW, epoch, window),
        )
        examples = examples[examples < self.examples]
        if not self._in_stretches:
            return rng.permutation(examples)
        row = (epoch * self.examples + starts[window] + np.arange(len(examples))) // self._share % self.batch_size
        shuffled = np.empty_like(examples)
        shuffled[np.lexsort((rng.random(len(examples)), row * STRETCHES // self.batch_size))] = examples
        return shuffled


class MixtureSampler:
    """Sources in turn, by weight: row by row or, with `alternate`, batch by batch. Each has epochs of its own.

    The first source takes its share of all turns, spread evenly, the second its share of those that are left, and so
    on. How many turns a source has had is then a formula, and no earlier step has to be replayed.
    """

    first_row = 0
    _ONE = 1 << 24  # shares are fractions of this

    def __init__(
        self,
        images: Sequence[Int[np.ndarray, " pairs"]],
        weights: Sequence[float],
        batch_size: int,
        seed: int,
        by_image: bool,
        streamed: bool = False,
        alternate: bool = False,
        place: tuple[int, ...] = (),
        lanes: int = 1,
    ) -> None:
        """`images` has each source's pairs, which are numbered end to end."""
        self.batch_size, self.seed, self._turn = batch_size, seed, batch_size if alternate else 1
        self._shares = [round(self._ONE * weight / sum(weights[source:])) for source, weight in enumerate(weights)]
        self.sources, left = [], 1.0
        for source, (image, share) in enumerate(zip(images, self._shares, strict=True)):
            rows = 1.0 if alternate or not left * share else left * share / self._ONE
            self.sources.append(Sampler(image, batch_size, seed, by_image, streamed, (source + 1, *place), rows, lanes))
            left *= 1 - share / self._ONE
        self._first_pair = np.cumsum([0, *map(len, images)])
        self._first_example = np.cumsum([0, *(order.examples for order in self.sources)])
        self.examples = int(self._first_example[-1])

    def __call__(self, step: int) -> Sample:
        rows, drawn = np.arange(self.batch_size), np.zeros((3, self.batch_size), np.int64)
        turn, within = np.divmod(step * self.batch_size + rows, self._turn)
        for source, (order, share) in enumerate(zip(self.sources, self._shares, strict=True)):
            had = turn * share // self._ONE
            mine = (turn + 1) * share // self._ONE > had
            if mine.any():
                pair, example, epoch = order.at((had * self._turn + within)[mine], step)
                drawn[:, rows[mine]] = pair + self._first_pair[source], example + self._first_example[source], epoch
            rows, turn, within = rows[~mine], (turn - had)[~mine], within[~mine]
        return Sample(*drawn)


class LaneSampler:
    """The rows of one host's lanes. Each lane has a sampler, and so epochs, of its own."""

    def __init__(
        self, samplers: Sequence[Sampler | MixtureSampler], pairs: Sequence[int], first: int, lanes: int, examples: int
    ) -> None:
        """`samplers` and `pairs` are those of the lanes from `first` on. `lanes` and `examples` count all hosts'."""
        rows, self.seed, self.examples = samplers[0].batch_size, samplers[0].seed, examples
        self.batch_size, self.first_row = lanes * rows, first * rows
        self._samplers, self._lanes = samplers, lanes
        self._lane = np.repeat(first + np.arange(len(samplers)), rows)
        self._first_pair = np.repeat(np.cumsum([0, *pairs[:-1]]), rows)

    def __call__(self, step: int) -> Sample:
        """Pairs are numbered through this host's lanes. An example has one number on any host."""
        pair, example, epoch = np.concatenate([sampler(step) for sampler in self._samplers], axis=1)
        return Sample(pair + self._first_pair, example * self._lanes + self._lane, epoch)
