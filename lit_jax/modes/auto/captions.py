"""What a sample of the captions says about the text towers that can read them."""

import re

import numpy as np

from input_pipeline.pairs import Pairs
from input_pipeline.text.tokenizer import Tokenizer

SAMPLE = 2000  # captions
ENGLISH = 0.7  # the least fraction of English words that an English vocabulary has whole
UNREAD = 0.1  # the fraction of unknown tokens from which a model does not read the captions


def sample(pairs: Pairs) -> list[str]:
    rows = np.linspace(0, len(pairs) - 1, min(len(pairs), SAMPLE)).astype(int)
    return pairs.captions.take(rows).to_pylist()


def can_read(tokenizer: Tokenizer, captions: list[str]) -> bool:
    ids = tokenizer.tokenize(captions).ids
    return bool(np.count_nonzero(ids == tokenizer.vocabulary.unknown) <= UNREAD * len(ids))


def are_english(english: Tokenizer, captions: list[str]) -> bool:
    """Whether most words are one known token of an English vocabulary."""
    words = re.findall(r"[^\W\d_]{2,}", " ".join(captions))
    ids, offsets = english.tokenize(words)
    single_tokens = ids[offsets[:-1][np.diff(offsets) == 1]]
    return bool(np.count_nonzero(single_tokens != english.vocabulary.unknown) >= ENGLISH * len(words))


def max_tokens(tokenizer: Tokenizer, captions: list[str]) -> int:
    """Returns a length that has room for nearly all the captions."""
    lengths = np.diff(tokenizer.tokenize(captions).offsets)
    needed = np.quantile(lengths, 0.95) + 2  # with the start and end tokens
    return int(np.clip(8 * np.ceil(needed / 8), 16, 64))
