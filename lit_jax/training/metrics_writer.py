"""Where a run's numbers go: metrics.jsonl, and TensorBoard through clu if TensorFlow is there."""

import json
import math
import os
import tempfile
from pathlib import Path
from typing import Any

from input_pipeline.io import files
from input_pipeline.io.tf import tensorflow

TIMINGS = ("pairs_per_second", "input_wait")  # the only entries that differ between two equal runs


def read(workdir: Path) -> list[dict[str, Any]]:
    path = workdir / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]  # a kill may have cut the last one


class MetricsWriter:
    def __init__(self, workdir: Path, start: int) -> None:
        """Forgets the steps after `start`, which are about to be taken again."""
        self.workdir = workdir
        self._staging = tempfile.TemporaryDirectory() if files.is_remote(workdir) else None  # buckets cannot append
        self.folder = Path(self._staging.name) if self._staging else workdir
        kept = [line for line in read(workdir) if start and line["step"] <= start]
        with files.atomic_write(self.folder / "metrics.jsonl") as file:
            file.writelines(json.dumps(line).encode() + b"\n" for line in kept)
        self._file = (self.folder / "metrics.jsonl").open("a", buffering=1)
        self._board = None
        if tensorflow():
            from clu import metric_writers

            self._board = metric_writers.SummaryWriter(str(self.folder))

    def write(self, step: int, values: dict[str, float]) -> None:
        line = {name: value if math.isfinite(value) else None for name, value in values.items()}  # JSON has no NaN
        self._file.write(json.dumps({"step": step, **line}) + "\n")
        if self._board:
            self._board.write_scalars(step, values)

    def flush(self) -> None:
        """Makes what is written outlast this machine."""
        os.fsync(self._file.fileno())
        if self._board:
            self._board.flush()
        if self._staging:
            files.copy_folder(self.folder, self.workdir)

    def close(self) -> None:
        self.flush()
        self._file.close()
        if self._board:
            self._board.close()
        if self._staging:
            self._staging.cleanup()
