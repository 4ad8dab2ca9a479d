"""Finds, downloads and reads a benchmark's images, in its usual layouts. Classes keep the data's own names here."""

import logging
import posixpath
import re
from pathlib import Path

import jax
import numpy as np

from input_pipeline import sources
from input_pipeline.errors import InputError, StorageError
from input_pipeline.io import files
from input_pipeline.io.tf import tensorflow
from input_pipeline.sources.formats import clip_benchmark, tfds
from lit_jax.evaluation.benchmarks import prompts
from lit_jax.evaluation.benchmarks.catalogue import Benchmark
from lit_jax.evaluation.benchmarks.labelled import Labelled

log = logging.getLogger(__name__)

Splits = tuple[Labelled, Labelled | None]  # test and, if it is wanted and there is one, train


def locate(name: str, benchmark: Benchmark, folder: str | None, data_dir: str | None) -> Path | None:
    """The task's folder, or None if TFDS has yet to prepare it. A download that needs the user is an error."""
    if folder:
        if not files.path(folder).is_dir():
            raise InputError(f"{folder}, the data of the task {name}, is not a folder.")
        return files.path(folder)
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
    log.info("Downloading %s into %s, once.", dataset, root)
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
    def labelled(folder: Path, split: str, /, **options: str) -> Labelled:
        return Labelled.of(sources.read_classes(str(folder), max_unreadable, **options), split)

    with_train = with_train and benchmark.train is not None
    if is_tfds(root):
        key = "real_label" if name == "imagenet_real" else "label"
        test = labelled(root, benchmark.split, split=benchmark.split, label_key=key)
        prepared = [split["name"] for split in files.read_json(root / tfds.INFO).get("splits", ())]
        return test, labelled(root, "train", split="train") if with_train and "train" in prepared else None
    if clip_benchmark.fits(root):
        if name == "imagenet_real":
            raise InputError(f"{root} has one label an image, not ReaL's. Use TFDS's copy, or folders and real.json.")
        with_train = with_train and (root / "train/nshards.txt").exists()
        return labelled(root, "test"), labelled(root, "train", split="train") if with_train else None
    if name == "objectnet":
        root = root / "objectnet-1.0" if (root / "objectnet-1.0").is_dir() else root
        overlap = _objectnet_overlap(root / "mappings")
        test = labelled(root / "images", "the classes shared with ImageNet")
        place = {prompts.plain(folder): place for place, folder in enumerate(overlap)}
        return test.renamed([*overlap.values()], np.array([place.get(prompts.plain(n), -1) for n in test.names])), None
    if benchmark.listed and (root / benchmark.listed[0]).exists():
        every = labelled(root / benchmark.listed[1], benchmark.listed[0])
        tested = _is_listed(every, root / benchmark.listed[0])
        rest = every.where(~tested, f"all but {every.split}") if with_train and not tested.all() else None
        return every.where(tested), rest

    splits = ("val", "validation", "test") if benchmark.split == "validation" else ("test", "val", "validation")
    split = next((split for split in splits if _holds_folders(root / split)), None)
    test = labelled(root / split, split) if split else labelled(root, "the whole folder")
    if name == "imagenet_real":
        return _reassessed(test, root / "real.json"), None
    with_train = with_train and bool(split) and _holds_folders(root / "train")
    return test, labelled(root / "train", "train") if with_train else None


def is_tfds(root: Path) -> bool:
    return (root / tfds.INFO).exists()


def _holds_folders(folder: Path) -> bool:
    """True if `folder` has subfolders, as a split's has and that of a class called "train" has not."""
    return folder.is_dir() and any(entry.is_dir() and not entry.name.startswith(".") for entry in folder.iterdir())


def _is_listed(every: Labelled, listing: Path) -> np.ndarray:
    listed = {posixpath.splitext(line)[0] for line in prompts.read_lines(listing) if "/" in line}
    found = np.array([posixpath.splitext(every.images.name(image))[0] in listed for image in every.image])
    if found.sum() < len(listed):
        log.warning("%d of the %d images in %s are missing.", len(listed) - found.sum(), len(listed), listing)
    return found


def _objectnet_overlap(mappings: Path) -> dict[str, str]:
    """Folder -> name, for the classes that ImageNet has too."""
    labels = files.read_json(mappings / "folder_to_objectnet_label.json")
    shared = files.read_json(mappings / "objectnet_to_imagenet_1k.json")
    return {folder: label.lower() for folder, label in sorted(labels.items()) if label in shared}


def _reassessed(test: Labelled, path: Path) -> Labelled:
    """Relabels ImageNet's validation set from ReaL's file: a list of class numbers for each image, by file number."""
    if not path.exists():
        raise InputError(f"imagenet_real needs {path}, from https://github.com/google-research/reassessed-imagenet.")
    lists, image, label = files.read_json(path), [], []
    for index in test.image:
        number = re.search(r"val_(\d{8})", test.images.name(index))
        if not (number and 0 < int(number[1]) <= len(lists)):
            raise InputError(
                f"{path} has no labels for {test.images.name(index)}. "
                "The images must keep their names, such as ILSVRC2012_val_00000001.JPEG."
            )
        label += (answers := lists[int(number[1]) - 1])
        image += [index] * len(answers)
    return Labelled(test.images, np.array(image, int), np.array(label, int), list(map(str, range(1000))), test.split)
