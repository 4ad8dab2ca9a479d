"""The held-out splits of runs that earlier releases started, which those runs keep. Nothing here may change.

The first release drew the groups by the seed, and kept no record. The second held out the groups whose label or file
name has a low hash, and recorded the highest such hash in format 1.
"""

import numpy as np

from input_pipeline import holdout
from input_pipeline.embeddings.external import ExternalEmbeddings
from input_pipeline.holdout import Hashes, Record, Split
from input_pipeline.pairs import ImageFiles, ImageSet, Pairs, Selected, strings
from input_pipeline.sampler import Purpose, generator
from input_pipeline.sources.image_files import BucketFiles
from input_pipeline.sources.mixture import Joined

FORMAT_VERSION = 1


def split(pairs: Pairs, fraction: float, seed: int, record: Record) -> Split:
    """Returns the split of a started run, whose `record` is empty if it kept none.

    Raises:
        InputError: if either side would have fewer than two groups.
    """
    groups, group = np.unique(pairs.group[pairs.picture], return_inverse=True)
    hashes = holdout.group_hashes(pairs, group, _image_hashes(pairs.pictures))
    if "up_to" in record:
        held = hashes <= np.uint64(record["up_to"])
    elif record and record.get("digest") != pairs.digest():  # a new draw would take groups that were trained on
        held = np.isin(hashes, np.array(record["hashes"], np.uint64))
    else:
        drawn = generator(seed, Purpose.HOLD_OUT).permutation(groups)[: round(fraction * len(groups))]
        held = np.isin(groups, drawn)
        record = {"share": fraction, "digest": pairs.digest(), "hashes": hashes[held].tolist()}
    holdout.check_sizes(pairs, fraction, int(held.sum()), len(groups))
    return Split(pairs, held[group], {"format_version": FORMAT_VERSION} | record)


def _image_hashes(images: ImageSet) -> Hashes:
    """Of a file's name without its folder. Images in shards or in memory have no lasting name, and go by content."""
    if isinstance(images, Selected):
        return _image_hashes(images.wrapped[0])[images.chosen]
    if isinstance(images, Joined):
        return np.concatenate([_image_hashes(part) for part in images.wrapped])
    if isinstance(images, ExternalEmbeddings) and images.name(0).startswith("row "):
        return holdout.hash_texts(images.matrix[row].tobytes().hex() for row in images.identities[:, 1])
    if not isinstance(images, ImageFiles | BucketFiles | ExternalEmbeddings):
        return images.identities[:, 0]
    for parts in range(1, 9):  # as in 17/photo.jpg, folders count where the files' names are nearly all alike
        hashes = holdout.hash_texts("/".join(name.split("/")[-parts:]) for name in strings(images.names))
        distinct = len(np.unique(hashes))
        if 10 * distinct > len(hashes) and distinct >= min(8, len(hashes)):
            break
    return hashes
