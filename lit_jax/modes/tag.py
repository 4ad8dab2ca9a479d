"""--mode=tag: writes the classes of an index's images to a table, and lists the labels that look wrong."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.sources import label_cells
from lit_jax.config import Config
from lit_jax.evaluation.benchmarks import prompts
from lit_jax.evaluation.probes import Linear
from lit_jax.model import TEMPLATES, load
from lit_jax.search.queries import check_k, check_same_weights
from lit_jax.search.reading import Reader
from lit_jax.tagging import classifier, labels, tables
from lit_jax.tagging.audit import Audit
from lit_jax.tagging.images import Images


def run(
    config: Config,
    model: str,
    index: str,
    output: Path,
    classes: str | None = None,
    label_column: str | None = None,
    k: int = 3,
) -> None:
    """Tags by the names in `classes`, or by what can be learned from `label_column`. Each image gets `k` classes."""
    check_k(k)
    tables.check_output(output)
    reader = Reader(index)
    if reader.about.get("side") == "text":
        raise InputError(f"{index} holds captions, and tags are for images. Encode those with --side=images.")
    if classes and not label_column:
        _by_names(config, model, reader, output, labels.of_names(classes), k)
    elif label_column and not classes:
        _learned(config, model, reader, output, label_column, k)
    else:
        raise InputError("--mode=tag needs either --classes, with their names, or --label_column, to learn them from.")


def _by_names(config: Config, model: str, reader: Reader, output: Path, classes: Sequence[str], k: int) -> None:
    images = Images(reader)
    tagger = classifier.by_names(images, _zero_shot(config, model, reader, images.width, classes))

    def chunks() -> Iterator[pa.Table]:
        for numbers, embeddings in images.chunks():
            probabilities = tagger.probabilities(numbers, embeddings)
            yield tables.beside(images.names.take(numbers), tables.likeliest(probabilities, classes, k))

    tables.write(output, chunks())
    print(f"The tags of {len(images):,} images are in {output}")
    print("Their accuracy is not known. With some labelled rows, --label_column measures it and usually raises it.")


def _learned(config: Config, model: str, reader: Reader, output: Path, column: str, k: int) -> None:
    wrong_labels_path = tables.wrong_labels_path(output)
    tables.check_output(wrong_labels_path)
    labels.check_column(reader, column)
    images = Images(reader)
    known = labels.of_column(reader, column, images)
    names = _zero_shot(config, model, reader, images.width, known.classes)
    tagger = classifier.learn(images, known, names)
    audit = Audit(known, images.names)

    def chunks() -> Iterator[pa.Table]:
        for numbers, embeddings in images.chunks():
            probabilities = tagger.probabilities(numbers, embeddings)
            audit.add(numbers, probabilities, names.logits(embeddings).argmax(axis=1))
            found = {"label": tables.joined(known.given[numbers].toarray(), known.classes)}
            if known.are_several:
                found["tags"] = tables.joined(classifier.tags(probabilities), known.classes)
            found |= tables.likeliest(probabilities, known.classes, k)
            yield tables.beside(images.names.take(numbers), found)

    tables.write(output, chunks())
    wrong = audit.wrong_labels()
    tables.write(wrong_labels_path, [wrong])
    print(audit.summary())
    print(f"\nThe tags of {len(images):,} images are in {output}")
    if len(wrong):
        print(f"{len(wrong):,} label(s) look wrong. They are in {wrong_labels_path}")
    else:
        print("No label looks wrong.")


def _zero_shot(config: Config, model: str, reader: Reader, width: int, classes: Sequence[str]) -> Linear:
    """Embeds the classes' names, with the templates of zero-shot evaluation."""
    templates: Sequence[str] = config.data.templates or TEMPLATES
    if config.eval.templates:
        templates = prompts.read_templates(files.path(config.eval.templates))
    loaded = load(model, precision=config.precision, kernels=config.kernels)
    check_same_weights(reader.name, reader.about, loaded.digest)
    names = loaded.encode_classes([label_cells.spelled(name) for name in classes], templates)
    if names.shape[1] != width:
        raise InputError(f"{reader.name} has embeddings of width {width}, and this model's have {names.shape[1]}.")
    return classifier.zero_shot(names, loaded.scale)
