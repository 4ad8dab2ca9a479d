"""The processes of one run: connecting them, and exchanging host arrays. All must make the same calls."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax._src import distributed  # JAX has no public name for the hosts' key-value store
from jax.experimental import multihost_utils
from jaxtyping import Float64, Int

from input_pipeline.errors import InputError
from input_pipeline.lanes import Channel, Host

_BYTES_AT_ONCE = 1 << 28  # a gather passes through the devices
_channels = itertools.count()


def connect(coordinator: str | None, hosts: int | None = None, host: int | None = None) -> None:
    """Joins the other processes of a run. With no address, JAX asks the TPU pod or Slurm for all three."""
    given: dict[str, Any] = {"cluster_detection_method": "deactivate", "coordinator_bind_address": coordinator}
    try:
        jax.distributed.initialize(coordinator, hosts, host, **(given if coordinator else {}))
    except ValueError as error:
        raise InputError(f"No hosts were found: {error} Give --coordinator, --hosts and --host.") from None
    if jax.process_count() > 1 and jax.default_backend() == "gpu":
        # Hosts share the autotuning of a program. One that found it in its cache would leave the others waiting.
        jax.config.update("jax_enable_compilation_cache", False)
    wait_for_all_hosts("connected")  # the first collective has a time limit, so make it before the hosts drift apart


def is_lead() -> bool:
    """Whether this is the host that writes logs and the model."""
    return jax.process_index() == 0


def wait_for_all_hosts(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def my_share(items: np.ndarray) -> np.ndarray:
    return np.array_split(items, jax.process_count())[jax.process_index()]


def from_all_hosts(value: np.ndarray | np.generic) -> np.ndarray:
    """Each host's value, stacked."""
    return np.asarray(value)[None] if jax.process_count() == 1 else multihost_utils.process_allgather(np.asarray(value))


def sum_over_hosts(array: Float64[np.ndarray, "*shape"]) -> Float64[np.ndarray, "*shape"]:
    """In parts, to save memory, and as integers, since JAX would round to float32."""
    parts = np.array_split(array.ravel(), max(1, array.nbytes * jax.process_count() // _BYTES_AT_ONCE))
    sums = [from_all_hosts(part.view(np.uint32)).view(np.float64).sum(axis=0) for part in parts]
    return np.concatenate(sums).reshape(array.shape)


def this() -> Host:
    return Host() if jax.process_count() == 1 else Host(jax.process_index(), jax.process_count(), _channel)


def _channel() -> Channel:
    """Through the coordinator's key-value store. Unlike a collective, any thread may use it at any time."""
    store, name, numbers = distributed.global_state.client, f"lit_jax/{next(_channels)}", itertools.count()
    assert store is not None
    me, count = jax.process_index(), jax.process_count()

    def send(value: Any) -> Callable[[], list[Any]]:
        number = next(numbers)
        store.key_value_set(f"{name}/{number}/{me:06}", json.dumps(value))

        def receive() -> list[Any]:
            while len(found := store.key_value_dir_get(f"{name}/{number}/")) < count:
                missing = min(set(range(count)) - {int(key[-6:]) for key, _ in found})
                with contextlib.suppress(jax.errors.JaxRuntimeError):  # in short waits, so that signals are heard
                    store.blocking_key_value_get(f"{name}/{number}/{missing:06}", 1000)
            if number >= 4:  # no host is so far behind
                store.key_value_delete(f"{name}/{number - 4}/{me:06}")
            return [json.loads(text) for _, text in sorted(found)]

        return receive

    return send


def union_over_hosts(numbers: Iterable[int]) -> set[int]:
    return set().union(*this().gather(list(map(int, numbers))))


def shared(count: int, work: Callable[[Int[np.ndarray, " mine"]], list[np.ndarray]]) -> list[np.ndarray]:
    """Arrays of `count` rows, of which `work` makes this host's. It may be asked for none."""
    arrays = work(my_share(np.arange(count)))
    return arrays if jax.process_count() == 1 or not count else [_gather(array, count) for array in arrays]


def _gather(mine: np.ndarray, count: int) -> np.ndarray:
    whole = np.empty((count, *mine.shape[1:]), mine.dtype)
    shares = np.array_split(whole, jax.process_count())
    step = min(len(shares[0]), max(1, _BYTES_AT_ONCE // (len(shares) * whole[:1].nbytes)))
    for first in range(0, len(shares[0]), step):
        gathered = from_all_hosts(pad(mine[first : first + step], step))
        for share, rows in zip(shares, gathered, strict=True):
            part = share[first : first + step]
            part[:] = rows[: len(part)]
    return whole


def pad(array: np.ndarray, rows: int, value: int = 0) -> np.ndarray:
    if len(array) == rows:
        return array
    return np.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1), constant_values=value)
