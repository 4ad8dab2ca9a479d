# ruff: noqa: F811
import collections
import json

import pytest

from tests import toys
from tests.bucket import bucket  # noqa: F401
from tests.input_pipeline.sources import writers


@pytest.mark.slow
def test_a_run_with_data_store_and_workdir_in_a_bucket_resumes_there(bucket, toy, tmp_path):
    name = writers.hugging_face_parquet(tmp_path, writers.samples())
    source = f"{bucket.put_folder(tmp_path, 'pairs')}/{name}"
    flags = toy.flags("gs://bucket/run", data__train=source, checkpoint_every=2)
    toys.finish(bucket.start(flags))
    weights = bucket.objects["run/model/model.safetensors"][0]
    assert json.loads(bucket.objects["run/results.json"][0]) and "run/store/store.json" in bucket.objects

    for name in [name for name in bucket.objects if name.startswith(("run/results.json", "run/model/"))]:
        del bucket.objects[name]
    bucket.requests.clear()
    toys.finish(bucket.start(flags))
    assert bucket.objects["run/model/model.safetensors"][0] == weights
    read = [name for method, name in bucket.requests if method == "READ"]
    assert any(name.startswith("run/checkpoints/6/") for name in read)
    assert not any(name.startswith("pairs/") for name in read)


@pytest.mark.heavy
def test_two_hosts_in_a_faulty_bucket_end_as_an_unbroken_run_though_one_is_killed(bucket, toy, tmp_path):
    name = writers.hugging_face_parquet(tmp_path, writers.samples())
    fields = {"data.train": f"{bucket.put_folder(tmp_path, 'pairs')}/{name}", "checkpoint_every": 4, "fsdp": 2}
    fields |= {"steps": 16, "batch_size": 8}

    def run(name, kills):
        flags = ["2", kills, *toy.flags(f"gs://bucket/{name}", **fields)]
        output = toys.finish(bucket.start(flags, "tests.training.faults"))
        return output, bucket.objects[f"{name}/model/model.safetensors"][0]

    def kind(name):
        parts = ("pairs/", "/store/", "/d/", "_METADATA", "checkpoint.json")
        return next((part for part in parts if part in name), None)

    met = collections.Counter()

    def fault(method, name):
        """The first requests for the data, the store and each part of a checkpoint fail, and some of all uploads."""
        key = method, kind(name)
        if key == ("READ", "/d/") and not met["READ", "checkpoint.json"]:  # a save reads too
            return None
        met[key] += 1
        if method == "POST" and not name:  # a small upload has its name in its body
            return 429 if met[key] % 8 == 0 else None
        if key == ("READ", "/d/"):
            return {1: "hang", 2: 503, 3: "short"}.get(met[key])
        return kind(name) and {1: 429, 2: "short" if method == "READ" else None}.get(met[key])

    bucket.fault = fault
    output, weights = run("broken", "saving:3")
    assert "Killing host 1 while saving" in output and "Resuming from step" in output and "damaged" not in output
    assert all(met["READ", part] > 2 for part in ("pairs/", "/store/", "/d/", "_METADATA")) and met["POST", None] > 8
    bucket.fault = lambda *_: None
    assert weights == run("whole", "0")[1]
