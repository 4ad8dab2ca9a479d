"""--mode=encode: the final embeddings of a source's images or captions, in a file that `Model.search` reads."""

import dataclasses
import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from input_pipeline import sources
from input_pipeline.embeddings import external
from input_pipeline.embeddings.store import Store
from input_pipeline.errors import InputError
from input_pipeline.io import columns, files
from input_pipeline.pairs import Indices, Pairs, strings
from input_pipeline.sources import detect, mixture
from lit_jax.config import Config
from lit_jax.evaluation import hub_reference
from lit_jax.evaluation.images import Readable, embed_images
from lit_jax.inference import encoders
from lit_jax.model import Embeddings, Model, load
from lit_jax.models.two_tower import ExternalSpec
from lit_jax.runtime import progress
from lit_jax.search import hubs, index, layout
from lit_jax.training import precompute
from lit_jax.training.workdir import fingerprint

log = logging.getLogger(__name__)

LOCATING = ("format", "split", "image_folder", "image_column")  # the options that lead from a source to its images

Side = Literal["image", "text"]
Embed = Callable[[Indices], tuple[Embeddings, Readable]]  # of pairs


class _Earlier(NamedTuple):
    """The rows that an update can reuse."""

    fingerprints: pa.Array
    embeddings: Embeddings
    hub_bias: hubs.Bias | None = None  # None: there is none, or it is of another reference


def run(
    config: Config, model: str, source: str, side: Literal["images", "captions"], output: str, update: bool = False
) -> None:
    path, data = files.path(output), config.data
    tower: Side = "image" if side == "images" else "text"
    _check(path, tower, data.keep_columns, update)
    options = dataclasses.replace(sources.Options.of(data), only="image" if side == "images" else "caption")
    pairs = mixture.read_all(source, dataclasses.replace(options, keep_columns=data.keep_columns), data.exclude)
    if data.keep_columns and pairs.metadata is None:
        raise InputError(f"{source} has no columns for data.keep_columns.")
    querying: Side = "text" if tower == "image" else "image"
    reference = hub_reference.for_index(name, data, querying) if (name := config.eval.hub_reference) else None
    loaded = load(model, precision=config.precision, kernels=config.kernels)

    about: dict[str, Any] = {"model": model, "side": tower, "weights": loaded.digest(tower)}
    about |= {"settings": _settings(loaded, tower), "id_column": data.id_column, **_location(source, options)}
    queries = reference.embed(loaded, querying) if reference else None
    if queries is not None:
        about |= {"hub_weights": loaded.digest(querying), "hub_queries": _digest(queries.tobytes())}
    earlier = _Earlier(columns.as_text([]), np.zeros((0, loaded.bundle.spec.text_head.outputs), np.float32))
    if updating := update and path.exists():
        earlier = _read_earlier(index.Index(output), about, data.keep_columns) or earlier
    files.make_folder(path.parent)

    # An image has one row, under the id and the cells of its first pair.
    rows = np.unique(pairs.picture, return_index=True)[1] if tower == "image" else np.arange(len(pairs))
    fingerprints = _fingerprints(pairs, rows, tower)
    before = pc.index_in(fingerprints, earlier.fingerprints).fill_null(-1).to_numpy()
    embed = (
        _image_embedder(config, loaded, pairs, rows[before < 0]) if tower == "image" else _text_embedder(loaded, pairs)
    )

    def chunks() -> Iterator[tuple[pa.Table, Embeddings]]:
        for chunk in _chunks(before < 0, tower, 16 * loaded.image_encoder.batch_size):
            old, new = before[chunk], before[chunk] < 0
            embeddings, readable = np.zeros((len(chunk), earlier.embeddings.shape[1]), np.float32), ~new
            embeddings[~new] = earlier.embeddings[old[~new]]
            if new.any():
                embeddings[new], readable[new] = embed(rows[chunk[new]])
            table = _table(pairs, rows[chunk], tower, data.keep_columns)
            table = table.append_column("fingerprint", fingerprints.take(chunk).cast(pa.string()))
            if queries is not None:
                bias, fresh = np.zeros(len(chunk), np.float32), new | (earlier.hub_bias is None)
                bias[fresh] = hubs.bias(embeddings[fresh], queries, tower)
                if earlier.hub_bias is not None:
                    bias[~new] = earlier.hub_bias[old[~new]]
                table = table.append_column("hub_bias", pa.array(bias))
            yield table.filter(readable), embeddings[readable]

    count = index.write(path, chunks(), about)
    if left_out := len(pairs.pictures.unreadable.reasons):
        log.warning("%s: %d images were unreadable and have no row.", source, left_out)
    if updating:
        kept = int(np.sum(before >= 0))
        gone = len(earlier.fingerprints.filter(pc.invert(pc.is_in(earlier.fingerprints, fingerprints))))
        log.info("%s", f"Rows: {kept:,} kept, {count - kept:,} embedded, {gone:,} dropped as deleted or changed.")
    log.info("%s holds the embeddings of %s %s.", path, f"{count:,}", side)


def _check(path: Path, side: Side, kept: tuple[str, ...], update: bool) -> None:
    if jax.process_count() > 1:
        raise InputError("--mode=encode runs on one host. Give each host its own --source and --output.")
    written = index.files_of(path)
    if update and len(written) > 1:
        raise InputError("--update needs a .parquet file: an .npy and its table cannot be replaced in one step.")
    for file in written:
        if file.exists() and not update:
            advice = "Add --update, delete it," if len(written) == 1 else "Delete it,"
            raise InputError(f"{file} exists already. {advice} or choose another --output.")
    for name in kept:
        if name in (*layout.NAMES, *layout.INTERNAL) and (name, side) != ("caption", "image"):
            advice = " Use --config.data.id_column=id." * (name == "id")
            raise InputError(f"data.keep_columns cannot have {name}: the file has its own column of that name.{advice}")


def _settings(model: Model, side: Side) -> str:
    """A digest of all that decides one side's embeddings besides its weights."""
    bundle, tokenizer = model.bundle, model.bundle.tokenizer
    if side == "image":
        return fingerprint((bundle.spec.image, bundle.spec.image_head, bundle.preprocessing))
    return fingerprint((bundle.spec.text, bundle.spec.text_head, tokenizer.framing, tokenizer.vocabulary.to_bytes()))


def _location(source: str, options: sources.Options) -> dict[str, Any]:
    """Where a search finds the images for its page, from any working directory."""

    def absolute(name: str) -> str:
        return name if re.match(r"\w+:", name) else os.path.abspath(os.path.expanduser(name))

    given = {name: value for name in LOCATING if (value := getattr(options, name))}
    given |= {"image_folder": absolute(options.image_folder)} if options.image_folder else {}
    is_path = options.format in (None, *detect.FORMATS)
    return {"source": "::".join(map(absolute, mixture.split(source))) if is_path else source, "options": given}


def _read_earlier(file: index.Index, about: dict[str, Any], kept: tuple[str, ...]) -> _Earlier | None:
    """Verifies a file, and maps its rows from a temporary copy. None if they cannot be reused."""
    if file.about.get("side") != about["side"]:
        side = {"image": "images", "text": "captions"}.get(str(file.about.get("side")))
        fault = f"was written with --side={side}" if side else "was not written by --mode=encode"
        raise InputError(f"{file.name} {fault}. Choose another --output.")
    if file.about.get("weights") != about["weights"]:
        raise InputError(
            f"{file.name} was made by {file.about.get('model')}, with other weights than this model's, and two models' "
            "embeddings cannot be mixed. Delete it, or choose another --output."
        )
    table = file.read(["fingerprint", "hub_bias"])
    lost = [name for name in file.columns if name not in (*layout.NAMES, *kept)]
    lost += ["hub_bias"] * ("hub_bias" in table.column_names and "hub_queries" not in about)
    lost += ["its ids"] * bool(file.about.get("id_column") and not about["id_column"])
    if lost:
        advice = "Another --update with the first command's fields brings them back"
        log.warning("%s loses what this command does not ask for: %s. %s.", file.name, ", ".join(lost), advice)
    if "fingerprint" not in table.column_names or file.about.get("settings") != about["settings"] or not len(file):
        log.info("%s is of an older format, or of other settings of this model. Every row is embedded.", file.name)
        return None
    numbers = columns.Numbers(np.float32)
    for chunk, _ in file.chunks():
        numbers.add(chunk)
    same_hubs = "hub_bias" in table.column_names and file.about.get("hub_queries") == about.get("hub_queries")
    embeddings = numbers.finish().reshape(len(file), -1)
    return _Earlier(columns.gather([table["fingerprint"]]), embeddings, file.hub_bias if same_hubs else None)


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=16).hexdigest()


def _fingerprints(pairs: Pairs, rows: Indices, side: Side) -> pa.Array:
    """For each row, 128 bits in hexadecimal that change when what is embedded does."""
    if side == "text":
        parts = (strings(pairs.captions[some]) for some in columns.chunks(len(rows)))
        return columns.gather(columns.as_text(_digest(text.encode()) for text in part) for part in parts)
    identities = pairs.pictures.identities
    chunks = (identities[pairs.picture[rows[some]]] for some in columns.chunks(len(rows)))
    return columns.gather(columns.as_text(chunk.tobytes().hex(" ", 16).split()) for chunk in chunks)


def _image_embedder(config: Config, model: Model, pairs: Pairs, wanted: Indices) -> Embed:
    store = _store(config, model, pairs, pairs.picture[wanted])

    def embed(rows: Indices) -> tuple[Embeddings, Readable]:
        embeddings, readable = embed_images(model, store, pairs.pictures, pairs.picture[rows])
        # Zeros from a tower are an overflow. Among the user's own embeddings they are the user's choice.
        if not isinstance(model.bundle.spec.image, ExternalSpec):
            encoders.unit(embeddings[readable])
        return embeddings, readable

    return embed


def _text_embedder(model: Model, pairs: Pairs) -> Embed:
    return lambda rows: (model.encode_texts(strings(pairs.captions.take(rows))), np.ones(len(rows), bool))


def _store(config: Config, model: Model, pairs: Pairs, wanted: Indices) -> Store | None:
    """The user's own embeddings, or the store that data.store names, now holding the `wanted` images too."""
    source, spec, own = pairs.pictures.unreadable.source, model.bundle.spec.image, external.store_of(pairs.pictures)
    read = f"embeddings of width {spec.width}" if isinstance(spec, ExternalSpec) else "pictures"
    if (found := "pictures" if own is None else f"embeddings of width {own.provenance.width}") != read:
        raise InputError(f"{source} has {found}, but this model reads {read}.")
    if own is not None or config.data.store in (None, "off") or not len(wanted):
        return own
    store = precompute.store_at(files.path(str(config.data.store)), model.bundle.image, config.data.store_dtype)
    precompute.fill(store, model.bundle.image, [(pairs.pictures, wanted)], config.precision, model.mesh, config.kernels)
    return store


def _chunks(is_new: np.ndarray, side: Side, images_at_once: int) -> Iterator[Indices]:
    """Runs of rows, each with a bounded number to embed. The bar counts only those."""
    most, first = images_at_once if side == "image" else index.CHUNK, 0
    with progress.bar("Encoding", int(is_new.sum()), "pictures" if side == "image" else "captions") as bar:
        while first < len(is_new):
            end = first + int(np.searchsorted(is_new[first : first + index.CHUNK].cumsum(), most, "right"))
            yield np.arange(first, end)
            bar.update(int(is_new[first:end].sum()))
            first = end


def _table(pairs: Pairs, rows: Indices, side: Side, kept: tuple[str, ...]) -> pa.Table:
    """The rows' ids, paths, captions and kept cells. Every column has the type `string`, whatever the source."""
    names = pa.array([pairs.pictures.name(image) for image in pairs.picture[rows]], pa.string())
    table = {"id": names if pairs.ids is None else pairs.ids.take(rows), "filepath": names}
    table |= {"caption": pairs.captions.take(rows)} if side == "text" else {}
    if pairs.metadata is not None:
        cells = pc.split_pattern(pairs.metadata.take(rows), "\0")
        table |= {name: pc.list_element(cells, place) for place, name in enumerate(kept)}
    return pa.table({name: column.cast(pa.string()) for name, column in table.items()})
