"""The one door to TensorFlow, which loads late and never sees an accelerator."""

import contextlib
import functools
import importlib.util
import os
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from input_pipeline.errors import InputError

_loading = threading.Lock()  # the loader's thread and the main one may both be first


def tensorflow() -> ModuleType | None:
    """TensorFlow, or None on a machine without it."""
    with _loading:
        return _load()


@functools.cache
def _load() -> ModuleType | None:
    if importlib.util.find_spec("tensorflow") is None:
        return None
    settings = {"TF_ENABLE_ONEDNN_OPTS": os.environ.get("TF_ENABLE_ONEDNN_OPTS", "0")}  # oneDNN prints a banner
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1") == "1":  # JAX sets 1, at which tf.data complains of any slow step
        settings["TF_CPP_MIN_LOG_LEVEL"] = "3"
    with _environment(settings):
        import tensorflow as tf

        try:
            with _silence():  # looking for a GPU prints a CUDA error on every machine that has none
                tf.config.set_visible_devices([], "GPU")
        except RuntimeError:
            raise InputError(
                "TensorFlow already holds a GPU, whose memory JAX needs. "
                'Call tf.config.set_visible_devices([], "GPU") before its first operation.'
            ) from None
    return tf


def cores() -> int:
    """Those that this process may use, which under Slurm are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def without_autotune(dataset: Any) -> Any:
    """With AUTOTUNE, the end of a pass would wait for the tuner, whose naps keep doubling."""
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    """Sets environment variables for a while. TensorFlow reads them once, and programs started later should not."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """Drops what native code writes to standard error."""
    with open(os.dup(2), "wb") as original, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)
