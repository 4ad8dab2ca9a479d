"""Trials: ordinary training runs, each in a folder of its own, of which one may fail while the others go on.

Sweeps and auto are made of them. A failed trial has no results.json, so the same command tries it again.
"""

import re
import time
from collections.abc import Sequence
from typing import NamedTuple

from jax.errors import JaxRuntimeError
from jax.sharding import Mesh

from input_pipeline.embeddings.filling import OutOfTime
from input_pipeline.errors import InputError
from lit_jax.config import Config
from lit_jax.runtime import hosts
from lit_jax.training import resuming
from lit_jax.training import run as training
from lit_jax.training.callbacks import Callback
from lit_jax.training.data import Data
from lit_jax.workdir import Results, Workdir


class Trial(NamedTuple):
    name: str
    config: Config
    workdir: Workdir


class Finished(NamedTuple):
    """A trial that has a model. Its results say `stopped_early` if a callback or the deadline cut it short."""

    results: Results
    seconds: float


class Failed(NamedTuple):
    """A trial that has no model. `OutOfTime` means that the deadline passed before its store was full."""

    error: InputError | OutOfTime
    seconds: float


def run(
    trial: Trial,
    mesh: Mesh | None = None,
    *,
    accept_changes: bool = False,
    callbacks: Sequence[Callback] = (),
    data: Data | None = None,
    deadline: float | None = None,
    show: bool = False,
) -> Finished | Failed:
    """Starts or resumes a trial. The arguments are those of `training.run.train`.

    Returns:
        The trial's results or its failure, with the seconds that this call took. All hosts get the same seconds.

    Raises:
        InputError: The trial failed on one of several hosts. The others may not know, so none can go on.
    """
    began = time.monotonic()
    try:
        results = training.train(
            trial.config,
            trial.workdir.path,
            mesh,
            accept_changes=accept_changes,
            callbacks=callbacks,
            data=data,
            show=show,
            deadline=deadline,
        )
    except OutOfTime:  # the hosts have agreed on this one
        return Failed(OutOfTime("The time ran out while the embedding store was being filled."), _since(began))
    except InputError as error:
        if hosts.this().count > 1:
            raise
        # Its frames would keep the failed run's arrays on the devices.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        return Failed(error, _since(began))
    except JaxRuntimeError as error:
        if hosts.this().count > 1 or "RESOURCE_EXHAUSTED" not in str(error):
            raise
        advice = "Set --config.microbatch_size=auto, or ask --mode=plan what would fit."
        return Failed(InputError(f"Out of memory. {advice}"), _since(began))
    return Finished(results, _since(began))


def _since(began: float) -> float:
    """Returns the seconds that have passed on the first host, so that all hosts plan alike."""
    return hosts.this().gather(time.monotonic() - began)[0]


def folder_name(name: str) -> str:
    """Returns the name of a trial's folder. LU and Lu get two, even on disks that ignore letter case."""
    slug = re.sub(r"\W+", "_", name).strip("_")
    if slug == slug.lower():
        return slug
    return f"{slug}_{resuming.fingerprint(name)[:6]}"
