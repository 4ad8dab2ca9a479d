"""The pairs that jobs run on: the user's, or drawn ones; and made-up captions of the same lengths."""

import itertools
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw

from benchmarks.worker import Job
from benchmarks.works import Work
from input_pipeline import sources
from input_pipeline.embeddings.identities import Identities
from input_pipeline.pairs import NamedImages, Pairs

_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_COLOURS = ["red", "green", "blue", "yellow", "purple", "orange", "white", "black", "pink", "brown", "cyan", "grey"]


def draw(folder: Path) -> None:
    """Writes train.tsv and val.tsv, of coloured discs on coloured grounds, with captions of about Flickr8k's length."""
    rng = np.random.default_rng(0)
    colours = list(itertools.permutations(_COLOURS, 2))
    folder.mkdir()
    for split, count in {"train": 1056, "val": len(colours)}.items():
        rows = ["filepath\ttitle\n"]
        for number, (disc, ground) in zip(range(count), itertools.cycle(colours)):
            image = Image.new("RGB", (64, 64), ground)
            ImageDraw.Draw(image).circle(rng.integers(24, 40, 2).tolist(), int(rng.integers(14, 24)), disc)
            image.save(folder / f"{split}{number}.jpg")
            rows.append(f"{split}{number}.jpg\ta {disc} disc on a {'very ' * rng.poisson(4)}plain {ground} ground\n")
        (folder / f"{split}.tsv").write_text("".join(rows))


def real(job: Job, split: str = "train") -> Pairs:
    return sources.read_pairs(f"{job.data}/{split}.tsv", sources.Options())


def made_up(job: Job, work: Work) -> Pairs:
    """Makes pairs of random words and no images. A real length is a real caption's count of words and marks."""
    rng = np.random.default_rng(0)
    lengths = np.full(work.batch, work.tokens)  # so that packing can gain nothing
    if work.real_lengths:
        counts = [len(re.findall(r"\w+|\S", caption)) for caption in real(job).captions[:10_000].to_pylist()]
        lengths = rng.choice(counts, job.calls * work.batch)
    words = np.array(_words(work), object)
    rows = np.arange(len(lengths))
    captions = pa.array(" ".join(words[rng.integers(len(words), size=length)]) for length in lengths)
    return Pairs(_NoImages("made up", pa.array(map(str, rows)), max_unreadable=0), rows, captions, rows)


class _NoImages(NamedImages):
    """Images that a run can tell apart, and never opens: their pixels are fed by hand."""

    def open(self, index: int) -> str:
        raise NotImplementedError

    @property
    def identities(self) -> Identities:
        return np.arange(1, 1 + 2 * len(self), dtype=np.uint64).reshape(-1, 2)


def write_vocabulary(work: Work, folder: Path) -> str:
    """Writes a vocabulary of the full size, since updating the token table is part of a step."""
    path = folder / f"vocab{work.vocabulary}.txt"
    path.write_text("\n".join(_SPECIAL + _words(work)) + "\n")
    return str(path)


def _words(work: Work) -> list[str]:
    return [f"w{number}" for number in range(work.vocabulary - len(_SPECIAL))]
