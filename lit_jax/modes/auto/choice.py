"""Which candidate wins: a dearer one only if it is better beyond chance."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from input_pipeline.io import files
from lit_jax.evaluation import intervals
from lit_jax.workdir import Workdir


class Ranks(NamedTuple):
    """For each held-out caption, its group and 1 over its image's rank, which tells models apart sooner than R@1."""

    row: Int[np.ndarray, " captions"]
    group: Int[np.ndarray, " captions"]
    reciprocal: Float[np.ndarray, " captions"]

    @classmethod
    def of(cls, workdir: Path) -> "Ranks":
        _, *rows = csv.reader(files.read_bytes(Workdir(workdir).ranks).decode("utf-8-sig").splitlines())
        row, group, rank = np.array(rows, int).T
        return cls(row, group, 1 / rank)

    def beats(self, other: "Ranks") -> bool:
        """True if the 95% interval of the gain, caption by caption and clustered by group, lies above 0."""
        _, ours, theirs = np.intersect1d(self.row, other.row, return_indices=True)  # an image may have gone missing
        return intervals.mean(self.reciprocal[ours] - other.reciprocal[theirs], self.group[ours], least=-1).low > 0


def winner(candidates: Mapping[str, Ranks]) -> str:
    """Goes from cheap to dear. A candidate takes the lead if it beats the leader, and no cheaper one scores more."""
    leader, highest = next(iter(candidates)), 0.0
    for name, ranks in candidates.items():
        highest = max(highest, ranks.reciprocal.mean())
        if ranks.reciprocal.mean() == highest and ranks.beats(candidates[leader]):
            leader = name
    return leader
