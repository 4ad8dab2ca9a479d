"""Runs the model's tokenizer once for each distinct word of a corpus, which is several times faster for WordPiece.

Arrow looks the words up. A loop over them in Python, as with `functools.lru_cache`, takes twice as long.
"""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from input_pipeline.io import columns
from input_pipeline.text import cleaning
from input_pipeline.text.tokenizer import MAX_CHARACTERS, RaggedTokens, Tokenizer
from input_pipeline.text.vocabulary import steps_of

MOST_WORDS = 1_000_000  # that are remembered: the first to appear, which include the common ones

# These normalisers never look across a space.
_WORD_BY_WORD = {"BertNormalizer", "Lowercase", "StripAccents", "NFC", "NFD", "NFKC", "NFKD"}


def suits(tokenizer: Tokenizer) -> bool:
    """Returns True if a caption's tokens are always those of its words, one after another, as in BERT."""
    vocabulary = tokenizer.vocabulary
    if vocabulary.file_name != "tokenizer.json" or cleaning.repairs(tokenizer.framing.cleaning):
        return False
    settings = json.loads(vocabulary.to_bytes())
    return (
        settings["model"]["type"] == "WordPiece"
        and settings["pre_tokenizer"] == {"type": "BertPreTokenizer"}
        and all(step["type"] in _WORD_BY_WORD for step in steps_of(settings["normalizer"], "normalizers"))
        and not any(" " in token["content"] for token in settings["added_tokens"])
    )


class WordCache:
    """The words that have been seen so far, with their tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._prefix = tokenizer.framing.prefix
        self._tokenizer = tokenizer.with_prefix("")
        self._words = columns.as_text([])
        self._tokens = self._tokenizer.tokenize([])  # a row for each word

    def tokenize(self, captions: pa.Array) -> RaggedTokens:
        """Returns what `Tokenizer.tokenize` does. There must be at least one caption."""
        captions = captions.cast(pa.large_string())
        if pc.max(pc.binary_length(captions)).as_py() > MAX_CHARACTERS:
            captions = pc.utf8_slice_codeunits(captions, 0, MAX_CHARACTERS)
        if self._prefix:
            captions = pc.binary_replace_slice(captions, 0, 0, self._prefix)
        words = pc.split_pattern(captions, " ")
        rows = self._look_up(words.flatten())

        starts = self._tokens.offsets[rows]
        counts = self._tokens.offsets[rows + 1] - starts
        ids = self._tokens.ids[columns.ranges(starts, counts)]
        tokens_before_word = np.concatenate([[0], counts.cumsum()])
        first_words = words.offsets.to_numpy()
        return RaggedTokens(ids, tokens_before_word[first_words])

    def _look_up(self, words: pa.Array) -> Int[np.ndarray, " words"]:
        """Returns each word's row in the cache, after adding the words that are new."""
        known = self._words[:MOST_WORDS]
        old = self._tokens.first(len(known))
        # A dictionary lists values as they first appear, so the known words keep their rows.
        encoded = pa.concat_arrays([known, words]).dictionary_encode()
        new = self._tokenizer.tokenize(encoded.dictionary[len(known) :].to_pylist())

        ids = np.concatenate([old.ids, new.ids])
        offsets = np.concatenate([old.offsets[:-1], len(old.ids) + new.offsets])
        self._words = encoded.dictionary
        self._tokens = RaggedTokens(ids, offsets)
        return encoded.indices.to_numpy()[len(known) :]
