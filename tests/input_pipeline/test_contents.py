import hashlib
import os
import shutil

import numpy as np
import pytest

from input_pipeline import contents
from input_pipeline.lanes import Lane, Lanes
from input_pipeline.sources import Options, memory, mixture, read_pairs


def sha256(*images):
    return np.array([np.frombuffer(hashlib.sha256(image).digest()[:16], "<u8") for image in images])


def table(folder, images):
    folder.mkdir(exist_ok=True)
    for number, image in enumerate(images):
        if not (folder / f"{number}.jpg").exists():
            (folder / f"{number}.jpg").write_bytes(image)
    (folder / "pairs.csv").write_text("filepath,caption\n" + "".join(f"{n}.jpg,a\n" for n in range(len(images))))
    return opened(folder)


def opened(folder):
    return read_pairs(str(folder / "pairs.csv"), Options(max_unreadable=0.9))


@pytest.fixture
def reads(monkeypatch):
    numbers, read = [], contents._read
    monkeypatch.setattr(contents, "_read", lambda source, number: numbers.append(number) or read(source, number))
    return numbers


IMAGES = [b"image %d" % number for number in range(200)]


def test_files_memory_selections_and_mixtures_all_give_the_hash_of_the_bytes(tmp_path):
    in_memory = memory.read([(image, "a") for image in IMAGES[150:]], Options())
    joined = mixture.join([table(tmp_path, IMAGES[:150]), in_memory]).take(np.arange(0, 200, 3))
    np.testing.assert_array_equal(contents.of(joined.pictures), sha256(*IMAGES[::3]))
    np.testing.assert_array_equal(contents.of(joined.pictures, np.array([60, 1])), sha256(IMAGES[180], IMAGES[3]))


def test_files_in_a_bucket_give_it_too(bucket):
    for number in range(3):
        bucket.put(f"data/{number}.jpg", IMAGES[number])
    bucket.put("data/pairs.csv", b"filepath,caption\n0.jpg,a\n1.jpg,b\n2.jpg,c\n")
    pairs = read_pairs(f"{bucket.url}/data/pairs.csv", Options())
    np.testing.assert_array_equal(contents.of(pairs.pictures), sha256(*IMAGES[:3]))


def test_only_new_and_changed_files_are_read_again(tmp_path, reads):
    before = contents.digest(contents.of(table(tmp_path, IMAGES[:5]).pictures))
    reads.clear()
    os.utime(tmp_path / "1.jpg", (0, 0))
    assert contents.digest(contents.of(opened(tmp_path).pictures)) == before and reads == [1]

    (tmp_path / "2.jpg").write_bytes(b"another image")
    found = contents.of(table(tmp_path, IMAGES[:6]).pictures)
    np.testing.assert_array_equal(found, sha256(*IMAGES[:2], b"another image", *IMAGES[3:6]))
    assert reads == [1, 2, 5] and contents.digest(found[:5]) != before


def test_a_lane_on_a_fresh_machine_finds_its_hashes_in_the_workdir(tmp_path, reads, monkeypatch):
    monkeypatch.setenv("LIT_JAX_INDEX", str(tmp_path / "machine"))
    pairs, lane = table(tmp_path / "data", IMAGES[:4]), Lane(1, Lanes(2, cache=tmp_path / "run"))
    first = contents.of(pairs.pictures, lane=lane)
    shutil.rmtree(tmp_path / "machine")
    np.testing.assert_array_equal(contents.of(pairs.pictures, lane=lane), first)
    assert len(reads) == 4


def test_what_is_no_readable_file_gets_zeros(tmp_path):
    table(tmp_path, IMAGES[:4])
    for number in range(3):
        (tmp_path / f"{number}.jpg").unlink()
    (tmp_path / "1.jpg").mkdir()
    os.mkfifo(tmp_path / "2.jpg")
    assert contents.of(opened(tmp_path).pictures).any(axis=1).tolist() == [False, False, False, True]


def test_an_embedding_has_one_hash_in_any_array(tmp_path):
    matrix = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float16)
    found = []
    for name, rows in {"first": matrix[:4], "second": matrix[2:].astype(np.float64)}.items():
        np.save(tmp_path / f"{name}.npy", rows)
        (tmp_path / f"{name}.csv").write_text("caption\na\nb\nc\nd\n")
        found.append(contents.of(read_pairs(str(tmp_path / f"{name}.npy"), Options()).pictures))
    np.testing.assert_array_equal(found[0][2:], found[1][:2])
    assert len(np.unique(np.concatenate(found), axis=0)) == 6
