"""Each tower with its head as one pure function of weights and a batch of any size, for the formats that trace it."""

import importlib.resources
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from input_pipeline.errors import InputError
from input_pipeline.images import decoding
from input_pipeline.text import cleaning
from lit_jax.formats.bundle import Bundle, ImageTower, TextTower
from lit_jax.formats.export.settings import require_known
from lit_jax.formats.export.target import sides
from lit_jax.models import two_tower
from lit_jax.models.layers import Compute
from lit_jax.models.text import one_to_a_row
from lit_jax.models.two_tower import Weights

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")

INTERFACE = """| Tower | Takes | Gives |
| --- | --- | --- |
| image | `pixels`: uint8 [batch, size, size, 3], RGB | float32 [batch, width], of unit length |
| text | `ids`: int32 [batch, max_tokens]; `lengths`: int32 [batch] | the same |

`export.json` holds the settings, and `prepare.py` makes these inputs by them, with `preprocessing.py`
and `cleaning.py`."""


class Graph(NamedTuple):
    function: Callable[..., Float[Array, "batch width"]]  # of the weights, and then the inputs
    weights: Weights
    inputs: dict[str, jax.ShapeDtypeStruct]  # each one's first axis is the symbol `batch`

    @property
    def arguments(self) -> tuple[object, ...]:
        shapes = {name: jax.ShapeDtypeStruct(weight.shape, weight.dtype) for name, weight in self.weights.items()}
        return shapes, *self.inputs.values()


def check(model: Bundle) -> None:
    """Checks only the framing, which prepare.py follows. A graph holds any tower, and takes our own preprocessing."""
    require_known(model.tokenizer.framing, "framing")


def check_finite(model: Bundle) -> None:
    """Raises `InputError` unless the weights, the logit scale and the embeddings of random inputs are all finite."""
    largest = np.finfo(np.float32).max
    # A weight whose square overflows may lie in a token's row that no random input reads.
    weights_fit = all(np.abs(weight).max(initial=0) < np.sqrt(largest) for weight in model.weights.values())
    scale_fits = model.weights["log_scale"] < np.log(largest)
    if not (weights_fit and scale_fits and all(_gives_unit_vectors(model, graph) for graph in towers(model).values())):
        raise InputError("The model's weights or embeddings are not finite, or overflow. Export an earlier checkpoint.")


def _gives_unit_vectors(model: Bundle, graph: Graph) -> bool:
    """Runs a tower on random inputs. An overflow before the last normalisation gives zeros, and not infinities."""
    rng = np.random.default_rng(0)
    limits = {"ids": model.tokenizer.vocabulary.size, "lengths": model.tokenizer.framing.max_tokens + 1}
    inputs = []
    for name, like in graph.inputs.items():
        values = rng.integers(1, limits.get(name, 256), (2, *like.shape[1:]), np.int32)
        inputs.append(values.astype(like.dtype))
    embeddings = jax.jit(graph.function)(graph.weights, *inputs)
    return np.allclose(np.linalg.norm(embeddings, axis=1), 1, atol=0.01)


def towers(model: Bundle, any_length: bool = False) -> dict[str, Graph]:
    """Returns the graph of each side that is exported, `image` and `text`. `any_length` is that of `token_inputs`."""
    spec = model.spec
    external = spec.image.kind == "external"

    def image(weights: Weights, pixels: Array) -> Array:
        features = pixels if external else two_tower.image_features(spec.image, weights, pixels, Compute())
        return two_tower.project(spec, weights, "image", features)

    def text(weights: Weights, ids: Array, lengths: Array) -> Array:
        features = two_tower.text_features(spec.text, weights, one_to_a_row(ids, lengths), Compute())
        return two_tower.project(spec, weights, "text", features)

    def weights_of(side: str) -> Weights:
        return in_numpy({name: x for name, x in model.weights.items() if name.startswith(side)})

    both = {
        "image": Graph(image, weights_of("image"), pixel_inputs(model.image)),
        "text": Graph(text, weights_of("text"), token_inputs(model.text, any_length)),
    }
    return {side: both[side] for side in sides(model)}


def in_numpy(weights: Weights) -> Weights:
    return {name: np.asarray(x, np.float32) for name, x in sorted(weights.items())}


def pixel_inputs(tower: ImageTower) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the input of an image graph. Without a tower, that is features from elsewhere."""
    (batch,) = jax.export.symbolic_shape("batch")
    if tower.spec.kind == "external":
        return {"features": jax.ShapeDtypeStruct((batch, tower.spec.width), np.float32)}
    size = tower.preprocessing.size
    return {"pixels": jax.ShapeDtypeStruct((batch, size, size, 3), np.uint8)}


def token_inputs(tower: TextTower, any_length: bool) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the inputs of a text graph. With `any_length`, rows may be shorter than `max_tokens` where they can."""
    batch, length = jax.export.symbolic_shape("batch, length")
    if not (any_length and takes_any_length(tower)):
        length = tower.tokenizer.framing.max_tokens
    return {"ids": jax.ShapeDtypeStruct((batch, length), np.int32), "lengths": jax.ShapeDtypeStruct((batch,), np.int32)}


def takes_any_length(tower: TextTower) -> bool:
    """Whether the tower is sure to give the same without its padding. One that has no mask does not."""
    return tower.spec.kind == "transformer" and tower.tokenizer.framing.fill is None


def cosines(left: Float[np.ndarray, "*n width"], right: Float[np.ndarray, "*n width"]) -> Float[np.ndarray, "*n"]:
    with np.errstate(invalid="ignore"):  # an overflow before the last normalisation gives zeros
        return np.sum(left * right, axis=-1) / np.linalg.norm(left, axis=-1) / np.linalg.norm(right, axis=-1)


def write_companions(model: Bundle, folder: Path, example: str) -> None:
    """Writes the vocabulary, and the programs that use the towers without lit_jax."""
    vocabulary = model.tokenizer.vocabulary
    (folder / vocabulary.file_name).write_bytes(vocabulary.to_bytes())
    examples = importlib.resources.files("lit_jax.formats.export.examples")
    (folder / "prepare.py").write_bytes((examples / "prepare.py").read_bytes())
    (folder / "example.py").write_bytes((examples / example).read_bytes())
    (folder / "cleaning.py").write_bytes(inspect.getsource(cleaning).encode())
    # The one definition of preprocessing, freed of the two imports that an export lacks.
    code = inspect.getsource(decoding)
    code = code.replace("from input_pipeline.errors import InputError", "InputError = ValueError")
    code = re.sub(r"from jaxtyping import .*\n", "", code)
    code = re.sub(r'\w+\[np\.ndarray, ".*?"\]', "np.ndarray", code)
    (folder / "preprocessing.py").write_bytes(code.encode())
