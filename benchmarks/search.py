"""Times exact search through random embeddings: `python -m benchmarks.search`. No query goes through a tower."""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from input_pipeline.io.tf import cores
from lit_jax.search import index, layout, writing


def unit(rng: np.random.Generator, rows: int, width: int) -> np.ndarray:
    values = rng.standard_normal((rows, width), np.float32)
    return values / np.linalg.norm(values, axis=1, keepdims=True)


def chunks(rng: np.random.Generator, rows: int, width: int) -> Iterator[tuple[pa.Table, np.ndarray]]:
    for first in range(0, rows, layout.CHUNK):
        numbers = np.arange(first, min(first + layout.CHUNK, rows))
        ids, prices = (pa.array(x).cast(pa.string()) for x in (numbers, numbers % 100))
        table = {"id": ids, "filepath": ids, "price": prices, "hub_bias": rng.random(len(ids), np.float32) / 10}
        yield pa.table(table), unit(rng, len(ids), width)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"rows": 1_000_000, "width": 384, "repeats": 20}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    flags = parser.parse_args(argv)
    rng = np.random.default_rng(0)

    def report(name: str, work: Callable[[], object], repeats: int = flags.repeats) -> None:
        seconds = []
        for _ in range(repeats):
            start = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - start)
        print(f"{name:<36}{1000 * statistics.median(seconds):9.0f} ms", flush=True)

    print(f"{flags.rows:,} x {flags.width}, the 10 best, on {cores()} cores. Medians of {flags.repeats} once opened.")
    queries = unit(rng, 10, flags.width)
    opened = []
    limits = itertools.count(21)
    with tempfile.TemporaryDirectory() as folder:
        writing.write(path := Path(folder, "index.parquet"), chunks(rng, flags.rows, flags.width), {})
        report("one query, from the file", lambda: index.Index(path).search(queries[:1], 10), 1)
        report("open_index", lambda: opened.append(index.open_index(path)), 1)
    search = opened[0].search
    report("one query", lambda: search(queries[:1], 10))
    report("one query, with hub correction", lambda: search(queries[:1], 10, hub_correction=True))
    report("one query, with a filter used before", lambda: search(queries[:1], 10, filter="price<20"))
    report("one query, with a new filter", lambda: search(queries[:1], 10, filter=f"price<{next(limits)}"))
    report("ten queries", lambda: search(queries, 10))


if __name__ == "__main__":
    main()
