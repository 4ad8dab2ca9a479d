"""Prepared TensorFlow Datasets. TFDS says which records make a split; the shards are read like any others."""

import fnmatch
import functools
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.io.tf import tensorflow
from input_pipeline.pairs import Classes, Pairs
from input_pipeline.sources import captions, dividing, shards, splits
from input_pipeline.sources.formats.examples import ArrayRecord, TFRecord
from input_pipeline.sources.labels import classes_of, label_options
from input_pipeline.sources.shards import Shard
from input_pipeline.sources.table import Options

PREFIX = "tfds:"
INFO = "dataset_info.json"
SHARDS: dict[str, type[shards.Shard]] = {"tfrecord": TFRecord, "array_record": ArrayRecord}


def data_root(data_dir: str | None) -> Path:
    return files.path(data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")


def find(name: str, data_dir: str | None = None) -> Path:
    """The folder of NAME[/CONFIG][:VERSION]: by default the default config, in its newest version."""
    root = data_root(data_dir)
    dataset, config, version = re.fullmatch(r"([^/:]*)/?([^:]*):?(.*)", name, re.DOTALL).groups()  # type: ignore[union-attr]
    names = files.listing(root / dataset) if dataset else {}
    prepared = [match for name in names if (match := re.fullmatch(rf"(?:(.+)/)?(\d+\.\d+\.\d+)/{INFO}", name))]
    configs = sorted({match[1] or "" for match in prepared})
    if not config and ".config/metadata.json" in names:
        config = files.read_json(root / dataset / ".config/metadata.json").get("default_config_name", "")
    elif not config and len(configs) == 1:
        config = configs[0]
    fitting = [match for match in prepared if (match[1] or "") == config and fnmatch.fnmatch(match[2], version or "*")]
    if fitting:
        newest = max(fitting, key=lambda match: tuple(map(int, match[2].split("."))))
        return (root / dataset / newest[0]).parent
    others = ", ".join(f"{dataset}{'/' + match[1] if match[1] else ''}:{match[2]}" for match in prepared)
    raise InputError(
        f"The TFDS data set {name} is not prepared in {root}{f', which has {others}' if others else ''}. "
        f"Prepare it with `tfds build {name}`, which also says what must be downloaded by hand, "
        "or set TFDS_DATA_DIR to where it is."
    )


def fits(folder: Path) -> bool:
    return (folder / INFO).exists() and (folder / "features.json").exists()


def read(source: str, folder: Path, options: Options) -> Pairs | dividing.Large:
    dataset, split = _Dataset(folder), options.split
    if not split or (split != splits.ALL and splits.is_name(split)):  # anything else is in TFDS's own syntax
        split = "+".join(splits.choose(source, list(dataset.info.splits), options, certain=True))
    found = dataset.shards(source, split)
    read = functools.partial(_read_pairs, source, found, dataset.info.features)
    return dividing.Large(read, options) if options.lazy and len(found) >= dividing.MANY_SHARDS else read(options)


def _read_pairs(source: str, found: list[Shard], features: Any, options: Options) -> Pairs:
    pairs = shards.read(source, found, options)
    names = next(
        (getattr(each, "names", None) for key, each in features.items() if key == options.caption_column), None
    )
    if not names or options.only == "image":
        return pairs
    labels = {str(number): [name] for number, name in enumerate(names)}  # a ClassLabel
    return captions.replace(source, pairs, dict(enumerate(labels.get(x, []) for x in pairs.captions.to_pylist())))


def read_classes(source: str, folder: Path, split: str | None, label_key: str, max_unreadable: float) -> Classes:
    dataset = _Dataset(folder)
    features = dataset.info.features
    labels = [key for key, feature in features.items() if hasattr(feature, "names")]
    if label_key not in labels:
        raise InputError(f"{source} has no class labels named {label_key!r}. It has: {', '.join(labels) or 'none'}.")
    # Where there are both, the test split often has no labels.
    split = split or next((name for name in ("validation", "val", "test") if name in dataset.info.splits), None)
    pairs = shards.read(source, dataset.shards(source, split), label_options(label_key, max_unreadable))
    several = features[label_key].shape != ()
    return classes_of(source, pairs, list(features[label_key].names), several)


class _Dataset:
    def __init__(self, folder: Path) -> None:
        self.folder, self.stamps = folder, files.listing(folder, recursive=False)
        if INFO not in self.stamps:
            raise InputError(
                f"{folder} has no {INFO}. Name the folder of one version, such as coco_captions/2014/1.1.0."
            )
        if tensorflow() is None:
            raise InputError("Reading TFDS data sets needs TensorFlow.")
        import tensorflow_datasets as tfds

        # TFDS gets a copy of the descriptions, so that buckets are reached through the file layer alone.
        with tempfile.TemporaryDirectory() as copy:
            for name, stamp in self.stamps.items():
                if name.endswith((".json", ".labels.txt")):
                    files.copy_file(folder / name, Path(copy, name), stamp)
            try:
                self.info: Any = tfds.builder_from_directory(copy).info
            except Exception as error:  # it raises nearly anything
                raise InputError(f"TFDS cannot read the description in {folder}: {error}") from None

    def shards(self, source: str, split: str | None) -> list[Shard]:
        prepared = self.info.splits
        listed = f"has the splits {', '.join(prepared)}"
        if not split and len(prepared) != 1:
            raise InputError(f"{source} {listed}. Name one, as in {source}@{next(iter(prepared), 'train')}.")
        split = split or next(iter(prepared))
        try:
            parts = prepared[split if split in prepared else splits.KARPATHY.get(split, split)].file_instructions
        except (KeyError, ValueError, AssertionError) as error:
            raise InputError(f"{self.folder} {listed}, and cannot give {split}: {error}") from None
        kind = self.info.file_format.value if self.info.file_format else "tfrecord"
        if kind not in SHARDS:
            raise InputError(f"{self.folder} is in the format {kind}. Prepare it as {' or '.join(SHARDS)}.")
        found: list[Shard] = []
        for part in parts:
            if (name := part.basename()) not in self.stamps:
                raise InputError(f"{self.folder / name} does not exist.")
            rows = slice(part.skip, part.skip + part.take)
            found.append(SHARDS[kind](self.folder / name, self.stamps[name], rows))
        if not found:
            raise InputError(f"The split {split} of {self.folder} is empty.")
        return found
