# ruff: noqa: F811
import csv

import pytest

from input_pipeline.errors import InputError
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
    assert not caplog.records
