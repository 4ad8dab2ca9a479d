"""Processes that run Pillow, whose Python code would otherwise hold the GIL for every image.

They are started as new programs. A fork is unsafe once JAX has threads, and `multiprocessing` would run the user's
script again. Each ends when its input closes, and so dies with its parent.
"""

import contextlib
import dataclasses
import marshal
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import UInt8

from input_pipeline.errors import InputError
from input_pipeline.images import decoding
from input_pipeline.images.augment import Augmentation, Draws
from input_pipeline.images.decoding import Preprocessing


class Workers:
    """One process for each thread that calls `decode`, started at that thread's first call."""

    def __init__(self, preprocessing: Preprocessing, augmentation: Augmentation) -> None:
        self._settings = dataclasses.astuple(preprocessing), dataclasses.astuple(augmentation)
        self._processes: dict[int, Any] = {}

    def decode(
        self, files: list[str | bytes], draws: Draws, pixels: Sequence[UInt8[np.ndarray, "size size 3"]]
    ) -> list[bool]:
        """Decodes paths or contents into `pixels`.

        Returns:
            Which of them are done. Large and unreadable ones are not, and none is if the process has died.
        """
        try:
            process = self._process()
            process.stdin.write(marshal.dumps((self._settings, files, draws.tobytes())))
            process.stdin.flush()
            done = marshal.load(process.stdout)
            return [ok and process.stdout.readinto(out) == out.nbytes for ok, out in zip(done, pixels, strict=True)]
        except (OSError, EOFError):
            return [False] * len(files)

    def close(self) -> None:
        for process in self._processes.values():
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def _process(self) -> Any:
        if (thread := threading.get_ident()) not in self._processes:
            self._processes[thread] = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the parent
            )
        return self._processes[thread]


def _serve() -> None:
    decoding.MAX_PIXELS = decoding.LARGE  # the parent decodes large images, within its memory budget
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            settings, files, draws = marshal.load(sys.stdin.buffer)
            preprocessing, augmentation = Preprocessing(*settings[0]), Augmentation(*settings[1])
            decoded = {}
            for row, own_draws in enumerate(np.frombuffer(draws).reshape(len(files), augmentation.draws)):
                with contextlib.suppress(InputError):
                    decoded[row] = augmentation(files[row], preprocessing, own_draws).tobytes()
            sys.stdout.buffer.writelines(
                [marshal.dumps([row in decoded for row in range(len(files))]), *decoded.values()]
            )
            sys.stdout.buffer.flush()
    os._exit(0)  # without flushing into a closed pipe


if __name__ == "__main__":
    _serve()
