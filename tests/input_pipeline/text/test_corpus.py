"""A source's tokens are those that the tokenizer gives its captions, whichever path makes them."""

import dataclasses

import numpy as np
import pytest
from tokenizers import normalizers

from input_pipeline.io import columns
from input_pipeline.pairs import ImageFiles, Pairs
from input_pipeline.text import corpus, tf_tokenizer, vocabulary, word_cache
from input_pipeline.text.learn_vocabulary import learn_sentencepiece, learn_wordpiece
from input_pipeline.text.tokenizer import MAX_CHARACTERS, Framing, Tokenizer

BITS = [*"abcdeé,!猫Σ\t\n\u0301\u00a0\u200b¨", "A", "[SEP]", "x" * 60, "dog", "&amp;", "<", "Ã", " ", " ", " ", "  "]
RNG = np.random.default_rng(0)
CAPTIONS = ["".join(RNG.choice(BITS, RNG.integers(12))) for _ in range(250)]


def pairs_of(captions, in_graph=False):
    images = ImageFiles("made up", ".", columns.as_text(["a.png"]), 0)
    pairs = Pairs(images, np.zeros(len(captions), int), columns.as_text(captions), np.zeros(1, int))
    return dataclasses.replace(pairs, in_graph=in_graph)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(learn_wordpiece(CAPTIONS[:50], 100), Framing(8))


@pytest.mark.parametrize("learn", [learn_wordpiece, learn_sentencepiece])
def test_a_source_is_tokenized_as_its_captions_are_one_by_one(monkeypatch, learn):
    monkeypatch.setattr(columns, "CHUNK", 90)
    monkeypatch.setattr(columns, "IN_MEMORY", 500)
    monkeypatch.setattr(word_cache, "MOST_WORDS", 40)
    learned = learn(CAPTIONS[:50], 100)
    for cleaning, prefix in ("none", ""), ("lower", "A b"), ("canonical", "b: "), ("open_clip_lower", ""):
        tokenizer = Tokenizer(learned, Framing(8, cleaning=cleaning, prefix=prefix))
        np.testing.assert_equal(corpus.tokenize(tokenizer, pairs_of(CAPTIONS)), tokenizer.tokenize([*CAPTIONS, ""]))


def test_wordpiece_sees_each_word_once(tokenizer, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK", 2)
    encode = tokenizer.vocabulary.encode
    seen = []
    monkeypatch.setattr(tokenizer.vocabulary, "encode", lambda texts: seen.extend(texts) or encode(texts))
    corpus.tokenize(tokenizer, pairs_of(["a dog", "dog b", "b a dog", "c a", "c"]))
    assert sorted(seen) == ["", "a", "b", "c", "dog"]


def test_a_very_long_caption_is_cut_where_the_tokenizer_cuts_it(tokenizer):
    captions = ["é a " * (MAX_CHARACTERS // 4) + "dog", "b"]
    np.testing.assert_equal(corpus.tokenize(tokenizer, pairs_of(captions)), tokenizer.tokenize([*captions, ""]))


def test_a_normaliser_that_looks_across_words_sees_whole_captions():
    ids = {"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "a": 3, "b": 4, "c": 5}
    joining = vocabulary.HuggingFaceVocabulary(vocabulary.wordpiece(ids, normalizers.Replace("a b", "c")))
    tokens = corpus.tokenize(Tokenizer(joining, Framing(8)), pairs_of(["a b", "b a"]))
    assert tokens.ids.tolist() == [5, 4, 3]


def test_parts_are_joined_with_one_empty_caption_at_the_end(tokenizer):
    tokenizer = tokenizer.with_prefix("a ")  # so that the empty caption has a token
    parts = [corpus.tokenize(tokenizer, pairs_of(part)) for part in (CAPTIONS[:7], [], CAPTIONS[7:20])]
    np.testing.assert_equal(corpus.end_to_end(tokenizer, parts), tokenizer.tokenize([*CAPTIONS[:20], ""]))


def test_without_tensorflow_the_tokenizer_takes_tfrecords_too(tokenizer, monkeypatch):
    monkeypatch.setattr(tf_tokenizer, "tensorflow", lambda: None)
    tokens = corpus.tokenize(tokenizer, pairs_of(CAPTIONS, in_graph=True))
    np.testing.assert_equal(tokens, tokenizer.tokenize([*CAPTIONS, ""]))


@pytest.mark.heavy
@pytest.mark.parametrize("faithful", [True, False])
def test_the_graph_gives_the_tokenizers_ids_or_gives_way_to_it(tokenizer, faithful, monkeypatch, caplog):
    monkeypatch.setattr(corpus, "GRAPH_BATCH", 100)
    in_graph = tf_tokenizer.GraphTokenizer.tokenize
    traced = []

    def tokenize(twin, texts):
        traced.append(texts)
        return in_graph(twin, texts) + (0 if faithful else 1)

    monkeypatch.setattr(tf_tokenizer.GraphTokenizer, "tokenize", tokenize)
    with caplog.at_level("INFO", corpus.log.name):
        tokens = corpus.tokenize(tokenizer, pairs_of(CAPTIONS, in_graph=True))
    np.testing.assert_equal(tokens, tokenizer.tokenize([*CAPTIONS, ""]))
    assert traced
    assert ("without tensorflow-text" in caplog.text) != faithful
