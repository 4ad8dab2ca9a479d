import numpy as np
import pytest

from input_pipeline import sampler
from input_pipeline.sampler import Sample, Sampler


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


def test_by_picture_visits_each_picture_once_and_every_caption_in_time():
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
