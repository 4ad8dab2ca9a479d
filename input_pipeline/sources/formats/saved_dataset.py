"""Folders that Hugging Face's `save_to_disk` writes, of a Dataset or a DatasetDict. `datasets` is not needed."""

from pathlib import Path

from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.sources import splits
from input_pipeline.sources.locate import Found
from input_pipeline.sources.options import Options

DICT, STATE = "dataset_dict.json", "state.json"


def fits(root: Path) -> bool:
    return (root / DICT).exists() or ((root / STATE).exists() and (root / "dataset_info.json").exists())


def shards(root: Path, options: Options) -> tuple[Found, Options]:
    """Lists the wanted split's Arrow files, and the options for their rows. Other files there are caches of `map`."""
    folders = [root]
    try:
        if (root / DICT).exists():
            chosen = splits.choose(root, files.read_json(root / DICT)["splits"], options, certain=True)
            folders, options = [root / name for name in chosen], splits.within(chosen, options)
        paths = [
            folder / entry["filename"] for folder in folders for entry in files.read_json(folder / STATE)["_data_files"]
        ]
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"The {DICT} or {STATE} of {root} is damaged. Save the data set again.") from None
    if not paths:
        raise InputError(f"{root} holds no rows.")
    return {path: files.stamp(path) for path in paths}, options
