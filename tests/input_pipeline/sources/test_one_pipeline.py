"""The same rows give the same pairs, whatever their format."""

import datetime
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from input_pipeline.sources import Options, batch, column_names, memory, parallel, read_classes, read_pairs
from tests.input_pipeline.sources.writers import TABLES, fill, pack, pairs_of, table

IMAGES = {f"{name}.jpg": name.encode() for name in "abcdef"}
WORDS = ["a dog", "NA", " spaced ", 'a 5" nail, bent', "niño 犬", "two\nlines", "", ""]


def random_rows(rng):
    """Rows with repeated images, empty cells, splits, and images in several groups. The first is always complete."""
    rows = [
        {
            "image": rng.choice([*IMAGES, ""]),
            "text1": rng.choice(WORDS),
            "text2": rng.choice(WORDS),
            "item": rng.choice(["hat", "cap", ""]),
            "sku": f"{number:03d}",
            "lang": rng.choice(["en", "de"]),
            "price": rng.choice(["19.90", "5", ""]),
            "split": rng.choice(["train", "train", "test"]),
        }
        for number in range(rng.randint(1, 14))
    ]
    rows[0] |= {"image": "a.jpg", "text1": "first", "split": "train"}
    return rows


def expected(rows, grouped):
    """Works the pairs out row by row."""
    complete = [row for row in rows if row["image"] and (row["text1"] or row["text2"])]
    found = []
    for row in complete:
        labels = [other["item"] for other in complete if other["image"] == row["image"] and other["item"]]
        label = (row["item"] or next(iter(labels), "")) if grouped else ""
        for text in row["text1"], row["text2"]:
            if text and row["split"] == "train":
                cells = (IMAGES[row["image"]], text.strip(), row["sku"], row["lang"], row["price"])
                found.append((cells, (row["image"], label), label or row["image"]))
    cells, images, groups = zip(*found, strict=True)
    return list(cells), numbered(images), numbered(groups)


def numbered(keys):
    return [list(keys).index(key) for key in keys]


def described(pairs):
    opened = [pairs.pictures.open(image) for image in pairs.picture]
    contents = [Path(image).read_bytes() if isinstance(image, str) else image.read() for image in opened]
    texts = [column.to_pylist() for column in (pairs.captions, pairs.ids, pairs.languages, pairs.metadata)]
    return list(zip(contents, *texts, strict=True)), numbered(pairs.picture), numbered(pairs.group[pairs.picture])


def members(rows):
    for number, row in enumerate(rows):
        if row["image"]:
            yield f"{number:02d}.jpg", IMAGES[row["image"]]
        yield f"{number:02d}.json", json.dumps({name: cell for name, cell in row.items() if name != "image"}).encode()


@pytest.mark.parametrize("seed", range(12))
def test_random_rows_in_every_format(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(batch, "ROWS", rng.choice([3, 1000]))
    rows, grouped = random_rows(rng), seed % 3 > 0
    with_bytes = [row | {"image": IMAGES.get(row["image"])} for row in rows]
    contents = {f"t.{suffix}": table(suffix, rows) for suffix in TABLES}
    contents |= {f"bytes.{suffix}": table(suffix, with_bytes) for suffix in ("parquet", "arrow")}
    contents["t.tar"] = pack(members(rows))
    monkeypatch.chdir(fill(tmp_path, IMAGES | contents))
    group = "item" if grouped else None
    options = Options(group_column=group, id_column="sku", language_column="lang", keep_columns=("price",))

    found = {name: read_pairs(name, options) for name in contents}
    found["dicts"] = memory.read(rows, options)
    found["bytes in Arrow"] = memory.read(pa.Table.from_pylist(with_bytes), options)
    for name, pairs in found.items():
        assert described(pairs) == expected(rows, grouped), name
    assert len({found[name].digest() for name in ("dicts", *(f"t.{suffix}" for suffix in TABLES))}) == 1


def random_catalogue(rng):
    """Items of one to four images each, spread over two columns and over further rows, and the pairs that they give."""
    rows, wanted = [], []
    for item in range(rng.randint(1, 6)):
        images = [f"{item}-{number}.jpg" for number in range(rng.randint(1, 4))]
        cells = {"sku": f"S{item}", "title": f"item {item}", "colour": rng.choice(["red", "blue", ""]), "size": "L"}
        texts = [cells["title"]] + ([f"{cells['colour']} item {item}"] if cells["colour"] else [])
        wanted += [((image.encode(), text, f"S{item}", "L"), item) for image in images for text in texts]
        while images:
            count = rng.randint(1, 3)
            own, images = images[:count], images[count:]
            cut = rng.randint(1, len(own))
            rows.append(cells | {"image": own[:cut], "image_2": own[cut:]})
            cells = dict.fromkeys(cells, "") | {"sku": rng.choice([f"S{item}", ""])}
    return rows, wanted


@pytest.mark.parametrize("seed", range(10))
def test_random_catalogues_in_every_format(tmp_path, monkeypatch, seed):
    import polars

    rng = random.Random(seed)
    monkeypatch.setattr(batch, "ROWS", rng.choice([1, 2, 1000]))
    rows, wanted = random_catalogue(rng)

    def spelled(write):
        return [row | {name: write(row[name]) for name in ("image", "image_2")} for row in rows]

    def as_json(names):  # Parquet's names keep the brackets of a list of one, and so give another digest
        return names[0] if len(names) == 1 else json.dumps(names)

    as_text = spelled(rng.choice([", ".join, "|".join, ";".join, " ".join, "\n".join, as_json]))
    contents = {f"t.{suffix}": table(suffix, as_text) for suffix in TABLES}
    contents |= {f"lists.{suffix}": table(suffix, rows) for suffix in ("jsonl", "parquet")}
    contents["bytes.parquet"] = table("parquet", spelled(lambda names: [name.encode() for name in names]))
    monkeypatch.chdir(fill(tmp_path, {cells[0].decode(): cells[0] for cells, _ in wanted} | contents))
    options = Options(id_column="sku", keep_columns=("size",), caption_templates=("{title}", "{Colour} {title}"))

    found = {name: read_pairs(name, options) for name in contents}
    found["dicts"] = memory.read(rows, options)
    found["LazyFrame"] = memory.read(polars.LazyFrame(as_text), options)
    for name, pairs in found.items():
        texts = zip(pairs_of(pairs), pairs.ids.to_pylist(), pairs.metadata.to_pylist(), strict=True)
        assert [(*pair, sku, size) for pair, sku, size in texts] == [cells for cells, _ in wanted], name
        assert numbered(pairs.group[pairs.picture]) == numbered([item for _, item in wanted]), name
    assert len({pairs.digest() for name, pairs in found.items() if name != "bytes.parquet"}) == 1


@pytest.mark.parametrize("suffix", ["json", "jsonl", "parquet", "arrow"])
def test_nested_cells_and_lists_beside_captions(tmp_path, suffix):
    def row(image, sku, *texts):
        return {"image": image, "item": {"sku": sku}, "captions": [{"text": x, "id": len(x)} for x in texts]}

    rows = [row("a.jpg", 7, "a", "", "dog"), row("b.jpg", 8), row("./a.jpg", 7, "hound"), row("c.jpg", 7, "ox")]
    source = f"{fill(tmp_path, IMAGES | {f't.{suffix}': table(suffix, rows)})}/t.{suffix}"
    pairs = read_pairs(source, Options(group_column="item/sku", id_column="captions/id"))
    assert pairs.captions.to_pylist() == ["a", "dog", "hound", "ox"] and pairs.ids.to_pylist() == ["1", "3", "5", "2"]
    assert pairs.picture.tolist() == [0, 0, 0, 1] and pairs.group.tolist() == [0, 0]
    assert column_names(source) == ["image", "item/sku", "captions/text", "captions/id"]


@pytest.mark.parametrize("suffix", TABLES)
def test_an_image_may_fit_two_queries(tmp_path, suffix):
    fits = [("a.jpg", "hat"), ("b.jpg", "hat"), ("b.jpg", "red"), ("c.jpg", "red")]
    rows = [{"query": query, "filepath": image} for image, query in fits]
    source = f"{fill(tmp_path, IMAGES | {f't.{suffix}': table(suffix, rows)})}/t.{suffix}"
    assert read_pairs(source, Options()).captions.to_pylist() == ["hat", "hat", "red", "red"]
    pairs = read_pairs(source, Options(group_column="query"))
    assert pairs.group[pairs.picture].tolist() == [0, 0, 1, 1]
    assert pairs.pictures.identities[1].tolist() == pairs.pictures.identities[2].tolist()


@pytest.mark.parametrize("suffix", TABLES)
def test_labels_and_sentences_in_every_format(tmp_path, suffix):
    rows = [{"file": "a.jpg", "Class": "ox", "en": "ox", "de": "Ochse"}]
    rows.append({"file": "b.jpg", "Class": "hen", "en": "hen", "de": "Huhn"})
    source = f"{fill(tmp_path, IMAGES | {f't.{suffix}': table(suffix, rows)})}/t.{suffix}"
    classes = read_classes(source)
    assert [classes.names[label] for label in classes.label] == ["ox", "hen"]
    assert parallel.read(source, Options(), None, ())["translation"].to_pylist() == ["Ochse", "Huhn"]
    assert column_names(source) == list(rows[0])


def test_column_names_below_a_title_and_in_a_tar(tmp_path):
    fill(tmp_path, {"t.csv": b"Images\n\nsearch term;File\nhat;a.jpg\n"})
    fill(tmp_path, {"t.tar": pack([("a.jpg", b"a"), ("a.json", b'{"alt": "x"}')])})
    assert column_names(f"{tmp_path}/t.csv") == ["search term", "File"]
    assert column_names(f"{tmp_path}/t.tar") == ["key", "__key__", "alt"]


def test_keys_that_first_show_in_a_later_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "ROWS", 2)
    rows = [{"image": "a.jpg", "text1": "one"}] * 2 + [{"image": "b.jpg", "text1": "two", "text2": "three"}]
    pairs = read_pairs(f"{fill(tmp_path, IMAGES | {'t.jsonl': table('jsonl', rows)})}/t.jsonl", Options())
    assert pairs.captions.to_pylist() == ["one", "one", "two", "three"]


@pytest.mark.parametrize("image", ["a.jpg", b"a"])
def test_metadata_is_spelled_as_its_value_was_meant(tmp_path, image):
    cells = {
        "price": (pa.array([19.99], pa.float32()), "19.99"),
        "cost": (pa.array([0.1]), "0.1"),
        "sku": (pa.array([2**60 + 1]), "1152921504606846977"),
        "stock": (pa.array([True]), "true"),
        "added": (pa.array([datetime.datetime(2024, 1, 31, 10, 30)]), "2024-01-31 10:30:00"),
        "tags": (pa.array([["red", "hat"]]), "red, hat"),
        "weight": (pa.array([float("nan")]), ""),
    }
    fill(tmp_path, IMAGES)
    pq.write_table(pa.table({"image": [image]} | {name: x for name, (x, _) in cells.items()}), tmp_path / "t.parquet")
    pairs = read_pairs(f"{tmp_path}/t.parquet", Options(only="image", keep_columns=tuple(cells)))
    assert pairs.metadata[0].as_py().split("\0") == [text for _, text in cells.values()]


def test_metadata_comes_from_the_json_beside_a_txt(tmp_path):
    sample = [("a.jpg", b"a"), ("a.txt", b"a dog"), ("a.json", b'{"price": 20.00, "stock": true}')]
    fill(tmp_path, {"t.tar": pack(sample)})
    pairs = read_pairs(f"{tmp_path}/t.tar", Options(only="image", keep_columns=("price", "stock")))
    assert pairs.metadata.to_pylist() == ["20.00\0true"]


@pytest.mark.parametrize("suffix", TABLES)
def test_for_encoding_images_every_row_is_one_pair(tmp_path, suffix):
    rows = [{"image": "a.jpg", "sku": sku, "text1": "one", "text2": "two"} for sku in "xy"]
    source = f"{fill(tmp_path, IMAGES | {f't.{suffix}': table(suffix, rows)})}/t.{suffix}"
    pairs = read_pairs(source, Options(only="image", id_column="sku", caption_column="text1"))
    assert pairs.ids.to_pylist() == ["x", "y"] and pairs.picture.tolist() == [0, 0]
