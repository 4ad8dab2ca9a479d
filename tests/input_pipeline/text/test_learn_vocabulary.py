import unicodedata

import numpy as np
import pytest

from input_pipeline.errors import InputError
from input_pipeline.text import vocabulary
from input_pipeline.text.learn_vocabulary import LEARNERS

WORDS = ["año", "ano", "й", "и", "が", "か", "dog", "dogs", "running", "runs", "café", "한국", "狗"]
CAPTIONS = [" ".join(row) for row in np.random.default_rng(0).choice(WORDS, (200, 4))]


@pytest.mark.parametrize("learn", LEARNERS.values())
def test_accents_count_but_case_and_composition_do_not(learn):
    learned = learn(CAPTIONS, 60)
    ids = learned.encode(WORDS)
    assert len(set(map(tuple, ids))) == len(WORDS)
    assert not any("unk" in learned.pieces()[piece].lower() for word in ids for piece in word)
    assert learned.encode([unicodedata.normalize("NFD", word) for word in WORDS]) == ids
    assert learned.encode([word.upper() for word in WORDS]) == ids
    assert learned.encode([unicodedata.normalize("NFD", word.upper()) for word in WORDS]) == ids


@pytest.mark.parametrize("learn", LEARNERS.values())
def test_learning_repeats_and_survives_saving(learn, tmp_path):
    learned = learn(CAPTIONS, 60)
    assert all(learn(CAPTIONS, 60).to_bytes() == learned.to_bytes() for _ in range(4))
    (tmp_path / learned.file_name).write_bytes(learned.to_bytes())
    read = vocabulary.read(tmp_path / learned.file_name)
    assert (read.encode(CAPTIONS), read.start, read.end) == (learned.encode(CAPTIONS), learned.start, learned.end)


def test_too_small_a_size_names_the_setting():
    with pytest.raises(InputError, match="vocab_size=5"):
        LEARNERS["sentencepiece"](CAPTIONS, 5)
