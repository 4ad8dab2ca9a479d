import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from input_pipeline.embeddings import external
from input_pipeline.errors import InputError
from input_pipeline.sources import Options, mixture, read_pairs


def numbered(rows, dtype=np.float32):
    return np.arange(rows, dtype=dtype)[:, None].repeat(3, axis=1)


@pytest.fixture
def read(tmp_path):
    def read(array, table, name="x.csv"):
        np.save((tmp_path / name).with_suffix(".npy"), array)
        if isinstance(table, dict):
            pyarrow.parquet.write_table(pa.table(table), tmp_path / name)
        else:
            (tmp_path / name).write_text(table)
        return read_pairs(str((tmp_path / name).with_suffix(".npy")), Options())

    return read


def rows_of(pairs):
    store = external.store_of(pairs.pictures)
    values = store.read(store.find(pairs.pictures.identities[pairs.picture]))[:, 0]
    return dict(zip(pairs.captions.to_pylist(), values.tolist(), strict=True))


@pytest.mark.parametrize(
    ("rows", "name", "table", "wanted"),
    [
        (3, "x.csv", 'n,caption\n1,"two\nlines"\n2,\n\n3,NA\n', {"two\nlines": 0, "NA": 2}),
        (2, "x.TSV", "caption_1\tcaption_2\na\tb\n\tc\n", {"a": 0, "b": 0, "c": 1}),
        (4, "x.csv", "image,text\nz,a\nz,b\ny,\nx,c\n", {"a": 0, "b": 0, "c": 3}),
        (3, "x.csv", "image,text\nz,a\ny,\nz,b\nx,c\n", {"a": 0, "b": 0, "c": 2}),
        (3, "x.jsonl", '{"text": ["a", "b"]}\n{"text": null}\n{"text": "c"}', {"a": 0, "b": 0, "c": 2}),
        (3, "x.parquet", {"caption": ["a", None, "c"], "size": [[1], [2], [3]]}, {"a": 0, "c": 2}),
    ],
    ids=["by row", "two captions", "named, by row", "named, by image", "json", "parquet"],
)
def test_each_caption_meets_its_row(read, rows, name, table, wanted):
    assert rows_of(read(numbered(rows), table, name)) == wanted


def test_rows_survive_mixing_and_holding_out(read, tmp_path):
    for name, first, dtype in ("x", 0, ">f8"), ("y", 10, np.float16):
        captions = "\n".join(["caption", *map(str, range(first, first + 10))])
        read(np.asfortranarray((first + numbered(10)).astype(dtype)), captions, f"{name}.csv")
    source = f"{tmp_path}/x.npy::{tmp_path}/y.npy"
    mixed = mixture.join([read_pairs(f"{tmp_path}/{n}.npy", Options()) for n in "xy"])
    train, held = (rows_of(mixed.filter(kept)) for kept in (np.arange(20) % 4 > 0, np.arange(20) % 4 == 0))
    assert len(held) == 5 and train | held == {str(n): n for n in range(20)} and external.width_of(source) == 3


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (numbered(3), "has 3 rows, but .* has 2"),
        (numbered(2, np.int32), "holds int32"),
        (np.zeros(2), r"float64 \[2\]"),
        (np.array([[1], [np.nan]]), "row 1 .* not finite"),
        (np.array([[1e300], [0]]), "row 0 .* not finite"),
        (np.array([[{}], [{}]]), "not a whole array of numbers"),
    ],
)
def test_errors_name_their_cause(read, array, message):
    with pytest.raises(InputError, match=message):
        read(array, "caption\na\nb\n")


def test_the_table_must_be_one_and_the_array_whole(read, tmp_path):
    read(numbered(2), "caption\na\nb\n")
    with pytest.raises(InputError, match=r"It has x\.csv and x\.tsv"):
        read(numbered(2), "caption\na\nb\n", "x.tsv")
    for size in 0, 50, -4:
        (tmp_path / "y.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:size])
        with pytest.raises(InputError, match="not a whole array"):
            external.width_of(str(tmp_path / "y.npy"))
