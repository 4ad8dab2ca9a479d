"""Measures the input pipeline on Linux, and prints two Markdown tables: tables and stores at scale, and JPEG loading.

python -m benchmarks.input --folder /tmp/input --rows 1000000,10000000 --jpegs coco/val2017

The folder keeps the synthetic files for later runs: 1.6 GB for each million rows.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import functools
import importlib.util
import itertools
import multiprocessing
import os
import re
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import synthetic
from input_pipeline import sources
from input_pipeline.augment import Augmentation
from input_pipeline.batches import Feed, LiveImages, Plan, StoredImages, Texts, batches
from input_pipeline.dataset import ImageFiles, Pairs
from input_pipeline.embeddings.store import Store
from input_pipeline.images import Preprocessing
from input_pipeline.io import columns
from input_pipeline.sampler import Sampler
from input_pipeline.text import vocabulary
from input_pipeline.text.tokenizer import Framing, Tokenizer

Figures = dict[str, float]
Pass = Callable[[], Iterable[int]]  # over all the images, giving the size of each batch

STEPS = 32  # of 32,768 pairs: one whole window of the order
JPEG_BATCH, PASSES, CROPS = 32, 7, ("centre", "random")


def main() -> None:
    arguments = _arguments()
    cores = sorted(os.sched_getaffinity(0))[:2]
    scale = {}
    for rows in arguments.rows:
        print(f"{rows:,} rows", file=sys.stderr)
        synthetic.write(arguments.folder / str(rows), rows)
        figures, peak = _alone(cores, measure_scale, arguments.folder / str(rows), arguments.batch)
        scale[f"{rows:,} pairs"] = figures | {"peak memory outside the page cache, MiB": peak / 2**20}
    if scale:
        print(_table(scale), f"\n\nLooking at picture files: {measure_files(arguments.folder):,.0f} a second.\n")
    if arguments.jpegs:
        print(_table(measure_loading(_jpeg_table(arguments.folder, arguments.jpegs, arguments.images), cores)))


def measure_scale(folder: Path, batch: int) -> Figures:
    """What a run does from its start to its 32nd batch, less looking at each image's file."""
    figures: Figures = {}

    def timed(name: str, work: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        result = work()
        figures[f"{name}, s"] = time.perf_counter() - start
        return result

    def open_store() -> Store:
        store = Store(folder / "store", synthetic.PROVENANCE)
        assert (store.find(pairs.images.identities) >= 0).all()
        return store

    _evict(folder)
    pairs = timed("open the table, cold", lambda: sources.read_pairs(str(folder / "pairs.csv"), sources.Options()))
    pairs.images.identities = np.asarray(np.load(folder / "identities.npy", "r"))
    timed("digest it", pairs.digest)
    texts = timed("tokenise it", lambda: Texts(_plan(pairs, batch), _tokenizer(folder / "vocab.txt")))
    timed("open the store and find every picture, cold", open_store)
    store = timed("the same again", open_store)
    for state in "cold", "warm":
        texts.plan = plan = _plan(pairs, batch)  # a new order, which has nothing cached
        fed = batches(plan, range(STEPS), Feed(StoredImages(store), texts))
        if state == "warm":
            next(fed)  # which looks every image up, once for the whole run
        figures[f"tokenised pairs/s, {state} store"] = _rate(len(each.valid) for each in fed)
    return figures


def measure_files(folder: Path, count: int = 100_000) -> float:
    names = [f"{number // 1000}/{number}.jpg" for number in range(count)]
    if not (folder / "files" / names[-1]).exists():
        for name in names:
            (folder / "files" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "files" / name).touch()
    images = ImageFiles("files", str(folder / "files"), columns.as_text(names), 0)
    return _rate(len(each.identities) for each in [images])


def measure_loading(table: Path, cores: list[int]) -> dict[str, Figures]:
    """Median images a second. The loaders take turns, so that a machine whose speed drifts favours none."""
    with contextlib.ExitStack() as stack:
        sides = {
            f"{side}, {count} core{'s' * (count > 1)}": (stack.enter_context(_process_on(cores[:count])), loader)
            for count in range(1, len(cores) + 1)
            for side, loader in {"lit_jax": _ours, "open_clip": _open_clip}.items()
        }
        rates = collections.defaultdict(list)
        for _, crop, (name, (process, loader)) in itertools.product(range(1 + PASSES), CROPS, sides.items()):
            rates[name, crop].append(process.submit(_one_pass, loader, table, crop).result())
    return {name: {f"pictures/s, {crop} crop": np.median(rates[name, crop][1:]) for crop in CROPS} for name in sides}


def _one_pass(loader: Callable[[Path, str], Pass], table: Path, crop: str) -> float:
    return _rate(loader(table, crop)())


@functools.cache
def _ours(table: Path, crop: str) -> Pass:
    pairs = sources.read_pairs(str(table), sources.Options())
    plan, augmentation = _plan(pairs, JPEG_BATCH), Augmentation(0.9 if crop == "random" else None)
    texts = Texts(plan, _tokenizer(table.with_name("vocab.txt")))
    feed = Feed(LiveImages(Preprocessing(224, "crop", "bicubic"), augmentation), texts)
    return lambda: (len(each.valid) for each in batches(plan, range(len(pairs) // JPEG_BATCH), feed))


@functools.cache
def _open_clip(table: Path, crop: str) -> Pass:
    """Its CSV loader, with its default transforms. On one core it is spared a worker process."""
    import open_clip
    import torch
    from open_clip_train.data import CsvDataset

    torch.set_num_threads(1)
    transform = open_clip.image_transform(224, is_train=crop == "random")
    data = CsvDataset(table, transform, "filepath", "title", tokenizer=open_clip.get_tokenizer("ViT-B-32"))
    count = len(os.sched_getaffinity(0))
    workers = {"num_workers": count, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(data, JPEG_BATCH, True, drop_last=True, **(workers if count > 1 else {}))
    return lambda: (JPEG_BATCH for _ in loader)


def _plan(pairs: Pairs, batch: int) -> Plan:
    return Plan(pairs, Sampler(pairs.image, batch, 0, by_image=False))


def _tokenizer(path: Path) -> Tokenizer:
    pieces = vocabulary.read(path)
    return Tokenizer(pieces, Framing(64, pieces.start, pieces.end))


def _rate(counts: Iterable[int]) -> float:
    start = time.perf_counter()
    return sum(counts) / (time.perf_counter() - start)


def _evict(folder: Path) -> None:
    """From this machine's page cache. A virtual machine's host may keep a cache of its own."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _process_on(cores: list[int]) -> concurrent.futures.ProcessPoolExecutor:
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)  # inherited, so that it binds the threads that imports start
    process = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    process.submit(os.getpid).result()
    os.sched_setaffinity(0, before)
    return process


def _alone(cores: list[int], measure: Callable[..., Figures], *arguments: Any) -> tuple[Figures, int]:
    """Runs in a new process on these cores. Also gives its most bytes that no file backs, sampled every 20 ms."""
    with _process_on(cores) as process:
        status, peak = Path(f"/proc/{process.submit(os.getpid).result()}/status"), 0
        running = process.submit(measure, *arguments)
        while not concurrent.futures.wait([running], 0.02).done:
            peak = max(peak, 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status.read_text()))))
        return running.result(), peak


def _jpeg_table(folder: Path, jpegs: list[Path], count: int) -> Path:
    (folder / "jpegs").mkdir(parents=True, exist_ok=True)
    caption = "a dog runs along the beach with a red ball"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *dict.fromkeys(caption.split())]
    (folder / "jpegs/vocab.txt").write_text("\n".join(words) + "\n")
    rows = (f"{path.resolve()}\t{caption}\n" for path in itertools.islice(itertools.cycle(jpegs), count))
    (folder / "jpegs/pairs.tsv").write_text("filepath\ttitle\n" + "".join(rows))
    return folder / "jpegs/pairs.tsv"


def _table(measured: dict[str, Figures]) -> str:
    rows = collections.defaultdict(list)
    for figures in measured.values():
        for name, value in figures.items():
            rows[name].append(f"{value:,.{1 if value < 100 else 0}f}")
    lines = [["", *measured], ["---", *["---:"] * len(measured)], *([name, *cells] for name, cells in rows.items())]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.input", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--folder", type=Path, required=True, help="for the synthetic files")
    parser.add_argument("--rows", default="1000000,10000000", help="default: %(default)s; empty for none")
    parser.add_argument("--batch", type=int, default=32_768, help="from the store; default: %(default)s")
    parser.add_argument("--jpegs", metavar="FOLDER", type=Path, help="full-size photos; without them, none is loaded")
    parser.add_argument("--pictures", type=int, default=512, help="in a pass over the photos; default: %(default)s")
    arguments = parser.parse_args()

    if not re.fullmatch(r"(\d+(,\d+)*)?", arguments.rows):
        parser.error("--rows is a list of numbers, such as 1000000,10000000.")
    arguments.rows = [int(rows) for rows in arguments.rows.split(",") if rows]
    if min(arguments.rows, default=arguments.batch) < arguments.batch or arguments.images < JPEG_BATCH:
        parser.error(f"--rows must be at least --batch, and --pictures at least {JPEG_BATCH}.")
    if folder := arguments.jpegs:
        arguments.jpegs = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
        if not arguments.jpegs:
            parser.error(f"{folder} holds no JPEG.")
        if not all(map(importlib.util.find_spec, ("open_clip", "pandas", "webdataset"))):
            parser.error("--jpegs runs open_clip's loader too: pip install open-clip-torch pandas webdataset")
    return arguments


if __name__ == "__main__":
    main()
