"""Reads each step's metrics: shows progress, logs them, and watches for signs that training has gone wrong."""

import collections
import contextlib
import logging
import time
from pathlib import Path

import jax

from lit_jax.runtime import hosts, progress
from lit_jax.training import divergence
from lit_jax.training.logging.metrics_writer import MetricsWriter
from lit_jax.training.step import Metrics

log = logging.getLogger(__name__)

LAG = 2  # steps between dispatching one and reading its metrics, so that the devices always have work queued
COLLAPSED = 1e-4  # a spread at which all cosines within a tower exceed about 0.9999
SETTLING = 5  # steps that compile and fill the input's buffers
STARVED, PATIENCE = 0.2, 5.0  # the share of the time, and the seconds, from which waiting for input is worth a warning
PROFILED = 5  # steps
WINDOW = 5  # the fewest steps that a rate is taken over: those that were queued can be read all at once


class Monitor:
    def __init__(
        self, workdir: Path, start: int, steps: int, batch_size: int, max_skipped: int, profile_step: int | None
    ) -> None:
        self.start, self.batch_size, self.profile_step = start, batch_size, profile_step
        self.max_skipped = min(max_skipped, steps)
        self.streak = 0  # skipped steps in a row
        self.working = start  # the last step whose weights have given a finite loss and gradient
        self._latest: dict[str, float] = {}
        self._writer = MetricsWriter(workdir, start) if hosts.is_lead() else None
        self._bar = progress.bar("Training", steps * batch_size, "pairs", start * batch_size)
        self._pending: collections.deque[tuple[int, Metrics, dict[str, float], float, bool]] = collections.deque()
        self._warned: set[str] = set()
        self._tracing = contextlib.ExitStack()
        self._lines = collections.deque([(start, time.perf_counter())], WINDOW)  # the last logged: step and time
        self._waited, self._began, self._waited_in_all = 0.0, 0.0, 0.0

    def write(self, step: int, values: dict[str, float]) -> None:
        self._lines.append((step, time.perf_counter()))  # first, so that writing counts as time
        self._latest, self._waited = values, 0.0
        if self._writer:
            self._writer.write(step, values)

    def write_start(self, scores: dict[str, float]) -> None:
        """Logs the scores of step 0, unless the run that this one resumes has."""
        if scores and self._writer and not self._writer.has_start:
            self._writer.write(0, scores)

    def add(self, step: int, metrics: Metrics, scores: dict[str, float], waited: float, logged: bool) -> None:
        """Queues a step's metrics. `waited` is the seconds that the devices stood idle for its batch."""
        self._pending.append((step, metrics, scores, waited, logged))
        self._catch_up(LAG)

    def latest(self) -> dict[str, float]:
        """Waits for the queued steps, and returns the values that were logged last."""
        self._catch_up()
        return self._latest

    def flush(self) -> None:
        self._catch_up()
        if self._writer:
            self._writer.flush()

    def profile(self, step: int) -> None:
        """Call it before each step. It starts and ends the trace that `profile_step` asks for."""
        first = self.profile_step
        if self._writer and first and step in (first, first + PROFILED):
            self._catch_up()
            self._tracing.close()
            if step == first:
                self._tracing.enter_context(jax.profiler.trace(self._writer.folder / "profile"))

    def _catch_up(self, lag: int = 0) -> None:
        while len(self._pending) > lag:
            step, metrics, scores, waited, logged = self._pending.popleft()
            values = {name: value.item() for name, value in jax.device_get(metrics).items()}
            self.streak = values.pop("streak")
            self._waited += waited
            self._bar.set_postfix_str(f"step {step}, loss {values['loss']:.3f}", refresh=False)
            self._bar.update(self.batch_size)
            if logged:
                self.write(step, values | self._timings(step) | scores)
            elif step == self.start + 1:  # later rates count from here, and so leave out compiling
                self._lines.append((step, time.perf_counter()))
                self._waited = 0.0
            self._check(step, values)
            self._check_input(step, waited)

    def _timings(self, step: int) -> dict[str, float]:
        since, then = max((line for line in self._lines if line[0] <= step - WINDOW), default=self._lines[0])
        now = time.perf_counter()
        return {
            "pairs_per_second": (step - since) * self.batch_size / (now - then),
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
                f"The devices wait for input {min(share, 1):.0%} of the time. An embedding store, smaller image "
                "files, a faster disk or more CPU cores would speed up this run."
            )

    def _check(self, step: int, values: dict[str, float]) -> None:
        if self.streak >= self.max_skipped:
            raise divergence.Diverged(step, f"the loss or its gradient was not finite {self.streak} times in a row")
        divergence.check_scale(step, values["scale"])
        if self.streak:
            log.warning("Step %d was not finite, and is skipped (%d so far).", step, values["skipped_steps"])
        else:
            self.working = step - 1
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
