import numpy as np
import pytest
from PIL import Image

from input_pipeline.images.augment import OPERATIONS, Augmentation, random_box
from input_pipeline.images.decoding import Preprocessing

IMAGE = np.random.default_rng(0).integers(40, 200, (32, 48, 3), np.uint8)


def augmented(augmentation, seed):
    (draws,) = augmentation.draw(np.random.default_rng(seed), slice(0, 1))
    return augmentation(IMAGE, Preprocessing(16), draws).tobytes()


def test_the_seed_alone_decides():
    first, again = ([augmented(Augmentation(0.3, True, 2), seed) for seed in range(20)] for _ in range(2))
    assert first == again and len(set(first)) == 20


def test_the_default_only_preprocesses_and_a_flip_only_mirrors():
    plain = Preprocessing(16)(IMAGE)
    assert not Augmentation() and augmented(Augmentation(), 0) == plain.tobytes()
    flips = {augmented(Augmentation(flip=True), seed) for seed in range(20)}
    assert flips == {plain.tobytes(), plain[:, ::-1].tobytes()}


@pytest.mark.parametrize(("width", "height"), [(100, 100), (64, 48), (1, 1), (1000, 3), (3, 1000)])
def test_boxes_stay_inside(width, height):
    rng = np.random.default_rng(0)
    for _ in range(200):
        left, top, right, bottom = random_box(width, height, 0.3, rng.random(22))
        assert 0 <= left < right <= width and 0 <= top < bottom <= height
        assert 0.749 < (right - left) / (bottom - top) < 1.334
        assert 3 in (width, height) or (right - left) * (bottom - top) > 0.299 * width * height


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations(name):
    low, zero, high = (np.asarray(OPERATIONS[name](Image.fromarray(IMAGE), level)) for level in (-1.0, 0.0, 1.0))
    for changed in low, high:
        assert changed.shape == IMAGE.shape and (changed == IMAGE).all() == (name == "identity")
    assert (zero == IMAGE).all() == (name not in ("autocontrast", "equalize"))
