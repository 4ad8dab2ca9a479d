"""Several captions to a row, so that the text tower does almost no work on padding."""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from input_pipeline.text.tokenizer import Tokens

Lengths = Int[np.ndarray, " captions"]

OVERFLOWS = 1e-4  # the share of steps that may overflow


class PackedText(NamedTuple):
    """One microbatch of captions, or several joined along the first axis, each counting from its own start."""

    ids: Int[np.ndarray, "rows width"]
    caption: Int[np.ndarray, "rows width"]  # whose token this is; -1 for padding
    start: Int[np.ndarray, " captions"]  # where its first token is, in the flattened rows
    length: Int[np.ndarray, " captions"]


class Shape(NamedTuple):
    rows: int
    width: int


def pack(tokens: Tokens, start: Int[np.ndarray, " captions"], shape: Shape) -> PackedText:
    """Writes each caption at its start."""
    ids, caption = np.zeros(shape, np.int32), np.full(shape, -1, np.int32)
    owner, position = np.nonzero(np.arange(tokens.ids.shape[1]) < tokens.lengths[:, None])
    ids.reshape(-1)[start[owner] + position] = tokens.ids[owner, position]
    caption.reshape(-1)[start[owner] + position] = owner
    return PackedText(ids, caption, start.astype(np.int32), tokens.lengths)


def one_to_a_row(tokens: Tokens, width: int) -> PackedText:
    count = len(tokens.lengths)
    return pack(tokens, np.arange(count) * width, Shape(count, width))


def pack_parts(tokens: Tokens, start: Int[np.ndarray, "parts captions"], shape: Shape) -> PackedText:
    """Packs several microbatches, each at the starts that `place` gave it."""
    ids, lengths = tokens.ids.reshape(*start.shape, -1), tokens.lengths.reshape(start.shape)
    packed = [pack(Tokens(ids[part], lengths[part]), start[part], shape) for part in range(len(start))]
    return PackedText(*map(np.concatenate, zip(*packed, strict=True)))


def batches(tokens: Tokens, shape: Shape, most_in_a_row: int) -> Iterator[tuple[Int[np.ndarray, " n"], PackedText]]:
    """Packs any number of captions into batches of one shape, each with its captions' numbers. Spare places follow."""
    taken = np.maximum(tokens.lengths, math.ceil(shape.width / most_in_a_row))
    batch, start = np.divmod(place(taken, shape.width), shape.rows * shape.width)
    for chosen in (np.flatnonzero(batch == number) for number in range(batch.max() + 1)):
        ids, caption, *places = pack(tokens.take(chosen), start[chosen], shape)
        yield chosen, PackedText(ids, caption, *(np.resize(x, shape.rows * most_in_a_row) for x in places))


def holding(shape: Shape, start: int) -> Shape:
    """`shape` or, if a caption that starts there would overflow it, the next of a few larger ones."""
    while shape.rows * shape.width <= start:
        shape = Shape(math.ceil(1.25 * shape.rows), shape.width)
    return shape


def widths_for(longest: int) -> list[int]:
    return sorted({longest, *(8 * math.ceil(longest * factor / 8) for factor in (1, 1.5, 2, 3))})


def choose_shape(rows: Mapping[int, Sequence[int]], parts: int) -> Shape:
    """The cheapest shape that seldom overflows, so that one compilation serves a run.

    Args:
        rows: For each width, the rows that some typical microbatches need.
        parts: The microbatches of a step, any of which can make it overflow.
    """
    # Divided by `parts` twice, since the further out, the more the real tail exceeds the normal one.
    deviations = -statistics.NormalDist().inv_cdf(OVERFLOWS / parts**2)
    shapes = [Shape(max(*each, math.ceil(np.mean(each) + deviations * np.std(each))), w) for w, each in rows.items()]
    # Wide rows pack tighter but attend over more. At 512 tokens attention costs about what the rest of a block does.
    return min(shapes, key=lambda shape: shape.rows * shape.width * (1 + shape.width / 512))


def rows_needed(lengths: Lengths, width: int) -> int:
    return sum(repeats for _, repeats in _patterns(lengths, width))


def place(lengths: Lengths, width: int) -> Int[np.ndarray, " captions"]:
    """Where each caption starts in the flattened rows. None crosses the end of a row."""
    slots, row = [], 0  # (length, first start, rows): a place in a pattern, and the rows that repeat it
    for pattern, repeats in _patterns(lengths, width):
        offsets = itertools.accumulate(pattern, initial=row * width)
        slots += [(length, offset, repeats) for length, offset in zip(pattern, offsets, strict=False)]
        row += repeats
    _, first, rows = np.array(sorted(slots)).T
    within = np.arange(len(lengths)) - np.repeat(rows.cumsum() - rows, rows)
    start = np.empty(len(lengths), np.int64)
    start[np.argsort(lengths, kind="stable")] = np.repeat(first, rows) + width * within
    return start


def _patterns(lengths: Lengths, width: int) -> Iterator[tuple[list[int], int]]:
    """The lengths that share a row, and the number of such rows. Working on the histogram makes any batch cheap."""
    counts = np.bincount(lengths, minlength=width + 1).tolist()
    present = [length for length in range(width, 0, -1) if counts[length]]
    while present := [length for length in present if counts[length]]:
        left, room, fitting = counts.copy(), width, present
        pattern: list[int] = []
        while fitting := [length for length in fitting if length <= room and left[length]]:
            length, most = fitting[0], 0
            if pattern and length < room <= 2 * length:  # a pair that fills the row exactly beats the longest that fits
                for one in fitting:
                    if left[one] > most and left[room - one] > max(most, 2 * one == room):
                        length, most = one, min(left[one], left[room - one])
            pattern.append(length)
            left[length] -= 1
            room -= length
        repeats = min([counts[length] // (counts[length] - left[length]) for length in pattern])
        for length in pattern:
            counts[length] -= repeats
        yield pattern, repeats
