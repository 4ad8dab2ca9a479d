"""Finds, downloads and reads a benchmark's images, in its usual layouts. Classes keep the data's own names here."""

import logging
import posixpath
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from input_pipeline import sources
from input_pipeline.errors import InputError, StorageError
from input_pipeline.io import files
from input_pipeline.io.tf import tensorflow
from input_pipeline.sources.formats import clip_benchmark, tfds
from lit_jax.evaluation.benchmarks import prompts
from lit_jax.evaluation.benchmarks.catalogue import BENCHMARKS, Benchmark
from lit_jax.evaluation.benchmarks.labelled import Labelled

log = logging.getLogger(__name__)

Splits = tuple[Labelled, Labelled | None]  # test and, if it is wanted and there is one, train
ReadSplit = Callable[..., Labelled]  # takes a folder, a title for the split, and options of `read_classes`


def locate(name: str, benchmark: Benchmark, folder: str | None, data_dir: str | None) -> Path | None:
    """The task's folder or table, or None if TFDS has yet to prepare it. A download that needs the user is an error."""
    root = _find_folder(name, benchmark, folder, data_dir)
    if root is not None and benchmark.pairs and not clip_benchmark.fits(root):
        file, _, _ = benchmark.pairs.partition("@")
        if not (root / file).is_file():
            raise InputError(f"{root}, the data of the task {name}, has no {file}. {benchmark.by_hand} there.")
    return root


def _find_folder(name: str, benchmark: Benchmark, folder: str | None, data_dir: str | None) -> Path | None:
    if folder:
        given = files.path(folder)
        if not given.exists():
            raise InputError(f"{folder}, the data of the task {name}, does not exist.")
        if name in BENCHMARKS and not given.is_dir():  # any other task may be a table of pairs
            raise InputError(f"{folder}, the data of the task {name}, is not a folder.")
        return given
    root = tfds.data_root(data_dir)
    if benchmark.tfds is None:
        if not (root / name).is_dir():
            raise InputError(
                f"{name} needs a manual download. {benchmark.by_hand} into {root / name}, "
                f"or name their place with --config.eval.tasks={name}=FOLDER."
            )
        return root / name
    try:
        return tfds.find(benchmark.tfds, str(root))
    except StorageError:
        raise
    except InputError as unprepared:
        manual = root / "downloads/manual"
        if benchmark.by_hand and not (manual / "ILSVRC2012_img_val.tar").exists():
            raise InputError(
                f"{name} needs a manual download. {benchmark.by_hand} and put it, as it is, into {manual}. "
                f"If you have it as a folder for each class, use --config.eval.tasks={name}=FOLDER."
            ) from None
        if jax.process_count() > 1 or files.is_remote(root):  # one host would download while the others timed out
            raise unprepared from None
        return None


def prepare(name: str, benchmark: Benchmark, data_dir: str | None) -> Path:
    root, dataset = tfds.data_root(data_dir), str(benchmark.tfds)
    log.info("Preparing %s in %s, once. TFDS downloads what it needs.", dataset, root)
    try:
        _download(dataset, root)
    except Exception as error:  # networks, archives and checksums raise nearly anything
        raise InputError(
            f"TFDS could not prepare {dataset} in {root}: {' '.join(str(error).split())[:300]}. Copy a prepared one "
            f"there, or name a folder with a folder for each class: --config.eval.tasks={name}=FOLDER."
        ) from None
    return tfds.find(dataset, str(root))


def _download(dataset: str, root: Path) -> None:
    tensorflow()
    import tensorflow_datasets

    settings = tensorflow_datasets.download.DownloadConfig(try_download_gcs=False)
    tensorflow_datasets.builder(dataset, data_dir=str(root)).download_and_prepare(download_config=settings)


def read(name: str, benchmark: Benchmark, root: Path, with_train: bool, max_unreadable: float) -> Splits:
    """Reads a benchmark in whichever layout `root` has."""

    def read_split(folder: Path, title: str, **options: Any) -> Labelled:
        return Labelled.of(sources.read_classes(str(folder), max_unreadable, **options), title)

    with_train = with_train and benchmark.train is not None
    if is_tfds(root):
        return _read_tfds(name, benchmark, root, with_train, read_split)
    if clip_benchmark.fits(root):
        return _read_clip_benchmark(name, root, with_train, read_split)
    if name == "objectnet":
        return _read_objectnet(root, read_split), None
    if benchmark.listed and (root / benchmark.listed[0]).exists():
        return _read_listed(name, benchmark.listed, root, with_train, read_split)
    return _read_folders(name, benchmark, root, with_train, read_split)


def _read_tfds(name: str, benchmark: Benchmark, root: Path, with_train: bool, read_split: ReadSplit) -> Splits:
    key = "real_label" if name == "imagenet_real" else "label"
    test = read_split(root, benchmark.split, split=benchmark.split, label_key=key)
    prepared = [split["name"] for split in files.read_json(root / tfds.INFO).get("splits", ())]
    if with_train and "train" in prepared:
        return test, read_split(root, "train", split="train")
    return test, None


def _read_clip_benchmark(name: str, root: Path, with_train: bool, read_split: ReadSplit) -> Splits:
    if name == "imagenet_real":
        raise InputError(f"{root} has one label an image, not ReaL's. Use TFDS's copy, or folders and real.json.")
    test = read_split(root, "test")
    if with_train and (root / "train/nshards.txt").exists():
        return test, read_split(root, "train", split="train")
    return test, None


def _read_objectnet(root: Path, read_split: ReadSplit) -> Labelled:
    if (root / "objectnet-1.0").is_dir():
        root = root / "objectnet-1.0"
    overlap = _objectnet_overlap(root / "mappings")
    test = read_split(root / "images", "the classes shared with ImageNet")
    place_of = {prompts.plain(folder): place for place, folder in enumerate(overlap)}
    places = np.array([place_of.get(prompts.plain(folder), -1) for folder in test.names])
    return test.renamed(list(overlap.values()), places)


def _read_listed(name: str, layout: tuple[str, str], root: Path, with_train: bool, read_split: ReadSplit) -> Splits:
    """Reads one folder of all images, of which a file lists those to test on."""
    listing, folder = layout
    every = read_split(root / folder, listing)
    listed = {posixpath.splitext(line)[0] for line in prompts.read_lines(root / listing) if "/" in line}
    is_listed = np.array([posixpath.splitext(every.images.name(image))[0] in listed for image in every.image])
    test = every.where(is_listed)
    missing = len(listed) - is_listed.sum()
    if missing > 0:
        test = test.with_caveat(f"{missing} of the {len(listed)} images in {listing} of {name} are missing.")
    if with_train and not is_listed.all():
        return test, every.where(~is_listed, f"all but {every.split}")
    return test, None


def _read_folders(name: str, benchmark: Benchmark, root: Path, with_train: bool, read_split: ReadSplit) -> Splits:
    """Reads a folder for each class, in `root` or in a folder for each split."""
    splits = ("val", "validation", "test") if benchmark.split == "validation" else ("test", "val", "validation")
    split = next((split for split in splits if _holds_folders(root / split)), None)
    if split:
        test = read_split(root / split, split)
    else:
        test = read_split(root, "the whole folder")
    if name == "imagenet_real":
        return _reassessed(test, root / "real.json"), None
    if with_train and split and _holds_folders(root / "train"):
        return test, read_split(root / "train", "train")
    return test, None


def is_tfds(root: Path) -> bool:
    return (root / tfds.INFO).exists()


def _holds_folders(folder: Path) -> bool:
    """True if `folder` has subfolders, as a split's has and that of a class called "train" has not."""
    return folder.is_dir() and any(entry.is_dir() and not entry.name.startswith(".") for entry in folder.iterdir())


def _objectnet_overlap(mappings: Path) -> dict[str, str]:
    """Folder -> name, for the classes that ImageNet has too."""
    labels = files.read_json(mappings / "folder_to_objectnet_label.json")
    shared = files.read_json(mappings / "objectnet_to_imagenet_1k.json")
    return {folder: label.lower() for folder, label in sorted(labels.items()) if label in shared}


def _reassessed(test: Labelled, path: Path) -> Labelled:
    """Relabels ImageNet's validation set from ReaL's file: a list of class numbers for each image, by file number."""
    if not path.exists():
        raise InputError(f"imagenet_real needs {path}, from https://github.com/google-research/reassessed-imagenet.")
    lists = files.read_json(path)
    image, label = [], []
    for index in test.image:
        number = re.search(r"val_(\d{8})", test.images.name(index))
        if not (number and 0 < int(number[1]) <= len(lists)):
            raise InputError(
                f"{path} has no labels for {test.images.name(index)}. "
                "The images must keep their names, such as ILSVRC2012_val_00000001.JPEG."
            )
        answers = lists[int(number[1]) - 1]
        label += answers
        image += [index] * len(answers)
    return Labelled(test.images, np.array(image, int), np.array(label, int), list(map(str, range(1000))), test.split)
