"""Several captions to a row, so that the text tower does almost no work on padding."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from input_pipeline.text.tokenizer import Tokens

Lengths = Int[np.ndarray, " captions"]

OVERFLOWS = 1e-4  # the fraction of steps that may overflow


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
    """Writes each caption at its start in the flattened rows."""
    is_token = np.arange(tokens.ids.shape[1]) < tokens.lengths[:, None]
    owner, position = np.nonzero(is_token)
    places = start[owner] + position
    ids = np.zeros(shape, np.int32)
    ids.reshape(-1)[places] = tokens.ids[owner, position]
    caption = np.full(shape, -1, np.int32)
    caption.reshape(-1)[places] = owner
    return PackedText(ids, caption, start.astype(np.int32), tokens.lengths)


def one_to_a_row(tokens: Tokens, width: int) -> PackedText:
    """Gives each caption a row of its own."""
    count = len(tokens.lengths)
    return pack(tokens, np.arange(count) * width, Shape(count, width))


def pack_parts(tokens: Tokens, start: Int[np.ndarray, "parts captions"], shape: Shape) -> PackedText:
    """Packs several microbatches, each at the starts that `place` gave it."""
    ids = tokens.ids.reshape(*start.shape, -1)
    lengths = tokens.lengths.reshape(start.shape)
    packed = [pack(Tokens(ids[part], lengths[part]), start[part], shape) for part in range(len(start))]
    return PackedText(*(np.concatenate(field) for field in zip(*packed, strict=True)))


def batches(tokens: Tokens, shape: Shape, most_in_a_row: int) -> Iterator[tuple[Int[np.ndarray, " n"], PackedText]]:
    """Packs any number of captions into batches of one shape.

    Yields:
        The numbers of a batch's captions, and the batch. Its `start` and `length` are repeated to a fixed size.
    """
    least_length = math.ceil(shape.width / most_in_a_row)
    starts = place(np.maximum(tokens.lengths, least_length), shape.width)
    batch, start = np.divmod(starts, shape.rows * shape.width)
    capacity = shape.rows * most_in_a_row
    for number in range(batch.max() + 1):
        chosen = np.flatnonzero(batch == number)
        text = pack(tokens.take(chosen), start[chosen], shape)
        yield chosen, text._replace(start=np.resize(text.start, capacity), length=np.resize(text.length, capacity))


def holding(shape: Shape, start: int) -> Shape:
    """Returns `shape` or, if a caption that starts there would overflow it, the next of a few larger ones."""
    while shape.rows * shape.width <= start:
        shape = Shape(math.ceil(1.25 * shape.rows), shape.width)
    return shape


def widths_for(longest: int) -> list[int]:
    """Returns the widths of row that are worth trying: the longest caption's, and some multiples of 8 above it."""
    rounded = {8 * math.ceil(longest * factor / 8) for factor in (1, 1.5, 2, 3)}
    return sorted({longest} | rounded)


def choose_shape(rows: Mapping[int, Sequence[int]], parts: int) -> Shape:
    """Returns the cheapest shape that seldom overflows, so that one compilation serves a run.

    Args:
        rows: For each width, the rows that some typical microbatches need.
        parts: The microbatches of a step, any of which can make it overflow.
    """
    # Divided by `parts` twice, since the further out, the more the real tail exceeds the normal one.
    deviations = -statistics.NormalDist().inv_cdf(OVERFLOWS / parts**2)
    shapes = []
    for width, needed in rows.items():
        seldom_exceeded = math.ceil(np.mean(needed) + deviations * np.std(needed))
        shapes.append(Shape(max(*needed, seldom_exceeded), width))
    return min(shapes, key=_cost)


def _cost(shape: Shape) -> float:
    # Wide rows pack tighter but attend over more. At 512 tokens attention costs about what the rest of a block does.
    return shape.rows * shape.width * (1 + shape.width / 512)


def rows_needed(lengths: Lengths, width: int) -> int:
    """Returns how many rows `place` fills with these captions."""
    return sum(repeats for _, repeats in _patterns(lengths, width))


def place(lengths: Lengths, width: int) -> Int[np.ndarray, " captions"]:
    """Returns where each caption starts in the flattened rows. None crosses the end of a row."""
    # A slot is one place in a pattern. It takes a caption of its length in each row that repeats the pattern.
    slots = []
    row = 0
    for pattern, repeats in _patterns(lengths, width):
        offset = row * width
        for length in pattern:
            slots.append((length, offset, repeats))
            offset += length
        row += repeats

    # With both sorted by length, the captions fill the slots in order.
    _, slot_starts, slot_rows = np.array(sorted(slots)).T
    captions_before_slot = slot_rows.cumsum() - slot_rows
    row_in_slot = np.arange(len(lengths)) - np.repeat(captions_before_slot, slot_rows)
    start = np.empty(len(lengths), np.int64)
    start[np.argsort(lengths, kind="stable")] = np.repeat(slot_starts, slot_rows) + width * row_in_slot
    return start


def _patterns(lengths: Lengths, width: int) -> Iterator[tuple[list[int], int]]:
    """Yields the lengths that share a row, and the number of such rows. Working on counts makes any batch cheap."""
    counts = np.bincount(lengths, minlength=width + 1).tolist()
    present = [length for length in range(width, 0, -1) if counts[length]]
    while present:
        pattern = _fill_row(present, counts, width)
        repeats = min([counts[length] // pattern.count(length) for length in pattern])
        for length in pattern:
            counts[length] -= repeats
        yield pattern, repeats
        present = [length for length in present if counts[length]]


def _fill_row(present: list[int], counts: list[int], width: int) -> list[int]:
    """Chooses the lengths of one row, mostly the longest that still fits. `present` is in descending order."""
    pattern: list[int] = []
    left = counts.copy()
    room = width
    fitting = present
    while fitting:
        length = fitting[0]
        if pattern and length < room <= 2 * length:  # a pair that fills the row exactly beats the longest that fits
            length = _first_of_exact_pair(fitting, left, room) or length
        pattern.append(length)
        left[length] -= 1
        room -= length
        fitting = [length for length in fitting if length <= room and left[length]]
    return pattern


def _first_of_exact_pair(fitting: list[int], left: list[int], room: int) -> int | None:
    """Returns one length of the commonest pair that adds up to `room`, or None if there is no such pair."""
    best = None
    most = 0
    for length in fitting:
        if left[length] <= most or left[room - length] <= most:
            continue
        if 2 * length == room and left[length] < 2:  # a caption cannot pair with itself
            continue
        best = length
        most = min(left[length], left[room - length])
    return best
