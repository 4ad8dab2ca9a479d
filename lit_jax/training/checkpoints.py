"""Orbax checkpoints of the training state. Locked weights are not in them, and neither is any iterator."""

import contextlib
import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers as policies

from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax.models.two_tower import Weights
from lit_jax.training.step import State


class Checkpoints:
    """Keeps the latest few, and the one that was saved with the highest merit."""

    def __init__(self, folder: Path, keep: int = 1, read_only: bool = False) -> None:
        self.folder = folder
        os.environ.setdefault("EPATH_USE_TF", "0")  # Orbax then reaches buckets through gcsfs, as our file layer does
        kept = [
            policies.LatestN(n=keep),
            policies.BestN(get_metric_fn=_merit, n=1, keep_checkpoints_without_metrics=False),
        ]
        options = ocp.CheckpointManagerOptions(
            best_fn=_merit,
            preservation_policy=policies.AnyPreservationPolicy(kept),
            cleanup_tmp_directories=not read_only,
            create=not read_only,
        )
        with _quiet():
            self._manager = ocp.CheckpointManager(
                str(folder) if files.is_remote(folder) else folder.absolute(), options=options
            )
            self.best, self.best_merit = self._manager.best_step(), -math.inf
            if self.best is not None:
                self.best_merit = _merit(self._manager.metrics(self.best) or {})
        if self.best_merit == -math.inf:
            self.best = None

    @property
    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def restore(self, step: int, like: State) -> State:
        """Into the shardings of `like`, whichever devices saved it."""
        with self._reading(step):
            return State(**self._manager.restore(step, args=ocp.args.StandardRestore(like._asdict())))

    def weights(self, step: int, like: Weights) -> Weights:
        """Without the optimizer's state."""
        wanted = {"weights": like}
        how = ocp.checkpoint_utils.construct_restore_args(wanted)
        with self._reading(step), ocp.PyTreeCheckpointer() as reader:
            folder = self._manager.directory / str(step) / "default"
            return reader.restore(folder, args=ocp.args.PyTreeRestore(wanted, how, partial_restore=True))["weights"]

    def save(self, step: int, state: State, merit: float | None = None) -> None:
        """Returns once the state is copied. Writing goes on in the background."""
        best = merit is not None and merit > self.best_merit
        if best:
            self.best, self.best_merit = step, merit or 0.0
        with self._writing():
            self._manager.save(
                step, args=ocp.args.StandardSave(state._asdict()), metrics={"merit": merit} if best else {}
            )

    def check(self) -> None:
        """Raises the fault of a save that has failed in the background."""
        with self._writing():
            self._manager.check_for_errors()

    def wait(self) -> None:
        with self._writing():
            self._manager.wait_until_finished()

    def close(self) -> None:
        with self._writing():
            self._manager.close()

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore raises a bare Exception
            raise InputError(
                f"The checkpoint {self.folder / str(step)} cannot be read: {_reason(error)}. "
                "Move it away to resume from the one before."
            ) from None

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except jax.errors.JaxRuntimeError:  # of the step, which a save is often the first to wait for
            raise
        except Exception as error:
            raise InputError(
                f"A checkpoint could not be written to {self.folder}: {_reason(error)}. "
                "Mend that, and the same command resumes from the one before."
            ) from None


def _merit(metrics: dict[str, float]) -> float:
    return metrics.get("merit", -math.inf)


def _reason(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0][:200]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Orbax logs an error for each checkpoint that has no metrics."""
    logger = logging.getLogger("absl")
    logger.disabled, before = True, logger.disabled
    try:
        yield
    finally:
        logger.disabled = before
