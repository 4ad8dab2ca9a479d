"""The readers that `data.format` chooses among: the built-in formats, and the user's own."""

from collections.abc import Callable
from typing import Any

from input_pipeline.registry import Registry
from input_pipeline.sources import detect
from input_pipeline.sources.options import Options

Reader = Callable[[str, Options], Any]

SOURCES: Registry[Reader] = Registry("source")
SOURCES.update(dict.fromkeys(detect.FORMATS, detect.find))


def register_source(name: str) -> Callable[[Reader], Reader]:
    """A decorator that makes a function the reader for `data.format=name`.

        @register_source("sqlite")
        def read(source, options):
            return sqlite3.connect(source).execute("SELECT jpeg, caption FROM photos ORDER BY id")

    The function gets the text of `data.train` or `data.eval`, which need not be a path, and the `Options`. It returns
    `Pairs`, or anything that `lit_jax.train` takes from memory, in the same order on every host and at every call.
    """
    return SOURCES.register(name)
