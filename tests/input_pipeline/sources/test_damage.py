"""Damaged, odd and oversized input gives a right result or an `InputError`, and nothing else."""

import contextlib
import gzip
import json
import random
import struct

import pytest

from input_pipeline.errors import InputError
from input_pipeline.sources import Options, memory, read_pairs
from input_pipeline.sources.formats import examples
from input_pipeline.text.tokenizer import MAX_CHARACTERS
from tests.input_pipeline.sources.writers import TABLES, fill, pack, pairs_of, table

NAMES = ["ant", "bee", "cow", "dog", "eel", "fox"]
FILES = {f"{name}.jpg": name.encode() * 3 for name in NAMES}


def coco(rows):
    images = [{"id": 11 * n, "file_name": row["image"]} for n, row in enumerate(rows)]
    return {
        "images": images,
        "annotations": [{"image_id": 11 * n, "caption": x["caption"]} for n, x in enumerate(rows)],
    }


def karpathy(rows):
    return {"images": [{"filename": x["image"], "split": "train", "sentences": [{"raw": x["caption"]}]} for x in rows]}


def embedded(rows):
    return [row | {"image": FILES[row["image"]]} for row in rows]


def tar(rows):
    texts = ((row["image"][:3], json.dumps({"caption": row["caption"]}).encode()) for row in rows)
    return pack(
        each for name, text in texts for each in ((f"{name}.jpg", FILES[f"{name}.jpg"]), (f"{name}.json", text))
    )


def tfrecord(rows):
    def framed(data):
        return data + examples._checksum(data)

    def record(row):
        values = {"image": row["image"], "caption": row["caption"].encode()}
        features = {"feature": {name: {"bytes_list": {"value": [value]}} for name, value in values.items()}}
        data = examples._example_class()(features=features).SerializeToString(deterministic=True)
        return framed(struct.pack("<Q", len(data))) + framed(data)

    return b"".join(map(record, embedded(rows)))


WRITERS = {f"t.{suffix}": lambda rows, suffix=suffix: table(suffix, rows) for suffix in TABLES} | {
    "coco.json": lambda rows: json.dumps(coco(rows)).encode(),
    "karpathy.json": lambda rows: json.dumps(karpathy(rows)).encode(),
    "bytes.parquet": lambda rows: table("parquet", embedded(rows)),
    "bytes.arrow": lambda rows: table("arrow", embedded(rows)),
    "t.tar": tar,
    "t.tar.gz": lambda rows: gzip.compress(tar(rows), mtime=0),
    "t.tfrecord": tfrecord,
}
EVERY = [pytest.param(name, marks=[pytest.mark.heavy] * name.endswith("record")) for name in WRITERS]
ROWS = [{"image": f"{name}.jpg", "caption": f"{name} " * 5 + name} for name in NAMES]
ROUNDS = 40


def damaged(content, rng):
    """Cut off, or with a few bytes changed, dropped or put in."""
    at = rng.choice([place for place, byte in enumerate(content) if byte])
    piece = rng.choice([rng.randbytes(1), bytes([content[at] ^ 1 << rng.randrange(8)]), b"", b'"', b"\n", b"\0", b"["])
    return content[:at] if rng.random() < 0.2 else content[:at] + piece + content[at + rng.choice([0, 1, 1, 1]) :]


@pytest.mark.parametrize("name", EVERY)
def test_damage_stays_where_it_is(tmp_path, name):
    rng, content, opened = random.Random(name), WRITERS[name](ROWS), 0
    fill(tmp_path, FILES)
    for number in range(ROUNDS):
        (path := tmp_path / f"{number}.{name}").write_bytes(damaged(content, rng) if number else content)
        with contextlib.suppress(InputError):
            pairs = read_pairs(str(path), Options(max_unreadable=1))
            readable = pairs.filter(pairs.pictures.identities.any(axis=1)[pairs.picture])
            found = [(image[:3].decode("latin-1"), text) for image, text in pairs_of(readable)]
            # Without a checksum, a changed letter is just another text. But only the rows that it touches may suffer.
            assert sum(text != f"{image} " * 5 + image for image, text in found) <= (2 if number else 0), found
            opened += 1
    assert opened


def odd_value(rng, depth=0):
    keys = ["image", "images", "caption", "annotations", "id", "image_id", "file_name", "split", "sentences", "raw"]
    keys += ["filename", "data", "columns", "path", "bytes", "text", "ant.jpg", "", "\ud83d"]
    plain = [
        None,
        True,
        0,
        11,
        1.5,
        float("nan"),
        "",
        "ant.jpg",
        "train",
        "test",
        "\ud83d",
        "\0",
        "/",
        "..",
        "['a', 'b']",
    ]
    if depth > 2 or rng.random() < 0.5:
        return rng.choice(plain)
    items = [odd_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return items if rng.random() < 0.5 else {rng.choice(keys): item for item in items}


def with_odd_part(value, rng):
    if not isinstance(value, dict | list) or rng.random() < 0.15:
        return odd_value(rng)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    (value := value.copy())[key] = with_odd_part(value[key], rng)
    return value


@pytest.mark.parametrize("kind", ["json", "jsonl", "coco", "karpathy", "tar", "memory"])
def test_any_value_in_any_place(tmp_path, kind):
    rng, clean = random.Random(kind), [row | {"split": "train"} for row in ROWS[:2]]
    fill(tmp_path, FILES)
    for number in range(2 * ROUNDS):
        value = with_odd_part({"coco": coco, "karpathy": karpathy}.get(kind, list)(clean), rng)
        name, rows = (
            f"{number}.{kind if kind in ('jsonl', 'tar') else 'json'}",
            value if isinstance(value, list) else [value],
        )
        members = [(f"{n}.{x}", json.dumps(row).encode()) for n, row in enumerate(rows) for x in ("jpg", "json")]
        fill(tmp_path, {name: {"jsonl": table("jsonl", rows), "tar": pack(members)}.get(kind, value)})
        try:
            pairs = memory.read(value, Options()) if kind == "memory" else read_pairs(f"{tmp_path}/{name}", Options())
        except InputError as error:
            assert len(str(error)) < 1000
        else:
            assert len(pairs.digest()) == 32 and pairs.picture.max() < len(pairs.pictures)
            assert all(text and "{" not in text for text in pairs.captions.to_pylist())


@pytest.mark.parametrize("name", [x for x in EVERY if x.values != ("t.xlsx",)])  # Excel's cells are shorter
def test_the_limit_on_captions(tmp_path, name):
    def read(length):
        fill(tmp_path, FILES | {f"{length}{name}": WRITERS[name]([ROWS[0] | {"caption": "é" * length}])})
        return read_pairs(f"{tmp_path}/{length}{name}", Options())

    assert len(read(MAX_CHARACTERS - 10).captions[0].as_py()) == MAX_CHARACTERS - 10
    with pytest.raises(InputError, match="over the limit of 100,000"):
        read(MAX_CHARACTERS + 1)


def test_the_limit_on_captions_in_memory():
    with pytest.raises(InputError, match="row 1 has 100,001 characters"):
        memory.read([(b"a", "fine"), (b"b", "x" * (MAX_CHARACTERS + 1))], Options())


@pytest.mark.parametrize("depth", [300, 5_000, 100_000])
@pytest.mark.parametrize("bracket", [("[", "]"), ('{"a":', "}")])
def test_deep_nesting(tmp_path, depth, bracket):
    deep = bracket[0] * depth + "1" + bracket[1] * depth
    row = f'{{"image": "ant.jpg", "caption": {deep}}}'.encode()
    contents = {"t.jsonl": row, "t.json": b"[%s]" % row, "t.tar": pack([("a.jpg", b"a"), ("a.json", row)])}
    contents["coco.json"] = json.dumps(coco([ROWS[0] | {"caption": "DEEP"}])).replace('"DEEP"', deep).encode()
    fill(tmp_path, FILES | contents)
    for name in contents:
        with pytest.raises(InputError):
            read_pairs(f"{tmp_path}/{name}", Options())


@pytest.mark.parametrize("name", ["t.json", "t.jsonl", "coco.json", "karpathy.json", "t.tar"])
def test_half_an_emoji_is_dropped(tmp_path, name):
    rows = [ROWS[0] | {"caption": "cut \ud83d"}]
    pairs = read_pairs(f"{fill(tmp_path, FILES | {name: WRITERS[name](rows)})}/{name}", Options())
    assert pairs_of(pairs) == pairs_of(memory.read(embedded(rows), Options())) == [(b"antantant", "cut")]
