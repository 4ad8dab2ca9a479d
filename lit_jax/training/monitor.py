"""Watches the steps go by: the progress bar, the journal, and signs that training has gone wrong."""

import collections
import contextlib
import logging
import time
from pathlib import Path

import jax

from input_pipeline.errors import InputError
from lit_jax.config import Config
from lit_jax.runtime import hosts, progress
from lit_jax.training.metrics_writer import MetricsWriter
from lit_jax.training.step import Metrics

log = logging.getLogger(__name__)

LAG = 2  # steps between dispatching one and reading its metrics, so that the devices always have work queued
COLLAPSED = 1e-4  # a spread at which all cosines within a tower exceed about 0.9999
SETTLING = 5  # steps that compile and fill the input's buffers
STARVED, PATIENCE = 0.2, 5.0  # the share of the time, and the seconds, from which waiting for input is worth a warning
PROFILED = 5  # steps
WINDOW = 5  # the fewest steps that a rate is taken over: those that were queued can be read all at once


class Monitor:
    def __init__(self, config: Config, workdir: Path, start: int, steps: int) -> None:
        self.config, self.start, self.steps = config, start, steps
        self.streak = 0
        self._writer = MetricsWriter(workdir, start) if hosts.is_lead() else None
        self._bar = progress.bar("Training", steps * config.batch_size, "pairs", start * config.batch_size)
        self._pending: collections.deque[tuple[int, Metrics, dict[str, float], float]] = collections.deque()
        self._warned: set[str] = set()
        self._tracing = contextlib.ExitStack()
        self._lines = collections.deque([(start, time.perf_counter())], WINDOW)  # the journal's last: step and time
        self._waited, self._began, self._waited_in_all = 0.0, 0.0, 0.0

    def write(self, step: int, values: dict[str, float]) -> None:
        self._lines.append((step, time.perf_counter()))  # first, so that writing counts as time
        self._waited = 0.0
        if self._writer:
            self._writer.write(step, values)

    def add(self, step: int, metrics: Metrics, scores: dict[str, float], waited: float) -> None:
        """`waited`: the seconds that the devices stood idle for this step's batch."""
        self._pending.append((step, metrics, scores, waited))
        self._catch_up(LAG)

    def flush(self) -> None:
        self._catch_up()
        if self._writer:
            self._writer.flush()

    def profile(self, step: int) -> None:
        """Call it before each step. It starts and ends the trace that `profile_step` asks for."""
        first = self.config.profile_step
        if self._writer and first and step in (first, first + PROFILED):
            self._catch_up()
            self._tracing.close()
            if step == first:
                self._tracing.enter_context(jax.profiler.trace(self._writer.folder / "profile"))

    def _catch_up(self, lag: int = 0) -> None:
        while len(self._pending) > lag:
            step, metrics, scores, waited = self._pending.popleft()
            values = {name: value.item() for name, value in jax.device_get(metrics).items()}
            self.streak = values.pop("streak")
            self._waited += waited
            self._bar.set_postfix_str(f"step {step}, loss {values['loss']:.3f}", refresh=False)
            self._bar.update(self.config.batch_size)
            if scores or step % self.config.log_every == 0 or step == self.steps:
                self.write(step, values | self._timings(step) | scores)
            self._check(step, values)
            self._check_input(step, waited)

    def _timings(self, step: int) -> dict[str, float]:
        since, then = max((line for line in self._lines if line[0] <= step - WINDOW), default=self._lines[0])
        now = time.perf_counter()
        return {
            "pairs_per_second": (step - since) * self.config.batch_size / (now - then),
            "input_wait": min(1.0, self._waited / (now - self._lines[-1][1])),
        }

    def _check_input(self, step: int, waited: float) -> None:
        if step <= self.start + SETTLING:
            self._began = time.perf_counter()
            return
        self._waited_in_all += waited
        share = self._waited_in_all / (time.perf_counter() - self._began)
        if share > STARVED and self._waited_in_all > PATIENCE and "input" not in self._warned:
            self._warned.add("input")
            log.warning(
                f"The devices wait for input {min(share, 1):.0%} of the time. An embedding store, smaller picture "
                "files, a faster disk or more CPU cores would speed up this run."
            )

    def _check(self, step: int, values: dict[str, float]) -> None:
        if self.streak >= min(self.config.max_skipped_steps, self.steps):
            raise InputError(
                f"Stopped at step {step}: the loss or its gradient was not finite {self.streak} times in a row. "
                "No checkpoint holds such a step. In a new workdir, try lower rates or --config.precision=float32."
            )
        if self.streak:
            log.warning("Step %d was not finite, and is skipped (%d so far).", step, values["skipped_steps"])
        for side in {"image", "text"} - self._warned:
            if values[f"{side}_spread"] < COLLAPSED and values["chance_loss"] > 0:
                self._warned.add(side)
                log.warning(
                    "The %s embeddings have collapsed: at step %d the whole batch has nearly the same one. "
                    "Check the data, or lower the learning rates.",
                    side,
                    step,
                )

    def close(self) -> None:
        self._tracing.close()
        self._bar.close()
        if self._writer:
            self._writer.close()
