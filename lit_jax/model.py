"""Using a model: images and texts of any number -> embeddings. Needs no TensorFlow."""

import copy
import dataclasses
import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, UInt8

from input_pipeline.errors import InputError
from input_pipeline.images.decoding import SUFFIXES, ImageLike
from input_pipeline.io import files
from input_pipeline.text.tokenizer import Tokens
from lit_jax import formats, sharding
from lit_jax.formats import model_folder
from lit_jax.formats.bundle import check_weights, side_digest
from lit_jax.formats.calibration import Calibration
from lit_jax.inference import arguments, description, encoders, image_input
from lit_jax.inference.encoders import Embeddings, ImageEncoder, NotFinite, TextEncoder
from lit_jax.models import two_tower
from lit_jax.models.layers import Compute
from lit_jax.models.text import one_to_a_row
from lit_jax.search import cut_offs, query
from lit_jax.search.cut_offs import MinScore
from lit_jax.search.index import Hit, Index
from lit_jax.search.queries import check_hub_correction, check_k, check_same_weights
from lit_jax.search.query import Query
from lit_jax.workdir import Workdir

__all__ = ["TEMPLATES", "Embeddings", "ImageEncoder", "Model", "NotFinite", "load"]

log = logging.getLogger(__name__)

TEMPLATES = ("a photo of a {}.", "a picture of a {}.", "the {}")
_TEXTS_AT_ONCE = 4096

Images = ImageLike | Iterable[ImageLike]


def load(
    name: str | os.PathLike[str],
    *,
    precision: Literal["auto", "float32", "bfloat16", "int8"] = "float32",
    kernels: str = "auto",
) -> "Model":
    """Opens a trained model.

    Args:
        name: a model folder, a run's workdir, a hub id or a released LiT model.
        precision: of the towers' arithmetic. `auto` is bfloat16 on accelerators. `int8` is for many inputs on a CPU.
        kernels: for attention: auto, plain, or a kernel's name.

    Raises:
        InputError: if `name` is no model, its files are damaged, or it needs a class that has not been registered.
    """
    compute = Compute.choose(precision, kernels=kernels)
    model = Model(formats.load_model(os.fspath(name)), compute)
    model.name = os.fspath(name)
    workdir = Workdir.of_model(model.name)
    if workdir is not None:
        model.results = _results_of(workdir)
        if model.results is not None:
            # Now, since a temporary workdir is about to go. That of --mode=teach has its metrics in the student's.
            model.history = workdir.read_metrics() or workdir.training_run().read_metrics()
    return model


def _results_of(workdir: Workdir) -> dict[str, Any] | None:
    """Reads the results.json of the run in `workdir`, if it has finished."""
    if not workdir.results.is_file():
        return None
    try:
        results = workdir.read_results()
    except InputError as error:
        log.warning("%s The model has no results.", error)
        return None
    if "model_step" not in results:  # --mode=eval writes one too
        return None
    return results


def _resolved(path: Path) -> Path:
    """Follows the links in a local path."""
    if files.is_remote(path):
        return path
    return path.resolve()


class Model:
    """A trained image-text model. Embeddings are float32 and of unit length, so their products are cosines.

    Every method takes one image or text, or any number. Bad input is an `InputError`, and so is a result that is not
    finite.

    Attributes:
        name: what `load` opened, or None if the model is only in memory.
        results: what its run's results.json holds, or None if it did not come from a finished run.
        history: that run's metrics, a dict for each logged step, which `pandas.DataFrame` takes.
    """

    def __init__(self, bundle: formats.Bundle, compute: Compute, mesh: Mesh | None = None) -> None:
        self.bundle = bundle
        self.compute = compute
        self.mesh = sharding.local_mesh(mesh)
        self.image_encoder = ImageEncoder(bundle.image, compute, mesh)
        self.image_input = image_input.for_encoder(self.image_encoder)
        self.text_encoder = TextEncoder(bundle.text, compute, mesh)
        # A tower's weights go to the devices only when it first runs.
        rest = {name: weight for name, weight in bundle.weights.items() if not name.startswith(("image.", "text."))}
        self._weights = sharding.replicate(rest, self.mesh)
        self._digests: dict[str, str] = {}
        self.name: str | None = None
        self.results: dict[str, Any] | None = None
        self.history: list[dict[str, Any]] = []

    def __repr__(self) -> str:
        return description.describe(self.name, self.bundle, self.results)

    @property
    def calibration(self) -> Calibration | None:
        """The cut-offs of `min_score="auto"`, as `min_best_cosine` and `min_cosine`, or None if the model has none."""
        return self.bundle.calibration

    def with_calibration(self, calibration: Calibration | None) -> "Model":
        model = copy.copy(self)
        model.bundle = self.bundle.with_calibration(calibration)
        return model

    @property
    def scale(self) -> float:
        """The inverse temperature, which turns cosines into logits."""
        log_scale = np.float32(self._weights["log_scale"])
        if not abs(log_scale) < 87:  # where float32 ends. NaN fails too.
            raise NotFinite("The model's temperature is not finite")
        return float(np.exp(log_scale))

    def encode_images(self, images: Images) -> Embeddings:
        """Embeds images of any size.

        Args:
            images: paths, open files, a file's bytes, Pillow images, or uint8 NumPy or JAX arrays [height, width, 3].
                An array [n, height, width, 3] is a batch. A model that was trained on embeddings computed elsewhere
                takes such embeddings instead, as floats [n, width].
        """
        embeddings = self._through_head("image", self.image_input.feature_batches(images))
        return self.image_input.checked(embeddings)

    def encode_texts(self, texts: str | Iterable[str]) -> Embeddings:
        """Embeds texts. One past the model's limit of tokens keeps its start; one past the caption limit is refused."""
        listed = arguments.texts(texts)
        chunks = (listed[first : first + _TEXTS_AT_ONCE] for first in range(0, len(listed), _TEXTS_AT_ONCE))
        return encoders.unit(self._through_head("text", map(self.run_text_tower, chunks)))

    def encode_classes(self, classes: Sequence[str], templates: Sequence[str] = TEMPLATES) -> Embeddings:
        """Embeds each class as the mean direction of its prompts. In a template, `{}` stands for the class's name."""
        names = arguments.texts(classes, "Class names")
        if isinstance(classes, str) or not names:
            raise InputError('Classes must be a list of names, such as ["dog", "cat"].')
        templates = arguments.texts(templates, "Templates")
        if not templates or not all("{}" in template for template in templates):
            raise InputError("Each template needs a {} for the class's name.")
        tokenizer = self.bundle.tokenizer
        prompts = self.encode_texts(tokenizer.prompt(template, name) for name in names for template in templates)
        means = prompts.reshape(len(names), len(templates), -1).mean(axis=1)
        return means / np.linalg.norm(means, axis=1, keepdims=True).clip(1e-8)

    def classify(
        self, images: Images, classes: Sequence[str], templates: Sequence[str] = TEMPLATES
    ) -> Float[np.ndarray, "n classes"]:
        """Returns each image's zero-shot probabilities over `classes`."""
        prompts = self.encode_classes(classes, templates)
        logits = self.scale * self.encode_images(images) @ prompts.T
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def search(
        self,
        queries: Images | Query | Iterable[ImageLike | Query],
        index: str | os.PathLike[str] | Embeddings | Index,
        k: int = 10,
        *,
        filter: str | Sequence[str] = (),
        hub_correction: bool = False,
        min_score: MinScore = None,
    ) -> list[list[Hit]]:
        """Finds each query's nearest rows in an index, exactly.

        Args:
            queries: texts, images, embeddings as float arrays, or a `Query` for an id or for "like this, but red".
                A string is always a text, so give an image's path as a `Path`.
            index: a file that --mode=encode wrote, an array of embeddings, or what `open_index` returns.
            k: the number of hits for each query.
            filter: conditions on the index's columns that a hit must all meet, such as `price<20` or `brand=Acme`.
            hub_correction: rank by the cosine less each row's hub bias.
            min_score: the least score of a hit, so that a query may have fewer than `k`, or none. `"auto"`, for texts
                that search images, takes the model's `calibration`.

        Returns:
            A list of hits for each query, best first. A hit has `id`, `row`, `cosine`, `score`, `filepath`, `caption`
            and `columns`. Of rows with one id and one image, only the first that meets the filter is a hit.

        Raises:
            InputError: if the index is damaged or not finite, or was made with other weights than this model has for
                the index's side. Also for an id that it lacks, and for `"auto"` without a calibration.
        """
        check_k(k)
        opened = index if isinstance(index, Index) else Index(index)
        check_same_weights(opened.name, opened.about, self.digest)
        takes_embeddings = self.bundle.spec.image.kind == "external"
        asked = [query.as_query(each, takes_embeddings) for each in arguments.listed(queries)]
        sides = query.sides_of(asked, opened)
        if hub_correction:
            check_hub_correction(opened.name, opened.about, self.digest, sides)
        cut_off = cut_offs.choose(min_score, self.calibration, opened, sides)

        own_rows = query.own_rows(asked, opened)
        embeddings = query.embed(asked, opened.embeddings_of(own_rows), self._encode_query_texts, self.encode_images)
        found = opened.search(embeddings, k, filter=filter, hub_correction=hub_correction, without=own_rows)
        return [cut_offs.apply(cut_off, hits) for hits in found]

    def _encode_query_texts(self, texts: Sequence[str]) -> Embeddings:
        embeddings = self.encode_texts(texts)
        # A service passes on whatever its visitors type, so such a text can neither open a file nor be an error.
        like_paths = [text for text in texts if text.lower().endswith(SUFFIXES)]
        if like_paths:
            log.warning("Searching for the words %r. To search by that image, give a pathlib.Path.", like_paths[0])
        return embeddings

    def digest(self, side: str) -> str:
        """Returns a digest of the weights of the `image` or `text` side, tower and head."""
        if side not in self._digests:
            self._digests[side] = side_digest(self.bundle.weights, side)
        return self._digests[side]

    def project(self, side: Literal["image", "text"], features: Float[np.ndarray, "n width"]) -> Embeddings:
        """Embeds a tower's features, such as those in an embedding store, by running only its head."""
        if side not in ("image", "text"):
            raise InputError(f'The side must be "image" or "text", not {side!r:.40}.')
        spec = self.bundle.spec
        features = np.asarray(features)
        width = getattr(spec, f"{side}_head").inputs
        if features.shape != (0,) and features.shape[1:] != (width,):
            raise InputError(f"This model's {side} features are [n, {width}], not {list(features.shape)}.")
        if not np.isfinite(features).all():
            raise InputError(f"The {side} features are not finite.")
        return encoders.project(spec, two_tower.part_of(self._weights, f"{side}_head"), side, features, self.mesh)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a model folder that `load` opens. A `folder` that is not new or empty is an `InputError`."""
        path = files.path(os.fspath(folder))
        if path.is_file() or (path.is_dir() and any(path.iterdir())):
            raise InputError(f"{path} already exists. Name a new or empty folder.")
        if not all(np.isfinite(weight).all() for weight in self.bundle.weights.values()):
            raise NotFinite("The model is not finite")
        model_folder.write(self.bundle, _resolved(path))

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

    def preprocess(self, images: Images) -> UInt8[np.ndarray, "n size size 3"]:
        """Decodes and resizes images for `image_features`. Takes what `encode_images` does."""
        return self.image_input.preprocess(images)

    def tokenize(self, texts: str | Iterable[str]) -> Tokens:
        """Tokenizes texts for `text_features`: `ids` [n, max_tokens], whatever their lengths, and `lengths` [n]."""
        return self.bundle.tokenizer.padded(arguments.texts(texts))

    def image_features(self, weights: two_tower.Weights, pixels: UInt8[Array, "n size size 3"]) -> Float[Array, "n d"]:
        """`encode_images` as a pure function of the weights and `preprocess`'s pixels, for `jit` and `grad`."""
        features = self.image_input.features(weights, jnp.asarray(pixels))
        return two_tower.project(self.bundle.spec, weights, "image", features)

    def text_features(self, weights: two_tower.Weights, tokens: Tokens) -> Float[Array, "n d"]:
        """`encode_texts` as a pure function of the weights and `tokenize`'s tokens, for `jit` and `grad`."""
        text = one_to_a_row(*map(jnp.asarray, tokens))
        features = two_tower.text_features(self.bundle.spec.text, weights, text, self.compute)
        return two_tower.project(self.bundle.spec, weights, "text", features)

    def run_text_tower(self, texts: Sequence[str]) -> encoders.Features:
        """Returns the text tower's features, before the head that `project` runs."""
        return self.text_encoder(texts)

    def _through_head(self, side: Literal["image", "text"], batches: Iterable[encoders.Features]) -> Embeddings:
        """Runs a head batch by batch, because features that hold every token are large."""
        empty = np.zeros((0, self.bundle.spec.text_head.outputs), np.float32)
        return np.concatenate([empty, *(self.project(side, batch) for batch in batches)])
