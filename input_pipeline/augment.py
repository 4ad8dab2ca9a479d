"""Random changes to training images. All randomness comes from the generator that is passed in."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from input_pipeline.images import ImageLike, Pixels, Preprocessing, decode

_GREY = (128, 128, 128)


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """Random resized crop, then flip, then RandAugment. With the defaults, an image is only preprocessed."""

    min_crop_area: float | None = None
    flip: bool = False
    randaugment_ops: int = 0
    randaugment_magnitude: float = 10.0

    def __bool__(self) -> bool:
        return self.min_crop_area is not None or self.flip or self.randaugment_ops > 0

    def __call__(self, picture: ImageLike, preprocessing: Preprocessing, rng: np.random.Generator) -> Pixels:
        if not self:
            return preprocessing(picture)
        if self.min_crop_area is None:
            image = Image.fromarray(preprocessing(picture))
        else:
            image = decode(picture)
            box = random_box(image.width, image.height, self.min_crop_area, rng)
            image = image.resize((preprocessing.size, preprocessing.size), preprocessing.filter, box)
        if self.flip and rng.random() < 0.5:
            image = ImageOps.mirror(image)
        for name in rng.choice(list(OPERATIONS), self.randaugment_ops):
            image = OPERATIONS[name](image, rng.choice((-1, 1)) * self.randaugment_magnitude / 10)
        return np.asarray(image)


def random_box(width: int, height: int, min_area: float, rng: np.random.Generator) -> tuple[float, float, float, float]:
    """The Inception crop: `min_area` to all of the image, at an aspect of 3/4 to 4/3."""
    for _ in range(10):
        area = width * height * rng.uniform(min_area, 1)
        aspect = (4 / 3) ** rng.uniform(-1, 1)
        across, down = math.sqrt(area * aspect), math.sqrt(area / aspect)
        if across <= width and down <= height:
            break
    else:  # no such box fits an image of this shape
        across, down = min(width, height * 4 / 3), min(height, width * 4 / 3)
    left, top = rng.uniform(0, width - across), rng.uniform(0, height - down)
    return left, top, min(left + across, width), min(top + down, height)


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR, fillcolor=_GREY)


# The fourteen operations of RandAugment (Cubuk et al., 2020). A level runs from -1 to 1, and 0 is no change.
OPERATIONS: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "identity": lambda image, level: image,
    "autocontrast": lambda image, level: ImageOps.autocontrast(image),
    "equalize": lambda image, level: ImageOps.equalize(image),
    "rotate": lambda image, level: image.rotate(30 * level, Image.Resampling.BILINEAR, fillcolor=_GREY),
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
