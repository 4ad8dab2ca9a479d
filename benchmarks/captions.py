"""Captions and their order, the same for both sides."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.works import Job, Work
from input_pipeline import sources
from input_pipeline.batches import Plan
from input_pipeline.dataset import ImageFiles, Pairs
from input_pipeline.sampler import Sampler

_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def plan(job: Job) -> Plan:
    work = job.work
    pairs = real(job) if work.kind == "small" else made_up(job)
    if len(pairs) < work.batch:
        raise ValueError(f"{job.pairs} has {len(pairs)} pairs, fewer than a batch of {work.batch}.")
    return Plan(pairs, Sampler(pairs.image, work.batch, 0, by_image=False), work.parts)


def real(job: Job) -> Pairs:
    return sources.read_pairs(job.pairs, sources.Options())


def write_vocabulary(work: Work, folder: str) -> str:
    """One of the full size, since updating the token table is part of a step."""
    path = Path(folder) / "vocab.txt"
    path.write_text("\n".join(_SPECIAL + _words(work)) + "\n")
    return str(path)


def _words(work: Work) -> list[str]:
    return [f"w{number}" for number in range(work.vocabulary - len(_SPECIAL))]


def made_up(job: Job) -> Pairs:
    """Real lengths are counts of words and marks. Otherwise a caption fills its tokens, and packing gains nothing."""
    work, rng = job.work, np.random.default_rng(0)
    lengths = np.full(work.batch, work.tokens)
    if work.real_lengths:
        counts = [len(re.findall(r"\w+|\S", caption)) for caption in real(job).captions.to_pylist()]
        lengths = rng.choice(counts, job.calls * work.batch)
    words, rows = np.array(_words(work), object), np.arange(len(lengths))
    captions = pa.array(" ".join(words[rng.integers(len(words), size=length)]) for length in lengths)
    return Pairs(ImageFiles("made up", ".", pa.array(map(str, rows)), 0), rows, captions, rows)
