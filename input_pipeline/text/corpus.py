"""A whole source's captions, tokenized before training."""

import itertools
import json
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from input_pipeline.io import columns
from input_pipeline.text.tokenizer import MAX_CHARACTERS, RaggedTokens, Tokenizer
from input_pipeline.text.vocabulary import Vocabulary, steps_of

FEW = 4096  # captions, among which too few words repeat to gain anything
MOST_WORDS = 1_000_000  # that are remembered
_LETTER_BY_LETTER = {"BertNormalizer", "Lowercase", "StripAccents", "NFC", "NFD", "NFKC", "NFKD"}


def tokenize_all(tokenizer: Tokenizer, captions: pa.Array) -> RaggedTokens:
    """As `tokenizer.tokenize`, plus an empty caption at the end, which stands in where a text is missing."""
    by_word = len(captions) > FEW and _splits_at_whitespace(tokenizer.vocabulary)
    tokenize = _Words(tokenizer) if by_word else lambda texts: tokenizer.tokenize(texts.to_pylist())
    return join(tokenizer, (tokenize(captions[rows]) for rows in columns.chunks(len(captions))))


def join(tokenizer: Tokenizer, chunks: Iterable[RaggedTokens]) -> RaggedTokens:
    """The chunks end to end, and then the empty caption."""
    ids, offsets = columns.Numbers(np.min_scalar_type(tokenizer.vocabulary.size)), columns.Numbers(np.int64)
    for tokens in itertools.chain(chunks, [tokenizer.tokenize([""])]):
        offsets.add(ids.count + tokens.offsets[:-1])
        ids.add(tokens.ids)
    offsets.add([ids.count])
    return RaggedTokens(ids.finish(), offsets.finish())


def end_to_end(tokenizer: Tokenizer, parts: Sequence[RaggedTokens]) -> RaggedTokens:
    """Several results of `tokenize_all` as one."""
    captions = (RaggedTokens(ids[: offsets[-2]], offsets[:-1]) for ids, offsets in parts)
    return parts[0] if len(parts) == 1 else join(tokenizer, captions)


class _Words:
    """Tokenizes captions word by word, and each word only once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._prefix, self._tokenizer = tokenizer.framing.prefix, tokenizer.with_prefix("")
        self._known, self._tokens = columns.as_text([]), tokenizer.tokenize([])

    def __call__(self, captions: pa.Array) -> RaggedTokens:
        captions = captions.cast(pa.large_string())
        if pc.max(pc.binary_length(captions)).as_py() > MAX_CHARACTERS:
            captions = pc.utf8_slice_codeunits(captions, 0, MAX_CHARACTERS)
        if self._prefix:
            captions = pc.binary_replace_slice(captions, 0, 0, self._prefix)
        split = pc.split_pattern(captions, " ")
        known = self._known[:MOST_WORDS]  # the first to appear, which include the common ones
        words = pa.concat_arrays([known, split.flatten()]).dictionary_encode()
        new = self._tokenizer.tokenize(words.dictionary[len(known) :].to_pylist())
        end = self._tokens.offsets[len(known)]
        ids = np.concatenate([self._tokens.ids[:end], new.ids])
        offsets = np.concatenate([self._tokens.offsets[: len(known)], end + new.offsets])
        self._known, self._tokens = words.dictionary, RaggedTokens(ids, offsets)

        word = words.indices.to_numpy()[len(known) :]
        counts = np.diff(offsets)[word]
        ends = np.concatenate([[0], counts.cumsum()])
        return RaggedTokens(ids[columns.ranges(offsets[word], counts)], ends[split.offsets.to_numpy()])


def _splits_at_whitespace(vocabulary: Vocabulary) -> bool:
    """True if the tokenizer splits at whitespace first, as BERT's does, so words can be tokenized one by one."""
    if vocabulary.file_name != "tokenizer.json":
        return False
    settings = json.loads(vocabulary.to_bytes())
    return (
        settings["model"]["type"] == "WordPiece"
        and settings["pre_tokenizer"] == {"type": "BertPreTokenizer"}
        and all(step["type"] in _LETTER_BY_LETTER for step in steps_of(settings["normalizer"], "normalizers"))
        and not any(" " in token["content"] for token in settings["added_tokens"])
    )
