import numpy as np
import pytest

from input_pipeline import sampler
from input_pipeline.sampler import LaneSampler, MixtureSampler, Sample, Sampler


def drawn(source, steps):
    return Sample(*map(np.concatenate, zip(*map(source, steps), strict=True)))


@pytest.mark.parametrize(("examples", "batch_size"), [(5, 12), (100, 10), (1003, 64)])
@pytest.mark.parametrize(("block", "window"), [(1024, 1024), (8, 4), (7, 1)])
def test_each_epoch_is_a_new_permutation(monkeypatch, examples, batch_size, block, window):
    monkeypatch.setattr(sampler, "BLOCK", block)
    monkeypatch.setattr(sampler, "WINDOW", window)
    draw = drawn(Sampler(np.arange(examples), batch_size, 0, False), range(3 * examples // batch_size + 1))
    epochs = [tuple(draw.pair[draw.epoch == epoch]) for epoch in range(3)]
    assert all(sorted(epoch) == list(range(examples)) for epoch in epochs) and len(set(epochs)) == 3


def test_a_step_depends_on_the_seed_and_not_on_earlier_calls():
    used, fresh, other = (Sampler(np.arange(90) // 3, 8, seed, True) for seed in (0, 0, 1))
    drawn(used, range(20))
    assert used(7).pair.tolist() == fresh(7).pair.tolist() != other(7).pair.tolist()


def test_the_order_never_changes():
    """A resumed run relies on the order of the version that started it."""
    assert Sampler(np.arange(3000), 4, 0, False)(751).pair.tolist() == [301, 180, 562, 1209]
    assert Sampler(np.arange(3000) // 5, 4, 1, True)(3).pair.tolist() == [2707, 1011, 2289, 2898]


def test_by_image_visits_each_image_once_and_every_caption_in_time():
    picture = np.array([9, 0, 4, 9, 9, 2, 0])
    draw = drawn(Sampler(picture, 4, 0, True), range(40))
    assert (np.sort(picture[draw.pair].reshape(40, 4)) == [0, 2, 4, 9]).all()
    assert set(draw.pair) == set(range(7))


@pytest.mark.parametrize("examples", [10_000, 1_200_000], ids=["one window", "two windows"])
def test_class_sorted_input_mixes(examples):
    source = Sampler(np.arange(examples), 250, 0, False)
    for step in 0, examples // 250 - 1:
        counts = np.bincount(source(step).pair * 10 // examples, minlength=10)
        assert counts.min() > 8 and counts.max() < 50


@pytest.mark.parametrize("examples", [4_000_000_000, 2**32 + 12_345])
def test_positions_and_examples_past_32_bits(examples):
    """No data is needed: the sampler reads only the number of pairs."""
    sampler = Sampler(np.broadcast_to(0, examples), 32_768, 0, False)
    last, turn = examples // 32_768, examples % 32_768
    drawn = [sampler(step) for step in (last - 1, last)]
    assert drawn[1].epoch.tolist() == [0] * turn + [1] * (32_768 - turn)
    assert all(len(set(each.pair[each.epoch == 0])) == np.sum(each.epoch == 0) for each in drawn)
    assert 0 <= drawn[0].pair.min() < 2**30 and 2**31 < drawn[0].pair.max() < examples


def test_lanes_number_their_examples_past_32_bits():
    pairs = np.broadcast_to(0, 2**32 // 64 + 10**7)
    lanes = [MixtureSampler([pairs] * 2, [1, 3], 512, 0, False, place=(0, n + 1), lanes=64) for n in (62, 63)]
    sample = LaneSampler(lanes, [2 * len(pairs)] * 2, 62, 64, 128 * len(pairs))(10**6)
    assert sample.example.max() > 2**32 and (sample.example % 64).tolist() == [62] * 512 + [63] * 512
    np.testing.assert_array_equal(sample.example // 64, sample.pair % (2 * len(pairs)))
    # Each source has had a quarter, or three, of the lane's 512 million turns.
    np.testing.assert_array_equal(np.unique(sample.epoch), [128_000_000 // len(pairs), 384_000_000 // len(pairs)])
