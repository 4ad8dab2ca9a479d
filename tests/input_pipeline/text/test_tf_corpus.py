import numpy as np
import pytest

from input_pipeline.io import columns
from input_pipeline.text import tf_corpus, tf_tokenizer
from input_pipeline.text.corpus import tokenize_all
from tests import toys

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("faithful", [True, False])
def test_the_ids_are_the_tokenizers_even_if_the_twin_differs(faithful, monkeypatch):
    rng, tokenizer, outside = np.random.default_rng(0), toys.model().tokenizer, []
    words = [*toys.COLOURS, *toys.THINGS, "Café", "犬", "dogs!", "\n"]
    captions = columns.as_text([" ".join(rng.choice(words, rng.integers(9))) for _ in range(250)])
    monkeypatch.setattr(tf_corpus, "BATCH", 100)
    monkeypatch.setattr(tf_corpus, "tokenize_all", lambda *given: outside.append(1) or tokenize_all(*given))
    if not faithful:
        cut = tf_tokenizer.GraphTokenizer.tokenize
        monkeypatch.setattr(tf_tokenizer.GraphTokenizer, "tokenize", lambda twin, texts: cut(twin, texts) + 1)
    np.testing.assert_equal(tf_corpus.tokenize_in_graph(tokenizer, captions), tokenize_all(tokenizer, captions))
    assert bool(outside) != faithful
