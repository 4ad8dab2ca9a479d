import json

import emoji
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from input_pipeline.errors import InputError
from input_pipeline.sources import Options, parallel

WANTED = [("a dog", "ein Hund"), ('a "big", red cat', "eine Katze")]
NESTED = [{"id": "1", "translation": {"de": de, "en": en}} for en, de in WANTED]


def read(tmp_path, text, name="t.csv", source=None, translations=(), **options):
    (tmp_path / name).write_text(text)
    found = parallel.read(str(tmp_path / name), Options(**options), source, translations)
    return [tuple(row.values()) for row in found.to_pylist()]


@pytest.mark.parametrize(
    ("name", "text", "language"),
    [
        ("t.tsv", 'source\ttranslation\na dog\tein Hund\na "big", red cat\teine Katze\n', "translation"),
        ("t.csv", 'Words\n\nid;German;English\n1;ein Hund;a dog\n2;eine Katze;"a ""big"", red cat"\n', None),
        ("t.csv", '\ufeffsource,de,en\r\nweb,ein Hund,a dog\r\nweb,eine Katze,"a ""big"", red cat"\r\n', "de"),
        ("t.jsonl", "\n".join(map(json.dumps, NESTED)), "de"),
    ],
)
def test_tables_as_people_save_them(tmp_path, name, text, language):
    found = read(tmp_path, text, name, translations=() if language else ["german"])
    assert found == [(*pair, language or "German") for pair in WANTED]


def test_parquet_as_on_the_hub_and_several_tables(tmp_path):
    pq.write_table(pa.Table.from_pylist(NESTED), path := tmp_path / "t.parquet")
    found = parallel.read(f"{path}::{path}", Options(), None, ())
    assert list(zip(found["source"].to_pylist(), found["translation"].to_pylist(), strict=True)) == WANTED * 2


def test_several_languages_with_gaps_and_splits(tmp_path, caplog):
    text = "id,en,de,pt-BR,split\n1,dog,Hund,cão,train\n2,cat,,gato,train\n3,hen,Huhn,galinha,test\n"
    assert read(tmp_path, text) == [("dog", "Hund", "de"), ("dog", "cão", "pt-BR"), ("cat", "gato", "pt-BR")]
    assert "leaving out 1 row(s) without en or de" in caplog.text
    assert read(tmp_path, text, source="de", translations=["en"], evaluation=True) == [("Huhn", "hen", "en")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a dog,ein Hund\na cat,eine Katze\n", "no source column.*add a first line"),
        ("de,fr\nHund,chien\n", "Its columns are: de, fr.*data.source_column"),
        ("en,german,notes\ndog,Hund,x\n", "no translation column.*data.translation_columns"),
        ("en,de\ndog,\n", "no row with both en and de"),
        ("en,de\n", "no row with both en and de"),
    ],
)
def test_errors(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_the_emoji_names():
    found = parallel.read("demo:emoji-ko/val", Options(), None, ()).to_pylist()
    assert len(found) > 190 and {row["language"] for row in found} == {"ko"}
    names = {
        tuple(x.get(code, "").strip(":").replace("_", " ") for code in ("en", "ko")) for x in emoji.EMOJI_DATA.values()
    }
    assert {(row["source"], row["translation"]) for row in found} <= names
    with pytest.raises(InputError, match="as in demo:emoji-ko/val"):
        parallel.read("demo:emoji/val", Options(), None, ())
