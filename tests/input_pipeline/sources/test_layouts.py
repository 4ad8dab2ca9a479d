"""Data sets as they are published: where the images lie, and what shape the cells have."""

import json
import random

import numpy as np
import pyarrow as pa
import pytest

from input_pipeline.errors import InputError
from input_pipeline.sources import Options, read_pairs
from input_pipeline.sources.captions import parse_list
from tests.input_pipeline.sources.writers import TABLES, fill, pairs_of, table

CAPTIONS = {"a.jpg": ["It's a dog", 'A 5" nail, bent'], "b.jpg": ["niño"]}
ROWS = [{"image": name, "caption": text} for name, texts in CAPTIONS.items() for text in texts]
EXPECTED = [(row["image"][0].encode(), row["caption"]) for row in ROWS]


def images(folder="", other=None):
    return {f"{folder}a.jpg": b"a", f"{folder if other is None else other}b.jpg": b"b"}


def read(root, contents, source, **options):
    return pairs_of(read_pairs(f"{fill(root, contents)}/{source}", Options(**options)))


@pytest.mark.parametrize("suffix", TABLES)
@pytest.mark.parametrize(
    ("home", "files"),
    [
        ("", images("Images/")),
        ("", images("flickr30k_images/flickr30k_images/")),
        ("", images("dogs/", "people/")),
        ("Flickr8k_text/", images("Flicker8k_Dataset/")),
        ("lists/", images("images/")),
    ],
    ids=["below", "deeper", "spread", "beside", "images beside"],
)
def test_images_are_found_nearby_with_or_without_suffix(tmp_path, suffix, home, files):
    bare = [row | {"image": row["image"][0]} for row in ROWS]
    for rows in ROWS, bare:
        assert read(tmp_path, files | {f"{home}t.{suffix}": table(suffix, rows)}, f"{home}t.{suffix}") == EXPECTED


def test_a_long_table_and_a_bucket(tmp_path, bucket):
    rows = [{"image": f"{n}.jpg", "caption": f"c{n}"} for n in range(300)]
    for name, folder in ("one", "images/{n}.jpg".format), ("two", lambda n: f"{n // 200}/{n}.jpg"):
        contents = {folder(n=n): b"%d" % n for n in range(300)} | {"t.csv": table("csv", rows)}
        assert read(tmp_path / name, contents, "t.csv") == [(b"%d" % n, f"c{n}") for n in range(300)]
    fill(tmp_path / "set", images("Images/") | {"captions.txt": table("csv", ROWS)})
    for source in "captions.txt", "":
        remote = read_pairs(f"{bucket.put_folder(tmp_path / 'set', 'set')}/{source}", Options())
        assert pairs_of(remote) == read(tmp_path / "set", {}, source) == EXPECTED


def test_no_folder_is_guessed(tmp_path, monkeypatch):
    contents = images("set/images/") | dict.fromkeys(images("set/edges/"), b"") | {"set/t.csv": table("csv", ROWS)}
    with pytest.raises(InputError, match=r"edges/a\.jpg.*--config\.data\.image_folder=\S+/set/images$"):
        read(tmp_path, contents, "set/t.csv")
    monkeypatch.chdir(tmp_path)
    for folder in "images", "set/images", f"{tmp_path}/set/images":
        assert read(tmp_path, {}, "set/t.csv", image_folder=folder) == EXPECTED
    with pytest.raises(InputError, match="image_folder=absent is not a folder"):
        read(tmp_path, {}, "set/t.csv", image_folder="absent")
    fill(tmp_path, {"other/t.csv": table("csv", ROWS)})  # the set next door is not searched
    with pytest.raises(InputError, match=r"No such file.*image_folder"):
        read_pairs("other/t.csv", Options()).pictures.identities  # noqa: B018


def test_texts_in_a_folder_of_their_own(tmp_path):
    contents = images("images/") | {"captions/a.txt": b"one", "captions/b.txt": b"two"}
    assert read(tmp_path, contents, "") == [(b"a", "one"), (b"b", "two")]


@pytest.mark.parametrize("suffix", TABLES)
@pytest.mark.parametrize(
    "write",
    [json.dumps, repr, lambda x: str(np.array(x, object)), lambda x: repr(np.array(x)), lambda x: repr(tuple(x))],
)
def test_a_list_written_as_text_is_a_pair_for_each_item(tmp_path, suffix, write):
    rows = [{"image": name, "captions": write(texts)} for name, texts in CAPTIONS.items()]
    assert read(tmp_path, images() | {f"t.{suffix}": table(suffix, rows)}, f"t.{suffix}") == EXPECTED


def test_lists_of_any_text_are_read_back():
    rng, letters = random.Random(0), ["'", '"', "\\", ",", " ", "\n", "]", "é", "😀", "n", "a long word " * 4]
    for _ in range(500):
        texts = [f"<{''.join(rng.choices(letters, k=5))}>" for _ in range(rng.randint(1, 4))]
        for text in json.dumps(texts), repr(texts), str(np.array(texts, object)), repr(np.array(texts, object)):
            assert parse_list(text) == texts


def test_brackets_in_a_caption_stay(tmp_path):
    texts = [
        "[sic] a dog",
        "[1920]",
        "['Tis the season]",
        '["Untitled"]',
        "[]",
        '("Hey")',
        "['a', 'b'] and c",
        "(a, b)",
    ]
    rows = [{"image": "a.jpg", "caption": text} for text in texts]
    assert read(tmp_path, images() | {"t.csv": table("csv", rows)}, "t.csv") == [(b"a", text) for text in texts]


@pytest.mark.parametrize(
    "content",
    [
        [{"image": name, "caption": texts} for name, texts in CAPTIONS.items()],
        [{"image": name, "sentences": [{"id": 1, "raw": x} for x in texts]} for name, texts in CAPTIONS.items()],
        [row | {"image": {"bytes": None, "path": row["image"]}} for row in ROWS],
        [{"images": [row["image"]], "text": row["caption"]} for row in ROWS],
        [list(row.values()) for row in ROWS],
        {"version": 1, "data": ROWS},
        {"annotations": ROWS},
        {"train": ROWS, "test": [{"image": "a.jpg", "caption": "aside"}]},
        CAPTIONS,
        {name: {"caption": texts} for name, texts in CAPTIONS.items()},
        {name: [{"text": text} for text in texts] for name, texts in CAPTIONS.items()},
        dict(enumerate(ROWS)),
        {key: [row[key] for row in ROWS] for key in ROWS[0]},
        {key: {n: row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]},
        {"columns": list(ROWS[0]), "data": [list(row.values()) for row in ROWS]},
        table("jsonl", ROWS),
    ],
    ids=range(16),
)
def test_the_shapes_of_json(tmp_path, content):
    assert read(tmp_path, images() | {"t.json": content}, "t.json") == EXPECTED


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("embedded", ["", "a", "ab"])
def test_image_structs_with_bytes_or_paths(tmp_path, suffix, listed, embedded):
    def cell(name):
        struct = {"bytes": name[0].encode() if name[0] in embedded else None, "path": name}
        return [struct] if listed else struct

    rows = [{"images" if listed else "image": cell(row["image"]), "caption": row["caption"]} for row in ROWS]
    files = {name: content for name, content in images().items() if name[0] not in embedded}
    assert read(tmp_path, files | {f"t.{suffix}": table(suffix, rows)}, f"t.{suffix}") == EXPECTED


@pytest.mark.parametrize("suffix", TABLES)
def test_class_numbers_are_no_captions(tmp_path, suffix, caplog):
    rows = [{"image": "a.jpg", "label": 0, "text": 7}, {"image": "b.jpg", "label": 1, "text": 42}]
    with pytest.raises(InputError, match="holds class numbers"):
        read(tmp_path, images() | {f"t.{suffix}": table(suffix, rows)}, f"t.{suffix}", caption_column="label")
    assert read(tmp_path, {}, f"t.{suffix}") == [(b"a", "7"), (b"b", "42")] and "is a number" in caplog.text


def test_class_labels_beside_paths_get_their_names(tmp_path):
    features = {"tags": {"feature": {"names": ["cat", "dog"], "_type": "ClassLabel"}, "_type": "Sequence"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    rows = pa.table({"image": ["a.jpg", "b.jpg"], "tags": [[1, 0], [-1]]}, metadata=metadata)
    pa.parquet.write_table(rows, tmp_path / "t.parquet")
    assert read(tmp_path, images(), "t.parquet", caption_column="tags") == [(b"a", "dog"), (b"a", "cat")]


def test_an_image_struct_written_as_text_gives_its_path(tmp_path):
    rows = [row | {"image": str({"bytes": None, "path": row["image"]})} for row in ROWS]
    assert read(tmp_path, images() | {"t.csv": table("csv", rows)}, "t.csv") == EXPECTED


@pytest.mark.parametrize("text", ['[{"raw": "a dog"}]', "{'en': 'a dog'}", "b'a dog'"])
def test_objects_written_as_text_get_a_warning(tmp_path, text, caplog):
    contents = images() | {"t.csv": table("csv", [{"image": "a.jpg", "caption": text}])}
    assert read(tmp_path, contents, "t.csv") == [(b"a", text)] and "written as text" in caplog.text


def test_cocos_file_of_objects_is_told_from_its_captions(tmp_path):
    def coco(**note):
        return {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1} | note], "categories": []}

    assert read(tmp_path, images() | {"c.json": coco(caption="a dog")}, "c.json") == [(b"a", "a dog")]
    with pytest.raises(InputError, match="marks objects, and has no captions"):
        read(tmp_path, {"i.json": coco(category_id=3, bbox=[1, 2, 3, 4])}, "i.json")
