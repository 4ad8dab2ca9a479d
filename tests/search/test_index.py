import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from input_pipeline.errors import InputError
from lit_jax.search import hubs, index, layout, ranking, writing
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
    monkeypatch.setattr(layout, "CHUNK", chunk)
    monkeypatch.setattr(ranking, "QUERIES_AT_ONCE", 3)
    embeddings, queries = unit(rows, seed=seed), unit(count, seed=seed + 100)
    dense = queries.astype(np.float64) @ embeddings.T
    best = np.argsort(-dense)[:, :k]
    for name in ("a.npy", "b.parquet"):
        assert writing.write(tmp_path / name, chunks(embeddings, written), {}) == rows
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
        writing.write(tmp_path / name, failing(), {})
    assert not list(tmp_path.iterdir())


def test_what_is_no_index_is_refused_by_name(tmp_path):
    writing.write(tmp_path / "short.npy", chunks(unit(5), 5), {})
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
    writing.write(tmp_path / name, chunks(unit(40), 16), {})
    messages = damage.refusals(tmp_path / file, lambda: repr(index.Index(tmp_path / name).search(unit(1), 40)), 300)
    assert len(messages) > 60 and all(name in message for message in messages)


@pytest.mark.parametrize("read", [pq.read_table, lambda path: pq.ParquetFile(path).read()])
def test_a_table_that_the_user_filtered_is_not_called_damaged(tmp_path, read):
    writing.write(tmp_path / "a.parquet", chunks(unit(9), 4), {})
    pq.write_table(read(tmp_path / "a.parquet")[3:], tmp_path / "b.parquet")
    pq.write_table(read(tmp_path / "a.parquet").select(["embedding"]), tmp_path / "c.parquet")
    assert [index.Index(tmp_path / f"{name}.parquet").search(unit(9), 1)[5][0].id for name in "bc"] == ["item 5", 5]


def test_a_chunk_without_rows_shifts_nothing(tmp_path):
    empty = pa.table({"id": pa.array([], pa.string())}), unit(0)
    for name in ("a.npy", "a.parquet"):
        writing.write(tmp_path / name, [empty, *chunks(unit(5), 2), empty], {})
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
        writing.write(tmp_path / name, chunks(unit(2000), 100), {})
    assert not list(tmp_path.iterdir())


def dense_bias(items, reference, k):
    """Hub correction as its paper states it."""
    return 0.6 * np.sort(items.astype(np.float64) @ reference.T.astype(np.float64), axis=1)[:, -k:].mean(axis=1)


@pytest.mark.parametrize(("side", "k", "count"), [("image", 16, 50), ("text", 8, 50), ("image", 16, 3)])
def test_hub_correction_is_the_dense_formula(tmp_path, monkeypatch, side, k, count):
    monkeypatch.setattr(layout, "CHUNK", 7)
    monkeypatch.setattr(hubs, "_SCORES_AT_ONCE", 160)
    items, reference, queries = unit(60), unit(count, seed=1), unit(9, seed=2)
    writing.write(tmp_path / "a.parquet", chunks(3 * items, 11), {"side": side})
    opened = index.open_index(tmp_path / "a.parquet", hub_reference=reference)
    cosines = queries.astype(np.float64) @ items.T
    dense = cosines - dense_bias(items, reference, k)
    best, hits = np.argsort(-dense)[:, :5], opened.search(queries, 5, hub_correction=True)
    assert [[hit.row for hit in row] for row in hits] == best.tolist() != np.argsort(-cosines)[:, :5].tolist()
    np.testing.assert_allclose([[x.score for x in row] for row in hits], np.take_along_axis(dense, best, 1), atol=1e-6)
    np.testing.assert_allclose(
        [[x.cosine for x in row] for row in hits], np.take_along_axis(cosines, best, 1), atol=1e-6
    )
    assert [row[0].row for row in opened.search(queries, 1)] == cosines.argmax(axis=1).tolist()


@pytest.mark.parametrize("reference", [unit(0), unit(3, width=5), unit(3) * np.nan, "train.tsv", unit(1)[0]])
def test_a_bad_hub_reference_or_none_is_refused(reference):
    with pytest.raises(InputError, match=r"finite floats \[n, 8\]"):
        index.open_index(unit(4), hub_reference=reference)
    with pytest.raises(InputError, match="no biases"):
        index.open_index(unit(4)).search(unit(1), 1, hub_correction=True)


SHOP = {
    "id": ["007", "7", "c", "d", "e"],
    "price": ["9", "10.5", "", "100.0", "-2e1"],
    "brand name": ["Acme", "acme", "A|B", "Salt and price=1", ""],
    "added": ["2024-01-31", "2024-01-31T12:00", "2023-12-01", "n/a", "2024-02-01 00:00"],
    "odd": ["1,200", "5", "", "", ""],
}


def shop(path):
    table = pa.table(SHOP | {"hub_bias": np.arange(5, dtype=np.float32)})
    writing.write(path, [(table[:2], unit(5)[:2]), (table[2:], unit(5)[2:])], {})
    return path


@pytest.mark.parametrize(
    ("conditions", "rows"),
    [
        ("id=007", [0]),
        ("price<10", [0, 4]),
        ("price >= 10.5", [1, 3]),
        ("price=100", [3]),
        ("price==9", [0]),
        ("price=", [2]),
        ("price>1000", []),
        (["price>0", "price<=10.5", "id!=7"], [0]),
        ("brand name=Acme", [0]),
        ("brand name = Acme | acme", [0, 1]),
        ("brand name=A|B", [2]),
        ("brand name='Salt and price=1'", [3]),
        ("brand name~CM", [0, 1]),
        ("brand name~.*", []),
        ("added<=2024-01-31", [0, 1, 2]),
        ("added>2024-01", [4]),
        ("added>2024-01-31 06:00", [1, 4]),
        ("id=__import__('os').abort()", []),
    ],
)
def test_a_filter_comes_before_the_ranking(tmp_path, monkeypatch, conditions, rows):
    monkeypatch.setattr(layout, "CHUNK", 2)
    monkeypatch.setattr(ranking, "QUERIES_AT_ONCE", 1)
    query = unit(1, seed=3)
    best = sorted(rows, key=lambda row: -unit(5)[row] @ query[0])
    for opened in (index.Index(shop(tmp_path / "a.npy")), index.open_index(shop(tmp_path / "a.parquet"))):
        for k in (1, 5):
            [hits] = opened.search(query, k, filter=conditions)
            assert [(hit.id, hit.columns["price"]) for hit in hits] == [
                (SHOP["id"][i], SHOP["price"][i]) for i in best[:k]
            ]


@pytest.mark.parametrize(
    ("condition", "words"),
    [
        ("cheap", "must be a column"),
        ("price=>5", "must be a column"),
        ({"price": 5}, "must be a column"),
        ("cost<5", "It has: id, price, brand name, added, odd"),
        ("price<$5", "needs a number"),
        ("added<01/02/2024", "needs a number"),
        ("odd<5", "a row has '1,200'"),
        ("price<2024-01-01", "needs dates"),
        ("id=7 and price<5", "several conditions"),
    ],
)
def test_an_unclear_filter_is_refused(tmp_path, condition, words):
    with pytest.raises(InputError, match=words):
        index.Index(shop(tmp_path / "a.parquet")).search(unit(1), 1, filter=condition)


@pytest.mark.parametrize("name", ["a.npy", "a.parquet"])
def test_an_opened_index_needs_its_file_no_more(tmp_path, name):
    def ask(opened):
        [hits] = opened.search(unit(1), 3, filter="price>0", hub_correction=True)
        return hits

    wanted, opened = ask(index.Index(shop(tmp_path / name))), index.open_index(tmp_path / name)
    for file in tmp_path.iterdir():
        with file.open("r+b") as content:  # in place, so that an open or mapped file would show it
            content.write(bytes(file.stat().st_size))
    assert ask(opened) == wanted and len(wanted) == 3 and len(opened) == 5


def test_damage_to_an_opened_index_or_its_columns_is_refused_or_harmless(tmp_path):
    def read():
        [hits] = index.open_index(tmp_path / "a.parquet").search(unit(1), 5, hub_correction=True)
        return hits

    assert len(damage.refusals(shop(tmp_path / "a.parquet"), read, 200)) > 40


def test_a_user_s_own_table_can_be_filtered_by_its_typed_columns(tmp_path):
    table = {"embedding": unit(3).tolist(), "price": [1.5, None, 20.0], "new": [True, False, None], "tags": [["a"]] * 3}
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    for condition, row in [("price>2", 2), ("new=true", 0), ("price=20", 2)]:
        assert [
            hit.row for hit in index.open_index(tmp_path / "a.parquet").search(unit(1), 3, filter=condition)[0]
        ] == [row]
