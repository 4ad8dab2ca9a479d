"""--mode=report: one page that compares finished runs and evaluations."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax import config as configs
from lit_jax.config import roles
from lit_jax.evaluation import gains
from lit_jax.reports import comparison
from lit_jax.workdir import Results, Workdir


def run(workdirs: Sequence[str | Path], output: str | Path) -> None:
    """Writes the page to `output`. A folder of runs, such as a sweep's, stands for all of them."""
    path = files.path(output)
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output={output} must name an .html file.")
    if path.exists() and not comparison.is_one(path):
        raise InputError(f"{path} exists, and is not an earlier comparison. Choose another --output.")
    finished = _finished(workdirs)
    runs = [_read(workdir, name) for workdir, name in zip(finished, _short_names(finished), strict=True)]
    files.make_folder(path.parent)
    comparison.write(path, runs)
    print(f"The comparison is in {path}")


def _finished(folders: Sequence[str | Path]) -> list[Workdir]:
    """The finished runs in the folders, each of them once."""
    if not folders:
        raise InputError("Name the runs to compare with --runs DIR DIR ...")
    by_path: dict[Path, Workdir] = {}
    for folder in folders:
        found = Workdir(folder).finished_runs()
        if not found:
            raise InputError(f"{folder} holds no results.json. Name the workdir of a finished run or evaluation.")
        by_path |= {workdir.path: workdir for workdir in found}
    return list(by_path.values())


def _short_names(workdirs: Sequence[Workdir]) -> list[str]:
    """The workdirs' paths without the parent folders that all have in common."""
    names = [str(workdir).split("/") for workdir in workdirs]
    while all(len(parts) > 1 and parts[0] == names[0][0] for parts in names):
        names = [parts[1:] for parts in names]
    return ["/".join(parts) for parts in names]


def _read(workdir: Workdir, name: str) -> comparison.Run:
    results = workdir.read_results()
    if not isinstance(results.get("scores"), dict):
        raise InputError(f"{workdir.results} has no scores, so lit_jax did not write it.")
    outcomes = gains.read(workdir.outcomes)
    return comparison.Run(name, results, _settings(workdir, results), workdir.read_metrics(), outcomes)


def _settings(workdir: Workdir, results: Results) -> dict[str, Any]:
    """How the model was trained. An evaluation takes that from the run that made its model, if that is at hand."""
    is_evaluation = "model" in results
    home = Workdir.of_model(results["model"]) if is_evaluation else workdir
    if home is None or not home.results.exists():
        return {}
    trained_in = home.training_run()
    if not trained_in.config.exists():
        return {}
    settings = configs.flatten(trained_in.read_settings())
    return {name: settings[name] for name in roles.ALL if name in settings}
