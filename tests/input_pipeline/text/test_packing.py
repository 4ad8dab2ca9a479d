import numpy as np
import pytest

from input_pipeline.text import packing
from input_pipeline.text.tokenizer import Tokens
from tests import towers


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
        for packed in towers.packed(tokens, width), packing.one_to_a_row(tokens, width):
            assert (packed.caption >= 0).sum() == np.count_nonzero(packed.ids) == tokens.lengths.sum()
            for caption, (start, length) in enumerate(zip(packed.start, packed.length, strict=True)):
                row, column = divmod(start, width)
                assert packed.ids[row, column : column + length].tolist() == tokens.ids[caption, :length].tolist()
                assert (packed.caption[row, column : column + length] == caption).all()


def test_batches_have_one_shape_and_hold_each_caption_once():
    rng = np.random.default_rng(0)
    for _ in range(50):
        shape, most = packing.Shape(int(rng.integers(1, 5)), int(rng.integers(1, 50))), int(rng.integers(1, 8))
        tokens, found = tokens_of(rng.integers(1, rng.integers(1, shape.width + 1) + 1, rng.integers(1, 80)), rng), []
        for chosen, packed in packing.batches(tokens, shape, most):
            assert packed.ids.shape == shape and len(packed.start) == len(packed.length) == shape.rows * most
            for place, caption in enumerate(chosen):
                own = np.flatnonzero(packed.caption == place)
                assert packed.ids.ravel()[own].tolist() == tokens.ids[caption, : tokens.lengths[caption]].tolist()
                assert (own[0], len(own)) == (packed.start[place], packed.length[place])
            found += chosen.tolist()
        assert sorted(found) == list(range(len(tokens.lengths)))


@pytest.mark.parametrize(("parts", "full"), [(1, 0.88), (32, 0.85)])
def test_the_chosen_shape_wastes_little_and_seldom_overflows(parts, full):
    lengths = np.random.default_rng(0).poisson(13, (464, 256)).clip(3, 32)
    needs = {width: [packing.rows_needed(batch, width) for batch in lengths[:64]] for width in packing.widths_for(32)}
    shape = packing.choose_shape(needs, parts)
    assert lengths.sum(1).mean() > full * shape.rows * shape.width
    assert np.mean([packing.rows_needed(batch, shape.width) > shape.rows for batch in lengths[64:]]) < 0.01 / parts
