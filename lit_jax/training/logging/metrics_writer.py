"""Writes a run's metrics to metrics.jsonl, and to TensorBoard through clu where that and TensorFlow are installed."""

import contextlib
import importlib.util
import json
import math
import os
import tempfile
from pathlib import Path

from input_pipeline.io import files
from input_pipeline.io.tf import tensorflow
from lit_jax.workdir import Workdir


class MetricsWriter:
    """Appends to a workdir's metrics. It first forgets the steps after `start`, which are about to be taken again.

    Attributes:
        local: where the files are written. A bucket cannot append, so it gets copies of them at each `flush`.
        has_start: whether the scores of step 0 are there already.
    """

    def __init__(self, workdir: Workdir, start: int) -> None:
        self._workdir = workdir
        self._staging = None
        self.local = workdir
        if files.is_remote(workdir.path):
            self._staging = tempfile.TemporaryDirectory()
            self.local = Workdir(Path(self._staging.name))

        earlier = []
        if start > 0:
            earlier = [line for line in workdir.read_metrics() if line["step"] <= start]
        self.has_start = any(line["step"] == 0 for line in earlier)
        self._board = None
        with self._writing():
            with files.atomic_write(self.local.metrics) as file:
                file.writelines(json.dumps(line).encode() + b"\n" for line in earlier)
            if importlib.util.find_spec("clu") and tensorflow():
                from clu import metric_writers

                self._board = metric_writers.SummaryWriter(str(self.local.path))
            self._file = self.local.metrics.open("a", buffering=1)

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
                files.copy_folder(self.local.path, self._workdir.path)

    def close(self) -> None:
        with self._writing(), contextlib.ExitStack() as stack:
            stack.callback(self._file.close)
            if self._staging:
                stack.callback(self._staging.cleanup)
            if self._board:
                stack.callback(self._board.close)
            self.flush()

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return files.writing("the metrics to", self.local.path)
