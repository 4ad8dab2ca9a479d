"""One run at a time in a workdir, which all its hosts must see."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from input_pipeline.errors import InputError
from input_pipeline.io import lock
from lit_jax.runtime import hosts


@contextlib.contextmanager
def exclusive(workdir: Path) -> Iterator[None]:
    """The lead host holds the workdir until the block ends, or until it dies."""
    with lock.take(workdir / ".lock") if hosts.is_lead() else contextlib.nullcontext(True) as free:
        if not hosts.from_all_hosts(np.bool_(free)).all():
            raise InputError(f"Another run is at work in {workdir}. Wait for it to end, or choose another --workdir.")
        yield
