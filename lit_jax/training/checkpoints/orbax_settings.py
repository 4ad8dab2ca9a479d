"""What Orbax needs of the process while checkpoints are open: a way to buckets, and quiet when it fails."""

import contextlib
import logging
import os
import sys
import traceback
from typing import Any

from etils import epath

from input_pipeline.io import files


class OrbaxSettings(contextlib.ExitStack):
    """Makes the settings, and undoes them when it closes.

    Attributes:
        failed: set it once a read or write has failed. The tasks that Orbax then abandons complain whenever they end,
            so the filters that silence them stay.
    """

    def __init__(self, remote: bool) -> None:
        super().__init__()
        self.failed = False
        self._hook = sys.unraisablehook
        sys.unraisablehook = self._on_unraisable
        for name in ("absl", "asyncio"):
            logging.getLogger(name).addFilter(self._is_worth_logging)
        self.callback(self._remove_filters)
        if not logging.root.handlers and logging.lastResort:  # or absl would configure logging for the whole program
            logging.root.addHandler(logging.lastResort)
            self.callback(logging.root.removeHandler, logging.lastResort)
        if remote:
            self._use_our_bucket()

    def _use_our_bucket(self) -> None:
        """Sends Orbax's small files through our file layer, with its retries. The arrays go through TensorStore."""
        from input_pipeline.io.bucket import file_system

        backend: Any = epath.backend.fsspec_backend
        usual = backend.fs
        backend.fs = lambda path: file_system() if files.is_remote(path) else usual(path)
        self.callback(setattr, backend, "fs", usual)
        if "EPATH_USE_TF" not in os.environ:
            os.environ["EPATH_USE_TF"] = "0"
            epath.gpath._is_tf_installed.cache_clear()  # etils reads the variable only once
            self.callback(epath.gpath._is_tf_installed.cache_clear)
            self.callback(os.environ.pop, "EPATH_USE_TF")

    def _is_worth_logging(self, record: logging.LogRecord) -> bool:
        """Returns False for Orbax's account of an error that it also raises."""
        return record.levelno < logging.ERROR or "orbax" not in record.pathname + record.getMessage()

    def _on_unraisable(self, event: Any) -> None:
        frames = traceback.walk_tb(event.exc_traceback)
        abandoned = any("orbax" in frame.f_code.co_filename for frame, _ in frames)
        if not (abandoned or str(event.exc_value) == "Event loop is closed"):
            self._hook(event)

    def _remove_filters(self) -> None:
        if not self.failed:
            sys.unraisablehook = self._hook
            for name in ("absl", "asyncio"):
                logging.getLogger(name).removeFilter(self._is_worth_logging)
