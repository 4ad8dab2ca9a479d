"""Captions as the inputs of an embedding store, which keeps a locked text tower's outputs as it does an image's."""

import functools
import hashlib
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from input_pipeline.embeddings.identities import Identities
from input_pipeline.io import columns
from input_pipeline.pairs import Indices, NamedImages, Pairs, strings


def identities(texts: Iterable[str]) -> Identities:
    """Returns a hash of each text, so that equal captions share a row wherever they occur."""
    digests = (hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest() for text in texts)
    return np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)


class Captions(NamedImages):
    """A column of captions, with the methods of an `ImageSet`."""

    def __init__(self, source: str, captions: pa.Array) -> None:
        super().__init__(source, captions, max_unreadable=0)

    @classmethod
    def of(cls, pairs: Pairs) -> "Captions":
        return cls(pairs.pictures.unreadable.source, pairs.captions)

    def open(self, index: int) -> str:
        return self.name(index)

    @functools.cached_property
    def identities(self) -> Identities:
        return np.concatenate([identities(strings(self.names[rows])) for rows in columns.chunks(len(self))])

    @functools.cached_property
    def distinct(self) -> Indices:
        """The first row of each text."""
        _, first_rows = np.unique(self.identities[:, 0], return_index=True)
        return np.sort(first_rows)
