"""Signals and the clock. Only one host may notice either, but all hosts act on it at the same step."""

import collections
import contextlib
import logging
import math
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
    """The signal `number` has ended the run. `saved` is the step of its checkpoint, or None if it could not wait."""

    def __init__(self, number: int, saved: int | None = None) -> None:
        self.number = number
        self.saved = saved


class Requests(NamedTuple):
    """What the world outside asks of the loop."""

    signal: int | None = None  # to save and exit
    save: bool = False  # the last checkpoint is `checkpoint_minutes` old


class Preemption:
    """Catches signals until it is closed, and watches the clock.

    Args:
        mesh: the run's devices, through which the hosts hear of each other's requests.
        checkpoint_minutes: the longest time between two checkpoints.
    """

    def __init__(self, mesh: Mesh, checkpoint_minutes: float | None) -> None:
        self._mesh = mesh
        self._checkpoint_minutes = checkpoint_minutes
        self._next_save = math.inf
        self.restart_clock()
        self._signal: int | None = None
        self._in_flight: collections.deque[Any] = collections.deque()  # flags that the hosts are exchanging
        self._earlier_handlers = {number: signal.signal(number, self._handle) for number in _signals_to_catch()}

    def poll(self) -> Requests:
        """Returns what is asked for at this step. Hosts hear of each other's requests late, so that none waits."""
        save = time.monotonic() > self._next_save
        if save:
            self.restart_clock()
        flags = [save] + [self._signal == number for number in SIGNALS]
        self._in_flight.append(sharding.on_any_host(np.array(flags), self._mesh))
        is_on_devices = not isinstance(self._in_flight[0], np.ndarray)
        if is_on_devices and len(self._in_flight) <= LAG:
            return Requests()

        save, *signalled = np.asarray(self._in_flight.popleft()).tolist()
        if any(signalled):
            return Requests(SIGNALS[signalled.index(True)], save)
        return Requests(None, save)

    def signal_on_any_host(self) -> int:
        """Waits for the other hosts, and returns the signal that any has received, even too late for `poll`, or 0."""
        return int(hosts.from_all_hosts(np.int32(self._signal or 0)).max())

    def restart_clock(self) -> None:
        """Counts the minutes to the next checkpoint from now. Only the lead host's clock counts."""
        if self._checkpoint_minutes and hosts.is_lead():
            self._next_save = time.monotonic() + 60 * self._checkpoint_minutes

    def close(self) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _handle(self, number: int, _: object) -> None:
        is_repeated = self._signal == number
        if is_repeated and number == signal.SIGINT:  # schedulers repeat SIGTERM without meaning anything by it
            raise Stopped(number)
        self._signal = number
        with contextlib.suppress(OSError):  # after SIGHUP the terminal is gone
            log.warning("Stopping once a checkpoint is saved. Ctrl-C twice stops at once.")


def _signals_to_catch() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():  # only the main thread may handle signals
        return []
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # as under nohup
        return [signal.SIGINT, signal.SIGTERM]
    return list(SIGNALS)
