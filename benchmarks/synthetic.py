"""Made-up pairs in their millions: a table, its vocabulary and a filled store. They are written once, and kept."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from input_pipeline.embeddings.store import Provenance, Store
from input_pipeline.io import columns

WIDTH = 768
PROVENANCE = Provenance("synthetic", {}, {}, WIDTH, "float16")
_SHARD = 65_536
_SYLLABLES = ["".join(letters) for letters in itertools.product("bcdfghklmnprstvz", "aeiou")]


def write(folder: Path, rows: int) -> None:
    """pairs.csv, vocab.txt, store/ and identities.npy, which stands in for the images' files."""
    if (folder / "identities.npy").exists():
        return
    shutil.rmtree(folder / "store", ignore_errors=True)
    store, rng = Store(folder / "store", PROVENANCE), np.random.default_rng(0)
    store.check_space(rows)
    folder.mkdir(parents=True, exist_ok=True)

    words = list(
        dict.fromkeys("".join(rng.choice(_SYLLABLES, 1 + (n > 50) + (n > 2000) + n % 2)) for n in range(200_000))
    )
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", ",", *_SYLLABLES, *(f"##{s}" for s in _SYLLABLES), *words[:30_000]]
    (folder / "vocab.txt").write_text("\n".join(dict.fromkeys(pieces)) + "\n")
    with (folder / "pairs.csv").open("wb") as file:
        file.write(b"filepath,caption\n")
        for chunk in columns.chunks(rows):
            file.write(columns.buffers(_lines(range(rows)[chunk], columns.as_text(words), rng))[0].data)

    identities = rng.integers(2**64, size=(rows, 2), dtype=np.uint64)
    embeddings = rng.normal(size=(min(rows, _SHARD), WIDTH)).astype(np.float16)
    for first in range(0, rows, _SHARD):
        store.append(identities[first : first + _SHARD], embeddings[: rows - first])
    np.save(folder / "identities.npy", identities)


def _lines(rows: range, words: pa.Array, rng: np.random.Generator) -> pa.Array:
    """Captions have about 12 words, by Zipf's law. One in five holds a comma, and so is quoted."""
    ends = np.concatenate([[0], (2 + rng.poisson(10, len(rows))).cumsum()])
    chosen = words.take((len(words) ** rng.random(ends[-1])).astype(int) - 1)
    captions = pc.binary_join(pa.LargeListArray.from_arrays(ends, chosen), columns.as_text([" "])[0])
    quoted = rng.random(len(rows)) < 0.2
    starts = columns.as_text(
        f"images/{row // 10_000:05}/{row:09}.jpg," + '"ba, ' * q for row, q in zip(rows, quoted.tolist(), strict=True)
    )
    finishes = columns.as_text(["\n", '"\n']).take(quoted.astype(int))
    return pc.binary_join_element_wise(starts, captions, finishes, columns.as_text([""])[0])
