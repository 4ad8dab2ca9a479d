"""precision=int8: a locked tower on a CPU, in ONNX Runtime, once it has proved itself on the inputs at hand.

XLA's int8 products are hardly faster than its float32 ones. `formats/export/onnx_int8.py` has the arithmetic.
"""

import functools
import logging
import math
import textwrap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jaxtyping import Array, Float, UInt8

from input_pipeline.io.tf import cores
from lit_jax import formats
from lit_jax.formats.export import graphs
from lit_jax.models import two_tower
from lit_jax.models.layers import Compute
from lit_jax.models.text import one_to_a_row

log = logging.getLogger(__name__)

LEAST_COSINE = 0.995  # with float32, on average
SAMPLE = 16  # inputs
_TOKENS_AT_ONCE = 384  # on each core: enough for fast products, and few enough to stay in its cache

Features = Float[np.ndarray, "n width"]
Tower = Callable[[np.ndarray], Features]  # of pixels, or of strings


class Proved:
    """A tower in int8 that is checked against float32 on its first inputs, and gives way to it if it fails."""

    def __init__(self, fast: Tower, exact: Tower, unit: str, vector_width: int) -> None:
        """`unit` is what the inputs are called. Features that hold several tokens are compared token by token."""
        self._fast = fast
        self._exact = exact
        self._unit = unit
        self._vector_width = vector_width
        self._cosines: list[float] = []
        self._has_failed = False

    def __call__(self, inputs: np.ndarray) -> Features:
        count = min(SAMPLE - len(self._cosines), len(inputs))
        if count > 0 and not self._has_failed:
            fault = self._fault(inputs[np.linspace(0, len(inputs) - 1, count, dtype=int)])
            if fault:
                log.warning("The %s are embedded in float32, since int8 %s.", self._unit, fault)
                self._has_failed = True
            elif len(self._cosines) >= SAMPLE:
                message = "The %s are embedded in int8. On %d of them, its mean cosine with float32 is %.4f."
                log.info(message, self._unit, SAMPLE, np.mean(self._cosines))
        if self._has_failed or not len(inputs):
            return self._exact(inputs)
        return self._fast(inputs)

    def _fault(self, sample: np.ndarray) -> str | None:
        """Says why int8 must not be used, if there is a reason."""
        exact = self._exact(sample)
        try:
            together, alone = self._fast(sample), self._fast(sample[:1])
        except Exception as failure:  # the tracer, the translator and the runtime can each refuse a user's tower
            return f"cannot run this tower ({textwrap.shorten(str(failure), 200)})"
        shape = (len(sample), -1, self._vector_width)
        cosines = graphs.cosines(together.reshape(shape), exact.reshape(shape))
        is_token = exact.reshape(shape).any(axis=-1)  # a short text's tokens are followed by zeros
        self._cosines += np.mean(cosines, axis=1, where=is_token).tolist()
        mean = np.mean(self._cosines)
        if not mean >= LEAST_COSINE:  # NaN fails too
            return f"has a mean cosine of only {mean:.4f} with float32, and needs {LEAST_COSINE}"
        if not np.allclose(alone, together[:1], rtol=0, atol=1e-4 * np.abs(alone).max()):
            return "gives results that depend on the batch"
        return None


class _Runtime:
    """One graph, run on all cores. Each takes whole inputs, which is faster than sharing each small operation."""

    def __init__(self, graph: graphs.Graph) -> None:
        self._graph = graph

    @functools.cached_property
    def _session(self) -> Callable[[dict[str, np.ndarray]], Features]:
        from lit_jax.formats.export import jaxpr_to_onnx, onnx_int8

        return onnx_int8.quantise_products(jaxpr_to_onnx.translate(self._graph)).session(threads=1)

    def run(self, batches: list[dict[str, np.ndarray]]) -> Features:
        with ThreadPoolExecutor(cores()) as pool:
            return np.concatenate(list(pool.map(self._session, batches)))


def _in_batches(numbers: np.ndarray, tokens: int) -> list[np.ndarray]:
    """Splits the numbers of inputs that have so many tokens each."""
    size = min(math.ceil(_TOKENS_AT_ONCE / tokens), math.ceil(len(numbers) / cores()))
    return [numbers[first : first + size] for first in range(0, len(numbers), size)]


def of_images(tower: formats.ImageTower, forward: Callable[[two_tower.Weights, Array], Array], tokens: int) -> Tower:
    """Returns `forward` in int8. It is a function of the tower's weights and of pixels, which make so many tokens."""
    runtime = _Runtime(graphs.Graph(forward, graphs.in_numpy(tower.weights), graphs.pixel_inputs(tower)))

    def run(pixels: UInt8[np.ndarray, "n size size 3"]) -> Features:
        return runtime.run([{"pixels": pixels[batch]} for batch in _in_batches(np.arange(len(pixels)), tokens)])

    return run


def of_texts(tower: formats.TextTower) -> Tower:
    """Returns a text tower in int8. Only texts of one length share a batch, so no padding can change their rounding."""

    def forward(weights: two_tower.Weights, ids: Array, lengths: Array) -> Array:
        return two_tower.text_features(tower.spec, weights, one_to_a_row(ids, lengths), Compute())

    inputs = graphs.token_inputs(tower, any_length=True)
    runtime = _Runtime(graphs.Graph(forward, graphs.in_numpy(tower.weights), inputs))

    def run(texts: np.ndarray) -> Features:
        ids, lengths = tower.tokenizer.padded(texts.tolist())
        rows, copies = np.unique(np.column_stack([lengths, ids]).astype(np.int32), axis=0, return_inverse=True)
        lengths, ids = rows[:, 0], rows[:, 1:]  # of the distinct texts, from the shortest up
        batches = []
        for length in np.unique(lengths).tolist():
            width = length if graphs.takes_any_length(tower) else ids.shape[1]
            for batch in _in_batches(np.flatnonzero(lengths == length), width):
                batches.append({"ids": ids[batch, :width], "lengths": lengths[batch]})
        return runtime.run(batches)[copies.ravel()]

    return run
