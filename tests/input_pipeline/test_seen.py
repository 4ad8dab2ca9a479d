import numpy as np
import pytest

from input_pipeline import seen
from input_pipeline.errors import InputError
from input_pipeline.seen import Seen

IMAGES = np.random.default_rng(0).integers(1, 2**64, (4000, 2), np.uint64)


def test_a_small_set_is_remembered_exactly_and_unreadable_images_are_not():
    images = np.concatenate([np.zeros((1, 2), np.uint64), IMAGES])
    both = Seen.union([Seen.of(images[:100]), Seen.of(images[50:300]), Seen()])
    assert both.is_complete and both.fraction == 1
    assert np.flatnonzero(both.holds(images)).tolist() == list(range(1, 300))


def test_a_large_set_leaves_the_same_uniform_sample_however_it_was_merged(monkeypatch):
    monkeypatch.setattr(seen, "MOST", 300)
    whole = Seen.of(IMAGES[:3000])
    merged = Seen.union(Seen.of(part) for part in np.split(IMAGES[:3000], [10, 1000]))
    np.testing.assert_array_equal(merged.to_bytes(), whole.to_bytes())
    assert len(whole) == 300 and not whole.is_complete and whole.fraction == pytest.approx(0.1, abs=0.02)
    assert whole.holds(IMAGES[:1500]).mean() == pytest.approx(0.1, abs=0.02) and not whole.holds(IMAGES[3000:]).any()


def test_the_stored_form_is_pinned_and_checked():
    stored = Seen.of(np.array([[9, 258], [9, 3]], np.uint64)).to_bytes()
    assert stored.tobytes().hex() == "0100000000000000" + "ff" * 8 + "0300000000000000" + "0201000000000000"
    assert Seen.from_bytes(stored, "model").hashes.tolist() == [3, 258] and not Seen.from_bytes(None, "model")
    with pytest.raises(InputError, match="of model is damaged"):
        Seen.from_bytes(stored[:-1], "model")
    with pytest.raises(InputError, match="newer"):
        Seen.from_bytes(stored + np.uint8(1), "model")
