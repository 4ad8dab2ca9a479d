"""Where each tower's features come from."""

from pathlib import Path

import numpy as np
import pytest

from lit_jax import features
from lit_jax.features import External, Live, Stored, StoredBlocks
from lit_jax.models.cut import Cut

FOLDER = Path("store")
CUT = Cut.after(blocks=1, tokens=5, width=16, taps=None)


@pytest.mark.parametrize(
    ("changes", "cuts", "image", "text"),
    [
        ({"locking": "LU"}, None, Stored, Live),
        ({"locking": "LL"}, None, Stored, Stored),
        ({"locking": "UL"}, None, Live, Stored),
        ({"locking": "UU"}, None, Live, Live),
        ({"locking": "UU"}, CUT, StoredBlocks, Live),
        ({"locking": "UU", "augment.flip": True}, CUT, Live, Live),
        ({"locking": "LL", "augment.flip": True}, None, Live, Stored),
        ({"locking": "LL", "text.random_windows": True}, None, Stored, Live),
        ({"locking": "LL", "data.store": "off"}, None, Live, Live),
    ],
)
def test_only_what_never_changes_is_stored(toy, changes, cuts, image, text):
    config = toy.config(**changes)
    sides = features.choose(config, FOLDER, cuts)
    assert (type(sides.image), type(sides.text)) == (image, text)
    assert (features.why_nothing_is_stored(sides) is not None) == (image is text is Live)
    assert not any(map(features.has_store, features.choose(config, None, cuts)))


def test_given_embeddings_need_no_store(toy, tmp_path):
    np.save(tmp_path / "given.npy", np.ones((4, 16), np.float32))
    sides = features.choose(toy.config(data__train=tmp_path / "given.npy"), FOLDER)
    assert sides.image == External() and "holds the embeddings" in features.why_nothing_is_stored(sides)


def test_a_teachers_images_are_stored_although_the_students_tower_trains(toy):
    sides = features.for_teacher(toy.config(locking="UL"), FOLDER)
    assert sides.image == Stored(FOLDER, "float16") and isinstance(sides.text, Live)
    assert isinstance(features.for_teacher(toy.config(augment__flip=True), FOLDER).image, Live)


def test_a_finished_tower_uses_the_store_that_the_user_names(toy):
    def chosen(store, folder):
        return features.for_finished_tower(toy.config(data__store=store).data, folder)

    assert chosen(None, FOLDER).folder == FOLDER and chosen("mine", FOLDER).folder.name == "mine"
    assert isinstance(chosen("off", FOLDER), Live) and isinstance(chosen(None, None), Live)
