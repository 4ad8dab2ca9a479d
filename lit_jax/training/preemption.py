"""Saving on a signal or by the clock. Only one host may notice either, but all act at the same step."""

import collections
import contextlib
import logging
import signal
import threading
import time
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from lit_jax import sharding
from lit_jax.runtime import hosts
from lit_jax.training.logging.monitor import LAG

log = logging.getLogger(__name__)

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stopped(KeyboardInterrupt):
    """A signal has ended the run."""

    def __init__(self, number: int, saved: int | None = None) -> None:
        self.number, self.saved = number, saved


class Request(NamedTuple):
    signal: int | None
    save: bool


class Preemption:
    def __init__(self, mesh: Mesh, minutes: float | None) -> None:
        self.mesh, self.minutes = mesh, minutes
        self._received: int | None = None
        self._asked: collections.deque[Any] = collections.deque()
        self._due = self._next_due()
        # Only the main thread may handle signals.
        ours = SIGNALS if threading.current_thread() is threading.main_thread() else ()
        nohup = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
        self._handlers = {number: signal.signal(number, self._note) for number in ours if number not in nohup}

    def poll(self) -> Request:
        """Call it once a step. Several hosts hear of each other's requests a few steps late, so that none waits."""
        raised = [*(self._received == number for number in SIGNALS), time.monotonic() > self._due]
        if raised[-1]:
            self._due = self._next_due()
        self._asked.append(sharding.on_any_host(np.array(raised), self.mesh))
        if not isinstance(self._asked[0], np.ndarray) and len(self._asked) <= LAG:
            return Request(None, False)
        *signalled, due = np.asarray(self._asked.popleft())
        number = next((number for number, seen in zip(SIGNALS, signalled, strict=True) if seen), None)
        return Request(number, bool(due or number))

    def received(self) -> int:
        """The signal that any host has received, even too late for `poll`, or 0."""
        return int(hosts.from_all_hosts(np.int32(self._received or 0)).max())

    def saved(self) -> None:
        self._due = self._next_due()

    def close(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _next_due(self) -> float:
        return time.monotonic() + 60 * self.minutes if self.minutes and hosts.is_lead() else np.inf

    def _note(self, number: int, _: object) -> None:
        if self._received == number == signal.SIGINT:  # schedulers repeat SIGTERM without meaning anything by it
            raise Stopped(number)
        self._received = number
        with contextlib.suppress(OSError):  # after SIGHUP the terminal is gone
            log.warning("Stopping once a checkpoint is saved. Ctrl-C twice stops at once.")
