"""Using a model: images and texts of any number -> embeddings. Needs no TensorFlow."""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, UInt8
from PIL import Image

from input_pipeline import loader
from input_pipeline.errors import InputError
from input_pipeline.images import SUFFIXES, ImageLike
from input_pipeline.io import files
from input_pipeline.text import packing
from input_pipeline.text.tokenizer import Tokens
from lit_jax import formats, sharding
from lit_jax.formats import model_folder
from lit_jax.formats.bundle import check_weights, digest
from lit_jax.index import Hit, Index
from lit_jax.models import two_tower
from lit_jax.models.layers import Compute

log = logging.getLogger(__name__)

TEMPLATES = ("a photo of a {}.", "a picture of a {}.", "the {}")

Embeddings = Float[np.ndarray, "n d"]

_image_features = jax.jit(two_tower.image_features, static_argnums=(0, 3))
_text_features = jax.jit(two_tower.text_features, static_argnums=(0, 3))
_project = jax.jit(two_tower.project, static_argnums=(0, 2))


def load(name: str | os.PathLike[str], *, precision: Literal["auto", "float32", "bfloat16"] = "float32") -> "Model":
    """Opens a trained model.

    Args:
        name: a model folder, a run's workdir, a hub id or a released LiT model.
        precision: of the towers' arithmetic. `auto` is bfloat16 on accelerators.

    Raises:
        InputError: if `name` is no model, or its files are damaged.
    """
    compute = Compute.choose(precision)
    model = Model(formats.load_model(os.fspath(name)), compute)
    model.results = _results_of(files.path(os.fspath(name)))
    return model


def _results_of(path: Path) -> dict[str, Any] | None:
    """The results.json of the finished run whose workdir or model folder `path` is."""
    path = path if files.is_remote(path) else path.resolve()
    workdir = path.parent if path.name == "model" and model_folder.is_one(path) else path
    if model_folder.is_one(workdir) or not (workdir / "results.json").is_file():
        return None
    try:
        results = files.read_json(workdir / "results.json")
    except InputError as error:
        log.warning("%s The model has no results.", error)
        return None
    return results if isinstance(results, dict) and "model_step" in results else None  # --mode=eval writes one too


class ImageEncoder:
    """An image tower on this host's devices."""

    def __init__(self, tower: formats.ImageTower, compute: Compute, mesh: Mesh | None = None) -> None:
        self.tower, self.compute, self.mesh = tower, compute, sharding.local_mesh(mesh)
        tokens = (tower.preprocessing.size // getattr(tower.spec, "patch", 16)) ** 2  # a ResNet costs about as much
        self.batch_size = self.mesh.size * _rows_at_once(32, tokens)

    @functools.cached_property
    def _weights(self) -> two_tower.Weights:
        return sharding.replicate(self.tower.weights, self.mesh)

    def __call__(
        self, batches: Iterable[loader.Loaded], pad_to: int = 0
    ) -> Iterator[tuple[Float[np.ndarray, "n width"], list[str]]]:
        """Each batch's features and faults. A batch is fetched while the next one runs."""
        running: list[tuple[Array, list[str]]] = []
        for pixels, faults in batches:
            size = pad_to or _bucket(len(pixels), self.mesh, self.batch_size)
            pixels = sharding.distribute(_pad(pixels, size), self.mesh)
            running.append((_image_features(self.tower.spec, self._weights, pixels, self.compute), faults))
            if len(running) > 1:
                features, faults = running.pop(0)
                yield np.asarray(features)[: len(faults)], faults
        yield from ((np.asarray(features)[: len(faults)], faults) for features, faults in running)


class Model:
    """A trained image-text model. Embeddings are float32 and of unit length, so their products are cosines.

    Attributes:
        results: what its run's results.json holds, or None if it did not come from a finished run.
    """

    def __init__(self, bundle: formats.Bundle, compute: Compute, mesh: Mesh | None = None) -> None:
        self.bundle, self.compute, self.mesh = bundle, compute, sharding.local_mesh(mesh)
        self.image_encoder = ImageEncoder(bundle.image, compute, mesh)
        rest = {name: weight for name, weight in bundle.weights.items() if not name.startswith("image.")}
        self._weights = sharding.replicate(rest, self.mesh)
        self._digests: dict[str, str] = {}
        self.results: dict[str, Any] | None = None

    @property
    def scale(self) -> float:
        """What turns cosines into logits."""
        return float(np.exp(self._weights["log_scale"]))

    def encode_images(self, images: ImageLike | Iterable[ImageLike]) -> Embeddings:
        """Paths, open files, Pillow images or uint8 arrays, of any size. One alone counts as a list of one.

        A model that was trained on embeddings computed elsewhere takes such embeddings instead, as floats [n, width].
        """
        if isinstance(spec := self.bundle.spec.image, two_tower.ExternalSpec):
            return self.project("image", _external_features(_listed(images), spec.width))
        features = [np.zeros((0, spec.width), np.float32)]
        features += [batch for batch, _ in self.image_encoder(self._load(images))]
        return self.project("image", np.concatenate(features))

    def encode_texts(self, texts: str | Iterable[str]) -> Embeddings:
        """Texts past the model's limit of tokens keep their start."""
        texts = _texts(texts)
        spec, tokenizer = self.bundle.spec.text, self.bundle.tokenizer
        pieces, weights = tokenizer.tokenize(texts), two_tower.part_of(self._weights, "text")
        features = np.zeros((len(texts), spec.width), np.float32)
        by_length = np.argsort(np.diff(pieces.offsets), kind="stable")
        most = self.mesh.size * _rows_at_once(64, tokenizer.framing.max_tokens)
        for first in range(0, len(texts), most):
            chosen = by_length[first : first + most]
            tokens = tokenizer.frame(pieces, np.resize(chosen, _bucket(len(chosen), self.mesh, most)))
            text = sharding.distribute(packing.one_to_a_row(tokens, self._row_width(tokens)), self.mesh)
            features[chosen] = np.asarray(_text_features(spec, weights, text, self.compute))[: len(chosen)]
        return self.project("text", features)

    def encode_classes(self, classes: Sequence[str], templates: Sequence[str] = TEMPLATES) -> Embeddings:
        """The mean direction of each class's prompts. In a template, `{}` stands for the class's name."""
        if isinstance(classes, str) or not len(classes):
            raise InputError('Classes must be a list of names, such as ["dog", "cat"].')
        templates = [templates] if isinstance(templates, str) else templates
        if not templates or not all("{}" in template for template in templates):
            raise InputError("Each template needs a {} for the class's name.")
        prompts = self.encode_texts(template.replace("{}", name) for name in classes for template in templates)
        means = prompts.reshape(len(classes), len(templates), -1).mean(axis=1)
        return means / np.linalg.norm(means, axis=1, keepdims=True).clip(1e-8)

    def classify(
        self, images: ImageLike | Iterable[ImageLike], classes: Sequence[str], templates: Sequence[str] = TEMPLATES
    ) -> Float[np.ndarray, "n classes"]:
        """Each image's probabilities over `classes`."""
        prompts = self.encode_classes(classes, templates)
        logits = self.scale * self.encode_images(images) @ prompts.T
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def search(
        self, queries: ImageLike | Iterable[ImageLike], index: str | os.PathLike[str] | Embeddings, k: int = 10
    ) -> list[list[Hit]]:
        """Each query's `k` nearest rows, best first, in a file that --mode=encode wrote or an array of embeddings.

        A string is always a text. An image is a `Path`, an open file, a Pillow image or an array.
        """
        opened, listed = Index(index), _listed(queries)
        if "weights" in opened.about and opened.about["weights"] != self.digest(opened.about["side"]):
            log.warning("%s was made by %s, with other weights than this model's.", opened.name, opened.about["model"])
        texts = [query for query in listed if isinstance(query, str)]
        if named := [text for text in texts if text.lower().endswith(SUFFIXES)]:
            log.warning("Searching for the words %r. To search by that picture, give it as a pathlib.Path.", named[0])
        is_text = np.array([isinstance(query, str) for query in listed], bool)
        embeddings = np.zeros((len(listed), self.bundle.spec.text_head.outputs), np.float32)
        embeddings[is_text] = self.encode_texts(texts)
        embeddings[~is_text] = self.encode_images([query for query in listed if not isinstance(query, str)])
        return opened.search(embeddings, k)

    def digest(self, side: str) -> str:
        """Of one side's tower and head. Models that share a locked tower without a head share their `image` digest."""
        if side not in self._digests:
            self._digests[side] = digest({name: x for name, x in self.bundle.weights.items() if name.startswith(side)})
        return self._digests[side]

    def project(self, side: Literal["image", "text"], features: Float[np.ndarray, "n width"]) -> Embeddings:
        """A tower's features, such as those in an embedding store, through its head."""
        weights, most = two_tower.part_of(self._weights, f"{side}_head"), 1024 * self.mesh.size
        embeddings = [np.zeros((0, self.bundle.spec.text_head.outputs), np.float32)]
        for first in range(0, len(features), most):
            chunk = features[first : first + most].astype(np.float32)
            padded = sharding.distribute(_pad(chunk, _bucket(len(chunk), self.mesh, most)), self.mesh)
            embeddings.append(np.asarray(_project(self.bundle.spec, weights, side, padded))[: len(chunk)])
        return np.concatenate(embeddings)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a model folder that `load` opens. A `folder` that is not new or empty is an `InputError`."""
        path = files.path(os.fspath(folder))
        if path.is_file() or (path.is_dir() and any(path.iterdir())):
            raise InputError(f"{path} already exists. Name a new or empty folder.")
        model_folder.write(self.bundle, path if files.is_remote(path) else path.resolve())

    # For a training loop of the user's own.

    @property
    def weights(self) -> two_tower.Weights:
        """A copy of every weight by name: `image.*`, `text.*`, `image_head.*`, `text_head.*` and `log_scale`."""
        return {name: jnp.array(weight) for name, weight in self.bundle.weights.items()}

    def with_weights(self, weights: two_tower.Weights) -> "Model":
        """A new model in which `weights`, all or some, replace these. A wrong name or shape is an `InputError`."""
        merged = self.bundle.weights | {name: np.array(weight, np.float32) for name, weight in weights.items()}
        check_weights("with_weights", merged, self.bundle.weights)
        return Model(dataclasses.replace(self.bundle, weights=merged), self.compute, self.mesh)

    def preprocess(self, images: ImageLike | Iterable[ImageLike]) -> UInt8[np.ndarray, "n size size 3"]:
        """Decodes and resizes images for `image_features`. Takes what `encode_images` does."""
        if isinstance(spec := self.bundle.spec.image, two_tower.ExternalSpec):
            return _external_features(_listed(images), spec.width)
        size = self.bundle.preprocessing.size
        return np.concatenate([np.zeros((0, size, size, 3), np.uint8), *(pixels for pixels, _ in self._load(images))])

    def tokenize(self, texts: str | Iterable[str]) -> Tokens:
        """Tokenizes texts for `text_features`: `ids` [n, max_tokens], whatever their lengths, and `lengths` [n]."""
        tokenizer = self.bundle.tokenizer
        ids, lengths = tokenizer(_texts(texts))
        return Tokens(np.pad(ids, [(0, 0), (0, tokenizer.framing.max_tokens - ids.shape[1])]), lengths)

    def image_features(self, weights: two_tower.Weights, pixels: UInt8[Array, "n size size 3"]) -> Float[Array, "n d"]:
        """`encode_images` as a pure function of the weights and `preprocess`'s pixels, for `jit` and `grad`."""
        spec, features = self.bundle.spec, jnp.asarray(pixels)
        if not isinstance(spec.image, two_tower.ExternalSpec):
            if features.shape[1:] != (size := self.bundle.preprocessing.size, size, 3):
                raise InputError(f"Pixels must be [n, {size}, {size}, 3], not {list(features.shape)}. Use preprocess.")
            features = two_tower.image_features(spec.image, weights, features, self.compute)
        return two_tower.project(spec, weights, "image", features)

    def text_features(self, weights: two_tower.Weights, tokens: Tokens) -> Float[Array, "n d"]:
        """`encode_texts` as a pure function of the weights and `tokenize`'s tokens, for `jit` and `grad`."""
        ids, lengths = map(jnp.asarray, tokens)
        rows, width = jnp.arange(len(ids)), ids.shape[1]
        caption = jnp.where(jnp.arange(width) < lengths[:, None], rows[:, None], -1)
        text = packing.PackedText(ids, caption, rows * width, lengths)  # type: ignore[arg-type]
        features = two_tower.text_features(self.bundle.spec.text, weights, text, self.compute)
        return two_tower.project(self.bundle.spec, weights, "text", features)

    def _load(self, images: ImageLike | Iterable[ImageLike]) -> Iterator[loader.Loaded]:
        listed, preprocessing = _listed(images), self.bundle.preprocessing
        for batch in loader.load_batches_in_threads(
            lambda index: preprocessing(listed[index]), len(listed), self.image_encoder.batch_size, preprocessing.size
        ):
            if any(batch.faults):
                raise InputError(f"{next(filter(None, batch.faults))}.")
            yield batch

    def _row_width(self, tokens: Tokens) -> int:
        longest = int(tokens.lengths.max())
        return min(max(16, 1 << (longest - 1).bit_length()), self.bundle.tokenizer.framing.max_tokens)


def _texts(texts: str | Iterable[str]) -> list[str]:
    texts = [texts] if isinstance(texts, str) else list(texts)
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"Texts must be strings, not {next(t for t in texts if not isinstance(t, str))!r}.")
    return texts


def _listed(images: ImageLike | Iterable[ImageLike]) -> list[ImageLike]:
    if isinstance(images, np.ndarray) and images.dtype.kind not in "OU":
        several = images.ndim == 4 or (images.ndim == 2 and images.dtype.kind == "f")  # of pixels, or of features
        return list(images) if several else [images]
    alone = isinstance(images, str | os.PathLike | Image.Image) or hasattr(images, "read")
    return [images] if alone else list(images)  # type: ignore[arg-type, list-item]


def _external_features(rows: Sequence[object], width: int) -> Float[np.ndarray, "n width"]:
    arrays = [np.asarray(row) for row in rows]
    if not all(row.dtype.kind == "f" and row.shape == (width,) and np.isfinite(row).all() for row in arrays):
        raise InputError(
            "This model was trained on image embeddings computed elsewhere, and has no image tower. "
            f"Embed the pictures in the same way, and give finite floats [n, {width}]."
        )
    return np.array(arrays, np.float32).reshape(-1, width)


def _rows_at_once(on_a_cpu: int, tokens: int) -> int:
    """On one device. Long rows come in fewer, so that attention's logits take at most 64 MiB a head."""
    most = on_a_cpu if jax.default_backend() == "cpu" else 8 * on_a_cpu
    while most > 1 and most * tokens**2 > 2**24:
        most //= 2
    return most


def _bucket(count: int, mesh: Mesh, most: int) -> int:
    """One of a few sizes, so that lists of changing length do not keep recompiling."""
    size = mesh.size
    while size < count:
        size *= 4
    return min(size, most)


def _pad(array: np.ndarray, size: int) -> np.ndarray:
    return array if len(array) == size else np.pad(array, [(0, size - len(array))] + [(0, 0)] * (array.ndim - 1))
