# ruff: noqa: F811
import asyncio
import csv
import os
import resource

import aiohttp
import gcsfs.retry
import pytest

from input_pipeline.errors import InputError, StorageError
from input_pipeline.io import bucket as buckets
from input_pipeline.io import files
from tests.bucket import bucket  # noqa: F401


def test_csv_escapes_formulas_but_not_numbers(tmp_path):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1"]
    files.write_csv(tmp_path / "a.csv", [formulas, [-0.5, 'niño, "x"\ny', "a=b", ""]])
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [["'" + cell for cell in formulas], ["-0.5", 'niño, "x"\ny', "a=b", ""]]


def test_a_failed_write_leaves_the_old_file_alone(tmp_path):
    path = tmp_path / "a.json"
    files.write_json(path, {"a": 1})
    with pytest.raises(KeyboardInterrupt), files.atomic_write(path) as file:
        file.write(b"{")
        raise KeyboardInterrupt
    assert files.read_json(path) == {"a": 1} and list(tmp_path.iterdir()) == [path]


def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path):
    target, link = tmp_path / "store/a.json", tmp_path / "link.json"
    target.parent.mkdir()
    link.symlink_to("store/a.json")
    umask = os.umask(0o027)
    try:
        files.write_json(link, 1)
    finally:
        os.umask(umask)
    assert target.stat().st_mode & 0o777 == 0o640
    for mode in 0o600, 0o664:
        target.chmod(mode)
        files.write_json(link, mode)
        assert link.is_symlink() and files.read_json(target) == mode and target.stat().st_mode & 0o777 == mode


def test_only_a_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(StorageError, match="is not a file"):
        files.write_json(tmp_path / "pipe", 1)
    assert (tmp_path / "pipe").is_fifo() and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "cannot be read"), ("[]", "no format version"), ("[" * 10**5, "too deeply")],
    ids=range(3),
)
def test_foreign_json_is_refused(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=message):
        files.read_versioned(tmp_path / "a.json", 1)


def test_a_bucket_that_fails_some_requests_acts_like_a_folder(bucket, tmp_path):
    bucket.fail_every = 4
    run = files.path("gs://bucket/runs/a b")
    run.mkdir(parents=True)
    assert not run.exists() and files.listing(run) == {}
    files.write_json(run / "a.json", {"a": 1})
    files.write_csv(run / "deep" / "b.csv", [["é"]])
    with pytest.raises(KeyboardInterrupt), files.atomic_write(run / "a.json") as file:
        file.write(b"{")
        raise KeyboardInterrupt
    with files.atomic_write(run / "large") as file:
        file.write(large := bytes(range(256)) * 24_000)  # past the size of a single upload
    assert files.read_json(run / "a.json") == {"a": 1} and (run / "large").read_bytes() == large
    assert run.is_dir() and [str(path) for path in run.glob("*.json")] == ["gs://bucket/runs/a b/a.json"]
    assert files.listing(run, recursive=False) == {name: files.stamp(run / name) for name in ("a.json", "large")}
    files.copy_folder(run, tmp_path)
    assert list(files.listing(tmp_path)) == list(files.listing(run)) == ["a.json", "deep/b.csv", "large"]
    assert (tmp_path / "large").read_bytes() == large
    files.remove_folder(run)
    assert not bucket.objects and bucket.failed > 3


def test_a_local_copy_is_fetched_once_for_each_version(bucket):
    for content in (b"one", b"two"):
        bucket.put("a.npy", content)
        copies = [files.local(files.path("gs://bucket/a.npy")) for _ in range(2)]
        assert copies[0] == copies[1] and copies[0].name == "a.npy" and copies[0].read_bytes() == content
    assert bucket.requests.count(("READ", "a.npy")) == 2 and len(files.listing(files.cache_folder("copies"))) == 1


@pytest.mark.parametrize(("fault", "message"), [("fail_every", "Unavailable"), ("forbidden", "Forbidden")])
def test_a_bucket_that_never_serves_gives_one_message(bucket, fault, message, caplog):
    setattr(bucket, fault, 1)
    with pytest.raises(InputError, match=f"{message}.*bucket"):
        files.path("gs://bucket/a.json").exists()
    assert {record.message[-13:] for record in caplog.records} == ({"Still trying."} if bucket.fail_every else set())


@pytest.mark.parametrize(("fault", "times"), [(429, 20), (503, 20), ("hang", 2), ("short", 3)])
def test_a_bucket_that_refuses_hangs_or_answers_in_part_is_asked_again(bucket, monkeypatch, fault, times):
    monkeypatch.setattr(buckets, "TIMEOUT", aiohttp.ClientTimeout(sock_read=0.1 if fault == "hang" else 30))
    path, content = files.path("gs://bucket/a"), bytes(range(200))

    def write():
        with files.atomic_write(path) as file:
            file.write(content)
        return bucket.objects["a"][0]

    for action, wanted in [
        (write, content),
        (lambda: files.read_bytes(path), content),
        (path.read_bytes, content),
        (lambda: files.read_range(path, 10, 20), content[10:30]),
        (lambda: files.read_range(path, 190, 20), content[190:]),
        (lambda: files.local(path).read_bytes(), content),
    ]:
        faults, method = [fault] * times, "POST" if action is write else "READ"
        bucket.fault = lambda asked, _: faults.pop() if faults and asked == method else None  # noqa: B023
        assert action() == wanted and (not faults or action is write)


def test_the_pauses_grow_and_outlast_three_minutes_of_refusal(bucket, monkeypatch):
    pauses = []
    monkeypatch.setattr(gcsfs.retry.asyncio, "sleep", lambda seconds: asyncio.sleep(0, pauses.append(seconds)))
    bucket.put("a", b"at last")
    bucket.fault = lambda *_: 429 if sum(pauses) < 180 else None
    assert files.read_bytes(files.path("gs://bucket/a")) == b"at last" and pauses[0] < 2 < 16 <= pauses[4]


def test_a_file_that_never_comes_whole_or_has_shrunk_is_not_cached(bucket):
    bucket.put("a", b"0123456789")
    path = files.path("gs://bucket/a")
    with pytest.raises(StorageError, match="changed while"):
        files.local(path, files.Stamp(20, 0))
    bucket.fault = lambda *_: "short"
    with pytest.raises(StorageError, match="Only 5 of 10 bytes"):
        files.local(path)
    assert not files.listing(files.cache_folder("copies"))


def test_a_disk_that_fills_during_a_download_or_upload_is_not_blamed_on_the_bucket(bucket):
    bucket.put("a", bytes(100_000))
    path, limits = files.path("gs://bucket/a"), resource.getrlimit(resource.RLIMIT_FSIZE)
    for action in (lambda: files.local(path), lambda: files.write_json(path, "x" * 100_000)):
        with pytest.raises(StorageError, match="too large\\. Make room, or set LIT_JAX_CACHE"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
            try:
                action()
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
