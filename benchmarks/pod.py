"""What a pod's data costs one of its hosts. That host runs alone, on Linux, and the others only echo its messages.

python -m benchmarks.pod --folder /tmp/pod

The store and the workdir are in a stand-in bucket on the loopback interface. The folder keeps the synthetic table for
later runs, and needs 180 bytes a pair.
"""

import argparse
import collections
import concurrent.futures
import multiprocessing
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks import synthetic
from input_pipeline.host import Host
from tests.bucket import StandIn

if TYPE_CHECKING:
    from lit_jax.training.build import Run

INDEX, ROWS, DEVICES = 17, 512, 4  # which host is measured, its rows of a batch, and its devices
WORKDIR = "gs://bucket/run"

Figures = dict[str, float]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.pod", description=__doc__)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument(
        "--sizes", nargs="+", metavar="PAIRS:HOSTS", default=["10000000:64", "12500000:8", "100000000:64"]
    )
    parser.add_argument("--steps", type=int, default=400, help="of the whole pod, over which overflows are counted")
    flags = parser.parse_args()
    sizes = [tuple(map(int, size.split(":"))) for size in flags.sizes]
    columns = [measure(flags.folder / f"{pairs}_{hosts}", pairs, hosts, flags.steps) for pairs, hosts in sizes]
    print("| One host |", " | ".join(f"{pairs / 1e6:g}M pairs, {hosts} hosts" for pairs, hosts in sizes), "|")
    print("|---|" + "---:|" * len(columns))
    for name in columns[0]:
        print(f"| {name} |", " | ".join(f"{column[name]:.3g}" for column in columns), "|")


def measure(folder: Path, pairs: int, hosts: int, steps: int) -> Figures:
    synthetic.write(folder, pairs, index := INDEX % hosts, hosts)
    with StandIn() as bucket:
        first, first_peak = _on_a_fresh_machine(_first_start, folder, hosts)
        mine = {name: entry for name, entry in bucket.objects.items() if name.endswith((".npy", ".arrow"))}
        for name, (content, metadata) in mine.items():  # the other hosts' shards are listed, and hold nothing
            for other in set(range(hosts)) - {index} if name.endswith(".npy") else ():
                theirs = name.replace(f"_{index}of", f"_{other}of")
                bucket.objects[theirs] = content[:0], metadata | {"name": theirs}
        bucket.bytes_read = 0
        restart, peak = _on_a_fresh_machine(_restart, folder, hosts, steps)
        share = sum(len(content) for content, _ in mine.values())
    return {
        "Its share of the store, tokens and index, GB": share / 1e9,
        "Fetched in a restart and an epoch, in shares": bucket.bytes_read / share,
        "Then on its disk, in shares": restart.pop("held") / share,
        "Peak memory in that time, GiB": peak / 2**30,
        **restart,
        **first,
        "Peak memory of the first start, GiB": first_peak / 2**30,
    }


def _open(folder: Path, hosts: int, unchanged: bool) -> "Run":
    """The product's own wiring, with towers that have no blocks: only their width, 768, matters here."""
    from lit_jax import config as configs
    from lit_jax.formats import model_folder
    from lit_jax.training import build
    from lit_jax.training.data import open_data
    from lit_jax.training.init import initial_model
    from lit_jax.training.logging import summary
    from lit_jax.workdir import Workdir

    if not (folder / "model").exists():
        towers = {"locking": "uu", "image.variant": "B/32", "image.depth": 0, "text.family": "bert", "text.depth": 0}
        towers |= {"text.variant": "Ti", "text.tokenizer": str(folder / "vocab.txt"), "text.pooling": "mean"}
        model_folder.write(initial_model.assemble(configs.build(configs.Config(), towers), None), folder / "model")
    fields = {
        "init": str(folder / "model"),
        "epochs": 1,
        "batch_size": hosts * ROWS,
        "microbatch_size": ROWS // DEVICES,
    }
    fields |= {"data.train": str(folder / "pairs.csv"), "data.lanes": hosts, "data.unchanged": unchanged}
    config = configs.build(configs.Config(), fields)
    host = Host(INDEX % hosts, hosts, lambda: lambda value: lambda: [value] * hosts)
    run = build.Run(config, None, Workdir(WORKDIR), open_data(config, Workdir(WORKDIR), host=host))
    run.data.digests()
    run.open_stores()
    summary.describe(run.data, run.texts)
    return run


def _first_start(folder: Path, hosts: int) -> Figures:
    began = time.perf_counter()
    run = _open(folder, hosts, unchanged=False)
    seconds = time.perf_counter() - began
    identities, embeddings = (
        run.data.train.pictures.identities,
        np.random.default_rng(0).random((2**16, 768), "float32"),
    )
    for first in range(0, len(identities), len(embeddings)):
        some = identities[first : first + len(embeddings)]
        run.features.image.store.append(some, embeddings[: len(some)], run.data.training.lanes.mine[0].tag)
    return {"First start, less embedding, s": seconds}


def _restart(folder: Path, hosts: int, pod_steps: int) -> Figures:
    began = time.perf_counter()
    run = _open(folder, hosts, unchanged=True)
    run.precompute()
    epoch, texts = run.trainer.steps, run.texts
    batches = run.batches(range(epoch, 3 * epoch))
    assert next(batches).valid.all()
    figures = {"Restart to first batch, s": time.perf_counter() - began}
    for state, steps in {"fetching": epoch - 1, "from the cache": epoch}.items():
        began = time.process_time()  # of all threads
        collections.deque(zip(range(steps), batches, strict=False), 0)
        figures[f"CPU time a step, {state}, ms"] = 1e3 * (time.process_time() - began) / steps
    # So many of this host's steps as there are hosts stand for one step of them all.
    last_start = np.reshape(
        [texts.place(run.sampler, step)[1] for step in range(pod_steps * hosts)], (pod_steps, hosts)
    )
    room = texts.shape.rows * texts.shape.width
    tokens = np.mean([next(run.batches(range(step, step + 1))).student.text.length for step in range(0, epoch, 50)])
    held = sum(512 * path.stat().st_blocks for path in Path(os.environ["LIT_JAX_CACHE"]).rglob("*"))
    return figures | {
        "Steps that overflow, %": 100 * np.mean(last_start.max(axis=1) >= room),
        "Padding in the packed rows, %": 100 * (1 - tokens * ROWS / DEVICES / room),
        "held": held,
    }


def _on_a_fresh_machine(work: Callable[..., Figures], folder: Path, *more: Any) -> tuple[Figures, int]:
    """In a new process with an empty cache. Also gives its most bytes that no file backs, sampled every 20 ms."""
    os.environ["LIT_JAX_CACHE"] = cache = tempfile.mkdtemp(dir=folder)
    try:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            status, peak = Path(f"/proc/{process.submit(os.getpid).result()}/status"), 0
            running = process.submit(work, folder, *more)
            while not concurrent.futures.wait([running], 0.02).done:
                peak = max(peak, 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status.read_text()))))
            return running.result(), peak
    finally:
        shutil.rmtree(cache)


if __name__ == "__main__":
    main()
