"""Pairs from Python, and readers of the user's own."""

import io
import sqlite3

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from input_pipeline.errors import InputError
from input_pipeline.images import decode
from input_pipeline.sources import Options, memory, read_pairs, register_source, registry

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 6, 5, 3), np.uint8)
CAPTIONS = [["a dog", "a hound"], ["NA"], ["niño"]]
EXPECTED = [(pixels.tobytes(), text) for pixels, texts in zip(PIXELS, CAPTIONS, strict=True) for text in texts]


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def content(pairs):
    pixels = [decode(pairs.pictures.open(image)).tobytes() for image in pairs.picture]
    return list(zip(pixels, pairs.captions.to_pylist(), strict=True))


def read(data, **options):
    return memory.read(data, Options(**options), "pairs")


@pytest.fixture
def forms(tmp_path):
    def path(pixels):
        (file := tmp_path / f"{pixels.sum()}.png").write_bytes(png(pixels))
        return file

    return [path, lambda x: str(path(x)), Image.fromarray, np.array, png, lambda x: Image.open(io.BytesIO(png(x)))]


def test_images_in_every_form_alone_and_mixed(forms):
    for chosen in [*([form] * 3 for form in forms), forms[::2], forms[1::2]]:
        data = [(form(pixels), texts) for form, pixels, texts in zip(chosen, PIXELS, CAPTIONS, strict=True)]
        for pairs in read(data), read(iter(data)), read([{"image": x, "text": tuple(text)} for x, text in data]):
            assert content(pairs) == EXPECTED and pairs.picture.tolist() == [0, 0, 1, 2]
            assert len(np.unique(pairs.pictures.identities, axis=0)) == 3


def test_images_are_identified_by_content():
    pairs = read([(PIXELS[0], "a"), (PIXELS[1], "b"), (Image.fromarray(PIXELS[0]), "c")])
    assert pairs.picture.tolist() == [0, 1, 0]
    assert read([(PIXELS[1].copy(), "d")]).pictures.identities[0].tolist() == pairs.pictures.identities[1].tolist()
    digests = [read([(x, "a")]).digest() for x in (PIXELS[0], PIXELS[0].copy(), PIXELS[1], PIXELS[0].reshape(5, 6, 3))]
    assert digests[0] == digests[1] and len(set(digests)) == 3


def test_a_generator_may_reuse_its_buffer():
    def generate(buffer):
        for buffer[:], texts in zip(PIXELS, CAPTIONS, strict=True):
            yield buffer, texts

    assert content(read(generate(np.empty_like(PIXELS[0])))) == EXPECTED


def test_arrow_tables_and_dicts_of_columns():
    encoded = list(map(png, PIXELS))
    for images in encoded, [{"bytes": x, "path": None} for x in encoded], [[x] for x in encoded]:
        columns = {"Photo": images, "caption": CAPTIONS, "item": [7, 8, 7]}
        for data in columns, pa.table(columns):
            pairs = read(data, group_column="item")
            assert content(pairs) == EXPECTED and pairs.group.tolist() == [0, 1, 0]


@pytest.mark.heavy
def test_pandas_and_datasets(forms, caplog):
    import datasets
    import pandas as pd

    for form in forms:
        frame = pd.DataFrame(
            {"image": [*map(form, PIXELS), form(PIXELS[0])], "text": [*map(np.array, CAPTIONS), pd.NA]}
        )
        assert content(read(frame)) == EXPECTED and "no caption" in caplog.text
    for form in forms[1:3]:
        features = {"image": datasets.Image(), "text": datasets.List(datasets.Value("string"))}
        features = datasets.Features(features | {"label": datasets.ClassLabel(names=["cat", "dog"])})
        columns = {"image": list(map(form, PIXELS[::-1])), "text": CAPTIONS[::-1], "label": [0, 1, 1]}
        data = datasets.Dataset.from_dict(columns, features).select([2, 1, 0])
        assert content(read(data)) == content(read(data.to_iterable_dataset())) == EXPECTED
        assert read(data, caption_column="label").captions.to_pylist() == ["dog", "dog", "cat"]


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (("a dog", PIXELS[0]), "row 1 has ndarray where a caption"),
        ((PIXELS[0], 3), "row 1 has int where a caption"),
        (("a dog", png(PIXELS[0])), "row 1 has bytes where a caption"),
        ((PIXELS[0], "a", "b"), "row 1 must be .* tuple of 3"),
        (png(PIXELS[0]), "row 1 must be .* bytes"),
        ((7, "a"), "row 1: an image is .* not int"),
        ((None, "a"), "row 1 has None"),
        ((np.zeros((2, 3, 4, 5)), "a"), r"row 1: .*2, 3, 4, 5"),
    ],
    ids=range(8),
)
def test_a_bad_row_is_named_and_not_printed(item, message):
    with pytest.raises(InputError, match=message) as error:
        read([(PIXELS[0], "fine"), item])
    assert len(str(error.value)) < 200 and "PNG" not in str(error.value)


@pytest.mark.parametrize("data", [[], 7, None, b"abc", {"a.jpg": "a dog"}, {"image": [1], "text": []}])
def test_what_is_no_table_is_refused(data):
    with pytest.raises(InputError, match="pairs"):
        read(data)


def test_a_reader_of_ones_own(monkeypatch):
    monkeypatch.setitem(registry.SOURCES, "sqlite", None)  # so that it is taken out again
    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE photos (png, caption)")
    rows = [(png(pixels), text) for pixels, texts in zip(PIXELS, CAPTIONS, strict=True) for text in texts]
    database.executemany("INSERT INTO photos VALUES (?, ?)", rows)
    register_source("sqlite")(lambda query, options: database.execute(query))
    assert content(read_pairs("SELECT * FROM photos -- db://me@home", Options(format="sqlite"))) == EXPECTED
    register_source("sqlite")(lambda source, options: [(b"image", f"{source} {options.split}")])
    assert read_pairs("shop@val", Options(format="sqlite", split="train")).captions.to_pylist() == ["shop val"]
    with pytest.raises(InputError, match=r"no source named 'sqlit'.*csv, .*sqlite"):
        read_pairs("photos", Options(format="sqlit"))
    database.close()
