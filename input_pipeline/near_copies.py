"""Finds near-copies among images by their embeddings: resized or recompressed files, and shots that barely differ.

The embeddings are centred first. Those of one data set share a large part, which would make any two look alike.
Two images are linked if their cosine reaches a threshold, and the images that a chain of links joins are a cluster.
The threshold is raised where unrelated images would reach it, as they do in embeddings of few dimensions.
No step holds more than a tile of the cosines.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse
from scipy.sparse import csgraph
from tqdm import tqdm

from input_pipeline.io import columns
from input_pipeline.pairs import Indices

TILE = 1024  # images
MOST_EXACT = 1 << 16  # images. Up to here, every image is compared with every other.
TREES = 20  # beyond that, each image is compared with its neighbours in this many random trees
MOST_WIDTH = 512  # wider embeddings are projected to this, which changes a cosine of 0.9 by about 0.01
BY_CHANCE = 0.005  # the fraction of unrelated images that may be taken for near-copies
MIXTURES = 1024  # that estimate the cosine which they reach
ROUNDING = 1e-3  # of a cosine of float16 vectors

Vectors = Float[np.ndarray, "images width"]
Read = Callable[[Indices], Vectors]


@dataclasses.dataclass(frozen=True)
class Clusters:
    """Images that are near-copies of each other.

    Attributes:
        label: The same number for the images of one cluster.
        cut: Pairs of near-copies that are in different clusters, because one would have become too large.
    """

    label: Int[np.ndarray, " images"]
    cut: Int[np.ndarray, "links 2"]


def largest_cluster(count: int) -> int:
    """A cluster of more images than this is a kind of image rather than copies of one, and would swallow the set."""
    return max(8, count // 10)


def find(read: Read, images: Indices, count: int, threshold: float) -> Clusters:
    """Clusters images by their embeddings.

    Args:
        read: Returns the embeddings of some of `images`.
        images: The numbers of those that have an embedding. Each of the others is a cluster of its own.
        count: How many images there are in all.
        threshold: The cosine from which two images are near-copies.
    """
    label = np.arange(count)
    if len(images) < 2:
        return Clusters(label, np.zeros((0, 2), int))
    vectors = _unit_vectors(read, images)
    links = _links(vectors, max(threshold, chance_cosine(vectors)))
    found = _join(links, len(images), largest_cluster(len(images)))
    label[images] = images[found.label]
    return Clusters(label, images[found.cut])


def among(ours: Vectors, theirs: Vectors, threshold: float) -> Bool[np.ndarray, " ours"]:
    """Says which of our embeddings have a near-copy among theirs."""
    mean = theirs.mean(axis=0)
    theirs = _unit(theirs - mean)
    cosines, _ = nearest(_tiles(ours - mean), _tiles(theirs))
    return cosines >= max(threshold, chance_cosine(theirs)) - ROUNDING


def chance_cosine(vectors: Vectors) -> float:
    """Returns the cosine that an unrelated image seldom reaches with any of these centred unit vectors.

    Random mixtures of the vectors stand in for unrelated images: they have the same covariance, and copy none.
    """
    rng = np.random.default_rng(0)
    sample = vectors[:: math.ceil(len(vectors) / MIXTURES)].astype(np.float32)
    unrelated = rng.standard_normal((MIXTURES, len(sample)), np.float32) @ sample
    highest = np.full(MIXTURES, -1.0)
    for tile in _tiles(vectors):
        highest = np.maximum(highest, nearest([unrelated], [tile])[0])
    return float(np.quantile(highest, 1 - BY_CHANCE))


def nearest(
    ours: Iterable[Vectors], theirs: Iterable[Vectors], to_device: Callable[[Vectors], Any] = np.asarray
) -> tuple[Float[np.ndarray, " ours"], Int[np.ndarray, " ours"]]:
    """Returns, for each of our vectors, its highest cosine with any of theirs, and which of theirs that is.

    Args:
        ours: Tiles of vectors, which pass by one at a time.
        theirs: Tiles of vectors, which are all held.
        to_device: Puts a tile where the products are to be computed.
    """
    held = [to_device(_unit(tile)) for tile in theirs]
    starts = np.cumsum([0, *map(len, held)])
    cosines, places = [np.zeros(0, np.float32)], [np.zeros(0, int)]
    for tile in ours:
        rows = to_device(_unit(tile))
        best, place = np.full(len(tile), -np.inf, np.float32), np.zeros(len(tile), int)
        for start, others in zip(starts, held, strict=False):
            products = rows @ others.T
            highest, where = np.asarray(products.max(axis=1)), np.asarray(products.argmax(axis=1))
            place = np.where(highest > best, start + where, place)
            best = np.maximum(highest, best)
        cosines.append(best.clip(max=1))
        places.append(place)
    return np.concatenate(cosines), np.concatenate(places)


def _unit(vectors: Vectors) -> Vectors:
    vectors = np.asarray(vectors, np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-30)


def _unit_vectors(read: Read, images: Indices) -> Vectors:
    """Returns the centred embeddings at unit length. Many of them lie in a mapped file, and not in memory."""
    embeddings = _read_narrow(read, images)
    mean = embeddings.mean(axis=0, dtype=np.float64)
    vectors = columns.Numbers(np.float16)
    for tile in _tiles(np.arange(len(images))):
        vectors.add(_unit(embeddings[tile] - mean))
    return vectors.finish().reshape(len(images), -1)


def _read_narrow(read: Read, images: Indices) -> Vectors:
    """Reads each embedding once, since that may run a part of a tower, and projects those that are wide."""
    embeddings, projection = columns.Numbers(np.float32), None
    for tile in _tiles(images):
        rows = np.asarray(read(tile), np.float32)
        if projection is None and rows.shape[1] > MOST_WIDTH:
            projection = np.random.default_rng(0).standard_normal((rows.shape[1], MOST_WIDTH), np.float32)
        if projection is not None:
            rows = rows @ projection
        embeddings.add(rows)
    return embeddings.finish().reshape(len(images), -1)


def _links(vectors: Vectors, threshold: float) -> Int[np.ndarray, "links 2"]:
    """Returns the fewest links that join the same images as all links do, the closest pair first."""
    count = len(vectors)
    found: list[sparse.coo_array] = []
    held = 0
    for rows, others in tqdm(_comparisons(vectors), "Comparing", leave=False, unit=" tiles", disable=None, delay=2):
        cosines = vectors[rows].astype(np.float32) @ vectors[others].astype(np.float32).T
        row, other = np.nonzero((cosines >= threshold - ROUNDING) & (rows[:, None] < others))
        distances = 2 - cosines[row, other]  # never zero, which to SciPy means that there is no link
        found.append(sparse.coo_array((distances, (rows[row], others[other])), (count, count)))
        held += len(distances)
        if held > count + TILE * TILE:
            found, held = [_spanning_forest(found)], 0
    forest = _spanning_forest(found)
    return np.stack([forest.row, forest.col], axis=1)[np.argsort(forest.data, kind="stable")]


def _spanning_forest(graphs: list[sparse.coo_array]) -> sparse.coo_array:
    rows = np.concatenate([graph.row for graph in graphs])
    others = np.concatenate([graph.col for graph in graphs])
    distances = np.concatenate([graph.data for graph in graphs])
    # Several trees may find one link, and SciPy would add up its distances.
    _, first = np.unique(rows.astype(np.int64) * graphs[0].shape[0] + others, return_index=True)
    ends = (rows[first].astype(np.int32), others[first].astype(np.int32))
    return sparse.coo_array(csgraph.minimum_spanning_tree(sparse.coo_array((distances[first], ends), graphs[0].shape)))


def _comparisons(vectors: Vectors) -> Iterator[tuple[Indices, Indices]]:
    """Yields pairs of tiles, each in ascending order."""
    everything = np.arange(len(vectors))
    if len(vectors) <= MOST_EXACT:
        tiles = _tiles(everything)
        for number, tile in enumerate(tiles):
            for other in tiles[number:]:
                yield tile, other
        return
    rng = np.random.default_rng(0)
    depth = math.ceil(math.log2(len(vectors) / TILE))
    for _ in range(TREES):
        directions = rng.standard_normal((vectors.shape[1], depth), np.float32)
        heights = np.concatenate([vectors[tile].astype(np.float32) @ directions for tile in _tiles(everything)])
        for leaf in _leaves(everything, heights, 0):
            yield leaf, leaf


def _leaves(rows: Indices, heights: Float[np.ndarray, "images depth"], level: int) -> Iterator[Indices]:
    """Halves the images along one random direction after another, which seldom parts two that are close."""
    if level == heights.shape[1]:
        yield np.sort(rows)
        return
    for half in np.array_split(rows[np.argsort(heights[rows, level], kind="stable")], 2):
        yield from _leaves(half, heights, level + 1)


def _join(links: Int[np.ndarray, "links 2"], count: int, largest: int) -> Clusters:
    """Joins clusters link by link, and cuts a link that would make one of more than `largest` images."""
    parent, size = np.arange(count), np.ones(count, int)

    def root(image: int) -> int:
        while parent[image] != image:
            image = parent[image]
        return image

    cut = []
    for link in links.tolist():
        smaller, larger = sorted(map(root, link), key=lambda image: size[image])
        if size[smaller] + size[larger] > largest:
            cut.append(link)
        else:
            parent[smaller] = larger
            size[larger] += size[smaller]
    while not np.array_equal(parent, parent[parent]):
        parent = parent[parent]
    return Clusters(parent, np.array(cut, int).reshape(-1, 2))


def _tiles(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(TILE, len(rows), TILE))
