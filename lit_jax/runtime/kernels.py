"""Chooses attention's kernel: the fastest that proves correct on this device, at the shapes in use.

A choice is made when a program is traced, since only then are its shapes known. The trials are cached on disk.
"""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import textwrap
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import distributed  # JAX has no public name for the hosts' key-value store

from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax.runtime import hosts
from lit_jax.runtime.fused_attention import KERNELS, Attention

log = logging.getLogger(__name__)

RECORD = "kernels.json"  # in a workdir
TOLERANCES = {"bfloat16": 4e-2, "float32": 1e-5}  # of the largest error, relative to the largest value
_TRIAL_SIZE = 2**27  # elements in a trial's largest array: enough to fill a device, beside a run's weights


class Case(NamedTuple):
    """One use of attention, on one device."""

    rows: int
    length: int
    heads: int
    head_width: int
    dtype: str = "bfloat16"
    masked: bool = False
    gradient: bool = False
    position_major: bool = False  # the arrays lie in memory as [length, rows, ...], which a kernel may have to undo

    def __str__(self) -> str:
        shape = f"{self.rows} x {self.length} tokens, {self.heads} heads of {self.head_width}, {self.dtype}"
        flags = {"masked": self.masked, "with gradients": self.gradient, "position-major": self.position_major}
        return ", ".join([shape, *(name for name, is_set in flags.items() if is_set)])


class Trial(NamedTuple):
    """How one kernel did on one case."""

    seconds: float | None = None  # of one call. None if it raised.
    error: float | None = None  # against the plain kernel: the worst of the output and the gradients
    fault: str = ""  # why it must not be used

    def __str__(self) -> str:
        return self.fault or f"{1e3 * (self.seconds or 0):.3g} ms"


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The rule by which a model's kernels are chosen. The default always gives the plain one."""

    setting: str = "plain"
    device: Any = None  # on which the trials run
    workdir: Path | None = None  # of a run, which keeps its choices there

    @classmethod
    def on(cls, device: Any, dtype: np.dtype, setting: str = "auto", workdir: Path | None = None) -> "Kernels":
        """The rule for `device`. One that is absent, as in a plan, can try nothing and gets the plain kernel.

        Raises:
            InputError: if `setting` is not auto, plain or the name of a kernel.
        """
        if setting not in (known := ["auto", "plain", *KERNELS]):
            raise InputError(f"There is no kernel named {setting!r}. Set kernels to one of: {', '.join(known)}.")
        suited = candidates(device, dtype) if device in jax.devices() else []
        if setting not in ("auto", "plain", *suited):
            log.warning("kernels=%s cannot run on this %s in %s. Using plain.", setting, device.device_kind, dtype)
            return cls()
        return cls(setting, jax.local_devices()[0], workdir) if suited and setting != "plain" else cls()

    def choose(self, case: Case, plain: Attention) -> Attention:
        """The kernel for `case`: the forced one, or the one that the run had before, or the fastest."""
        if self.setting == "plain":
            return plain
        name = _choose(self, case, plain)
        return plain if name == "plain" else _function(name, case)


def candidates(device: Any, dtype: Any, masked: bool = False) -> list[str]:
    """The names of the fused kernels that are worth trying."""
    usable = {name: kernel for name, kernel in KERNELS.items() if kernel.takes_masks or not masked}
    return [name for name, kernel in usable.items() if kernel.suits(device, np.dtype(dtype))]


def compare(case: Case, plain: Attention, device: Any) -> dict[str, Trial]:
    """Checks each candidate against `plain` on random inputs, and times them all. It uses no cache.

    Returns:
        A trial for "plain" and one for each candidate. A candidate that raises has the message as its fault.
    """
    inputs = jax.device_put(_inputs(case), device)
    wanted, seconds = _run(plain, case, inputs)
    trials = {"plain": Trial(seconds, 0.0)}
    for name in candidates(device, case.dtype, case.masked):
        try:
            got, seconds = _run(_function(name, case), case, inputs)
            error = float(np.max([_error(*pair) for pair in zip(got, wanted, strict=True)]))
            trials[name] = Trial(seconds, error, "" if error <= TOLERANCES[case.dtype] else f"is off by {error:.2g}")
        except Exception as failure:  # a driver, a compiler and a library can each refuse in their own way
            trials[name] = Trial(fault=_describe(failure))
    return trials


@functools.cache
def _choose(kernels: Kernels, case: Case, plain: Attention) -> str:
    record = kernels.workdir / RECORD if kernels.workdir else None
    recorded = _read(record) if record else {}
    wanted = recorded.get(str(case)) if kernels.setting == "auto" else kernels.setting
    name, trials = "plain", {}
    if wanted != "plain" and candidates(kernels.device, case.dtype, case.masked):
        trials = _cached_trials(case, plain, kernels.device)
        times = {name: trial.seconds or 0.0 for name, trial in trials.items() if not trial.fault}
        if wanted is None:
            name = min(times, key=times.__getitem__, default="plain")
        elif wanted in times:
            name = wanted
    name = _as_the_first_host(f"{kernels.setting}/{kernels.workdir}/{case}", name)
    level = logging.INFO if wanted in (None, name) else logging.WARNING
    details = "; ".join(f"{each} {trial}" for each, trial in trials.items()) or "no trial"
    log.log(level, "Attention on %s: %s%s (%s).", case, name, f", not {wanted}" * (level > logging.INFO), details)
    if record and hosts.is_lead() and recorded.get(str(case)) != name:
        files.write_json(record, recorded | {str(case): name})
    return name


def _as_the_first_host(question: str, answer: str) -> str:
    """The answer of whichever host had one first. No host waits for another, as some embed or evaluate alone."""
    if (store := distributed.global_state.client) is None:
        return answer
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # the key is taken
        store.key_value_set(f"lit_jax/kernels/{question}", answer)
    return store.blocking_key_value_get(f"lit_jax/kernels/{question}", 60_000)


def _cached_trials(case: Case, plain: Attention, device: Any) -> dict[str, Trial]:
    per_row = case.length * case.heads * max(case.length, case.head_width)
    case = case._replace(rows=min(case.rows, max(1, _TRIAL_SIZE // per_row)))
    versions = (jax.__version__, device.client.platform_version, _cudnn_version())
    key = (device.device_kind, versions, case, candidates(device, case.dtype, case.masked))
    try:
        path = files.cache_folder("kernels") / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"
    except InputError:  # inference must work where nothing can be written
        path = None
    if path and (cached := _read(path)):
        return {name: Trial(*trial) for name, trial in cached.items()}
    try:
        with ThreadPoolExecutor(1) as thread:  # a new thread is outside the caller's trace, and its shard_map
            trials = thread.submit(compare, case, plain, device).result()
    except jax.errors.JaxRuntimeError as failure:  # no memory is left for a trial
        return {"plain": Trial(fault=_describe(failure))}
    if path and all(trial.seconds for trial in trials.values()):  # what raised may work next time
        with contextlib.suppress(OSError):
            files.write_json(path, trials)
    return trials


def _cudnn_version() -> int | None:
    with contextlib.suppress(AttributeError, RuntimeError):
        return jax._src.lib.cuda_versions.cudnn_get_version()  # type: ignore[union-attr]
    return None


def _read(path: Path) -> dict[str, Any]:
    """A missing or damaged file only means that the choice is made again."""
    try:
        return files.read_json(path)
    except InputError:
        return {}


def _function(name: str, case: Case) -> Attention:
    return KERNELS[name].differentiable if case.gradient else KERNELS[name].forward


def _inputs(case: Case) -> tuple[Any, ...]:
    """Query, key, value, the output's gradient and the mask. A few rows are drawn, and repeated."""
    rng = np.random.default_rng(0)
    query, key, value, gradient = rng.standard_normal((4, 7, *case[1:4]), np.float32)
    # With all logits well below 0, a kernel that attends to its own padding is far off.
    query[..., 0], key[..., 0] = 2 * case.head_width**0.25, -2 * case.head_width**0.25
    caption = np.sort(rng.integers(3, size=(7, case.length)))
    mask = caption[:, :, None] == caption[:, None, :]
    mask[::2] = np.tril(mask[::2])
    rows = np.arange(case.rows) % 7
    heads = (_in_memory(x.astype(case.dtype)[rows], case) for x in (query, key, value, gradient))
    return *heads, mask[rows] if case.masked else None


def _in_memory(x: Any, case: Case) -> Any:
    """Its own inverse."""
    return x.swapaxes(0, 1) if case.position_major else x


def _run(attention: Attention, case: Case, inputs: tuple[Any, ...]) -> tuple[list[jax.Array], float]:
    """The output, then any gradients; and the seconds that a call takes."""

    @jax.jit
    def program(query: Any, key: Any, value: Any, gradient: Any, mask: Any) -> list[jax.Array]:
        def forward(*heads: Any) -> jax.Array:
            query, key, value = (_in_memory(x, case) for x in heads)
            return _in_memory(attention(query, key, value, mask, case.head_width**-0.5), case)

        if not case.gradient:
            return [forward(query, key, value)]
        output, backward = jax.vjp(forward, query, key, value)
        return [output, *backward(gradient)]

    def three_calls() -> None:
        for _ in range(3):
            results = program(*inputs)
        jax.block_until_ready(results)

    return jax.block_until_ready(program(*inputs)), min(timeit.repeat(three_calls, repeat=3, number=1)) / 3


@jax.jit
def _error(got: jax.Array, wanted: jax.Array) -> jax.Array:
    worst = abs(got.astype("float32") - wanted).max() / abs(wanted).max().clip(1e-6)
    return jnp.where(jnp.isfinite(got).all(), worst, np.inf)


def _describe(failure: Exception) -> str:
    return f"raised {type(failure).__name__}: {textwrap.shorten(str(failure), 200)}"
