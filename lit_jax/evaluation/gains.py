"""The paired gain of one evaluation over another of the same data, and the file that keeps what it needs.

Two models find the same queries hard. The difference, query by query, is therefore far surer than the intervals of
the two scores suggest.
"""

import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax.evaluation import intervals, scores
from lit_jax.evaluation.intervals import Estimate
from lit_jax.evaluation.outcomes import Keys, Outcomes, Queries, joined_keys
from lit_jax.evaluation.results import Evaluation

FORMAT_VERSION = 1
SAME_DATA = 0.95  # the fraction of their queries, and of their galleries, that two evaluations must have in common


def between(before: Evaluation, after: Evaluation) -> dict[str, Estimate]:
    """Each score's value `after` less its value `before`, with a 95% interval that is clustered by group.

    Only the queries that both have are counted. There is no gain for a median, for a score that only one has, for
    one that they took on different data or under different protocols, and for one on a single group.
    """
    gains = {}
    for name, later in after.outcomes.items():
        if name in before.outcomes:
            gain = _gain(before.outcomes[name], later, scores.is_fraction(name))
            if gain is not None:
                gains[name] = gain
    return gains


def record(gains: Mapping[str, Estimate]) -> dict[str, list[float]]:
    """The gains as results.json has them: each as its value, and the two ends of its interval."""
    return {name: list(gain) for name, gain in gains.items()}


def _gain(before: Outcomes, after: Outcomes, is_fraction: bool) -> Estimate | None:
    queries = _common(before.queries.keys, after.queries.keys)
    if queries is None or _common(before.queries.gallery, after.queries.gallery) is None:
        return None
    earlier, later = queries
    groups = after.queries.groups[later]
    if len(np.unique(groups)) < 2:
        return None
    differences = after.values[later].astype(np.float64) - before.values[earlier]
    return intervals.difference(differences, groups, after.weights[later], is_fraction)


def _common(one: Keys, other: Keys) -> tuple[np.ndarray, np.ndarray] | None:
    """The places in each of the keys that both have, or None if those are too few for it to be the same data."""
    common, in_one, in_other = np.intersect1d(_numbered(one), _numbered(other), return_indices=True)
    if len(common) < SAME_DATA * max(len(one), len(other)):
        return None
    return in_one, in_other


def _numbered(keys: Keys) -> Keys:
    """Tells equal keys apart by their order, for a table that repeats a row."""
    order = np.argsort(keys, kind="stable")
    occurrence = np.empty(len(keys), int)
    occurrence[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return joined_keys(keys, occurrence)


def write(path: Path, evaluation: Evaluation) -> None:
    """Writes an evaluation's scores, outcomes and caveats as an .npz file. It holds no caption and no image's name."""
    arrays: dict[str, np.ndarray] = {}

    def stored(array: np.ndarray) -> str:
        """Names an array by its content, so that the keys which several scores have are written once."""
        name = array.dtype.name + "_" + hashlib.blake2b(array.tobytes(), digest_size=16).hexdigest()
        arrays[name] = array
        return name

    outcomes = {}
    for name, (queries, values) in evaluation.outcomes.items():
        fields = queries._asdict() | {"values": values}
        outcomes[name] = {field: stored(array) for field, array in fields.items() if array is not None}
    index = {
        "format_version": FORMAT_VERSION,
        "estimates": evaluation.estimates,
        "outcomes": outcomes,
        "caveats": evaluation.caveats,
    }
    arrays["index"] = np.frombuffer(json.dumps(index).encode(), np.uint8)
    with files.atomic_write(path) as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)


def read(path: Path) -> Evaluation:
    """Reads what `write` wrote. A missing file, as in the workdir of an earlier release, gives an empty evaluation.

    Raises:
        InputError: If the file is damaged, is not ours, or is of a later format.
    """
    if not path.exists():
        return Evaluation()
    content = io.BytesIO(files.read_bytes(path))
    try:
        with np.lib.npyio.NpzFile(content, allow_pickle=False) as archive:
            arrays = dict(archive)
        index = json.loads(arrays["index"].tobytes())
        if index["format_version"] <= FORMAT_VERSION:
            outcomes = {name: _outcomes(fields, arrays) for name, fields in index["outcomes"].items()}
            estimates = {name: Estimate(*numbers) for name, numbers in index["estimates"].items()}
            return Evaluation(estimates, outcomes=outcomes, caveats=index["caveats"])
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{path} is damaged, or lit_jax did not write it. Move it away to do without it.") from None
    raise InputError(f"{path} was written by a later version of lit_jax. Upgrade to read it.")


def _outcomes(fields: Mapping[str, str], arrays: Mapping[str, np.ndarray]) -> Outcomes:
    found = {field: arrays[name] for field, name in fields.items()}
    values = found.pop("values")
    return Outcomes(Queries(**found), values)
