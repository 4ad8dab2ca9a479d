"""Checkpoints of the training state. Locked weights are not in them, and neither is any iterator.

STEP/default/          the state, as Orbax writes it
STEP/checkpoint.json   the seal: each array's checksum, and the checkpoint's merit

The seal comes last, once a later step has shown that the weights work, and a folder without one is no checkpoint.
Version 0.1 wrote no seals. Its checkpoints are known by the commit file of Orbax's `CheckpointManager`.
"""

import collections
import contextlib
import itertools
import json
import logging
import math
import re
import time
import zlib
from collections.abc import Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from input_pipeline.errors import InputError, StorageError
from input_pipeline.io import files
from lit_jax.models.two_tower import Weights
from lit_jax.runtime import hosts
from lit_jax.training import divergence
from lit_jax.training.checkpoints import checksums
from lit_jax.training.checkpoints.orbax_settings import OrbaxSettings
from lit_jax.training.step import State

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
SEAL, OLD_SEAL, ITEM = "checkpoint.json", "commit_success.txt", "default"
BUCKET_READS = 3  # TensorStore repeats a request that fails, but takes a short answer for damage


class Damaged(InputError):
    """A checkpoint cannot be read, or does not hold what was saved."""


class Seal(NamedTuple):
    merit: float | None  # None: the step was not evaluated
    checksums: dict[str, int] | None  # None: written by version 0.1


def saved_steps(folder: Path) -> list[int]:
    """The steps of the checkpoints in `folder`, in order."""
    found = (path for path in folder.iterdir() if path.name.isdecimal()) if folder.exists() else ()
    return sorted(int(path.name) for path in found if (path / SEAL).exists() or (path / OLD_SEAL).exists())


class Checkpoints:
    """Keeps the latest `keep` checkpoints, and the one of the highest merit. All hosts must make the same calls."""

    def __init__(self, folder: Path, keep: int = 1) -> None:
        self.folder, self.keep = folder if files.is_remote(folder) else folder.absolute(), keep
        self._seals = {step: _read_seal(self._path(step)) for step in saved_steps(folder)}
        self._untested: dict[int, Seal] = {}  # saved, but not yet seen to work
        self._has_saved = False
        self._jobs: collections.deque[futures.Future[None]] = collections.deque()
        with contextlib.ExitStack() as stack:
            self._orbax = stack.enter_context(OrbaxSettings(files.is_remote(folder)))
            self._writer = ocp.AsyncCheckpointer(  # so set, it reports each failed write at once, and only once
                ocp.StandardCheckpointHandler(),
                async_options=ocp.AsyncOptions(create_directories_asynchronously=False),
                checkpoint_metadata_store=ocp.metadata.metadata_store(enable_write=True, blocking_write=True),
            )
            stack.callback(self._writer.close)
            self._background = stack.enter_context(futures.ThreadPoolExecutor(1))
            self._resources = stack.pop_all()

    @property
    def steps(self) -> list[int]:
        return sorted(self._seals)

    def best(self, start_merit: float | None = None) -> tuple[int, float]:
        """The step of the highest merit, and that merit. The earlier step wins a tie, and step 0 is the run's start."""
        merits = {step: seal.merit for step, seal in (self._seals | self._untested).items() if seal}
        rated = {step: merit for step, merit in ({0: start_merit} | merits).items() if merit is not None}
        return max(sorted(rated.items()), key=lambda entry: entry[1], default=(0, -math.inf))

    def resume(self, like: State) -> tuple[State, int] | None:
        """The latest sound checkpoint and its step, in the shardings of `like`. None if there are no checkpoints.

        Damaged ones are set aside with a warning, and what a killed run left unsealed is removed.

        Raises:
            InputError: if all are damaged. Nothing is touched then, since the fault may be the network's.
        """
        found, damaged = None, {}
        for step in reversed(self.steps):
            try:
                self._seal_of(step)
                found = found or (State(**self._read(step, like._asdict())), step)
            except Damaged as error:
                damaged[step] = error
        if damaged and not found:
            raise InputError(f"{damaged[max(damaged)]} No other can be read. To start again, move {self.folder} away.")
        for step, fault in damaged.items():
            self.set_aside(step, fault)
        self._remove_unsealed()
        return found

    def weights(self, step: int, like: Weights) -> Weights:
        """A checkpoint's weights without the optimizer's state, in the shardings of `like`. May raise `Damaged`."""
        return self._read(step, {"weights": like})["weights"]

    def set_aside(self, step: int, fault: Damaged) -> None:
        """Renames a damaged checkpoint, so that it is neither read again nor ever deleted."""
        del self._seals[step]
        if hosts.is_lead():
            names = (self.folder / f"{step}.damaged{number or ''}" for number in itertools.count())
            source, target = self._path(step), next(name for name in names if not name.exists())
            if files.is_remote(source):
                files.copy_folder(source, target)
                _remove(source)
            else:
                source.rename(target)
            log.warning("%s Going on without it. Its files are now in %s.", fault, target)
        hosts.wait_for_all_hosts("set aside")

    def save(self, step: int, state: State, merit: float | None = None) -> None:
        """Returns once the state is copied. Writing goes on in the background, and `confirm` makes it count.

        Raises:
            Diverged: if the state is plainly broken.
        """
        sums, largest = checksums.measure(state._asdict())
        if fault := divergence.fault(largest):
            raise divergence.Diverged(step, fault)
        self.wait()
        self._untested[step], self._has_saved = Seal(merit, sums), True
        with self._writing():
            self._writer.save(str(self._path(step) / ITEM), args=ocp.args.StandardSave(state._asdict()))
        self._jobs.append(self._background.submit(self._writer.wait_until_finished))

    def confirm(self, working: int) -> None:
        """Seals the checkpoints up to step `working`, whose weights were seen to work. Also reports a failed write."""
        for step in [step for step in self._untested if step <= working]:
            self._seals[step] = seal = self._untested.pop(step)
            best = max(self.steps, key=self._merit)
            kept = [*self.steps[-self.keep :], *([best] if self._merit(best) > -math.inf else [])]
            old = [other for other in self.steps if other not in kept]
            self._seals = {other: self._seals[other] for other in kept}
            if hosts.is_lead():
                before = self._jobs[-1] if self._jobs else None
                self._jobs.append(self._background.submit(self._commit, step, seal, old, before))
        while self._jobs and self._jobs[0].done():
            self._finish_job()

    def wait(self) -> None:
        """Waits for all writing, and raises an `InputError` if any has failed."""
        while self._jobs:
            self._finish_job()

    def close(self) -> None:
        """Finishes writing, and removes what was saved but could not be sealed."""
        with self._resources:
            futures.wait(self._jobs)
            if self._has_saved:
                if self._orbax.failed or any(job.exception() for job in self._jobs):
                    time.sleep(1)  # Orbax abandons its other writes, which go on adding files and cannot be awaited
                with contextlib.suppress(OSError):  # what stays is removed at the next start
                    self._remove_unsealed()
            self.wait()

    def _path(self, step: int) -> Path:
        return self.folder / str(step)

    def _merit(self, step: int) -> float:
        seal = self._seals[step]
        return seal.merit if seal and seal.merit is not None else -math.inf

    def _seal_of(self, step: int) -> Seal:
        if seal := self._seals[step]:
            return seal
        raise self._damaged(step, f"its {SEAL} has changed since it was written")

    def _damaged(self, step: int, reason: str) -> Damaged:
        return Damaged(f"The checkpoint {self._path(step)} is damaged: {reason}.")

    def _read(self, step: int, like: dict[str, Any]) -> dict[str, Any]:
        saved = self._seal_of(step).checksums
        for _ in range(BUCKET_READS if files.is_remote(self.folder) else 1):
            tree, reason = self._restore(step, like)
            if reason is None:
                break
        if hosts.from_all_hosts(np.bool_(reason is not None)).any():
            raise self._damaged(step, reason or "another host cannot read it")
        sums, largest = checksums.measure(tree)
        changed = [path for path in sums if saved is not None and saved.get(path) != sums[path]]
        reason = f"{changed[0]} does not match its checksum" if changed else divergence.fault(largest)
        if hosts.from_all_hosts(np.bool_(reason is not None)).any():  # each host has read its own replica
            raise self._damaged(step, reason or "another host read other values")
        return tree

    def _restore(self, step: int, like: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
        """This host's part of the arrays, or else why it cannot be read."""
        how = ocp.args.PyTreeRestore(like, ocp.checkpoint_utils.construct_restore_args(like), partial_restore=True)
        try:  # with a bare handler: a checkpointer would wait for a host whose shard is the damaged one
            with contextlib.closing(ocp.PyTreeCheckpointHandler()) as reader:
                tree = reader.restore(epath.Path(str(self._path(step) / ITEM)), args=how)
        except (jax.errors.JaxRuntimeError, MemoryError, StorageError):
            raise
        except Exception as error:  # TensorStore raises a bare Exception
            self._orbax.failed = True
            return {}, _reason(error)
        return tree, None if _layout(tree) == _layout(like) else "its arrays are not this model's"

    def _commit(self, step: int, seal: Seal, old: list[int], before: futures.Future[None] | None) -> None:
        if before:
            before.result()  # after a failed write, nothing is sealed and nothing removed
        content = {"format_version": FORMAT_VERSION, **seal._asdict()}
        files.write_json(self._path(step) / SEAL, content | {"crc32": _crc32(content)})
        for other in old:
            _remove(self._path(other))

    def _remove_unsealed(self) -> None:
        if hosts.is_lead() and self.folder.exists():
            sealed = set(map(str, saved_steps(self.folder)))
            for path in self.folder.iterdir():
                if re.fullmatch(r"\d+(\.orbax-checkpoint-tmp.*)?", path.name) and path.name not in sealed:
                    files.remove_folder(path)

    def _finish_job(self) -> None:
        with self._writing():
            self._jobs.popleft().result()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with files.writing("a checkpoint to", self.folder):
                yield
        except Exception as error:
            self._orbax.failed = True
            if isinstance(error, InputError | jax.errors.JaxRuntimeError):
                raise
            # How Orbax reports any failed barrier, and TensorStore a short answer. A launcher's restart mends both.
            if jax.process_count() > 1 and (isinstance(error, TimeoutError) or "OUT_OF_RANGE" in str(error)):
                raise RuntimeError("A checkpoint was cut off by another host or by the network.") from error
            advice = "Mend that. The same command then resumes."
            raise InputError(f"Cannot write a checkpoint to {self.folder}: {_reason(error)}. {advice}") from None


def _read_seal(folder: Path) -> Seal | None:
    """None if it is damaged."""
    if not (folder / SEAL).exists():
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
            return Seal(json.loads((folder / "metrics/metrics").read_bytes())["merit"], None)
        return Seal(None, None)
    text = files.read_bytes(folder / SEAL)
    try:
        content = json.loads(text)
        if content.pop("crc32") != _crc32(content):
            return None
    except (ValueError, KeyError, AttributeError, TypeError):
        return None
    if content["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} is in format {content['format_version']}, and needs a newer lit_jax.")
    return Seal(content["merit"], content["checksums"])


def _crc32(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())


def _layout(tree: Any) -> Any:
    return jax.tree.map(lambda array: (array.shape, array.dtype), tree)


def _remove(checkpoint: Path) -> None:
    for name in (SEAL, OLD_SEAL):  # first, so that a kill leaves no checkpoint that looks whole
        (checkpoint / name).unlink(missing_ok=True)
    files.remove_folder(checkpoint)


def _reason(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0][:200].rstrip(".")
