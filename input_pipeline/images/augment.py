"""Random changes to training images. All randomness comes from the uniform draws that are passed in."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageEnhance, ImageOps

from input_pipeline.images.decoding import ImageLike, Pixels, Preprocessing, decoded

Draws = Float[np.ndarray, "*images draws"]  # uniform in [0, 1)
GREY = (128, 128, 128)
# What each of an image's draws decides. Those from RANDAUGMENT on are in pairs: an operation, and its sign.
AREAS = slice(0, 10)  # ten tries at a crop
ASPECTS = slice(10, 20)
CORNER = slice(20, 22)
FLIP = 22
RANDAUGMENT = 23


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """Random resized crop, then flip, then RandAugment. With the defaults, an image is only preprocessed."""

    min_crop_area: float | None = None
    flip: bool = False
    randaugment_ops: int = 0
    randaugment_magnitude: float = 10.0

    def __bool__(self) -> bool:
        return self.min_crop_area is not None or self.flip or self.randaugment_ops > 0

    @property
    def draws(self) -> int:
        """How many random numbers an image takes."""
        if not self:
            return 0
        return RANDAUGMENT + 2 * self.randaugment_ops

    def draw(self, rng: np.random.Generator, rows: slice) -> Draws:
        """Returns the draws for some rows of a batch. A row's draws do not depend on which others are asked for."""
        rng.bit_generator.advance(rows.start * self.draws)  # type: ignore[attr-defined]
        return rng.random((rows.stop - rows.start, self.draws))

    def __call__(self, given: ImageLike, preprocessing: Preprocessing, draws: Draws) -> Pixels:
        if not self:
            return preprocessing(given)
        if self.min_crop_area is None:
            image = Image.fromarray(preprocessing(given))
        else:
            with decoded(given) as image:
                box = random_box(image.width, image.height, self.min_crop_area, draws)
                image = image.resize((preprocessing.size, preprocessing.size), preprocessing.filter, box)
        if self.flip and draws[FLIP] < 0.5:
            image = ImageOps.mirror(image)
        operations = list(OPERATIONS.values())
        for operation_draw, sign_draw in draws[RANDAUGMENT:].reshape(-1, 2):
            operation = operations[int(operation_draw * len(operations))]
            level = self.randaugment_magnitude / 10
            if sign_draw < 0.5:
                level = -level
            image = operation(image, level)
        return np.asarray(image)


def random_box(width: int, height: int, min_area: float, draws: Draws) -> tuple[float, float, float, float]:
    """Returns the Inception crop's left, top, right and bottom.

    It covers from `min_area` to all of the image, at an aspect of 3/4 to 4/3. The first try that fits wins.
    """
    for area_draw, aspect_draw in zip(draws[AREAS], draws[ASPECTS], strict=True):
        area = width * height * (min_area + (1 - min_area) * area_draw)
        aspect = (4 / 3) ** (2 * aspect_draw - 1)
        box_width = math.sqrt(area * aspect)
        box_height = math.sqrt(area / aspect)
        if box_width <= width and box_height <= height:
            break
    else:  # no such box fits an image of this shape
        box_width = min(width, height * 4 / 3)
        box_height = min(height, width * 4 / 3)
    top_draw, left_draw = draws[CORNER]
    top = top_draw * (height - box_height)
    left = left_draw * (width - box_width)
    return left, top, min(left + box_width, width), min(top + box_height, height)


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR, fillcolor=GREY)


# The fourteen operations of RandAugment (Cubuk et al., 2020). A level runs from -1 to 1, and 0 is no change.
OPERATIONS: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "identity": lambda image, level: image,
    "autocontrast": lambda image, level: ImageOps.autocontrast(image),
    "equalize": lambda image, level: ImageOps.equalize(image),
    "rotate": lambda image, level: image.rotate(30 * level, Image.Resampling.BILINEAR, fillcolor=GREY),
    "solarize": lambda image, level: ImageOps.solarize(image, round(256 * (1 - abs(level)))),
    "posterize": lambda image, level: ImageOps.posterize(image, 8 - round(4 * abs(level))),
    "colour": lambda image, level: ImageEnhance.Color(image).enhance(1 + 0.9 * level),
    "contrast": lambda image, level: ImageEnhance.Contrast(image).enhance(1 + 0.9 * level),
    "brightness": lambda image, level: ImageEnhance.Brightness(image).enhance(1 + 0.9 * level),
    "sharpness": lambda image, level: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * level),
    "shear_x": lambda image, level: _affine(image, 1, 0.3 * level, 0, 0, 1, 0),
    "shear_y": lambda image, level: _affine(image, 1, 0, 0, 0.3 * level, 1, 0),
    "shift_x": lambda image, level: _affine(image, 1, 0, 0.45 * level * image.width, 0, 1, 0),
    "shift_y": lambda image, level: _affine(image, 1, 0, 0, 0, 1, 0.45 * level * image.height),
}
