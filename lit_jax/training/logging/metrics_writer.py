"""Writes a run's metrics to metrics.jsonl, and to TensorBoard through clu where that and TensorFlow are installed."""

import contextlib
import importlib.util
import json
import logging
import math
import os
import tempfile
from pathlib import Path
from typing import Any

import pydantic

from input_pipeline.io import files
from input_pipeline.io.tf import tensorflow

log = logging.getLogger(__name__)

FILE = "metrics.jsonl"

_LINE = pydantic.TypeAdapter(dict[str, int | pydantic.FiniteFloat | None])


def read(workdir: Path) -> list[dict[str, Any]]:
    """The metrics of each logged step, in order. Damaged lines are left out, with a warning."""
    path, damaged = workdir / FILE, 0
    steps: dict[int, dict[str, Any]] = {}
    *lines, _ = (path.read_bytes() if path.exists() else b"").split(b"\n")  # a kill may have cut the last one short
    for text in lines:
        try:
            line = _LINE.validate_json(text, strict=True)
        except pydantic.ValidationError:
            line = {}
        if isinstance(step := line.get("step"), int):
            steps[step] = steps.get(step, {}) | line
        else:
            damaged += 1
    if damaged:
        log.warning("Leaving out %d damaged line%s of %s.", damaged, "s" * (damaged > 1), path)
    return [steps[step] for step in sorted(steps)]


class MetricsWriter:
    def __init__(self, workdir: Path, start: int) -> None:
        """Forgets the steps after `start`, which are about to be taken again."""
        self.workdir = workdir
        self._staging = tempfile.TemporaryDirectory() if files.is_remote(workdir) else None  # buckets cannot append
        self.folder = Path(self._staging.name) if self._staging else workdir
        kept = [line for line in read(workdir) if line["step"] <= start] if start else []
        self.has_start = any(line["step"] == 0 for line in kept)
        self._board = None
        with self._writing():
            with files.atomic_write(self.folder / FILE) as file:
                file.writelines(json.dumps(line).encode() + b"\n" for line in kept)
            if importlib.util.find_spec("clu") and tensorflow():
                from clu import metric_writers

                self._board = metric_writers.SummaryWriter(str(self.folder))
            self._file = (self.folder / FILE).open("a", buffering=1)

    def write(self, step: int, values: dict[str, float]) -> None:
        line = {name: value if math.isfinite(value) else None for name, value in values.items()}  # JSON has no NaN
        with self._writing():
            self._file.write(json.dumps({"step": step, **line}) + "\n")
            if self._board:
                self._board.write_scalars(step, values)

    def flush(self) -> None:
        """Makes what is written outlast this machine."""
        with self._writing():
            os.fsync(self._file.fileno())
            if self._board:
                self._board.flush()
            if self._staging:
                files.copy_folder(self.folder, self.workdir)

    def close(self) -> None:
        with self._writing(), self._file, self._staging or contextlib.nullcontext():
            try:
                self.flush()
            finally:
                if self._board:
                    self._board.close()

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return files.writing("the metrics to", self.folder)
