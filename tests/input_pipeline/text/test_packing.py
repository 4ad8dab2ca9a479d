import numpy as np
import pytest

from input_pipeline.text import packing
from input_pipeline.text.tokenizer import Tokens


def tokens_of(lengths, rng):
    ids = rng.integers(1, 1000, (len(lengths), lengths.max()))
    return Tokens(ids * (np.arange(lengths.max()) < lengths[:, None]), lengths.astype(np.int32))


def first_fit_decreasing(lengths, width):
    rows = []
    for length in sorted(lengths, reverse=True):
        row = next((row for row in rows if sum(row) + length <= width), None)
        rows.append([length]) if row is None else row.append(length)
    return len(rows)


def test_packing_is_lossless_and_about_as_tight_as_first_fit():
    rng = np.random.default_rng(0)
    for _ in range(100):
        width = int(rng.integers(1, 50))
        tokens = tokens_of(rng.integers(1, rng.integers(1, width + 1) + 1, rng.integers(1, 80)), rng)
        rows = packing.rows_needed(tokens.lengths, width)
        assert rows <= 1.1 * first_fit_decreasing(tokens.lengths, width) + 1
        for packed in packing.pack_parts(tokens, 1, packing.Shape(rows, width)), packing.one_to_a_row(tokens, width):
            assert (packed.caption >= 0).sum() == np.count_nonzero(packed.ids) == tokens.lengths.sum()
            for caption, (start, length) in enumerate(zip(packed.start, packed.length, strict=True)):
                row, column = divmod(start, width)
                assert packed.ids[row, column : column + length].tolist() == tokens.ids[caption, :length].tolist()
                assert (packed.caption[row, column : column + length] == caption).all()


def test_the_chosen_shape_wastes_little_and_seldom_overflows():
    lengths = np.random.default_rng(0).poisson(13, (128, 256)).clip(3, 32)
    shape = packing.choose_shape(list(lengths[:64]), 32)
    assert lengths.sum(1).mean() > 0.88 * shape.rows * shape.width
    assert sum(packing.rows_needed(batch, shape.width) > shape.rows for batch in lengths[64:]) <= 1


@pytest.mark.parametrize("rows", [2, 8])
def test_hosts_agree_on_the_shape_when_one_part_overflows(rows):
    tokens, shape = tokens_of(np.repeat([2, 2, 2, 8], 8), np.random.default_rng(0)), packing.Shape(rows, 8)
    hosts = [packing.pack_parts(tokens, 4, shape, mine) for mine in (slice(2), slice(2, 4))]
    assert hosts[0].ids.shape == hosts[1].ids.shape
    for whole, *halves in zip(packing.pack_parts(tokens, 4, shape), *hosts, strict=True):
        np.testing.assert_array_equal(whole, np.concatenate(halves))
