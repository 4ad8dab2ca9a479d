import hashlib
import json
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest

from input_pipeline.errors import InputError
from lit_jax.inference.encoders import ImageEncoder
from lit_jax.modes import evaluate
from tests import toys


def run(toy, folder, model=None, **fields):
    return evaluate.run(toy.config(**{"data__eval": toy.table} | fields), str(model or toy.model), folder)


def test_it_writes_scores_intervals_records_and_a_report(toy, tmp_path, capsys):
    results = run(toy, tmp_path, data__zero_shot=toy.folder / "classes")
    assert json.loads((tmp_path / "results.json").read_text()) == results
    assert all(low <= results["scores"][name] <= high for name, (low, high) in results["intervals"].items())
    assert results["scores"].keys() == results["intervals"].keys()
    assert (results["tasks"]["retrieval"]["pictures"], results["tasks"]["retrieval"]["captions"]) == (32, 64)
    assert results["tasks"]["zero_shot"]["class_names"] == sorted(toys.COLOURS)
    assert "text to image R@1" in capsys.readouterr().out and "<html" in (tmp_path / "report.html").read_text()


def test_a_second_evaluation_embeds_nothing_and_loses_nothing(toy, tmp_path, monkeypatch):
    first = run(toy, tmp_path)
    monkeypatch.setattr(ImageEncoder, "run", lambda *_: pytest.fail("embedded again"))
    assert run(toy, tmp_path) == first and not (tmp_path / "results.1.json").exists()
    run(toy, tmp_path, data__eval=None, data__zero_shot=toy.folder / "classes")
    assert json.loads((tmp_path / "results.1.json").read_text()) == first and (tmp_path / "report.1.html").exists()

    before = toys.contents(tmp_path)
    with pytest.raises(InputError, match="holds the results of another model"):
        run(toy, tmp_path, toy.teacher)
    assert toys.contents(tmp_path) == before


def test_a_training_runs_files_and_a_strangers_are_left_alone(toy, tmp_path):
    (tmp_path / "results.json").write_text('{"format_version": 1, "scores": {}}')
    with pytest.raises(InputError, match="that no run of lit_jax recorded"):
        run(toy, tmp_path)
    (tmp_path / "config.json").write_text("{}")
    before = toys.contents(tmp_path)
    run(toy, tmp_path)
    assert before.items() <= toys.contents(tmp_path).items() and (tmp_path / "eval/results.json").exists()


def test_a_share_of_the_training_pairs_or_given_embeddings_can_be_scored(toy, tmp_path):
    hashes = {hashlib.sha256((toy.folder / name).read_bytes()).digest() for name, _ in toy.rows}
    held = sum(int.from_bytes(digest[:8], "little") * 0x9E3779B97F4A7C15 % 2**64 < 2**62 for digest in hashes)
    results = run(toy, tmp_path / "share", data__eval=None, data__eval_share=0.25)
    assert results["tasks"]["retrieval"]["pictures"] == held

    wanted = run(toy, tmp_path / "pictures", data__store_dtype="float32")["scores"]
    [shard] = (tmp_path / "pictures/store").glob("*.embeddings.npy")
    np.save(tmp_path / "pairs.npy", np.load(shard).repeat(2, axis=0))
    shutil.copy(toy.table, tmp_path / "pairs.tsv")
    assert run(toy, tmp_path / "given", data__eval=tmp_path / "pairs.npy")["scores"] == pytest.approx(wanted)


HOST = """
import json, sys
sys.modules["tensorflow"] = None
from pathlib import Path
from lit_jax import config
from lit_jax.runtime import hosts
from lit_jax.inference.encoders import ImageEncoder
from lit_jax.modes import evaluate

address, host, fields, model, workdir = sys.argv[1:]
hosts.connect(address, 2, int(host))
counts, run_tower = [], ImageEncoder.run
ImageEncoder.run = lambda *given: counts.append(len(given[2])) or run_tower(*given)
results = evaluate.run(config.build(config.defaults(), json.loads(fields)), model, Path(workdir))
print("RESULT", json.dumps([counts, results["scores"]]))
"""


@pytest.mark.heavy
def test_two_hosts_share_the_work_and_one_with_none_does_not_hang(toy, tmp_path, monkeypatch):
    (one := tmp_path / "one.tsv").write_text(f"filepath\ttitle\n{toy.folder / toy.rows[0][0]}\tred cat\n")
    for n in range(17):
        (folder := tmp_path / "train" / toys.COLOURS[n % 4]).mkdir(parents=True, exist_ok=True)
        toys.picture(n // 4 + 8 * (n % 4)).save(folder / f"{n}.png")
    fields = toy.fields(data__eval=one, data__zero_shot=toy.folder / "classes", data__store="off")
    fields |= {"eval.probe_train": str(tmp_path / "train"), "eval.few_shot": [2], "eval.linear_probe": True}
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    monkeypatch.setenv("PYTHONPATH", str(toys.ROOT))
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", HOST, address, str(host), json.dumps(fields), toy.model, tmp_path / str(host)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for host in (0, 1)
    ]
    try:
        alone = run(toy, tmp_path / "alone", **fields)["scores"]
        found = [json.loads(toys.finish(host).partition("RESULT")[2].splitlines()[0]) for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [counts for counts, _ in found] == [[1, 16, 9], [16, 8]]
    assert found[0][1] == found[1][1] == pytest.approx(alone)
    assert (tmp_path / "0/results.json").exists() and not (tmp_path / "1").exists()
