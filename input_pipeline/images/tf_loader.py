"""The tf.data pipeline that reads, decodes, resizes and augments ordinary JPEGs and PNGs. Python sees only chunks.

Import it only after `io.tf.tensorflow()` has returned TensorFlow.
"""

import collections
import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from jaxtyping import Int, Shaped, UInt8

from input_pipeline.images import tf_augment, tf_images
from input_pipeline.images.augment import Augmentation, Draws
from input_pipeline.images.decoding import Preprocessing
from input_pipeline.io.tf import cores, without_autotune

Files = Shaped[np.ndarray, "n 2"]  # of bytes objects: each image's path or else its content, with the other empty
Tag = TypeVar("Tag")


def decode_chunks(
    chunks: Iterator[tuple[Tag, Files, Draws]], preprocessing: Preprocessing, augmentation: Augmentation
) -> Generator[tuple[Tag, Int[np.ndarray, " done"], UInt8[np.ndarray, "done size size 3"]]]:
    """Decodes chunks on all cores, in order.

    Yields:
        Each chunk's tag, the rows that were decoded, and their pixels. Odd and unreadable files are left out.
    """
    tags: collections.deque[Tag] = collections.deque()
    errors: list[Exception] = []

    def next_chunk() -> tuple[Files, Draws]:
        try:
            tag, files, draws = next(chunks)
        except Exception as error:  # the end, or an error that tf.data would bury in one of its own
            errors.append(error)
            return np.empty((0, 2), object), np.empty((0, augmentation.draws))
        tags.append(tag)
        return files, draws

    dataset = (
        tf.data.Dataset.from_tensors(0)
        .repeat()
        .map(lambda _: tuple(tf.numpy_function(next_chunk, [], (tf.string, tf.float64))))
        .take_while(lambda files, _: tf.size(files) > 0)
        .interleave(_chunk_decoder(preprocessing, augmentation), cores(), num_parallel_calls=cores())
    )
    for rows, pixels in without_autotune(dataset).as_numpy_iterator():
        yield tags.popleft(), rows[:-1], pixels[:-1]  # without the spare row
    if not isinstance(errors[0], StopIteration):
        raise errors[0]


@functools.lru_cache(8)  # tracing RandAugment takes seconds
def _chunk_decoder(preprocessing: Preprocessing, augmentation: Augmentation) -> Callable[..., tf.data.Dataset]:
    def read(row: tf.Tensor, file: tf.Tensor, draws: tf.Tensor) -> tuple[tf.Tensor, ...]:
        path, given_content = file[0], file[1]
        content = tf.cond(path == b"", lambda: given_content, lambda: tf.io.read_file(path))
        return row, content, draws, tf_images.is_ordinary(content)

    def decode(row: tf.Tensor, content: tf.Tensor, draws: tf.Tensor, ordinary: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return row, tf_augment.apply(tf_images.decode(content), preprocessing, augmentation, draws)

    @tf.function(
        input_signature=[tf.TensorSpec([None, 2], tf.string), tf.TensorSpec([None, augmentation.draws], tf.float64)],
        autograph=False,
    )
    def decode_chunk(files: tf.Tensor, draws: tf.Tensor) -> tf.data.Dataset:
        images = tf.data.Dataset.from_tensor_slices((tf.range(tf.shape(files)[0]), files, draws))
        images = _map_inline(images, read)
        images = images.filter(lambda row, content, draws, ordinary: ordinary)
        images = _map_inline(images, decode).ignore_errors()
        # With a last row to spare, a chunk gives one batch even if all its images are left out.
        spare = tf.data.Dataset.from_tensors((-1, tf.zeros([preprocessing.size, preprocessing.size, 3], tf.uint8)))
        return images.concatenate(spare).batch(tf.shape(files, tf.int64)[0] + 1)

    return decode_chunk


def _map_inline(dataset: tf.data.Dataset, function: Callable[..., Any]) -> tf.data.Dataset:
    """Maps a dataset with all operations on the calling thread. Handing each to a pool costs more than most take.

    A condition's branch still goes to the pool, and its caller waits. So conditions must not nest: with every thread of
    the pool waiting for an inner one, none would be left to run it.
    """
    with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR"):
        traced = tf.function(function, autograph=False).get_concrete_function(*dataset.element_spec)
    mapped = tf.raw_ops.MapDataset(
        input_dataset=tf.data.experimental.to_variant(dataset),
        other_arguments=[],
        f=traced,
        output_types=traced.output_dtypes,
        output_shapes=traced.output_shapes,
        use_inter_op_parallelism=False,
    )
    element_spec = tuple(map(tf.TensorSpec, traced.output_shapes, traced.output_dtypes))
    return tf.data.experimental.from_variant(mapped, element_spec)
