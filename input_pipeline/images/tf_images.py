"""The twin of decoding.py in TensorFlow operations, which hold no GIL. It takes ordinary JPEGs and PNGs only.

Import it only after `io.tf.tensorflow()` has returned TensorFlow.
"""

import math

import numpy as np
import tensorflow as tf
from jaxtyping import Bool, Float, Int, UInt8

from input_pipeline.images.decoding import LARGE, MAX_ASPECT, Preprocessing

Image = UInt8[tf.Tensor, "height width 3"]
Pair = Float[tf.Tensor, "2"]  # float64, down and across

# Each filter's radius and its weight at a distance. Pillow is faster at the other filters, which few towers use.
FILTERS = {
    "bilinear": (1, lambda x: tf.nn.relu(1 - x)),
    "bicubic": (2, lambda x: tf.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (0.5 - 0.5 * x) * tf.nn.relu(2 - x) ** 2)),
}
_BLOCK = 16  # output rows in one matrix product

# The patterns search a whole file, so they may match by chance. Then Pillow decodes it, to the same pixels.
# EXIF's orientation entry (tag 0x0112, in either byte order), unless it is a 16-bit number that means upright.
_TURNED = (
    r"\x12(\x00(\x03\0\0\0\C\0[\x02-\x08]|[\x01\x04-\x10]\0\0\0)"
    r"|\x01(\x03\0\C\0\0\0[\x02-\x08]|[\x01\x04-\x10]\0\C\0\0\0))"
)
_TURNED_BY_XMP = r'tiff:Orientation(="|>)[2-8]'
_ODD_PNG_CHUNKS = "tRNS|acTL|eXIf|Xt(exif|Raw profile type exif|XML:com.adobe.xmp)"  # transparency, frames, EXIF


def is_ordinary(content: tf.Tensor) -> Bool[tf.Tensor, ""]:
    """True for an upright, opaque JPEG or PNG of 8 bits that is not large. A damaged header raises an error."""

    def lacks(pattern: str) -> tf.Tensor:  # RE2 finds a pattern much faster than it matches a whole string
        return tf.strings.length(tf.strings.regex_replace(content, pattern, "", replace_global=False)) == length

    def fits(height: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
        return (height * width <= LARGE) & (height <= MAX_ASPECT * width) & (width <= MAX_ASPECT * height)

    def jpeg() -> tf.Tensor:
        height, width, channels = tf.unstack(tf.io.extract_jpeg_shape(content, tf.int64), 3)
        whole = tf.strings.substr(content, -2, 2) == b"\xff\xd9"
        return fits(height, width) & (channels <= 3) & whole & lacks(_TURNED) & lacks(_TURNED_BY_XMP)

    def png() -> tf.Tensor:
        width, height = tf.unstack(tf.io.decode_raw(tf.strings.substr(content, 16, 8), tf.int32, False), 2)
        depth_and_colour = tf.strings.substr(content, 24, 2)
        opaque = tf.reduce_any(depth_and_colour == [b"\x08\x00", b"\x08\x02", b"\x08\x03"])  # grey, RGB, palette
        return fits(tf.cast(height, tf.int64), tf.cast(width, tf.int64)) & opaque & lacks(_ODD_PNG_CHUNKS)

    length = tf.strings.length(content)
    is_jpeg = tf.strings.substr(content, 0, 3) == b"\xff\xd8\xff"
    is_png = tf.strings.substr(content, 0, 16) == b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
    branch = tf.where(is_jpeg, 0, tf.where(is_png, 1, 2))  # one switch, as conditions must not nest: see tf_loader.py
    return tf.switch_case(branch, [jpeg, png, lambda: tf.constant(False)])


def decode(content: tf.Tensor) -> Image:
    """Decodes an ordinary file to Pillow's pixels. Despite its name, the operation tells a PNG by its content."""
    return tf.io.decode_jpeg(content, 3, dct_method="INTEGER_ACCURATE")


def sides_of(image: Image) -> Pair:
    return tf.cast(tf.shape(image)[:2], tf.float64)


def preprocess(image: Image, preprocessing: Preprocessing) -> Image:
    """Returns what `preprocessing(image)` does, and computes only the pixels within the square."""
    size = preprocessing.size
    sides = sides_of(image)
    resized = _resized_sides(sides, preprocessing)
    if preprocessing.crop_rounding == "even":
        margin = tf.maximum(tf.round((resized - size) / 2), 0)
    else:
        margin = tf.maximum(tf.floor((resized - size) / 2), 0)
    scale = sides / resized
    image = tf.cond(
        tf.reduce_all(sides == resized),  # many data sets are published at the tower's size
        lambda: image[tf.cast(margin[0], tf.int32) :, tf.cast(margin[1], tf.int32) :],
        lambda: resample(image, margin * scale, scale, size, preprocessing.interpolation),
    )
    visible = tf.cast(tf.minimum(resized, size), tf.int32)
    return _centre_in_square(image[: visible[0], : visible[1]], size - visible, preprocessing)


def _resized_sides(sides: Pair, preprocessing: Preprocessing) -> Pair:
    """Returns the sides of the whole image once it is resized, before it is cropped or padded."""
    size = preprocessing.size
    shorter = round(size / preprocessing.crop_share)
    if preprocessing.resize == "crop":
        return tf.floor(shorter * sides / tf.reduce_min(sides))
    if preprocessing.resize == "pad":
        return tf.maximum(tf.round(size * sides / tf.reduce_max(sides)), 1)
    if preprocessing.resize == "squash":
        return tf.constant([size, size], tf.float64)
    return tf.constant([shorter, round(shorter * preprocessing.aspect)], tf.float64)


def _centre_in_square(image: Image, missing: Int[tf.Tensor, "2"], preprocessing: Preprocessing) -> Image:
    """Adds the rows and columns that the image lacks: white ones for `pad`, and black ones for a crop."""
    is_padded = preprocessing.resize == "pad"
    if is_padded or preprocessing.crop_rounding == "even":
        before = missing // 2
    else:
        before = (missing + 1) // 2
    borders = tf.concat([tf.stack([before, missing - before], 1), [[0, 0]]], 0)
    square = tf.pad(image, borders, constant_values=255 if is_padded else 0)
    return tf.ensure_shape(square, [preprocessing.size, preprocessing.size, 3])


def resample(image: Image, start: Pair, scale: Pair, size: int, interpolation: str) -> Image:
    """Resamples a square of `size` pixels that begins at `start`. Each spans `scale` of the image's pixels.

    The part of the square that lies beyond the image is undefined.

    Like Pillow, this filters across, rounds to bytes, and filters down. `tf.image.resize` does not round in between,
    and is slower than Pillow.
    """
    sides = sides_of(image)
    rows_read, weights_down = _weights(sides[0], start[0], scale[0], size, interpolation)
    columns_read, weights_across = _weights(sides[1], start[1], scale[1], size, interpolation)
    top = rows_read[0, 0]
    bottom = rows_read[-1, -1] + 1

    # Only whole rows of a matrix are filtered, so the image is transposed before each pass.
    rows = tf.reshape(image[top:bottom], [bottom - top, -1])
    columns = tf.reshape(tf.transpose(rows), [tf.shape(image)[1], -1])
    columns = _filter_rows(columns, columns_read, weights_across)[:size]
    rows = tf.transpose(tf.reshape(columns, [3 * size, -1]))
    rows = _filter_rows(rows, rows_read - top, weights_down)[:size]
    return tf.reshape(rows, [size, size, 3])


def _weights(
    side: tf.Tensor, start: tf.Tensor, scale: tf.Tensor, size: int, interpolation: str
) -> tuple[Int[tf.Tensor, "blocks span"], Float[tf.Tensor, "blocks block span"]]:
    """Returns the filter's banded matrix in blocks: the inputs that each block of outputs reads, and their weights."""
    radius, weight = FILTERS[interpolation]
    widening = tf.maximum(scale, 1)  # of the filter, which antialiases
    blocks = math.ceil(size / _BLOCK)
    outputs = np.arange(blocks * _BLOCK).reshape(blocks, _BLOCK) + 0.5
    centres = tf.minimum(start + outputs * scale, side) - 0.5
    span = tf.minimum(tf.math.ceil((_BLOCK - 1) * scale + 2 * radius * widening), side)
    first = tf.minimum(tf.maximum(tf.floor(centres[:, :1] - radius * widening) + 1, 0), side - span)
    steps = tf.range(span)
    distances = tf.cast(steps / widening, tf.float32) - tf.cast((centres - first) / widening, tf.float32)[..., None]
    weights = weight(tf.abs(distances))
    return tf.cast(first + steps, tf.int32), weights / tf.reduce_sum(weights, -1, keepdims=True)


def _filter_rows(
    rows: UInt8[tf.Tensor, "rows n"],
    read: Int[tf.Tensor, "blocks span"],
    weights: Float[tf.Tensor, "blocks block span"],
) -> UInt8[tf.Tensor, "outputs n"]:
    """Filters block by block, so that the floats stay in the cache. One batched product takes half as long again."""
    outputs = []
    for block_read, block_weights in zip(tf.unstack(read), tf.unstack(weights), strict=True):
        inputs = tf.cast(tf.gather(rows, block_read), tf.float32)
        outputs.append(to_bytes(block_weights @ inputs))
    return tf.concat(outputs, 0)


def to_bytes(values: Float[tf.Tensor, "*shape"]) -> UInt8[tf.Tensor, "*shape"]:
    """Clips, rounds half up and casts, in one pass."""
    return tf.bitcast(tf.raw_ops.QuantizeV2(input=values, min_range=0, max_range=255, T=tf.quint8).output, tf.uint8)
