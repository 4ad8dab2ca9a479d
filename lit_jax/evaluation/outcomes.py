"""Each query's part in a score, under a key by which another evaluation of the same data finds that query again."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped, UInt64

from input_pipeline.pairs import ImageSet, image_names, strings

Keys = UInt64[np.ndarray, " n"]

_ODD = np.uint64(0x9E3779B97F4A7C15)


class Queries(NamedTuple):
    """Says which queries were asked, and of which gallery."""

    keys: Keys
    groups: Shaped[np.ndarray, " n"]  # queries of one group succeed and fail together
    gallery: Keys
    weights: Float[np.ndarray, " n"] | None = None  # in the mean, where they differ


class Outcomes(NamedTuple):
    """A value for each query. Their mean is a score."""

    queries: Queries
    values: Float[np.ndarray, " n"]

    @property
    def weights(self) -> Float[np.ndarray, " n"]:
        """Each query's weight in the mean. They sum to 1."""
        if self.queries.weights is None:
            return np.full(len(self.values), 1 / len(self.values))
        return self.queries.weights / self.queries.weights.sum()


def text_keys(texts: Iterable[str]) -> Keys:
    """A hash of each text. Workdirs store these keys, so the hash must not change."""
    digests = (hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(digests), "<u8")


def image_keys(images: ImageSet) -> Keys:
    """A hash of each image's name, which unlike its identity survives a copy of the data to another place."""
    return text_keys(strings(image_names(images)))


def joined_keys(first: Keys, second: Shaped[np.ndarray, " #n"]) -> Keys:
    """A key for each combination of a key with another key or a number."""
    return first * _ODD + second.astype(np.uint64)


def average(parts: Mapping[str, Outcomes], independent: bool) -> Outcomes:
    """The outcomes behind the plain mean of several named scores. Unless `independent`, they have groups in common."""
    keys, groups, galleries = [], [], []
    for name, part in parts.items():
        name_key = text_keys([name])
        keys.append(joined_keys(part.queries.keys, name_key))
        galleries.append(joined_keys(part.queries.gallery, name_key))
        if independent:
            groups.append(joined_keys(part.queries.groups.astype(np.uint64), name_key))
        else:
            groups.append(part.queries.groups)
    weights = np.concatenate([part.weights for part in parts.values()])
    queries = Queries(np.concatenate(keys), np.concatenate(groups), np.concatenate(galleries), weights)
    return Outcomes(queries, np.concatenate([part.values for part in parts.values()]))
