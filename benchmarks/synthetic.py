"""A made-up table of millions of pairs, in which only one lane's images exist, as empty files."""

import itertools
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from input_pipeline.io import columns
from input_pipeline.sources.dividing import BLOCK

_SYLLABLES = ["".join(letters) for letters in itertools.product("bcdfghklmnprstvz", "aeiou")]


def write(folder: Path, rows: int, lane: int, lanes: int) -> None:
    """Writes pairs.csv, vocab.txt and images/, unless they are there. The other lanes' blocks repeat one text."""
    if (folder / "vocab.txt").exists():
        return
    rng = np.random.default_rng(0)
    drawn = ("".join(rng.choice(_SYLLABLES, _syllables_of(rank))) for rank in range(200_000))
    words = list(dict.fromkeys(drawn))
    known = columns.as_text(words)
    filler = _block(0, known, rng)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "pairs.csv").open("wb") as file:
        file.write(b"filepath,caption\n")
        for block in range(rows // BLOCK):
            file.write(_block(block, known, rng) if block % lanes == lane else filler)
            if block % lanes == lane:
                (folder / _name(block, 0)).parent.mkdir(parents=True, exist_ok=True)
                for row in range(BLOCK):
                    (folder / _name(block, row)).open("w").close()
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", ",", *_SYLLABLES, *(f"##{s}" for s in _SYLLABLES), *words[:30_000]]
    (folder / "vocab.txt").write_text("\n".join(dict.fromkeys(pieces)) + "\n")


def _syllables_of(rank: int) -> int:
    """Returns a word's length. Common words are shorter."""
    if rank <= 50:
        least = 1
    elif rank <= 2000:
        least = 2
    else:
        least = 3
    return least + rank % 2


def _name(block: int, row: int) -> str:
    return f"images/{block:07}/{row:04}.jpg"


def _block(block: int, words: pa.Array, rng: np.random.Generator) -> memoryview:
    """Captions have about 12 words, by Zipf's law, with a mean that differs by block. One in five is quoted."""
    ends = np.concatenate([[0], (2 + rng.poisson(rng.uniform(8, 12), BLOCK)).cumsum()])
    chosen = words.take((len(words) ** rng.random(ends[-1])).astype(int) - 1)
    captions = pc.binary_join(pa.LargeListArray.from_arrays(ends, chosen), columns.as_text([" "])[0])
    quoted = rng.random(BLOCK) < 0.2
    starts = columns.as_text(f"{_name(block, row)}," + '"ba, ' * q for row, q in enumerate(quoted.tolist()))
    finishes = columns.as_text(["\n", '"\n']).take(quoted.astype(int))
    return columns.buffers(pc.binary_join_element_wise(starts, captions, finishes, columns.as_text([""])[0]))[0].data
