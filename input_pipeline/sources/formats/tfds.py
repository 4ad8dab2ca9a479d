"""Prepared TensorFlow Datasets. TFDS says which records make a split; the shards are read like any others."""

import dataclasses
import fnmatch
import os
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.io.tf import tensorflow
from input_pipeline.sources import splits
from input_pipeline.sources.formats.examples import SHARDS
from input_pipeline.sources.options import Options
from input_pipeline.sources.shards import Shard, ShardSource

PREFIX = "tfds:"
INFO = "dataset_info.json"


def data_root(data_dir: str | None) -> Path:
    return files.path(data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")


class _Prepared(NamedTuple):
    config: str
    version: str


def find(name: str, data_dir: str | None = None) -> Path:
    """Finds the folder of NAME[/CONFIG][:VERSION]: by default the default config, in its newest version."""
    root = data_root(data_dir)
    dataset_and_config, _, version = name.partition(":")
    dataset, _, config = dataset_and_config.partition("/")
    names = files.listing(root / dataset) if dataset else {}
    matches = (re.fullmatch(rf"(?:(.+)/)?(\d+\.\d+\.\d+)/{INFO}", each) for each in names)
    prepared = [_Prepared(match[1] or "", match[2]) for match in matches if match]
    config = config or _default_config(root / dataset, prepared)
    versions = [each.version for each in prepared if each.config == config]
    if fitting := fnmatch.filter(versions, version or "*"):
        newest = max(fitting, key=lambda version: [int(part) for part in version.split(".")])
        return root / dataset / config / newest
    others = ", ".join(f"{dataset}/{each.config}".rstrip("/") + f":{each.version}" for each in prepared)
    which_has = f", which has {others}" if others else ""
    raise InputError(
        f"The TFDS data set {name} is not prepared in {root}{which_has}. "
        f"Prepare it with `tfds build {name}`, which also says what must be downloaded by hand, "
        "or set TFDS_DATA_DIR to where it is."
    )


def _default_config(folder: Path, prepared: list[_Prepared]) -> str:
    if prepared and (folder / ".config/metadata.json").exists():
        return files.read_json(folder / ".config/metadata.json").get("default_config_name", "")
    configs = {each.config for each in prepared}
    return configs.pop() if len(configs) == 1 else ""


def fits(folder: Path) -> bool:
    return (folder / INFO).exists() and (folder / "features.json").exists()


def find_pairs(source: str, folder: Path, options: Options) -> ShardSource:
    dataset, split = _Dataset(folder), options.split
    if not split or (split != splits.ALL and splits.is_name(split)):  # anything else is in TFDS's own syntax
        split = "+".join(splits.choose(source, list(dataset.info.splits), options, certain=True))
    in_captions = (options.caption_column, *options.template_columns())
    captions = {key: names for key, names in dataset.class_names().items() if key in in_captions}
    shards = dataset.shards(split, captions)
    return ShardSource(name=source, options=dataclasses.replace(options, split=splits.ALL), shards=shards)


def find_classes(source: str, folder: Path, key: str, options: Options) -> tuple[ShardSource, str, list[str], bool]:
    """Returns what `labels.of_shards` takes. `key` is the feature that holds the labels."""
    dataset = _Dataset(folder)
    classes, prepared = dataset.class_names(), list(dataset.info.splits)
    if key not in classes:
        raise InputError(f"{source} has no class labels named {key!r}. It has: {', '.join(classes) or 'none'}.")
    split = options.split
    if not split and len(prepared) == 1:  # a set that TFDS does not divide is all called "train"
        split = prepared[0]
    elif not split:
        split = "+".join(splits.choose(source, prepared, options, certain=True))
    found = ShardSource(
        name=source, options=dataclasses.replace(options, split=splits.ALL), shards=dataset.shards(split, {})
    )
    has_several = dataset.info.features[key].shape != ()
    return found, key, classes[key], has_several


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

    def class_names(self) -> dict[str, list[str]]:
        """Gives the names of each ClassLabel feature's numbers."""
        return {key: list(feature.names) for key, feature in self.info.features.items() if hasattr(feature, "names")}

    def shards(self, split: str, classes: dict[str, list[str]]) -> list[Shard]:
        prepared = self.info.splits
        listed = f"has the splits {', '.join(prepared)}"
        try:
            parts = prepared[split if split in prepared else splits.KARPATHY.get(split, split)].file_instructions
        except (KeyError, ValueError, AssertionError) as error:
            raise InputError(f"{self.folder} {listed}, and cannot give {split}: {error}") from None
        kind = self.info.file_format.value if self.info.file_format else "tfrecord"
        if kind not in SHARDS:
            raise InputError(f"{self.folder} is in the format {kind}. Prepare it as tfrecord or array_record.")
        found: list[Shard] = []
        for part in parts:
            if (name := part.basename()) not in self.stamps:
                raise InputError(f"{self.folder / name} does not exist.")
            records = range(part.skip, part.skip + part.take)
            found.append(SHARDS[kind](self.folder / name, self.stamps[name], records, classes))
        if not found:
            raise InputError(f"The split {split} of {self.folder} is empty.")
        return found
