"""--mode=report: one page that compares finished runs and evaluations."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax import config as configs
from lit_jax.reports import comparison
from lit_jax.training.logging import metrics_writer
from lit_jax.training.workdir import trained_in

RESULTS_VERSION = 1


def run(workdirs: Sequence[str | Path], output: str | Path) -> None:
    """A folder of runs, such as a sweep's, stands for all of them."""
    path = files.path(output)
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output={output} must name an .html file.")
    if path.exists() and not comparison.is_one(path):
        raise InputError(f"{path} exists, and is not an earlier comparison. Choose another --output.")
    folders = list(dict.fromkeys(folder for workdir in workdirs for folder in _finished(files.path(workdir))))
    if not folders:
        raise InputError("Name the runs to compare with --runs DIR DIR ...")
    runs = [_read(folder, name) for folder, name in zip(folders, _short_names(folders), strict=True)]
    path.parent.mkdir(parents=True, exist_ok=True)
    comparison.write(path, runs)
    print(f"The comparison is in {path}")


def _finished(workdir: Path) -> list[Path]:
    for pattern in ("results.json", "*/results.json", "*/*/results.json"):
        if found := sorted(workdir.glob(pattern)):
            return [file.parent for file in found]
    raise InputError(f"{workdir} holds no results.json. Name the workdir of a finished run or evaluation.")


def _short_names(folders: Sequence[Path]) -> list[str]:
    """Without the parent folders that all share."""
    names = [str(folder).split("/") for folder in folders]
    while all(len(parts) > 1 and parts[0] == names[0][0] for parts in names):
        names = [parts[1:] for parts in names]
    return ["/".join(parts) for parts in names]


def _read(folder: Path, name: str) -> comparison.Run:
    results = files.read_versioned(folder / "results.json", RESULTS_VERSION)
    if not isinstance(results.get("scores"), dict):
        raise InputError(f"{folder / 'results.json'} has no scores, so lit_jax did not write it.")
    return comparison.Run(name, results, _settings(folder, results.get("model")), metrics_writer.read(folder))


def _settings(folder: Path, model: str | None) -> dict[str, Any]:
    """How the model was trained. An evaluation takes that from the run that made its model, if that is at hand."""
    for home in (files.path(model), files.path(model).parent) if model else (folder,):
        if (home / "results.json").exists() and (home / "config.json").exists():
            settings = configs.flatten(files.read_json(trained_in(home) / "config.json"))
            return {name: settings[name] for name in configs.flatten(configs.Config()) if name in settings}
    return {}
