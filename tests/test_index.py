import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from input_pipeline.errors import InputError
from lit_jax import index
from tests import damage


def unit(rows, width=8, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, width))
    return (x / np.linalg.norm(x, axis=1, keepdims=True)).astype(np.float32)


def chunks(embeddings, size):
    for first in range(0, len(embeddings), size):
        part = embeddings[first : first + size]
        yield pa.table({"id": [f"item {first + row}" for row in range(len(part))]}), part


@pytest.mark.parametrize("seed", range(12))
def test_search_in_chunks_is_a_dense_sort(tmp_path, monkeypatch, seed):
    rows, count, k, chunk, written = np.random.default_rng(seed).integers(1, [120, 9, 40, 30, 50]).tolist()
    monkeypatch.setattr(index, "CHUNK", chunk)
    monkeypatch.setattr(index, "QUERIES_AT_ONCE", 3)
    embeddings, queries = unit(rows, seed=seed), unit(count, seed=seed + 100)
    dense = queries.astype(np.float64) @ embeddings.T
    best = np.argsort(-dense)[:, :k]
    for name in ("a.npy", "b.parquet"):
        assert index.write(tmp_path / name, chunks(embeddings, written), {}) == rows
        hits = index.Index(tmp_path / name).search(queries, k)
        assert [[hit.id for hit in row] for row in hits] == [[f"item {i}" for i in row] for row in best]
        np.testing.assert_allclose([[h.cosine for h in row] for row in hits], -np.sort(-dense)[:, :k], atol=1e-6)
    np.testing.assert_equal(np.load(tmp_path / "a.npy"), embeddings)
    np.testing.assert_equal(np.stack(pq.read_table(tmp_path / "b.parquet")["embedding"].to_numpy()), embeddings)
    of_any_length = embeddings * np.arange(1.0, rows + 1)[:, None]
    assert [[hit.id for hit in row] for row in index.Index(of_any_length).search(queries, k)] == best.tolist()


def test_nothing_to_ask_or_to_find():
    assert index.Index(unit(0)).search(unit(2), 3) == [[], []]
    assert index.Index(unit(2)).search(unit(0), 3) == []


@pytest.mark.parametrize("name", ["a.npy", "a.parquet"])
def test_a_failure_leaves_no_file(tmp_path, name):
    def failing():
        yield from chunks(unit(5), 2)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        index.write(tmp_path / name, failing(), {})
    assert not list(tmp_path.iterdir())


def test_what_is_no_index_is_refused_by_name(tmp_path):
    index.write(tmp_path / "short.npy", chunks(unit(5), 5), {})
    np.save(tmp_path / "short.npy", unit(4))
    np.save(tmp_path / "objects.npy", np.array([{}]))
    (tmp_path / "cut.parquet").write_bytes(b"PAR1")
    (tmp_path / "empty.npy").touch()
    newer = pa.table({"id": [1]}, metadata={"lit_jax": json.dumps({"format_version": 99})})
    pq.write_table(newer, tmp_path / "newer.parquet")
    pq.write_table(pa.table({"embedding": [[1.0] * 8, None, [1.0] * 16]}), tmp_path / "ragged.parquet")
    for source, words in [
        (tmp_path / "short.npy", "4 rows, but the table beside it 5"),
        (tmp_path / "short.ids.parquet", "no column `embedding`"),
        (tmp_path / "objects.npy", "cannot be read"),
        (tmp_path / "cut.parquet", "cannot be read"),
        (tmp_path / "empty.npy", "cannot be read"),
        (tmp_path / "newer.parquet", "newer lit_jax"),
        (tmp_path / "ragged.parquet", "one length"),
        (tmp_path / "absent.npy", "does not exist"),
        (tmp_path / "index.csv", "must end in"),
        (["a.jpg", "b.jpg"], "must hold embeddings"),
        (unit(3, width=5), "5 wide"),
        (unit(3) * np.array([[1], [1], [np.nan]]), "not finite in row 2"),
    ]:
        with pytest.raises(InputError, match=words):
            index.Index(source).search(unit(1), 1)


@pytest.mark.parametrize(("name", "file"), [("a.parquet",) * 2, ("a.npy",) * 2, ("a.npy", "a.ids.parquet")])
def test_damage_anywhere_is_refused_or_harmless(tmp_path, name, file):
    index.write(tmp_path / name, chunks(unit(40), 16), {})
    messages = damage.refusals(tmp_path / file, lambda: repr(index.Index(tmp_path / name).search(unit(1), 40)), 300)
    assert len(messages) > 60 and all(name in message for message in messages)


@pytest.mark.parametrize("read", [pq.read_table, lambda path: pq.ParquetFile(path).read()])
def test_a_table_that_the_user_filtered_is_not_called_damaged(tmp_path, read):
    index.write(tmp_path / "a.parquet", chunks(unit(9), 4), {})
    pq.write_table(read(tmp_path / "a.parquet")[3:], tmp_path / "b.parquet")
    pq.write_table(read(tmp_path / "a.parquet").select(["embedding"]), tmp_path / "c.parquet")
    assert [index.Index(tmp_path / f"{name}.parquet").search(unit(9), 1)[5][0].id for name in "bc"] == ["item 5", 5]


def test_a_chunk_without_rows_shifts_nothing(tmp_path):
    empty = pa.table({"id": pa.array([], pa.string())}), unit(0)
    for name in ("a.npy", "a.parquet"):
        index.write(tmp_path / name, [empty, *chunks(unit(5), 2), empty], {})
        assert [hits[0].id for hits in index.Index(tmp_path / name).search(unit(5), 1)] == [
            f"item {i}" for i in range(5)
        ]


def test_rows_too_long_or_short_to_square_keep_their_cosines():
    hits = index.Index(unit(4) * np.array([[1e30], [1e-30], [1], [0]], np.float32)).search(unit(4)[:3], 1)
    assert [(hit.row, round(hit.cosine, 5)) for (hit,) in hits] == [(0, 1), (1, 1), (2, 1)]


@pytest.mark.parametrize("k", [0, -1, 2.5, "3", None, True])
def test_a_bad_k_is_refused(k):
    with pytest.raises(InputError, match="k must be a whole number"):
        index.Index(unit(4)).search(unit(1), k)


@pytest.mark.parametrize("name", ["a.npy", "a.parquet"])
def test_a_full_disk_gives_one_line_and_leaves_no_file(tmp_path, name):
    with pytest.raises(InputError, match=r"^Cannot write the embeddings .*too large.*$"), damage.file_size_limit(999):
        index.write(tmp_path / name, chunks(unit(2000), 100), {})
    assert not list(tmp_path.iterdir())
