"""Oversized and odd input is refused quickly, in a process that may take only 2 GB."""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import lit_jax
from input_pipeline.sources import Options, memory, read_pairs
from lit_jax.formats import model_folder
from tests import toys
from tests.input_pipeline.sources.writers import fill, table

TABLES = ("csv", "jsonl", "json", "parquet")


def seconds_to_refuse(folder):
    """Each request's CPU time, which a busy machine does not stretch."""
    model, huge = lit_jax.load(folder / "model"), "a dog " * 9_000_000
    requests = {
        name: lambda name=name: read_pairs(str(folder / name), Options())
        for name in (*(f"long.{suffix}" for suffix in TABLES), "deep.json", "deep.jsonl")
    } | {
        "in memory": lambda: memory.read([(b"a", huge)], Options()),
        "text": lambda: model.encode_texts([huge]),
        "query": lambda: model.search(huge, np.ones((2, model.bundle.spec.text_head.outputs))),
        "empty image": lambda: model.encode_images([np.zeros((0, 0, 3), np.uint8)]),
        "huge image": lambda: model.encode_images([folder / "huge.png"]),
        "class numbers": lambda: model.classify([toys.picture(0)], [0, 1]),
        "precision": lambda: lit_jax.load(folder / "model", precision="fp16"),
    }
    seconds = {}
    for name, request in requests.items():
        start = time.process_time()
        with pytest.raises(lit_jax.InputError) as refusal:
            request()
        seconds[name] = time.process_time() - start
        assert len(str(refusal.value)) < 500
    assert np.isfinite(model.encode_images([folder / "large.png"] * 3)).all()
    return seconds


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the limit")
def test_refusals_take_under_two_seconds_and_large_images_fit_in_two_gigabytes(tmp_path):
    model_folder.write(toys.model(), tmp_path / "model")
    Image.new("1", (12_000, 12_000)).save(tmp_path / "huge.png")
    Image.new("RGB", (10_900, 10_900)).save(tmp_path / "large.png", compress_level=1)
    rows = [{"image": "large.png", "caption": "a dog " * 9_000_000}]
    deep = b'{"image": "large.png", "caption": %s}' % (b"[" * 10**6 + b"]" * 10**6)
    fill(tmp_path, {f"long.{suffix}": table(suffix, rows) for suffix in TABLES})
    fill(tmp_path, {"deep.json": b"[%s]" % deep, "deep.jsonl": deep})
    seconds = json.loads(subprocess.check_output([sys.executable, "-m", "tests.test_limits", tmp_path], cwd=toys.ROOT))
    assert max(seconds.values()) < 2, seconds


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
    print(json.dumps(seconds_to_refuse(Path(sys.argv[1]))))
