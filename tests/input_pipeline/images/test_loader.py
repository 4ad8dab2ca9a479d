"""Every decoder is held to `Preprocessing` and `Augmentation`, called on one image at a time."""

import errno
import io
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from input_pipeline.errors import InputError, StorageError
from input_pipeline.images import augment, decoding, loader
from input_pipeline.images.augment import Augmentation
from input_pipeline.images.decoding import Preprocessing

heavy = pytest.mark.heavy
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, of damaged files


class Source:
    """Paths and contents. `opened` are those that were asked for one by one."""

    def __init__(self, files):
        self.files, self.opened = files, set()

    def __len__(self):
        return len(self.files)

    def open(self, index):
        self.opened.add(index)
        return self.files[index]

    def read_many(self, indices, limit):
        return [self.files[index] for index in indices]


def photo(seed, width=45, height=34):
    coarse = np.random.default_rng(seed).integers(20, 230, (height // 4 + 1, width // 4 + 1, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def exif(orientation, endian="<"):
    tags = Image.Exif()
    tags.endian, tags[0x0112] = endian, orientation
    return tags


def ordinary():
    files = [saved(photo(0, *size), "PNG") for size in [(1, 1), (20, 20), (31, 20), (7, 40), (300, 211), (20, 23)]]
    files += [saved(photo(1).convert(mode), "PNG") for mode in "LP"] + [saved(photo(2).convert("L"), "JPEG")]
    options = [{}, {"progressive": True}, {"subsampling": 0}, {"exif": exif(1)}, {"exif": exif(1, ">")}]
    return files + [saved(photo(3), "JPEG", **each) for each in options]


def odd():
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", 'tiff:Orientation="6"', zip=True)
    return [
        *(saved(photo(4), format, exif=exif(6, endian)) for format in ("JPEG", "PNG") for endian in "<>"),
        saved(photo(4), "JPEG", xmp=b'tiff:Orientation="3"'),
        saved(photo(4), "PNG", pnginfo=text),
        saved(photo(5).convert("CMYK"), "JPEG"),
        saved(Image.fromarray(np.dstack([photo(6), photo(7).convert("L")])), "PNG"),
        saved(photo(6).convert("P"), "PNG", transparency=photo(6).convert("P").getpixel((0, 0))),
        saved(Image.fromarray(np.asarray(photo(8).convert("L")).astype(np.uint16) * 257), "PNG"),
        saved(photo(8, 200, 3), "PNG"),
        *(saved(photo(9), format) for format in ("WEBP", "GIF", "BMP", "TIFF")),
    ]


def damaged(count):
    rng, whole = np.random.default_rng(0), ordinary()[5:] + odd()
    for _ in range(count):
        content = bytearray(whole[rng.integers(len(whole))])
        at = rng.integers(min(len(content), rng.choice([40, 200, 10_000])))  # mostly in the header
        start, end, noise = [(at, None, 0), (at, at + 1, 1), (at, at + 8, 8), (at, at + 30, 0)][rng.integers(4)]
        content[start:end] = rng.bytes(noise)
        yield bytes(content)


def use(decoder, monkeypatch):
    """Makes the loader take this decoder. Returns a list that collects the indices that reach Pillow."""
    monkeypatch.setattr(loader, "FEW", 0)
    if decoder == "Pillow":
        monkeypatch.setattr(loader, "tensorflow", lambda: None)
    given_to_pillow, decode_row = [], loader._Loader._decode_row

    def watched(self, chunk, row):
        given_to_pillow.append(int(chunk.indices[row]))
        return decode_row(self, chunk, row)

    monkeypatch.setattr(loader._Loader, "_decode_row", watched)
    return given_to_pillow


def load(source, preprocessing, augmentation=None, draws=None):
    requests = [
        loader.Request(rows, None if draws is None else draws[rows])
        for rows, _ in loader.in_batches(np.arange(len(source)), 24)
    ]
    pixels, faults = zip(*loader.load_batches(source, requests, preprocessing, augmentation), strict=True)
    assert [len(batch) for batch in pixels] == [len(request.indices) for request in requests]
    return np.concatenate(pixels).astype(int), [fault for batch in faults for fault in batch]


def alone(file, preprocessing):
    try:
        return preprocessing(file), ""
    except InputError as error:
        return np.zeros((preprocessing.size, preprocessing.size, 3), int), str(error)


DECODERS = ["Pillow", pytest.param("tf.data", marks=heavy)]


@pytest.mark.parametrize("decoder", DECODERS)
def test_ordinary_odd_and_damaged_files_give_pillows_pixels_or_its_fault(decoder, tmp_path, monkeypatch):
    given_to_pillow = use(decoder, monkeypatch)
    files, preprocessing = [*ordinary(), *odd(), *damaged(400)], Preprocessing(20, interpolation="bicubic")
    for index in range(0, len(files), 2):
        (tmp_path / f"niño {index}\udcff").write_bytes(files[index])
        files[index] = str(tmp_path / f"niño {index}\udcff")
    source = Source([*files, *[str(tmp_path / "absent")] * 100, str(tmp_path), "\0", b""])
    pixels, faults = load(source, preprocessing)
    expected, expected_faults = zip(*(alone(file, preprocessing) for file in source.files), strict=True)
    expected, differing = np.stack(expected), np.flatnonzero(np.array(faults) != expected_faults)
    if decoder == "tf.data":  # libpng skips a damaged chunk of metadata, at which Pillow gives up
        assert not any(faults[index] for index in differing) and len(differing) < 4
        expected[differing] = preprocessing(photo(4))  # the one image whose PNGs have metadata
    else:
        assert not len(differing)
    assert 200 < sum(map(bool, faults)) < 450
    assert np.abs(pixels - expected).mean((1, 2, 3)).max() < (0.3 if decoder == "tf.data" else 1e-9)
    whole = len(ordinary()) + len(odd())
    left = {"Pillow": range(whole), "tf.data": range(len(ordinary()), whole)}[decoder]
    assert sorted(set(given_to_pillow) & set(range(whole))) == list(left)


@heavy
@pytest.mark.parametrize(
    "preprocessing",
    [
        Preprocessing(17, "crop", "bicubic", 17 / 20),
        Preprocessing(17, "crop", "bilinear", 17 / 20, crop_rounding="even"),
        Preprocessing(31, "pad", "bicubic"),
        Preprocessing(16, "squash_crop", "bilinear", 16 / 13, aspect=2),
    ],
    ids=str,
)
def test_tf_data_resizes_as_pillow_does(preprocessing, monkeypatch):
    given_to_pillow = use("tf.data", monkeypatch)
    source = Source(ordinary())
    errors = np.abs(load(source, preprocessing)[0] - [preprocessing(file) for file in source.files])
    assert not given_to_pillow and errors.max() <= 2 and errors.mean() < 0.05


@pytest.mark.parametrize("decoder", DECODERS)
def test_the_same_draws_give_the_same_augmentation(decoder, monkeypatch):
    given_to_pillow = use(decoder, monkeypatch)
    preprocessing, augmentation = Preprocessing(32, "crop", "bicubic"), Augmentation(0.3, True, 1, 7.0)
    source = Source([saved(photo(seed, *[(60, 44), (90, 20)][seed % 5 == 0]), "JPEG") for seed in range(56)])
    draws = augmentation.draw(np.random.default_rng(0), slice(0, 56))
    draws[:, augment.RANDAUGMENT] = (np.arange(56) + 0.5) / 56  # every operation four times
    expected = [augmentation(file, preprocessing, own) for file, own in zip(source.files, draws, strict=True)]
    errors = np.abs(load(source, preprocessing, augmentation, draws)[0] - expected).mean((1, 2, 3))
    assert errors.max() < 0.1 and bool(given_to_pillow) == (decoder == "Pillow"), errors.round(2)


@pytest.mark.parametrize("decoder", DECODERS)
def test_errors_that_are_no_images_fault_reach_the_caller(decoder, monkeypatch):
    use(decoder, monkeypatch)

    def refuse(*_):
        raise StorageError("403")

    source = Source(ordinary())
    source.read_many = refuse
    with pytest.raises(StorageError, match="403"):
        load(source, Preprocessing(20, interpolation="bicubic"))


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("failure", [OSError(errno.EIO, "Input/output error"), StorageError("503")], ids=repr)
def test_a_failing_disk_or_bucket_does_not_make_an_image_unreadable(decoder, failure, monkeypatch):
    use(decoder, monkeypatch)

    class Failing(io.BytesIO):
        def read(self, *_):
            raise failure

    source = Source([Failing(saved(photo(0), "PNG"))])
    source.read_many = lambda indices, limit: [None]
    with pytest.raises(StorageError, match=failure.args[-1]):
        load(source, Preprocessing(20, interpolation="bicubic"))


def test_what_was_read_in_bulk_is_opened_again_only_to_name_its_fault(monkeypatch):
    use("Pillow", monkeypatch)
    source = Source([saved(photo(0), "PNG"), b"rubbish", saved(photo(1), "JPEG")])
    load(source, Preprocessing(8))
    assert source.opened == {1}


def test_a_list_of_images_of_any_kind_is_loaded_without_tensorflow(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "FEW", 0)
    monkeypatch.setattr(loader, "tensorflow", None)
    photo(0).save(tmp_path / "a.png")
    given = [tmp_path / "a.png", saved(photo(0), "PNG"), photo(0), np.asarray(photo(0)), None]
    pixels, faults = zip(*loader.load_images(given, Preprocessing(8), 3), strict=True)
    np.testing.assert_array_equal(np.concatenate(pixels), [*[Preprocessing(8)(photo(0))] * 4, np.zeros((8, 8, 3))])
    assert (
        faults[0] == [""] * 3 and "NoneType" in faults[1][1] and not list(loader.load_images([], Preprocessing(8), 3))
    )


@pytest.mark.parametrize("decoder", DECODERS)
def test_large_images_are_decoded_within_one_budget(decoder, monkeypatch):
    use(decoder, monkeypatch)
    monkeypatch.setattr(decoding, "MAX_PIXELS", 4_000_000)
    inside, most, resize = set(), [], Image.Image.resize

    def watched(image, *arguments):
        inside.add(threading.get_ident())
        time.sleep(0.05)  # for another thread to come in, if it can
        most.append(len(inside))
        inside.remove(threading.get_ident())
        return resize(image, *arguments)

    monkeypatch.setattr(Image.Image, "resize", watched)
    large = saved(Image.new("L", (1500, 1500), 7), "PNG")
    assert (load(Source([large] * 3), Preprocessing(20, interpolation="bicubic"))[0] == 7).all() and most == [1] * 3


@heavy
def test_a_program_may_leave_tf_data_in_the_middle_of_a_pass(tmp_path):
    photo(0).save(tmp_path / "a.png")
    script = f"""
        import itertools, numpy as np
        from input_pipeline import pairs
        from input_pipeline.images import decoding, loader
        from input_pipeline.io import columns

        source = pairs.ImageFiles("a", {str(tmp_path)!r}, columns.as_text(["a.png"] * 600), 0)
        for closed in True, False:
            endless = itertools.repeat(loader.Request(np.arange(50)))
            batches = loader.load_batches(source, endless, decoding.Preprocessing(8))
            print(next(batches).faults.count(""))
            if closed:
                batches.close()
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    ran = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=200)
    assert (ran.stdout, ran.stderr, ran.returncode) == ("50\n50\n", "", 0)
