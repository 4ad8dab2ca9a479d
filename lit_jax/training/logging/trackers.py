"""Sends a run's config and metrics to Weights & Biases or MLflow, through a callback.

Where they go is each tracker's own matter: WANDB_PROJECT, WANDB_MODE, MLFLOW_TRACKING_URI and so on. The workdir's
tracker.json holds the tracked run's id, so that a resumed run goes on in it.
"""

import contextlib
import importlib.util
import logging
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax.runtime import hosts

log = logging.getLogger(__name__)

FILE, FORMAT_VERSION = "tracker.json", 1
PROJECT = "lit_jax"  # unless the environment names one
LAST_WAIT = 60.0  # seconds that the end of a run waits for a tracker

Line = tuple[int, dict[str, float]]  # a step and its metrics
Ending = Literal["FINISHED", "KILLED", "FAILED"]


class _Wandb:
    def __init__(self, run_id: str | None, name: str, config: dict[str, Any]) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            name=os.environ.get("WANDB_NAME", name),
            id=run_id,
            resume="allow",
            reinit="create_new",  # a run that the caller has open stays theirs
            settings=wandb.Settings(silent=True, console="off", finish_timeout=LAST_WAIT),
        )
        self._run.config.update(config, allow_val_change=True)
        # An axis of our own: wandb's drops a step that comes twice, as those after the last checkpoint may.
        self._run.define_metric("*", step_metric="step")
        self.id = self._run.id
        self.place = self._run.settings.sync_dir if self._run.offline else self._run.url

    def send(self, lines: Sequence[Line]) -> None:
        for step, metrics in lines:
            self._run.log({"step": step, **metrics})

    def end(self, ending: Ending) -> None:
        self._run.finish(exit_code=int(ending != "FINISHED"))


class _Mlflow:
    def __init__(self, run_id: str | None, name: str, config: dict[str, Any]) -> None:
        import mlflow
        from mlflow.entities import Param, RunTag

        logging.getLogger("mlflow.store").setLevel(logging.WARNING)  # it tells of each table that it makes
        self._client = client = mlflow.MlflowClient()
        title = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        known = client.get_experiment_by_name(title)
        experiment = known.experiment_id if known else client.create_experiment(title)
        earlier = client.search_runs([experiment], f"attributes.run_id = '{run_id}'") if run_id else []
        run = earlier[0] if earlier else client.create_run(experiment, run_name=name)
        self.id, self.place = run.info.run_id, f"the experiment {title} of {mlflow.get_tracking_uri()}"
        client.update_run(self.id, status="RUNNING")
        # A parameter cannot change, so a resumed run's new values become tags.
        first, now = run.data.params, {field: str(value) for field, value in config.items()}
        params = [Param(field, value) for field, value in now.items() if field not in first]
        tags = [RunTag(f"resumed.{field}", value) for field, value in now.items() if first.get(field, value) != value]
        client.log_batch(self.id, params=params, tags=tags)

    def send(self, lines: Sequence[Line]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [
            Metric(re.sub(r"[^\w./ -]", "_", name), value, now, step)  # MLflow refuses other characters
            for step, values in lines
            for name, value in values.items()
        ]
        self._client.log_batch(self.id, metrics, synchronous=True)

    def end(self, ending: Ending) -> None:
        self._client.set_terminated(self.id, ending)


Tracker = _Wandb | _Mlflow
TRACKERS: dict[str, type[Tracker]] = {"wandb": _Wandb, "mlflow": _Mlflow}


def check_installed(tracker: str | None) -> None:
    # A folder of logs named `wandb` is found too, but has no origin.
    if tracker and not getattr(importlib.util.find_spec(tracker), "origin", None):
        raise InputError(
            f'tracker={tracker} needs its package. In the clone, run `pip install ".[{tracker}]"`, '
            f"or give uv `--extra {tracker}`."
        )


@contextlib.contextmanager
def tracking(
    tracker: str | None, config: dict[str, Any], workdir: Path
) -> Iterator[list[Callable[[int, dict[str, float]], None]]]:
    """Starts or continues the workdir's tracked run, and yields the callbacks that feed it: none but on the lead host.

    If the block succeeds, the scores of results.json follow as `final/NAME`.

    Raises:
        InputError: A new tracked run cannot be started. Any later failure is only a warning.
    """
    run = _open(tracker, config, workdir) if tracker and hosts.is_lead() else None
    if run is None:
        yield []
        return
    sender = _Sender(run)
    ending: Ending = "FAILED"
    try:
        yield [sender.add]
        results = files.read_json(workdir / "results.json")
        sender.add(results["step"], {f"final/{name}": x for name, x in results["scores"].items() if x is not None})
        ending = "FINISHED"
    except KeyboardInterrupt:
        ending = "KILLED"
        raise
    finally:
        sender.close(ending)


def _open(tracker: str, config: dict[str, Any], workdir: Path) -> Tracker | None:
    path = workdir / FILE
    ids: dict[str, Any] = files.read_versioned(path, FORMAT_VERSION) if path.exists() else {}
    try:
        run = TRACKERS[tracker](ids.get(tracker), str(workdir), config)
    except Exception as error:
        if tracker not in ids:
            raise InputError(f"Cannot start {tracker}: {_reason(error)}. Mend that, or set tracker=None.") from None
        log.warning("Cannot continue the run in %s: %s. Training goes on without it.", tracker, _reason(error))
        return None
    files.write_json(path, ids | {"format_version": FORMAT_VERSION, tracker: run.id})
    log.info("The metrics also go to %s.", run.place)
    return run


class _Sender:
    """Talks to a tracker from a thread, so that one that is slow, hangs or fails does not hold up training."""

    def __init__(self, run: Tracker) -> None:
        self._run, self._warned = run, False
        self._queue: queue.SimpleQueue[Line | Ending] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="tracker", daemon=True)
        self._thread.start()

    def add(self, step: int, metrics: dict[str, float]) -> None:
        self._queue.put((step, metrics))

    def close(self, ending: Ending) -> None:
        self._queue.put(ending)
        self._thread.join(LAST_WAIT)
        if self._thread.is_alive():
            self._warn(f"no answer in {LAST_WAIT:.0f} seconds")

    def _work(self) -> None:
        while True:
            waiting = [self._queue.get() for _ in range(max(1, self._queue.qsize()))]
            self._try(self._run.send, [line for line in waiting if not isinstance(line, str)])
            if isinstance(waiting[-1], str):
                return self._try(self._run.end, waiting[-1])

    def _try(self, call: Callable[[Any], None], argument: Any) -> None:
        try:
            call(argument)
        except Exception as error:
            self._warn(_reason(error))

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning("The tracker failed, and may lack some steps: %s. metrics.jsonl has them all.", reason)


def _reason(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300].rstrip(".")
