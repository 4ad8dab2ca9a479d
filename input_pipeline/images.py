"""The one definition of decoding and resizing, for training, the store, evaluation and inference."""

import dataclasses
import os
import warnings
from typing import IO, Literal

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps, UnidentifiedImageError

from input_pipeline.errors import InputError

MAX_PIXELS = 120_000_000
SUFFIXES = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
# Pillow's other readers include ones that start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_WHITE = (255, 255, 255)

ImageLike = str | os.PathLike[str] | IO[bytes] | Image.Image | np.ndarray
Pixels = UInt8[np.ndarray, "size size 3"]

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit


def decode(picture: ImageLike) -> Image.Image:
    """Upright 8-bit RGB, told by content, not by suffix. Transparency goes on white."""
    if isinstance(picture, np.ndarray):
        if picture.dtype != np.uint8 or picture.ndim < 2 or picture.shape[2:] not in ((), (3,), (4,)):
            raise InputError(f"An array must be uint8 [height, width, 3], not {picture.dtype} {list(picture.shape)}")
        picture = Image.fromarray(picture)
    if isinstance(picture, Image.Image):
        return _as_rgb(ImageOps.exif_transpose(picture))
    try:
        with Image.open(picture, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels")
            ImageOps.exif_transpose(image, in_place=True)  # which also loads it
            return _as_rgb(image)
    except UnidentifiedImageError:
        raise InputError(f"{picture}: not a picture in a known format") from None
    except Image.DecompressionBombError:  # Pillow's own limit, which is higher
        raise InputError(f"{picture}: over the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # damaged files raise nearly anything from inside Pillow
        raise InputError(f"{picture}: {getattr(error, 'strerror', None) or error}") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, _WHITE), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How an image becomes a square of bytes. The tower normalises them, so that only uint8 crosses to the device."""

    size: int
    resize: Literal["squash", "crop", "pad"] = "squash"
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    crop_share: float = 1.0  # of the shorter side, when cropping

    @property
    def filter(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def __call__(self, picture: ImageLike) -> Pixels:
        image = decode(picture)
        if self.resize == "crop":
            return np.asarray(self._crop(image))
        if self.resize == "pad":
            return np.asarray(self._pad(image))
        return np.asarray(image.resize((self.size, self.size), self.filter))

    def _crop(self, image: Image.Image) -> Image.Image:
        # Rounds as Transformers does: the shorter side to a whole length, then the centre in whole pixels.
        shorter = round(self.size / self.crop_share)
        width, height = (int(shorter * side / min(image.size)) for side in image.size)
        left, top = (width - self.size) // 2, (height - self.size) // 2
        if width * height <= 16 * shorter**2:
            return image.resize((width, height), self.filter).crop((left, top, left + self.size, top + self.size))
        x, y = image.width / width, image.height / height  # a thin strip, enlarged whole, could take gigabytes
        box = (left * x, top * y, min((left + self.size) * x, image.width), min((top + self.size) * y, image.height))
        return image.resize((self.size, self.size), self.filter, box)

    def _pad(self, image: Image.Image) -> Image.Image:
        width, height = (max(1, round(self.size * side / max(image.size))) for side in image.size)
        square = Image.new("RGB", (self.size, self.size), _WHITE)
        square.paste(image.resize((width, height), self.filter), ((self.size - width) // 2, (self.size - height) // 2))
        return square
