"""The twin of augment.py in TensorFlow operations. The same draws give the same image, to within rounding.

Import it only after `io.tf.tensorflow()` has returned TensorFlow.
"""

import functools
import math
from collections.abc import Callable

import tensorflow as tf
from jaxtyping import Float

from input_pipeline.images import augment
from input_pipeline.images.decoding import Preprocessing
from input_pipeline.images.tf_images import Image, Pair, preprocess, resample, sides_of, to_bytes


def apply(
    image: Image, preprocessing: Preprocessing, augmentation: augment.Augmentation, draws: Float[tf.Tensor, " draws"]
) -> Image:
    """Returns what `augmentation(image, preprocessing, draws)` does."""
    size = preprocessing.size
    if augmentation.min_crop_area is None:
        image = preprocess(image, preprocessing)
    else:
        start, sides = _random_box(sides_of(image), augmentation.min_crop_area, draws)
        image = resample(image, start, sides / size, size, preprocessing.interpolation)
    image = tf.ensure_shape(image, [size, size, 3])
    if augmentation.flip:
        image = tf.cond(draws[augment.FLIP] < 0.5, lambda: tf.reverse(image, [1]), lambda: image)
    for turn in range(augmentation.randaugment_ops):
        operation_draw = draws[augment.RANDAUGMENT + 2 * turn]
        sign_draw = draws[augment.RANDAUGMENT + 2 * turn + 1]
        level = tf.where(sign_draw < 0.5, -1.0, 1.0) * (augmentation.randaugment_magnitude / 10)
        branches = [functools.partial(OPERATIONS[name], image, level) for name in augment.OPERATIONS]
        chosen = tf.cast(operation_draw * len(branches), tf.int32)
        image = tf.ensure_shape(tf.switch_case(chosen, branches), [size, size, 3])
    return image


def _random_box(sides: Pair, min_area: float, draws: Float[tf.Tensor, " draws"]) -> tuple[Pair, Pair]:
    """Returns where `augment.random_box` starts, and its sides."""
    area = tf.reduce_prod(sides) * (min_area + (1 - min_area) * draws[augment.AREAS])
    aspect = (4 / 3) ** (2 * draws[augment.ASPECTS] - 1)
    fallback = tf.minimum(sides, sides[::-1] * 4 / 3)
    tries = tf.sqrt(tf.stack([area / aspect, area * aspect], 1))
    boxes = tf.concat([tries, [fallback]], 0)
    box = boxes[tf.argmax(tf.reduce_all(boxes <= sides, 1))]  # the first that fits
    return (sides - box) * draws[augment.CORNER], box


def _floats(image: Image) -> Float[tf.Tensor, "size size 3"]:
    return tf.cast(image, tf.float32)


def _truncate(values: Float[tf.Tensor, "size size 3"]) -> Image:
    return to_bytes(values - 0.4999)  # Pillow rounds down. The rest keeps whole numbers whole in float32.


def _look_up(image: Image, table_of: Callable[[tf.Tensor], tf.Tensor]) -> Image:
    """Maps each channel through a table [3, 256] that is made from the histograms [3, 256]."""
    channel_offsets = [0, 256, 512] * image.shape[1]  # so that one flat histogram and one flat table serve all three
    rows = tf.reshape(tf.cast(image, tf.int32), [image.shape[0], -1]) + channel_offsets
    counts = tf.reshape(tf.raw_ops.Bincount(arr=rows, size=768, weights=tf.zeros([0], tf.int32)), [3, 256])
    table = tf.cast(tf.clip_by_value(table_of(counts), 0, 255), tf.uint8)
    return tf.reshape(tf.gather(tf.reshape(table, [-1]), rows), image.shape)


def _autocontrast_table(counts: tf.Tensor) -> tf.Tensor:
    values = tf.range(256, dtype=tf.float64)
    low = tf.reduce_min(tf.where(counts > 0, values, 255), 1, keepdims=True)
    high = tf.reduce_max(tf.where(counts > 0, values, 0), 1, keepdims=True)
    scale = 255 / (high - low)
    return tf.where(high > low, values * scale - low * scale, values)


def _equalize_table(counts: tf.Tensor) -> tf.Tensor:
    below = tf.cumsum(counts, 1, exclusive=True)
    step = tf.reduce_max(tf.where(counts > 0, below, 0), 1, keepdims=True) // 255
    return tf.where(step > 0, (step // 2 + below) // tf.maximum(step, 1), tf.range(256))


def _solarize(image: Image, level: tf.Tensor) -> Image:
    return tf.where(_floats(image) < tf.round(256 * (1 - abs(level))), image, tf.bitwise.invert(image))


def _posterize(image: Image, level: tf.Tensor) -> Image:
    return tf.bitwise.bitwise_and(image, tf.cast(256 - 2 ** tf.round(4 * abs(level)), tf.uint8))


def _enhance(image: Image, level: tf.Tensor, plain: tf.Tensor | float) -> Image:
    """Moves an image away from a plainer version of it, or toward that."""
    return _truncate(plain + (1 + 0.9 * level) * (_floats(image) - plain))


def _grey(image: Image, channels: int) -> Float[tf.Tensor, "size size channels"]:
    """Converts to grey with Pillow's weights and rounding, and repeats the result in each channel."""
    luma = tf.constant([[19595] * channels, [38470] * channels, [7471] * channels], tf.float32) / 65536
    grey = tf.floor(tf.reshape(_floats(image), [-1, 3]) @ luma + 0.5)
    return tf.reshape(grey, [*image.shape[:2], channels])


def _smooth(image: Image) -> Float[tf.Tensor, "size size 3"]:
    """Applies Pillow's 3 x 3 SMOOTH filter, which leaves the border as it is."""
    rows = tf.reshape(_floats(image), [image.shape[0], -1])
    sums_down = rows[:-2] + rows[1:-1] + rows[2:]
    sums = sums_down[:, :-6] + sums_down[:, 3:-3] + sums_down[:, 6:]  # a pixel's neighbours are 3 values away
    change = (sums - 9 * rows[1:-1, 3:-3]) / 13
    return tf.reshape(rows + tf.pad(tf.floor(change + 0.5), [[1, 1], [3, 3]]), image.shape)


def _affine(image: Image, *matrix: tf.Tensor | float) -> Image:
    """Pillow's bilinear affine transform: the output at (x, y) is the input at (ax + by + c, dx + ey + f), or grey."""
    size = image.shape[0]
    a, b, c, d, e, f = matrix
    centres = tf.range(size, dtype=tf.float32) + 0.5
    x = a * centres + (b * centres + c)[:, None]
    y = d * centres + (e * centres + f)[:, None]
    moved = tf.raw_ops.ImageProjectiveTransformV3(  # which counts from the first pixel's centre, not its corner
        images=_floats(image)[None],
        transforms=[[a, b, c + (a + b - 1) / 2, d, e, f + (d + e - 1) / 2, 0, 0]],
        output_shape=[size, size],
        fill_value=0.0,
        interpolation="BILINEAR",
        fill_mode="NEAREST",
    )
    inside = (tf.minimum(x, y) >= 0) & (tf.maximum(x, y) < size)
    return tf.where(inside[..., None], _truncate(moved[0]), tf.constant(augment.GREY, tf.uint8))


def _rotate(image: Image, level: tf.Tensor) -> Image:
    angle = math.pi / 6 * level
    cos, sin = tf.cos(angle), tf.sin(angle)
    centre = image.shape[0] / 2
    return _affine(image, cos, -sin, centre * (1 - cos + sin), sin, cos, centre * (1 - cos - sin))


OPERATIONS: dict[str, Callable[[Image, tf.Tensor], Image]] = {
    "identity": lambda image, level: image,
    "autocontrast": lambda image, level: _look_up(image, _autocontrast_table),
    "equalize": lambda image, level: _look_up(image, _equalize_table),
    "rotate": _rotate,
    "solarize": _solarize,
    "posterize": _posterize,
    "colour": lambda image, level: _enhance(image, level, _grey(image, 3)),
    "contrast": lambda image, level: _enhance(image, level, tf.floor(tf.reduce_mean(_grey(image, 1)) + 0.5)),
    "brightness": lambda image, level: _enhance(image, level, 0.0),
    "sharpness": lambda image, level: _enhance(image, level, _smooth(image)),
    "shear_x": lambda image, level: _affine(image, 1, 0.3 * level, 0, 0, 1, 0),
    "shear_y": lambda image, level: _affine(image, 1, 0, 0, 0.3 * level, 1, 0),
    "shift_x": lambda image, level: _affine(image, 1, 0, 0.45 * level * image.shape[1], 0, 1, 0),
    "shift_y": lambda image, level: _affine(image, 1, 0, 0, 0, 1, 0.45 * level * image.shape[0]),
}
