import csv
import io
import json
import os

import numpy as np
import pytest

from input_pipeline.errors import InputError
from input_pipeline.sources import Options, read_pairs
from input_pipeline.sources.formats import delimited
from tests.bucket import bucket  # noqa: F401

CLEAN = [("a.jpg", "A dog"), ("b.jpg", "Un niño")]


@pytest.fixture
def table(tmp_path):
    def table(content, name="pairs.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_pairs(str(tmp_path / name), Options(**options))

    return table


def listed(pairs):
    return list(zip(map(pairs.pictures.name, pairs.picture), pairs.captions.to_pylist(), strict=True))


@pytest.mark.parametrize(
    "text",
    [
        "filepath,caption\na.jpg,A dog\nb.jpg,Un niño",
        "\ufeffFile Path;CAPTION\r\na.jpg;A dog\r\n;\r\n\r\nb.jpg;Un niño\r\n",
        "title\tfilepath\rA dog\ta.jpg\rUn niño\tb.jpg\r",
        "Images, May 2024\n\nsep=|\nimage | text\n./a.jpg | A dog\nb.jpg | Un niño\n",
        ",filepath,caption,,\n0,a.jpg,A dog,,\n1,b.jpg,Un niño\n",
        '"filepath", "caption"\n"a.jpg", "A dog" \n"b.jpg", "Un niño"  ',
        "\ufefffilepath,caption\na.jpg,A dog\n\ufefffilepath,caption\nb.jpg,Un niño\n",
        "a.jpg#0\tA dog\nb.jpg#0\tUn niño\n",
        "A dog,a.jpg\nUn niño,b.jpg\n",
        "image_name| comment_number| comment\na.jpg| 0| A dog\nb.jpg| 0| Un niño\n",
    ],
    ids=["plain", "spreadsheet", "swapped", "title", "spare columns", "spaces", "joined", "token", "bare", "kaggle"],
)
def test_tables_as_people_save_them(table, text):
    assert listed(table(text)) == CLEAN


@pytest.mark.parametrize("separator", ",\t;")
@pytest.mark.parametrize("header", ["filepath caption", "caption filepath", "url filepath caption thumbnail"])
def test_reads_back_what_the_csv_module_writes(table, separator, header):
    rng = np.random.default_rng(0)
    words = ["NA", "null", '"', '""', ",", ";", "\n", "\n\n", " ", "é", "#", "\\", "\u2028", "see.jpg here"]
    pairs = [(f"{index}.jpg", "".join(rng.choice(words, rng.integers(1, 7))).strip() or "NA") for index in range(500)]
    text = io.StringIO()
    writer = csv.DictWriter(text, header.split(), extrasaction="ignore", delimiter=separator)
    writer.writeheader()
    writer.writerows({"filepath": name, "caption": c, "url": "u.jpg", "thumbnail": "t.jpg"} for name, c in pairs)
    assert listed(table(text.getvalue())) == pairs


@pytest.mark.parametrize(("separator", "suffix"), [(",", ".jpg"), ("\t", ".jpg"), ("\t", "")])
@pytest.mark.parametrize("step", [1, -1], ids=["image first", "caption first"])
def test_lone_quotes_swallow_no_row(table, separator, suffix, step):
    captions = ['"An open quote', "NA", 'A nail of 5"', '"Stop" says the sign', '"', "plain", '"', '"never closed']
    pairs = [(f"{index}{suffix}", caption) for index, caption in enumerate(captions)]
    assert listed(table("".join(separator.join(row[::step]) + "\n" for row in [("image", "text"), *pairs]))) == pairs


def test_json_lines(table):
    records = [
        {"image": "c.jpg"},
        {"image": "a.jpg", "caption": ["NA", "two\nlines"]},
        {"caption": 1984, "image": "b.jpg", "width": 3},
        {"image": "d.jpg", "caption": float("nan")},
        {"image": "e.jpg", "caption": "cut \ud83d"},
    ]
    pairs = table("".join(f"\ufeff{json.dumps(record)}\r\n\n" for record in records), "pairs.JSONL")
    assert listed(pairs) == [("a.jpg", "NA"), ("a.jpg", "two\nlines"), ("b.jpg", "1984"), ("e.jpg", "cut")]


def test_several_captions_share_an_image(table):
    pairs = table("image,caption_1,caption_2\nx/a.jpg,one,two\nb.jpg,,three\nx\\a.jpg,four,\n")
    assert listed(pairs) == [("x/a.jpg", "one"), ("x/a.jpg", "two"), ("b.jpg", "three"), ("x/a.jpg", "four")]
    assert pairs.picture.tolist() == [0, 0, 1, 0]


def test_incomplete_rows_are_named_and_left_out(table, caplog):
    assert listed(table("image,text\na.jpg,A dog\nc.jpg,\n,orphan\nb.jpg,Un niño\n")) == CLEAN
    assert "(no caption): c.jpg (line 3)" in caplog.text and "(no image): line 4" in caplog.text


def test_named_columns_and_forced_format(table):
    text = "Bild,title,Satz\na.jpg,x,A dog\nb.jpg,y,Un niño\n"
    assert listed(table(text, "pairs.dat", format="csv", image_column="bild", caption_column="Satz")) == CLEAN


@pytest.mark.parametrize("home", ["tables", "."])
def test_paths_start_at_the_table_or_the_working_directory(table, tmp_path, monkeypatch, home):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tables").mkdir()
    (tmp_path / home / "a.jpg").touch()
    pairs = table("image,text\na.jpg,A dog\n", "tables/pairs.csv")
    monkeypatch.chdir(tmp_path.parent)
    assert os.path.samefile(pairs.pictures.open(0), tmp_path / home / "a.jpg")


def test_groups(table):
    text = "image,text,item\na.jpg,1,hat\nb.jpg,2,\nc.jpg,3,hat\nd.jpg,4,\ne.jpg,5,cap\na.jpg,6,\n"
    group = table(text, group_column="item").group
    assert group[0] == group[2] and len(set(group)) == 4


def test_groups_that_only_look_alike_are_named(table, caplog):
    text = "image,text,item\na.jpg,1,caf\u00e9\nb.jpg,2,cafe\u0301\nc.jpg,3,hat\nd.jpg,4,Hat.\n"
    assert table(text, group_column="item").group.tolist() == [0, 0, 1, 2] and "'hat' and 'Hat.'" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "no header"),
        ("t.csv", "a.jpg,0,A dog\n", "no header"),
        ("t.csv", "image,text\n", "no row"),
        ("t.csv", "image,words\na.jpg,x\n", "columns are: image, words.*caption_column=words"),
        ("t.csv", "image,title,caption\na.jpg,x,y\n", "several caption columns: title, caption"),
        ("t.csv", "image,text,price\na.jpg,A dog, running,5\n", "line 2 has more cells"),
        ("t.csv", 'text,image\n"A dog, running,a.jpg\nA nail of 5",b.jpg\n', "line 2 has more cells"),
        ("t.csv", "image,text\nhttps://example.com/a.jpg,x\n", "URLs"),
        ("t.csv", "image,text\na.jpg,niño\n".encode("cp1252"), "not UTF-8"),
        ("t.csv", "image,text\na.jpg,x\n".encode("utf-16"), "not UTF-8"),
        ("t.csv", "image,text\na.jpg,x\n".encode("utf-16-le"), "line 1 has a NUL"),
        pytest.param("t.csv", "image,text\na.jpg," + "x" * 200_000, "line 2 is over the limit", id="long line"),
        ("t.xlsx", "PK", "not a workbook"),
        ("t.dat", "PK", "data.format"),
        ("t.jsonl", '{"image": "a.jpg", "text": "x"}\n{"image": "b.j', "line 2 is not a JSON object"),
        ("t.jsonl", '{"image": "a.jpg", "text": {"en": "x"}}', "caption_column=text/en"),
        ("t.jsonl", '{"image": "a.jpg", "text": ["x", {"en": "x"}]}', "line 1.*column text is not text"),
        ("t.csv", "SCAN_1,A dog\n", "If those are a row, add a header"),
        ("t.csv", "a.jpg,3\n", "no header"),
        ("t.txt", "a.jpg#0 A dog\n", "no header"),
        ("t.tsv", "A dog\thttp://localhost/1\n", "URLs"),
        ("t.tsv", "http://localhost/1.jpg\tA dog\t7\n", "URLs"),
        ("t.csv", "photo_url,caption\nhttp://localhost/1,A dog\n", "URLs"),
        ("t.json", '[{"image": "http://localhost/1", "caption": "A dog"}]', "URLs"),
        ("t.json", '[{"image": "a.jpg", "capt', "damaged or not JSON"),
        ("t.json", '{"info": {}, "version": 1}', "the keys info, version"),
        ("t.jsonl", '[\n{"image": "a.jpg", "caption": "x"}]', "format=json"),
    ],
)
def test_errors_name_their_cause(table, name, content, message):
    with pytest.raises(InputError, match=message):
        table(content, name)


def test_a_missing_table(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_pairs(str(tmp_path / "pairs.csv"), Options())


@pytest.mark.skipif(not os.environ.get("LIT_JAX_TEST_DATA"), reason="LIT_JAX_TEST_DATA is not set")
@pytest.mark.parametrize("name", ["val.tsv", "val.zh.tsv"])
def test_flickr8k_keeps_every_row(name):
    path = os.path.join(os.environ["LIT_JAX_TEST_DATA"], "flickr8k", name)
    with open(path, encoding="utf-8") as file:
        rows = [line.split("\t") for line in file][1:]
    pairs = read_pairs(path, Options())
    assert [(p, c.replace('"', "")) for p, c in listed(pairs)] == [(p, c.strip().replace('"', "")) for p, c in rows]


def test_records_and_line_numbers_survive_the_ends_of_blocks(table, monkeypatch, caplog):
    monkeypatch.setattr(delimited, "BLOCK", 900)
    pairs = [(f"{index}.jpg", "\n".join(['say "hi", NA'] * (1 + index % 4))) for index in range(400)]
    text = io.StringIO()
    csv.writer(text).writerows([("image", "text"), *pairs, ("last.jpg", "")])
    assert listed(table(text.getvalue())) == pairs and "(line 1002)" in caplog.text


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_ids_and_languages_follow_their_captions(table, name):
    rows = [("007", "a.jpg", "dog", "hound", "en"), ("8", "b.jpg", "", "", "en"), ("9", "a.jpg", "", "Hund", "de")]
    header = ("sku", "image", "text1", "text2", "lang")
    lines = (
        map(",".join, [header, *rows])
        if "csv" in name
        else (json.dumps(dict(zip(header, r, strict=True))) for r in rows)
    )
    text = "\n".join(lines)
    pairs = table(text, name, id_column="SKU", language_column="lang")
    assert pairs.ids.to_pylist() == ["007", "007", "9"] and pairs.languages.to_pylist() == ["en", "en", "de"]
    assert table(text, name, id_column="sku", only="image").ids.to_pylist() == ["007", "8", "9"]


def test_a_table_may_have_one_side_only(table):
    assert listed(table("id,image\n1,a.jpg\n2,\n", only="image")) == [("a.jpg", "")]
    assert listed(table("caption\nA dog, running\n\nNA\n", only="caption")) == [("2", "A dog, running"), ("4", "NA")]


def test_a_table_in_a_bucket(bucket):  # noqa: F811
    bucket.put("set/pairs.csv", b"image,text\n./a.jpg,A dog\ngs://bucket/b.jpg,A cat\n")
    bucket.put("set/a.jpg", b"one")
    bucket.put("b.jpg", b"two")
    pictures = read_pairs(f"{bucket.url}/set/pairs.csv", Options()).pictures
    assert [pictures.open(index).read() for index in range(2)] == [b"one", b"two"]
