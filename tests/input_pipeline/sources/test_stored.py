"""Runs store their data's digest and resume in its order, and stores know images by identity. None may change.

`stored.json` holds what the first release gave for each of these sources.
"""

import gzip
import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from input_pipeline.lanes import Lane, Lanes
from input_pipeline.pairs import image_names
from input_pipeline.sources import Options, dividing, find_pairs, memory, mixture, read_classes, read_pairs
from tests.input_pipeline.sources import writers
from tests.input_pipeline.sources.writers import TABLES, fill, pack, table

STORED = Path(__file__).with_name("stored.json")

ROWS = [
    {"image": image, "caption": caption, "item": item, "sku": f"00{number}", "split": split}
    for number, (image, caption, item, split) in enumerate(
        [
            ("b.jpg", " a dog ", "hat", "train"),
            ("./x/a.jpg", "NA", "", "train"),
            ("c.jpg", "", "cap", "train"),
            ("d.jpg", "aside", "bag", "test"),
            ("b.jpg", "['one', 'two']", "hat", "train"),
            ("", "no image", "cup", "train"),
            ("e.jpg", "niño\n犬", "hat", "train"),
            ("f.jpg", "a dog", "cap", "train"),
        ]
    )
]
FILES = {name: name.encode() for name in ("b.jpg", "x/a.jpg", "c.jpg", "d.jpg", "e.jpg", "f.jpg")}
EMBEDDED = [row | {"image": row["image"].encode() or None} for row in ROWS]
EMBEDDED.append(EMBEDDED[0] | {"caption": "the same image in another group", "item": "cap"})
NUMBERED = [{"image": "b.jpg", "text2": "two", "text1": "one"}, {"image": "c.jpg", "text2": "", "text1": "three"}]
YFCC = [
    {"image": "b.jpg", "title": "T", "description": "", "tags": ["x", "y"]},
    {"image": "c.jpg", "title": "", "description": "D", "tags": []},
]
UNEVEN = [
    {"image": "b.jpg", "caption": "one"},
    {"image": "c.jpg"},
    {"file": "d.jpg", "captions": ["two", "", 3]},
    {"image": "e.jpg", "sentences": []},
    {"image": "f.jpg", "sentences": [{"raw": "four"}, {"raw": "five"}]},
]
LABELS = [{"image": "b.jpg", "label": "sea_lion"}, {"image": "c.jpg", "label": "cat"}, {"image": "b.jpg", "label": "x"}]


def tar_of(rows):
    members = []
    for number, row in enumerate(rows):
        fields = {name: cell for name, cell in row.items() if name != "image"}
        if row["image"]:
            members.append((f"{number}.jpg", row["image"]))
        members.append((f"{number}.json", json.dumps(fields).encode()))
    return pack(members)


def karpathy(rows):
    images = [{"filename": x["image"], "split": x["split"], "sentences": [{"raw": x["caption"]}]} for x in rows]
    return json.dumps({"images": [image for image in images if image["filename"]]}).encode()


GROUPED = {"group_column": "item", "id_column": "sku"}
FILE_SOURCES = {
    **{f"plain.{suffix}": (table(suffix, ROWS), {}) for suffix in TABLES},
    **{f"grouped.{suffix}": (table(suffix, ROWS), GROUPED) for suffix in TABLES},
    **{f"aside.{suffix}": (table(suffix, ROWS), {"evaluation": True}) for suffix in ("csv", "parquet")},
    **{f"numbered.{suffix}": (table(suffix, NUMBERED), {}) for suffix in TABLES},
    **{f"yfcc.{suffix}": (table(suffix, YFCC), {"yfcc": True}) for suffix in ("jsonl", "parquet")},
    **{f"uneven.{suffix}": (table(suffix, UNEVEN), {}) for suffix in ("json", "jsonl")},
    **{f"bytes.{suffix}": (table(suffix, EMBEDDED), GROUPED) for suffix in ("parquet", "arrow")},
    "bytes.tar": (tar_of(EMBEDDED), GROUPED),
    "bytes.tar.gz": (gzip.compress(tar_of(EMBEDDED)), {}),
    "karpathy.json": (karpathy(ROWS), {}),
    "headless.txt": (b"b.jpg#0\tone\nx\\a.jpg#0\ttwo\nb.jpg#1\tthree\n", {}),
}
SAMPLES = [(f"{n:04d}", b"image %d" % (n % 5), [f"one {n}", f"two {n}"]) for n in range(6)]
WRITTEN = [*writers.LOOSE, *writers.LIGHT, *(pytest.param(x, marks=pytest.mark.heavy) for x in writers.HEAVY)]


def identities(images):
    return hashlib.sha256(np.ascontiguousarray(images.identities).tobytes()).hexdigest()[:16]


def summary(pairs, by_content=False):
    names = image_names(pairs.pictures).take(pairs.picture).to_pylist()
    groups, captions = pairs.group[pairs.picture], pairs.captions.to_pylist()
    rows = " | ".join(f"{name} {group} {text}" for name, group, text in zip(names, groups, captions, strict=True))
    found = {"digest": pairs.digest(), "rows": rows}
    if pairs.ids is not None:
        found["ids"] = " ".join(pairs.ids.to_pylist())
    if by_content:
        found["identities"] = identities(pairs.pictures)
    return found


def check(name, found):
    assert found == json.loads(STORED.read_text("utf-8"))[name.replace(".xlsx", ".csv")]  # a workbook reads as its CSV


@pytest.mark.parametrize("name", FILE_SOURCES)
def test_a_file(tmp_path, name):
    content, options = FILE_SOURCES[name]
    fill(tmp_path, FILES | {name: content})
    check(name, summary(read_pairs(str(tmp_path / name), Options(**options)), name.startswith("bytes")))


@pytest.mark.parametrize("writer", WRITTEN)
def test_a_published_layout(tmp_path, writer):
    pairs = read_pairs(f"{tmp_path}/{writer(tmp_path, SAMPLES)}", Options())
    check(writer.__name__, summary(pairs, writer not in writers.LOOSE))


def test_memory_embeddings_mixtures_and_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(fill(tmp_path, FILES | {"t.csv": table("csv", ROWS), "t2.jsonl": table("jsonl", NUMBERED)}))
    check("paths in memory", summary(memory.read(ROWS, Options(**GROUPED))))
    check("bytes in memory", summary(memory.read(EMBEDDED, Options(**GROUPED)), True))
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3)
    check("pixels", summary(memory.read([(pixels[n % 2], ["a", f"b{n}"]) for n in range(3)], Options()), True))
    np.save("t.npy", np.arange(16, dtype="<f4").reshape(8, 2))
    check("embeddings", summary(read_pairs("t.npy", Options(**GROUPED)), True))
    check("mixture", summary(mixture.read_all("t.csv::t2.jsonl", Options())))
    for suffix in TABLES:
        fill(tmp_path, {f"labels.{suffix}": table(suffix, LABELS)})
        classes = read_classes(f"labels.{suffix}")
        names = image_names(classes.pictures).to_pylist()
        check("labels", repr((names, classes.names, classes.label.tolist(), classes.label_sets.to_pylist())))


@pytest.mark.parametrize("source", ["t.csv", "t.jsonl", "t.json", "t.parquet", "*.tar", "paths/*", "bytes/*"])
def test_which_rows_each_lane_gets(tmp_path, monkeypatch, source):
    for name, value in {"MANY_SHARDS": 4, "MANY_ROWS": 10, "BLOCK": 4}.items():
        monkeypatch.setattr(dividing, name, value)
    rows = [
        {"image": f"{n * 2 // 3}.jpg", "text1": f"a{n}" * (n % 7 > 0), "text2": f"b{n}" * (n % 3 == 1)}
        | {"split": "train" if n % 5 else "test"}
        for n in range(30)
    ]
    contents = {f"t.{suffix}": table(suffix, rows) for suffix in TABLES}
    for shard in range(6):
        part = rows[5 * shard :][:5]
        embedded = [row | {"image": row["image"].encode()} for row in part]
        contents[f"{shard}.tar"] = tar_of(embedded)
        contents[f"paths/{shard}.parquet"] = table("parquet", part)
        contents[f"bytes/{shard}.parquet"] = table("parquet", embedded)
    found = find_pairs(f"{fill(tmp_path, contents)}/{source}", Options(lazy=True))
    for number in range(3):
        check(f"lane {number} of {source}", summary(dividing.pairs_of(found, Lane(number, Lanes(3)))))
