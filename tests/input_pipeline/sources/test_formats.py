"""What every format must do."""

import functools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from input_pipeline.batches import Feed, HostSampler, batches
from input_pipeline.errors import InputError, StorageError
from input_pipeline.feeds import LiveImages, LiveTexts
from input_pipeline.images import decoding
from input_pipeline.pairs import read_many
from input_pipeline.sampler import Sampler
from input_pipeline.sources import Options, mixture, read_pairs
from tests import toys
from tests.input_pipeline.sources import writers

SAMPLES = writers.samples()
EXPECTED = [(picture, caption) for _, picture, caption in writers.rows(SAMPLES)]
SHARDED = [*writers.LIGHT, *(pytest.param(writer, marks=pytest.mark.heavy) for writer in writers.HEAVY)]
EVERY = [*writers.LOOSE, *SHARDED]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(writer):
        folder = tmp_path_factory.mktemp("source")
        return folder, writer(folder, SAMPLES)

    return write


def shards_in(folder):
    """Those with images, in order."""
    found = sorted(path for path in folder.rglob("*") if path.suffix.startswith((".tar", ".gz", ".tfrec", ".array")))
    return found or sorted(folder.rglob("*.parquet"))


@pytest.mark.parametrize("writer", EVERY)
def test_the_same_pairs_from_disk_and_from_a_failing_bucket(writer, written, bucket):
    folder, name = written(writer)
    bucket.fail_every = 7
    local, remote = (read_pairs(f"{root}/{name}", Options()) for root in (folder, bucket.put_folder(folder, "a/b")))
    assert writers.pairs_of(local) == writers.pairs_of(remote) == EXPECTED
    assert local.digest() == remote.digest() and remote.pictures.identities.any(axis=1).all()
    if writer is not writers.img2dataset_files:  # there, each caption has a file of its own
        assert local.picture.tolist() == np.repeat(range(len(SAMPLES)), 2).tolist()


@pytest.mark.parametrize("writer", [writers.coco, *SHARDED])
def test_images_in_bulk_are_those_opened_alone(writer, written):
    source = "{}/{}".format(*written(writer))
    pairs = mixture.read_all(f"{source}::{source}", Options()).filter(np.arange(2 * len(EXPECTED)) % 24 > 3)
    found = read_many(pairs.pictures, pairs.picture[::-1], 1 << 20)[::-1]
    assert [Path(x).read_bytes() if isinstance(x, str) else x for x in found] == [x for x, _ in EXPECTED[4:]] * 2
    assert writer is writers.coco or read_many(pairs.pictures, pairs.picture[:1], 10) == [None]


@pytest.mark.parametrize("writer", SHARDED)
def test_a_remote_shard_is_fetched_once(writer, written, bucket, monkeypatch, tmp_path):
    folder, name = written(writer)
    source, shards = f"{bucket.put_folder(folder, 'set')}/{name}", shards_in(folder)

    def fetched():
        names = [name for method, name in bucket.requests if method == "READ" and not name.endswith(".json")]
        bucket.requests.clear()
        return sorted(names)

    for _ in range(2):
        assert writers.pairs_of(read_pairs(source, Options())) == EXPECTED
    assert fetched() == [f"set/{shard.relative_to(folder)}" for shard in shards]
    shutil.rmtree(os.environ["LIT_JAX_CACHE"] + "/pieces")
    pairs = read_pairs(source, Options())
    assert not fetched()  # the index is enough
    bucket.fail_every = 1
    with pytest.raises(StorageError):
        pairs.pictures.open(0)
    bucket.fail_every = 0
    assert writers.pairs_of(pairs) == EXPECTED


@pytest.mark.parametrize("writer", SHARDED)
def test_a_cut_off_shard_is_named_and_no_caption_slides(writer, written, tmp_path, caplog):
    folder, name = written(writer)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    shard = shards_in(tmp_path)[1]
    content = shard.read_bytes()
    for size in (0, 5, len(content.rstrip(b"\0")) // 2):
        caplog.clear()
        shard.write_bytes(content[:size])
        found = writers.pairs_of(read_pairs(f"{tmp_path}/{name}", Options()))
        assert set(found) < set(EXPECTED) and len(found) >= len(EXPECTED) * 2 // 3
        assert str(shard) in caplog.text and "cut off" in caplog.text


@pytest.mark.parametrize("writer", EVERY)
def test_an_image_without_a_caption_is_named(writer, tmp_path, caplog):
    samples = [(key, picture, [""] if key == "0004" else captions) for key, picture, captions in SAMPLES]
    source = f"{tmp_path}/{writer(tmp_path, samples)}"
    assert writers.pairs_of(read_pairs(source, Options())) == EXPECTED[:8] + EXPECTED[10:]
    assert any("0004" in message and "no caption" in message for message in caplog.messages)
    assert len(read_pairs(source, Options(only="image")).pictures) >= len(SAMPLES)


@pytest.mark.parametrize("writer", EVERY)
def test_a_wrong_column_lists_the_right_ones(writer, written):
    folder, name = written(writer)
    with pytest.raises(InputError, match=r"no column 'alt'. Its columns are: .*(te?xt|caption|title)"):
        read_pairs(f"{folder}/{name}", Options(caption_column="alt"))


@pytest.mark.heavy
@pytest.mark.parametrize("writer", [*writers.LOOSE, *writers.LIGHT, *writers.HEAVY])
def test_resuming_is_exact_and_decodes_nothing_earlier(writer, written, monkeypatch):
    folder, name = written(writer)
    model, opened = toys.model(), []

    def run(steps):
        pairs = read_pairs(f"{folder}/{name}", Options())
        sampler = HostSampler(pairs, Sampler(pairs.picture, 8, 0, False))
        return list(batches(sampler, steps, Feed(LiveImages(model.preprocessing), LiveTexts(sampler, model.tokenizer))))

    whole, original = run(range(5)), decoding.Image.open
    monkeypatch.setattr(decoding.Image, "open", lambda file, **rest: opened.append(file) or original(file, **rest))
    np.testing.assert_equal(run(range(3, 5)), whole[3:])
    assert len(opened) == 2 * 8 and all(batch.valid.all() for batch in whole)


@pytest.mark.slow
def test_flickr8k_gives_the_same_pairs_and_the_same_training_in_every_format(real_data, tmp_path, toy):
    from lit_jax.training import run

    table = writers.pairs_of(read_pairs(str(real_data / "flickr8k/val.tsv"), Options()))[:1500]
    samples = [(f"{n:04d}", table[5 * n][0], [text for _, text in table[5 * n :][:5]]) for n in range(300)]
    losses = []
    for writer in [*writers.LOOSE, *writers.LIGHT, *writers.HEAVY]:
        (folder := tmp_path / writer.__name__).mkdir()
        source = f"{folder}/{writer(folder, samples)}"
        assert writers.pairs_of(read_pairs(source, Options())) == table
        workdir = tmp_path / f"run_{writer.__name__}"
        run.train(toy.config(data__train=source, loss__mask_groups=False), workdir, toys.mesh(1))
        lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
        losses.append([line["loss"] for line in lines if "loss" in line])
    assert len(losses[0]) == 6
    np.testing.assert_allclose(losses, [losses[0]] * len(losses), rtol=1e-4)
