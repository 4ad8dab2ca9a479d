"""Transformers' image processors: preprocessor_config.json -> how to resize and normalise an image."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from input_pipeline.images.decoding import Preprocessing
from lit_jax.formats.huggingface import harmless
from lit_jax.formats.settings import CropFraction, Deviation, Flag, Mean, Positive, Settings, Side, Sides
from lit_jax.models.pixels import Colour
from lit_jax.models.sizes import CLIP_MEAN, CLIP_STD, IMAGENET_MEAN, IMAGENET_STD

INTERPOLATIONS: dict[int, Any] = dict(enumerate(["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]))


class _Defaults(NamedTuple):
    size: int | tuple[int, int] = (224, 224)  # the shorter side, or the height and width
    resample: int = 3
    crop: bool = False
    mean: Colour = (0.5, 0.5, 0.5)
    std: Colour = (0.5, 0.5, 0.5)
    square: bool = True  # whether one number in the file means both sides, and not the shorter


_CLIP = _Defaults(224, crop=True, mean=CLIP_MEAN, std=CLIP_STD, square=False)
_CLASSES = {
    "ViT": _Defaults(resample=2),
    "DeiT": _Defaults((256, 256), crop=True),
    "Beit": _Defaults(),
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "ConvNext": _Defaults(384, square=False),
    "DINOv3ViT": _Defaults(resample=2, mean=IMAGENET_MEAN, std=IMAGENET_STD),
    "Siglip": _Defaults(square=False),
}
# By the first word of model_type.
_USUAL = {"dinov2": "Bit", "dinov3": "DINOv3ViT", "metaclip": "CLIP", "resnet": "ConvNext"}
_USUAL |= {name.lower(): name for name in _CLASSES}


def read(folder: Path, model_type: str) -> tuple[Preprocessing, Colour, Colour]:
    """Returns the preprocessing, and the mean and deviation of pixels that run from 0 to 1."""
    with Settings.read(folder / "processor_config.json", optional=True) as both:
        both.ignore(harmless.PROCESSOR)
        if "image_processor" in both:
            config = both.section("image_processor")
        else:
            config = Settings.read(folder / "preprocessor_config.json")
        with config:
            config.ignore(harmless.PROCESSOR)
            name = _class(config, model_type)
            preprocessing = _preprocessing(config, name)
            mean, std = _normalisation(config, _CLASSES[name])
    return preprocessing, mean, std


def _class(config: Settings, model_type: str) -> str:
    """Returns the processor's class, by its name in `_CLASSES`."""
    key = "image_processor_type" if "image_processor_type" in config else "feature_extractor_type"
    name = config.get(key, str, _USUAL[model_type.partition("_")[0]])
    name = re.sub("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", name)
    if name not in _CLASSES:
        config.refuse(key, f"lit_jax follows only the image processors of {', '.join(_CLASSES)}")
    return name


def _preprocessing(config: Settings, name: str) -> Preprocessing:
    usual = _CLASSES[name]
    config.require(do_resize=True, use_square_size=False)
    interpolation = INTERPOLATIONS[config.one_of("resample", INTERPOLATIONS, usual.resample)]
    size = _size(config, "size", usual.size, config.get("default_to_square", Flag, usual.square))
    crops = config.get("do_center_crop", Flag, usual.crop)
    config.ignore("crop_size crop_pct")  # where they are not read below, Transformers does not read them either
    if name == "ConvNext":  # it crops by its own rule, and squashes from 384 pixels up
        config.require(do_center_crop=False)
        if not isinstance(size, int):
            config.refuse("size", "ConvNext's processor takes a shortest_edge")
        if size >= 384:
            return Preprocessing(size, "squash", interpolation)
        resized = max(1, int(size / config.get("crop_pct", CropFraction, 0.875)))
        return Preprocessing(size, "crop", interpolation, size / resized)

    final = _size(config, "crop_size", (224, 224), square=True) if crops else size
    if isinstance(final, int) or final[0] != final[1]:
        config.refuse("crop_size" if crops else "size", "lit_jax's towers take squares, by size or by do_center_crop")
    side = final[0]
    if isinstance(size, int):
        return Preprocessing(side, "crop", interpolation, side / size)
    if size == final:
        return Preprocessing(side, "squash", interpolation)
    height, width = size
    return Preprocessing(side, "squash_crop", interpolation, side / height, aspect=width / height)


def _size(config: Settings, key: str, default: int | tuple[int, int], square: bool) -> int | tuple[int, int]:
    """Returns the shorter side, or the height and width."""
    match config.get(key, Any, None):
        case None:
            return default
        case dict():
            size = config.section(key)
            if "shortest_edge" in size:
                return int(size.get("shortest_edge", Side))
            return size.get("height", Side), size.get("width", Side)
        case int() | float() if not square:
            return int(config.get(key, Side))
    height, width = config.get(key, Sides)
    return height, width


def _normalisation(config: Settings, usual: _Defaults) -> tuple[Any, Any]:
    """Returns the mean and the deviation. Towers always divide by 255, so any other rescaling goes into these."""
    config.ignore("rescale_factor image_mean image_std")  # when they are switched off
    white = 255
    if config.get("do_rescale", Flag, True):
        white *= config.get("rescale_factor", Positive, 1 / 255)
    if math.isclose(white, 1):
        white = 1
    mean, std = (0, 0, 0), (1, 1, 1)
    if config.get("do_normalize", Flag, True):
        mean = config.get("image_mean", Mean, usual.mean)
        std = config.get("image_std", Deviation, usual.std)
    return tuple(x / white for x in mean), tuple(x / white for x in std)
