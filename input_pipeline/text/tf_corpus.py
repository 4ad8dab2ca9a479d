"""The captions of TFRecord sources, cut into pieces in a tf.data graph by tensorflow-text."""

import logging

import numpy as np
import pyarrow as pa

from input_pipeline.errors import InputError
from input_pipeline.io import columns
from input_pipeline.io.tf import map_on_all_cores
from input_pipeline.text import tf_tokenizer
from input_pipeline.text.corpus import tokenize_all
from input_pipeline.text.tokenizer import RaggedTokens, Tokenizer

log = logging.getLogger(__name__)

BATCH = 4096  # captions
CHECKED = 64  # of each batch


def tokenize_in_graph(tokenizer: Tokenizer, captions: pa.Array) -> RaggedTokens:
    """As `cut_all`, which takes over where the tokenizer has no twin, or the twin differs on a sample."""
    try:
        return _cut(tokenizer, captions)
    except InputError as error:
        log.info("Tokenising outside the graph: %s.", error)
        return tokenize_all(tokenizer, captions)


def _cut(tokenizer: Tokenizer, captions: pa.Array) -> RaggedTokens:
    twin = tf_tokenizer.GraphTokenizer(tokenizer)
    tf, starts = twin.tf, range(0, len(captions), BATCH)

    def cut(texts: object) -> tuple[object, object]:
        pieces = twin.tokenize(texts)
        return pieces.values, pieces.row_splits

    texts = tf.data.Dataset.from_generator(
        lambda: (captions[start : start + BATCH].to_pylist() for start in starts),
        output_signature=tf.TensorSpec([None], tf.string),
    )
    dataset = map_on_all_cores(texts, tf.autograph.experimental.do_not_convert(cut))
    ids, offsets = columns.Numbers(np.min_scalar_type(tokenizer.vocabulary.size)), columns.Numbers(np.int64)
    for start, (values, splits) in zip(starts, dataset.as_numpy_iterator(), strict=True):
        sample = captions[start : start + CHECKED].to_pylist()
        expected = tokenizer.tokenize(sample)
        if not all(map(np.array_equal, expected, (values[: splits[len(sample)]], splits[: len(sample) + 1]))):
            raise InputError("tensorflow-text cuts some of these captions otherwise than the model's tokenizer")
        offsets.add(ids.count + splits[:-1])
        ids.add(values)
    offsets.add([ids.count, ids.count])
    return RaggedTokens(ids.finish(), offsets.finish())
