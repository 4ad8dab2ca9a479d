"""Finds near-copies among images by their embeddings: resized or recompressed files, and shots that barely differ.

The embeddings are centred first. Those of one data set share a large part, which would make any two look alike.
Two images are linked if their cosine reaches a threshold, and the images that a chain of links joins are a cluster.
No step holds more than a tile of the cosines.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse
from scipy.sparse import csgraph
from tqdm import tqdm

from input_pipeline.io import columns
from input_pipeline.pairs import Indices

TILE = 1024  # images
MOST_EXACT = 1 << 16  # images. Up to here, every image is compared with every other.
TREES = 20  # beyond that, each image is compared with its neighbours in this many random trees
MOST_WIDTH = 512  # wider embeddings are projected to this, which changes a cosine of 0.9 by about 0.01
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
    links = _links(_unit_vectors(read, images), threshold)
    found = _join(links, len(images), largest_cluster(len(images)))
    label[images] = images[found.label]
    return Clusters(label, images[found.cut])


def _unit_vectors(read: Read, images: Indices) -> Vectors:
    """Returns the centred embeddings at unit length. Many of them lie in a mapped file, and not in memory."""
    tiles = _tiles(images)
    mean = sum(read(tile).sum(axis=0, dtype=np.float64) for tile in tiles) / np.float64(len(images))
    projection = None
    if len(mean) > MOST_WIDTH:
        projection = np.random.default_rng(0).standard_normal((len(mean), MOST_WIDTH), np.float32)
    vectors = columns.Numbers(np.float16)
    for tile in tiles:
        centred = (read(tile) - mean).astype(np.float32)
        if projection is not None:
            centred = centred @ projection
        vectors.add(centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(min=1e-30))
    return vectors.finish().reshape(len(images), -1)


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


def _tiles(rows: Indices) -> list[Indices]:
    return np.split(rows, range(TILE, len(rows), TILE))
