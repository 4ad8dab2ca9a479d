"""Tars as people make them, the index, and the cache."""

import io
import json
import os
import random
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.lanes import Lane, Lanes
from input_pipeline.sources import Options, read_pairs, shards
from input_pipeline.sources.formats import tar
from input_pipeline.sources.to_pairs import to_pairs
from tests.input_pipeline.sources.writers import pack, pairs_of


def numbered(numbers, size=1):
    return [m for n in numbers for m in ((f"{n}.jpg", b"%04d" % n * size), (f"{n}.txt", b"caption %d" % n))]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "a.tar").write_bytes(content if isinstance(content, bytes) else pack(content))
        return read_pairs(str(tmp_path / "a.tar"), Options(**options))

    return read


@pytest.mark.parametrize("tar_format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_entries_are_those_of_tarfile(tar_format):
    rng = random.Random(0)
    folders = ["", "d/", "très long " * 12 + "/", "犬" * 40 + "/"]
    members = [(f"{rng.choice(folders)}{n}.jpg", rng.randbytes(rng.choice([0, 1, 511, 512, 513]))) for n in range(60)]
    content = pack([("d", None), *members], tar_format) * 2  # joined with cat
    with tarfile.open(fileobj=io.BytesIO(content), ignore_zeros=True) as archive:
        expected = [(member.name, member.offset_data, member.size) for member in archive if member.isfile()]
    assert list(tar.entries(io.BytesIO(content))) == expected and len(expected) == 120


def test_a_tar_cut_anywhere_is_reported_and_keeps_only_whole_pairs(read, caplog):
    content = pack(numbered(range(4)), tarfile.USTAR_FORMAT)
    for size in [*range(2048, 8193, 256), 3589]:  # the last is within a caption
        caplog.clear()
        found = pairs_of(read(content[:size]))
        assert found == [(b"%04d" % n, f"caption {n}") for n in range((size + 512 - len("caption 0")) // 2048)]
        assert "a.tar is cut off" in caplog.text


def test_members_pair_by_name(read, caplog):
    members = [
        ("./x/a.v1.JPG", b"1"), ("./x/a.v2.jpg", b"2"), ("./x/._a.v1.JPG", b"junk"), ("y/a.v1.txt", b"lonely"),
        ("./x/a.v2.txt", b"\xef\xbb\xbftwo\r\n"), ("./x/a.v1.TXT", b"one"),
        ("again.jpg", b"3"), ("again.txt", b"three"), ("bare.png", b"4"), ("again.jpg", b"5"), ("again.txt", b"five"),
        ("torn.jpg", b"6"), ("torn.jpg", b"7"), ("torn.txt", b"six"), ("torn.txt", b"seven"),
        ("latin.jpg", b"8"), ("latin.txt", b"caf\xe9"), ("two.jpg", b"9"), ("two.png", b"10"), ("two.txt", b"which"),
    ]  # fmt: skip
    assert pairs_of(read(members)) == [(b"1", "one"), (b"2", "two"), (b"3", "three"), (b"5", "five")]
    for name in ("y/a.v1.txt", "bare.png", "torn", "latin.jpg", "two.jpg"):
        assert f"a.tar/{name}" in caplog.text
    assert pairs_of(read(members, image_column="png")) == [(b"10", "which")]


def test_columns_come_from_members_and_from_json(read):
    def sample(key, picture, **fields):
        return [(f"{key}.jpg", picture), (f"{key}.de.txt", b"Hund"), (f"{key}.json", json.dumps(fields).encode())]

    members = [
        *sample("a", b"1", title="T", description="", tags="x,y", item={"sku": 7}, lang="en"),
        *sample("b", b"2", title="U", description="D", tags=None, item={"sku": 7}, lang="de"),
        *sample("c", b"2", title="V", description="", tags="", item={"sku": 8}, lang="fr"),
    ]
    pairs = read(members, caption_column="de.txt", group_column="item/sku", id_column="key", language_column="lang")
    assert pairs.captions.to_pylist() == ["Hund"] * 3 and pairs.group[pairs.picture].tolist() == [0, 0, 1]
    assert pairs.ids.to_pylist() == ["a", "b", "c"] and pairs.languages.to_pylist() == ["en", "de", "fr"]
    pairs = read(members, yfcc=True, id_column="key", language_column="lang", group_column="item/sku")
    assert pairs.captions.to_pylist() == ["T", "x,y", "U", "D", "V"] and pairs.kinds.tolist() == [0, 2, 0, 1, 0]
    with pytest.raises(InputError, match="several caption columns: title, description"):
        read(members)


def test_a_changed_shard_is_indexed_anew_and_never_misread(read):
    old = read(numbered([1, 2]))
    assert pairs_of(read(numbered([3, 4]))) == [(b"0003", "caption 3"), (b"0004", "caption 4")]
    with pytest.raises(InputError, match=r"a\.tar/1\.jpg: its shard changed"):
        old.pictures.open(0)


def test_hosts_can_share_an_index_in_the_bucket(bucket, monkeypatch, tmp_path):
    bucket.put("a.tar", pack(numbered(range(5))))
    monkeypatch.setenv("LIT_JAX_INDEX", "gs://bucket/index")
    for host in "ab":
        monkeypatch.setenv("LIT_JAX_CACHE", str(tmp_path / host))
        assert len(read_pairs("gs://bucket/a.tar", Options())) == 5
    assert bucket.requests.count(("READ", "a.tar")) == 1


def test_a_source_larger_than_the_cache_takes_a_few_requests_a_shard(bucket, monkeypatch, caplog):
    monkeypatch.setattr(shards, "CHUNK", 1 << 20)
    monkeypatch.setattr(shards, "THREADS", 1)
    monkeypatch.setattr(shards.ShardImages, "AHEAD", 256)
    monkeypatch.setenv("LIT_JAX_CACHE_GB", "0.0045")
    for shard in range(4):  # 3 MB each
        bucket.put(f"{shard}.tar", pack(numbered(range(500 * shard, 500 * shard + 500), 1100), tarfile.USTAR_FORMAT))
    pictures = read_pairs("gs://bucket/{0..3}.tar", Options()).pictures
    bucket.requests.clear()
    bucket.fail_every = 5
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda index: pictures.open(index).read(), range(2000)))
    assert found == [b"%04d" % n * 1100 for n in range(2000)]
    assert len(bucket.requests) - bucket.failed <= 4 * 4 and not caplog.messages
    pictures._fetcher.shutdown()
    assert sum(size for size, _ in files.listing(files.cache_folder("pieces")).values()) <= 4.5e6


def test_a_cache_that_thrashes_says_so(bucket, monkeypatch, caplog):
    monkeypatch.setenv("LIT_JAX_CACHE_GB", "1e-6")
    for shard in range(2):
        bucket.put(f"{shard}.tar", pack(numbered([shard])))
    pictures = read_pairs("gs://bucket/*.tar", Options()).pictures
    assert [pictures.open(n % 2).read() for n in range(6)] == [b"0000", b"0001"] * 3
    assert len(caplog.messages) == 1 and "LIT_JAX_CACHE_GB" in caplog.text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("train-{0..2}.tar", r"train-2\.tar does not exist"),
        ("val*.tar", "matches no file"),
        ("", "hold the splits test, train.*@train"),
        ("train-0.tar@test", "has no splits"),
        ("other/text.tar", "is not a tar file"),
        ("other/text.parquet", "not Parquet"),
        ("other/urls.parquet", "as URLs, in the column url"),
        ("other/text.json", "holds no list of objects"),
        ("other/text.doc", "config.data.format"),
        ("{0..2000000}.tar", "over the limit"),
    ],
)
def test_refusals(tmp_path, source, message):
    for name in ("train-0", "train-1", "test-0"):
        (tmp_path / f"{name}.tar").write_bytes(pack(numbered([1])))
    os.mkdir(tmp_path / "other")
    for suffix in ("tar", "parquet", "json", "doc"):
        (tmp_path / f"other/text.{suffix}").write_text(json.dumps(["text"] * 200))
    pq.write_table(pa.table({"url": ["http://example.com/a"], "caption": ["a"]}), tmp_path / "other/urls.parquet")
    with pytest.raises(InputError, match=message):
        read_pairs(f"{tmp_path}/{source}", Options())


def test_a_format_can_be_forced(tmp_path):
    (tmp_path / "part-0").write_bytes(pack(numbered([1])))
    assert pairs_of(read_pairs(f"{tmp_path}/part-*", Options(format="webdataset"))) == [(b"0001", "caption 1")]


def test_a_lane_of_400_000_shards_opens_only_its_own(tmp_path):
    """The other shards do not exist. The lanes are many, so that this one has 50."""
    for number in range(7, 400_000, 8000):
        (tmp_path / f"{number}.tar").write_bytes(pack(numbered([number % 9973])))
    stamp = files.stamp(tmp_path / "7.tar")
    other = tar.Tar(tmp_path / "missing.tar", stamp)
    found = [tar.Tar(tmp_path / f"{n}.tar", stamp) if n % 8000 == 7 else other for n in range(400_000)]
    pairs = to_pairs(shards.ShardSource(name="many", shards=found, options=Options(lane=Lane(7, Lanes(8000)))))
    assert len(pairs) == 50 and pairs.pictures.name(49).startswith("392007.tar/")
