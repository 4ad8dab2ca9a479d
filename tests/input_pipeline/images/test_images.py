import io
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from input_pipeline.errors import InputError
from input_pipeline.images import decoding
from input_pipeline.images.decoding import Preprocessing, decode

NOISE = np.random.default_rng(0).integers(256, size=(12, 20, 3), dtype=np.uint8)


@pytest.fixture
def variants():
    if not os.environ.get("LIT_JAX_TEST_DATA"):
        pytest.skip("LIT_JAX_TEST_DATA is not set")
    return Path(os.environ["LIT_JAX_TEST_DATA"], "image_variants")


def saved(pixels, format="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return io.BytesIO(file.getvalue())


def distance(one, other):
    return np.abs(np.asarray(one, float) - np.asarray(other, float)).mean()


def test_every_real_variant_decodes(variants):
    files = [file for file in variants.glob("*/*") if file.suffix in decoding.SUFFIXES]
    assert len(files) > 30
    for file in files:
        pixels = Preprocessing(16)(file)
        assert pixels.shape == (16, 16, 3) and pixels.dtype == np.uint8 and pixels.std((0, 1)).max() > 1, file


def test_real_variants_match_their_expected_decoding(variants):
    for file in variants.glob("*/video-*"):
        expected = file.with_suffix(".png")
        if not expected.exists():
            expected = variants / "jpeg" / ("video-005.gray.png" if "gray" in file.name else "video-001.png")
        with Image.open(expected) as image:  # decoders enlarge subsampled channels differently
            assert distance(decode(file), image.convert("RGB")) < (5 if expected.stem == file.stem else 12), file


@pytest.mark.heavy
def test_real_pngs_match_libpng_on_white(variants):
    from input_pipeline.io.tf import tensorflow

    tf = tensorflow()
    for file in variants.glob("png/*.png"):
        content = file.read_bytes()
        depth = tf.uint16 if content[24] == 16 else tf.uint8
        values = tf.io.decode_png(content, 0, depth).numpy() / depth.max
        colour, alpha = (values[..., :-1], values[..., -1:]) if values.shape[2] % 2 == 0 else (values, 1)
        assert np.abs(np.asarray(decode(file)) - 255 * (colour * alpha + 1 - alpha)).max() < 2, file


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11_000, 100_000])
def test_a_huge_image_is_refused_by_its_header(side):
    content = saved(NOISE).getvalue()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    with pytest.raises(InputError, match="over the limit of 120,000,000 pixels"):
        decode(io.BytesIO(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]))


def test_real_photos_come_upright(variants):
    first, *turned = map(Preprocessing(32), sorted(variants.glob("exif/*.jpg")))
    assert max(distance(first, other) for other in turned) < 3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientations(orientation):
    across = NOISE.swapaxes(0, 1) if orientation > 4 else NOISE
    stored = np.flip(across, [(), 1, (0, 1), 0, (), 0, (0, 1), 1][orientation - 1])
    exif = Image.Exif()
    exif[0x0112] = orientation
    for format in "PNG", "TIFF":
        file = saved(stored, format, exif=exif)
        for given in file, Image.open(io.BytesIO(file.getvalue())), decode(file):
            np.testing.assert_array_equal(decode(given), NOISE)


def test_depth_transparency_and_animation():
    deep = saved(np.array([[0, 0x8000, 0xFFFF]], np.uint16))
    assert np.asarray(decode(deep))[0, :, 0].tolist() == [0, 128, 255]
    clear = saved(np.array([[[9, 9, 9, 0], [0, 0, 0, 128], [1, 2, 3, 255]]], np.uint8))
    assert np.asarray(decode(clear))[0].tolist() == [[255] * 3, [127] * 3, [1, 2, 3]]
    film = saved(np.full((2, 2, 3), 40, np.uint8), "GIF", save_all=True, append_images=[Image.new("RGB", (2, 2))])
    assert (np.asarray(decode(film)) == 40).all()


def test_content_decides_and_every_route_agrees(tmp_path):
    (tmp_path / "a.jpg").write_bytes(saved(NOISE).getvalue())
    for given in (tmp_path / "a.jpg", saved(NOISE, "TIFF"), saved(NOISE, "PPM"), Image.fromarray(NOISE), NOISE):
        np.testing.assert_array_equal(decode(given), NOISE)


def test_faults_name_the_file(tmp_path, monkeypatch):
    whole = saved(NOISE).getvalue()
    for name, content in {"empty": b"", "cut": whole[:200], "whole": whole}.items():
        (tmp_path / name).write_bytes(content)
    for name, message in {"absent": "No such file", "empty": "not an image", "cut": "truncated"}.items():
        with pytest.raises(InputError, match=f"{name}: .*{message}"):
            decode(tmp_path / name)
    monkeypatch.setattr(decoding, "MAX_PIXELS", 239)
    with pytest.raises(InputError, match="20 x 12 is over the limit"):
        decode(tmp_path / "whole")


@pytest.mark.parametrize("array", [NOISE / 255, NOISE.transpose(2, 0, 1), NOISE[None]])
def test_arrays_of_another_layout_are_refused(array):
    with pytest.raises(InputError, match="must be uint8"):
        decode(array)


def test_crop_pad_and_squash():
    np.testing.assert_array_equal(Preprocessing(12, "crop")(NOISE), NOISE[:, 4:16])
    np.testing.assert_array_equal(Preprocessing(6, "crop", crop_share=0.5)(NOISE), NOISE[3:9, 7:13])
    padded = np.pad(NOISE, ((4, 4), (0, 0), (0, 0)), constant_values=255)
    np.testing.assert_array_equal(Preprocessing(20, "pad")(NOISE), padded)
    np.testing.assert_array_equal(Preprocessing(12, "squash", "nearest")(NOISE[:, :12].repeat(3, 1)), NOISE[:, :12])


@pytest.mark.parametrize("resize", ["squash", "crop", "pad"])
def test_stripes_are_antialiased_and_strips_survive(resize):
    stripes = np.tile(np.array([0, 255], np.uint8), (90, 61))
    assert distance(Preprocessing(8, resize)(stripes)[2:6], 127.5) < 3
    for shape in (1, 5000), (5000, 1):
        assert Preprocessing(224, resize)(np.zeros(shape, np.uint8)).min() == 0


class Foreign:
    def __array__(self):
        return NOISE


def test_bytes_and_foreign_arrays_are_images_and_the_given_one_is_left_alone():
    file, image = saved(np.dstack([NOISE, np.full((12, 20), 255, np.uint8)])), Image.fromarray(NOISE)
    for given in (file.getvalue(), bytearray(file.getvalue()), file, file, Foreign(), image):
        np.testing.assert_array_equal(decode(given), NOISE)
    assert decode(image) is not image


@pytest.mark.parametrize("given", [b"secret" * 9, io.BytesIO(b"secret"), "secret" * 999, "data:secret", ["secret"]])
def test_a_message_never_holds_the_contents(given):
    with pytest.raises(InputError) as raised:
        decode(given)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("given", [Image.new("RGB", (0, 0)), Image.new("F", (0, 3)), NOISE[:0], b"P6 0 0 255 "])
def test_an_empty_image_is_refused(given):
    with pytest.raises(InputError):
        Preprocessing(4, "crop")(given)


RAMP = np.arange(256).reshape(8, 32)


@pytest.mark.parametrize(
    ("dtype", "white"),
    [("f4", 1), ("f4", 255), ("f4", 65535), ("i4", 255), ("i4", 65535), ("i4", 2**31 - 1), ("u2", 255)],
)
def test_floats_and_wide_integers_are_scaled_to_bytes(dtype, white):
    values = (RAMP * white / 255).astype(dtype)
    for given in Image.fromarray(values), saved(values, "TIFF"), Image.open(saved(values, "TIFF")):
        assert np.abs(np.asarray(decode(given))[..., 1] - RAMP).max() <= 1


def test_unsigned_32_bits_and_overshooting_floats():
    signed = saved((RAMP * 0x01010101).astype(np.uint32).view(np.int32), "TIFF").getvalue()
    entry = struct.pack("<HHI", 339, 3, 1)  # SampleFormat
    np.testing.assert_array_equal(np.asarray(decode(signed.replace(entry + b"\2", entry + b"\1")))[..., 0], RAMP)
    sharpened = Image.fromarray(np.array([[-0.03, 0.2, 1.04]], np.float32))
    assert np.asarray(decode(sharpened))[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("values", [[-1.0, 1.0], [0.0, 3.5], [0.0, np.nan], [0.0, np.inf], [-1000, 3000], [0, 10**6]])
def test_an_unclear_range_is_refused(values):
    floats = isinstance(values[0], float)
    with pytest.raises(InputError, match="floats run from" if floats else "32-bit integers run from"):
        decode(saved(np.array([values], np.float32 if floats else np.int32), "TIFF"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"rubbish!", b"II*\0\xff\xff\0\0", b"MM\0*\0\0\0\x08\0\x09\x01\x12", b"I"])
def test_malformed_exif_gives_the_image_as_stored(format, exif):
    file = saved(NOISE, format, exif=b"Exif\0\0" + exif)
    for given in file, file.getvalue(), Image.open(io.BytesIO(file.getvalue())):
        np.testing.assert_array_equal(decode(given), Image.open(saved(NOISE, format)))


def test_squash_then_crop_and_torchvisions_rounding():
    np.testing.assert_array_equal(
        Preprocessing(6, "squash_crop", crop_share=0.5, aspect=20 / 12)(NOISE), NOISE[3:9, 7:13]
    )
    for width, rounding, left in (19, "floor", 3), (19, "even", 4), (17, "even", 2):
        cropped = Preprocessing(12, "crop", crop_rounding=rounding)(NOISE[:, :width])
        np.testing.assert_array_equal(cropped, NOISE[:, left : left + 12])
    for rounding, rows in ("floor", (2, 1)), ("even", (1, 2)):
        cropped = Preprocessing(15, "crop", crop_share=15 / 12, crop_rounding=rounding)(NOISE[:, :15])
        np.testing.assert_array_equal(cropped, np.pad(NOISE[:, :15], (rows, (0, 0), (0, 0))))
