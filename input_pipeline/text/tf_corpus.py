"""The captions of TFRecord sources, tokenized in a tf.data graph by tensorflow-text."""

import logging
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from input_pipeline.errors import InputError
from input_pipeline.io.tf import cores, without_autotune
from input_pipeline.text import tf_tokenizer
from input_pipeline.text.corpus import join, tokenize_all
from input_pipeline.text.tokenizer import RaggedTokens, Tokenizer

log = logging.getLogger(__name__)

BATCH = 4096  # captions
CHECKED = 64  # of each batch


def tokenize_in_graph(tokenizer: Tokenizer, captions: pa.Array) -> RaggedTokens:
    """As `tokenize_all`, which takes over where the tokenizer has no twin, or the twin differs on a sample."""
    try:
        return join(tokenizer, _batches(tokenizer, captions))
    except InputError as error:
        log.info("Tokenizing outside the graph: %s.", error)
        return tokenize_all(tokenizer, captions)


def _batches(tokenizer: Tokenizer, captions: pa.Array) -> Iterator[RaggedTokens]:
    twin = tf_tokenizer.GraphTokenizer(tokenizer)
    tf, starts = twin.tf, range(0, len(captions), BATCH)

    def tokenize(texts: object) -> tuple[object, object]:
        tokens = twin.tokenize(texts)
        return tokens.values, tokens.row_splits

    texts = tf.data.Dataset.from_generator(
        lambda: (captions[start : start + BATCH].to_pylist() for start in starts),
        output_signature=tf.TensorSpec([None], tf.string),
    )
    dataset = texts.map(tf.autograph.experimental.do_not_convert(tokenize), cores(), deterministic=True)
    for start, (values, splits) in zip(starts, without_autotune(dataset).as_numpy_iterator(), strict=True):
        sample = captions[start : start + CHECKED].to_pylist()
        expected = tokenizer.tokenize(sample)
        if not all(map(np.array_equal, expected, (values[: splits[len(sample)]], splits[: len(sample) + 1]))):
            raise InputError("tensorflow-text tokenizes some of these captions otherwise than the model's tokenizer")
        yield RaggedTokens(values, splits)
