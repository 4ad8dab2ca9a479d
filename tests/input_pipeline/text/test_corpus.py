import numpy as np
import pytest
from tokenizers import normalizers

from input_pipeline.io import columns
from input_pipeline.text import corpus, vocabulary
from input_pipeline.text.learn_vocabulary import learn_sentencepiece, learn_wordpiece
from input_pipeline.text.tokenizer import Framing, Tokenizer

BITS = [*"abcdeé,!猫Σ\t\n\u0301\u00a0\u200b¨", "A", "[SEP]", "x" * 60, "dog", " ", " ", " ", "  "]


@pytest.mark.parametrize("kind", ["learned", "bert", "sentencepiece"])
def test_a_source_is_tokenized_as_its_captions_are_one_by_one(monkeypatch, kind):
    rng = np.random.default_rng(0)
    captions = ["".join(rng.choice(BITS, rng.integers(12))) for _ in range(1000)]
    pieces = (learn_sentencepiece if kind == "sentencepiece" else learn_wordpiece)(captions[:50], 100)
    if kind == "bert":
        ids = {piece: index for index, piece in enumerate(pieces.pieces())}
        pieces = vocabulary.HuggingFaceVocabulary(vocabulary.wordpiece(ids, normalizers.BertNormalizer()))
    assert corpus._splits_at_whitespace(pieces) == (kind != "sentencepiece")
    for module, name, value in [(columns, "CHUNK", 90), (columns, "IN_MEMORY", 500), (corpus, "FEW", 0)]:
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(corpus, "MOST_WORDS", 300)
    for cleaning, prefix in ("none", ""), ("lower", "A b"), ("canonical", "b: "):
        tokenizer = Tokenizer(pieces, Framing(8, cleaning=cleaning, prefix=prefix))
        got, wanted = corpus.tokenize_all(tokenizer, columns.as_text(captions)), tokenizer.tokenize([*captions, ""])
        np.testing.assert_array_equal(got.ids, wanted.ids)
        np.testing.assert_array_equal(got.offsets, wanted.offsets)
