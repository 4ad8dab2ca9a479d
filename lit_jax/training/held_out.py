"""`data.eval_share`: which groups are held out of training, and the workdir's record of them.

A group is held out if its hash is below the share. So it stays on its side whatever the seed and the table's order, and
as the table grows or moves: a run that goes on from an earlier model is not scored on what that model was trained on.
"""

import dataclasses
import hashlib
import json
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt64

from input_pipeline.embeddings.external import ExternalEmbeddings
from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.pairs import ImageFiles, ImageSet, Pairs, Selected, strings
from input_pipeline.sampler import Purpose, generator
from input_pipeline.sources.image_files import BucketFiles
from input_pipeline.sources.mixture import Joined
from lit_jax.config import DataConfig
from lit_jax.workdir import Workdir

FORMAT_VERSION = 1

Hashes = UInt64[np.ndarray, " n"]


@dataclasses.dataclass(frozen=True)
class Split:
    train: Pairs
    held_out: Pairs
    record: dict[str, Any]  # what gives the same split again


def split(pairs: Pairs, share: float, seed: int, workdir: Path | None = None) -> Split:
    """Holds out about `share` of the groups, and at least two.

    Args:
        pairs: All of `data.train`.
        share: `data.eval_share`.
        seed: Only for a run that was started before there was a record, and drew its split by the seed.
        workdir: A run that has started there keeps its split.

    Raises:
        InputError: If either side would have fewer than two groups.
    """
    groups, group = np.unique(pairs.group[pairs.picture], return_inverse=True)
    count, hashes = round(share * len(groups)), group_hashes(pairs, group, _image_hashes(pairs.pictures))
    record = _recorded(workdir, share) if workdir else None
    if record is None:
        record = {"share": share, "up_to": _highest_held(hashes, share)}
    if "up_to" in record:
        held = hashes <= np.uint64(record["up_to"])
    elif record.get("digest", digest := pairs.digest()) == digest:
        held = np.isin(groups, generator(seed, Purpose.HOLD_OUT).permutation(groups)[:count])
        record = {"share": share, "digest": digest, "hashes": hashes[held].tolist()}
    else:  # the table has changed, and a new draw would take groups that were trained on
        held = np.isin(hashes, np.array(record["hashes"], np.uint64))
    for size in count, int(held.sum()):
        if not 2 <= size <= len(groups) - 2:
            raise InputError(
                f"data.eval_share={share:g} holds out {size:,} of the {len(groups):,} images or groups of "
                f"{pairs.pictures.unreadable.source}. Training and evaluation each need two or more."
            )
    return Split(pairs.filter(~held[group]), pairs.filter(held[group]), record)


def write(split: Split, workdir: Path, data: DataConfig) -> None:
    """Records the split, and lists the held-out pairs under the column names that `data` reads.

    Where the images are files, `data.eval` can name the list. Other images appear under their names.
    """
    pairs = split.held_out
    columns: dict[str | None, Any] = {data.group_column: pairs.group_labels, data.language_column: pairs.languages}
    columns = {name: strings(texts) for name, texts in columns.items() if name and texts is not None}
    columns[data.image_column or "filepath"] = (_location(pairs.pictures, image) for image in pairs.picture)
    columns[data.caption_column or "caption"] = strings(pairs.captions)
    with files.atomic_write(Workdir(workdir).held_out_pairs, "the held-out pairs") as file:
        for row in zip(*columns.values(), strict=True):
            line = json.dumps(dict(zip(columns, row, strict=True)), ensure_ascii=False)
            file.write(f"{line}\n".encode(errors="backslashreplace"))
    files.write_json(Workdir(workdir).held_out_split, {"format_version": FORMAT_VERSION} | split.record)


def _recorded(workdir: Path, share: float) -> dict[str, Any] | None:
    """The record of a started run, which is empty if it drew by the seed and kept none."""
    if not Workdir(workdir).has_weights():
        return None
    if not Workdir(workdir).held_out_split.exists():
        return {}
    record = files.read_versioned(Workdir(workdir).held_out_split, FORMAT_VERSION)
    hashes = [record["up_to"]] if "up_to" in record else record.get("hashes")
    if not isinstance(hashes, list) or not all(isinstance(each, int) and 0 <= each < 2**64 for each in hashes):
        raise InputError(
            f"{Workdir(workdir).held_out_split} is damaged, so the run's split is unknown. Choose another --workdir."
        )
    if record.get("share") != share:
        return None if "up_to" in record else {}
    return record


def _highest_held(hashes: Hashes, share: float) -> int:
    """The share of all hashes, moved just so far that a small table has two groups on each side."""
    distinct, highest = np.unique(hashes).tolist(), int(share * 2**64)
    return min(max(highest, distinct[1]), distinct[-2] - 1) if len(distinct) >= 4 else highest


def group_hashes(pairs: Pairs, group: np.ndarray, of_images: Hashes, salt: np.ndarray | int = 0) -> Hashes:
    """Each group's, from its label plus `salt` or, where it has none, from its image."""
    hashes = of_images[pairs.picture]
    lowest = np.full(group.max() + 1, np.iinfo(np.uint64).max)
    rows = np.ones(len(pairs), bool)
    if pairs.group_labels is not None:
        labels = pairs.group_labels.dictionary_encode()
        names, label = labels.dictionary.to_pylist(), labels.indices.to_numpy()
        labelled = np.array(list(map(bool, names)))[label]
        of_labels = _hash(unicodedata.normalize("NFD", name) for name in names)
        hashes = np.where(labelled, of_labels[label] + np.asarray(salt, np.uint64), hashes)
        rows = labelled | ~np.isin(group, group[labelled])
    np.minimum.at(lowest, group[rows], hashes[rows])
    return lowest * np.uint64(0x9E3779B97F4A7C15)  # scatters them again, as the least of several is small


def _image_hashes(images: ImageSet) -> Hashes:
    """Of a file's name without its folder. Images in shards or in memory have no lasting name, and go by content."""
    if isinstance(images, Selected):
        return _image_hashes(images.wrapped[0])[images.chosen]
    if isinstance(images, Joined):
        return np.concatenate(list(map(_image_hashes, images.wrapped)))
    if isinstance(images, ExternalEmbeddings) and images.name(0).startswith("row "):
        return _hash(images.matrix[row].tobytes().hex() for row in images.identities[:, 1])
    if not isinstance(images, ImageFiles | BucketFiles | ExternalEmbeddings):
        return images.identities[:, 0]
    for parts in range(1, 9):  # as in 17/photo.jpg, folders count where the files' names are nearly all alike
        hashes = _hash("/".join(name.split("/")[-parts:]) for name in strings(images.names))
        if 10 * len(distinct := np.unique(hashes)) > len(hashes) and len(distinct) >= min(8, len(hashes)):
            break
    return hashes


def _hash(texts: Iterable[str]) -> Hashes:
    digests = (hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts)
    return np.fromiter((int.from_bytes(digest, "little") for digest in digests), np.uint64)


def _location(images: ImageSet, index: int) -> str:
    """An image's absolute path or URL, or else its name."""
    if isinstance(images, Selected):
        return _location(images.wrapped[0], images.chosen[index])
    if isinstance(images, Joined):
        return _location(*images.locate(index))
    if isinstance(images, BucketFiles):
        return images.url(images.paths[index].as_py())
    return images.open(index) if isinstance(images, ImageFiles) else images.name(index)
