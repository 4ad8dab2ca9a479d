"""Tells the user which rows of a source were left out, and why."""

import collections
import logging

import pyarrow as pa
import pyarrow.compute as pc

from input_pipeline.errors import InputError, printable
from input_pipeline.sources.batch import UNREADABLE

log = logging.getLogger(__name__)

NO_CAPTION = "no caption"


class LeftOut:
    """Counts the rows that are left out for each reason, and names the first few."""

    NAMED = 10

    def __init__(self, source: str, unit: str = "") -> None:
        self.source, self.unit = source, unit
        self.names: dict[str, list[str]] = collections.defaultdict(list)
        self.counts: collections.Counter[str] = collections.Counter()

    def add(self, name: str, reason: str) -> None:
        self.counts[reason] += 1
        if self.counts[reason] <= self.NAMED:
            self.names[reason].append(name)

    def add_rows(self, rows: pa.Table) -> None:
        """Adds rows of `rows.SCHEMA`, each for its fault."""
        for reason in rows["fault"].unique().to_pylist():
            same = rows.filter(pc.equal(rows["fault"], reason))
            first = same.select(["image", "number"])[: self.NAMED].to_pylist()
            for row in first:
                self.add(self._name(row["image"][:200], row["number"]), reason)
            self.counts[reason] += len(same) - len(first)

    def _name(self, image: str, number: int) -> str:
        where = f"{self.unit} {number}"
        if not self.unit or image == where:
            return image
        if image in ("", str(number)):
            return where
        return f"{image} ({where})"

    def report(self) -> None:
        """Warns of the rows that are at fault themselves. The others are `unseen`."""
        reasons = [reason for reason in self.counts if not reason.startswith(UNREADABLE)]
        for reason in reasons[: self.NAMED]:
            log.warning("%s", printable(self._sentence(reason)))

    def unseen(self) -> list[str]:
        """Gives a sentence for the rows that could not be read, as in `Pairs.unseen`."""
        return [self._sentence(reason) for reason in self.counts if reason.startswith(UNREADABLE)]

    def _sentence(self, reason: str) -> str:
        names = ", ".join(self.names[reason])
        if self.counts[reason] > self.NAMED:
            names += ", ..."
        return f"{self.source}: leaving out {self.counts[reason]} ({reason}): {names}."

    def nothing_left(self, only: str | None) -> InputError:
        """Makes the error for a source of which every row was left out. `only` is as in `Options`."""
        wanted = only or "image with a caption"
        if not self.counts:
            return InputError(f"{self.source} has no rows, and so no {wanted}.")
        reason = self.counts.most_common(1)[0][0]
        return InputError(f"{self.source} has no {wanted}. For example {self.names[reason][0]}: {reason}.")
