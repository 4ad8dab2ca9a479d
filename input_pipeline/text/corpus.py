"""A whole source's captions, tokenized once before training.

tensorflow-text tokenizes the captions of TFRecord sources in a tf.data graph. The model's own tokenizer takes all
other captions, and those too where TensorFlow is absent.
"""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from input_pipeline.errors import InputError
from input_pipeline.io import columns
from input_pipeline.io.tf import cores, without_autotune
from input_pipeline.pairs import Pairs
from input_pipeline.text import cleaning, word_cache
from input_pipeline.text.tf_tokenizer import GraphTokenizer
from input_pipeline.text.tokenizer import RaggedTokens, Tokenizer

log = logging.getLogger(__name__)

GRAPH_BATCH = 4096  # captions that tensorflow-text takes at once
CHECKED = 64  # captions of each such batch that are compared with the model's own tokenizer


def tokenize(tokenizer: Tokenizer, pairs: Pairs) -> RaggedTokens:
    """Returns the tokens of every caption, and then those of an empty one, which stands in for a missing text."""
    if pairs.in_graph and not cleaning.repairs(tokenizer.framing.cleaning):
        try:
            return _join(tokenizer, _graph_chunks(tokenizer, pairs.captions))
        except InputError as error:
            log.info("Tokenizing without tensorflow-text. %s", error)
    return _join(tokenizer, _plain_chunks(tokenizer, pairs.captions))


def end_to_end(tokenizer: Tokenizer, parts: Sequence[RaggedTokens]) -> RaggedTokens:
    """Joins several results of `tokenize` into one, with a single empty caption at its end."""
    if len(parts) == 1:
        return parts[0]
    return _join(tokenizer, (part.first(len(part.offsets) - 2) for part in parts))


def _plain_chunks(tokenizer: Tokenizer, captions: pa.Array) -> Iterator[RaggedTokens]:
    chunks = (captions[rows] for rows in columns.chunks(len(captions)))
    if word_cache.suits(tokenizer):
        return map(word_cache.WordCache(tokenizer).tokenize, chunks)
    return (tokenizer.tokenize(chunk.to_pylist()) for chunk in chunks)


def _graph_chunks(tokenizer: Tokenizer, captions: pa.Array) -> Iterator[RaggedTokens]:
    """Tokenizes in a tf.data graph, on all cores.

    Raises:
        InputError: TensorFlow is absent, the tokenizer has no twin in it, or the twin differs on a checked caption.
    """
    twin = GraphTokenizer(tokenizer)
    tf = twin.tf
    starts = range(0, len(captions), GRAPH_BATCH)

    def batches() -> Iterator[list[str]]:
        for start in starts:
            yield captions[start : start + GRAPH_BATCH].to_pylist()

    @tf.autograph.experimental.do_not_convert
    def tokenize_batch(texts: Any) -> tuple[Any, Any]:
        tokens = twin.tokenize(texts)
        return tokens.values, tokens.row_splits

    dataset = tf.data.Dataset.from_generator(batches, output_signature=tf.TensorSpec([None], tf.string))
    dataset = without_autotune(dataset.map(tokenize_batch, cores(), deterministic=True))
    for start, (ids, offsets) in zip(starts, dataset.as_numpy_iterator(), strict=True):
        tokens = RaggedTokens(ids, offsets)
        sample = captions[start : start + CHECKED].to_pylist()
        if not _equal(tokens.first(len(sample)), tokenizer.tokenize(sample)):
            raise InputError("It splits some of these captions differently from the model's tokenizer.")
        yield tokens


def _equal(one: RaggedTokens, other: RaggedTokens) -> bool:
    return np.array_equal(one.ids, other.ids) and np.array_equal(one.offsets, other.offsets)


def _join(tokenizer: Tokenizer, chunks: Iterable[RaggedTokens]) -> RaggedTokens:
    """Lays the chunks end to end, and then the empty caption."""
    ids = columns.Numbers(np.min_scalar_type(tokenizer.vocabulary.size))
    offsets = columns.Numbers(np.int64)
    for tokens in itertools.chain(chunks, [tokenizer.tokenize([""])]):
        offsets.add(ids.count + tokens.offsets[:-1])
        ids.add(tokens.ids)
    offsets.add([ids.count])
    return RaggedTokens(ids.finish(), offsets.finish())
