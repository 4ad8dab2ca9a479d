"""--mode=eval: scores any model, and writes results.json and report.html."""

import dataclasses
import itertools
import logging
from pathlib import Path
from typing import Any

from input_pipeline.embeddings.wanted import subset_of
from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax import __version__, features, formats, sharding
from lit_jax.config import Config, DataConfig
from lit_jax.evaluation import gains
from lit_jax.evaluation.run import open_alone
from lit_jax.evaluation.tasks.task_set import Tasks
from lit_jax.formats import Bundle, bundle
from lit_jax.inference import stores
from lit_jax.model import Model
from lit_jax.models.layers import Compute
from lit_jax.reports import report
from lit_jax.runtime import hosts
from lit_jax.training.data import open_data
from lit_jax.workdir import Kind, Workdir

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_TABLE = ("train", "format", "split", "image_folder", "image_column", "caption_column", "group_column", "yfcc")


def run(config: Config, model: str, workdir: Path) -> dict[str, Any]:
    """Scores `model` on the config's tasks. Returns the content of results.json."""
    output = Workdir(workdir).for_evaluation()
    with output.claim(Kind.EVAL, config):
        return _run(config, model, workdir, output)


def _run(config: Config, model: str, workdir: Path, output: Workdir) -> dict[str, Any]:
    earlier = output.read_results() if output.results.exists() else None
    tasks = _open_held_out(config, model, workdir) if config.data.eval_share else open_alone(config.data, config.eval)
    loaded = formats.load_model(model)
    digest = bundle.digest(loaded.weights)
    if earlier and earlier["weights"] != digest:
        raise InputError(f"{output} holds the results of another model, {earlier['model']}. Choose another --workdir.")

    compute = Compute.choose(config.precision, kernels=config.kernels)
    scored = Model(loaded, compute, sharding.make_mesh())
    usual = features.for_finished_tower(config.data, _store_folder(config.data, Workdir(workdir), output, loaded))
    image_features = features.precomputed(usual, scored.image_encoder, tasks.wanted)
    evaluation = tasks.evaluate(scored, features.Sides(image_features))
    results = {"format_version": FORMAT_VERSION, "lit_jax": __version__, "model": model, "weights": digest}
    results |= {"precision": str(compute.dtype), **evaluation.record()}
    if hosts.is_lead():
        if earlier and earlier != results:
            _set_aside(output)
        gains.write(output.outcomes, evaluation)
        output.write_results(results)
        report.write(output.path, results, evaluation)
        print(f"\n{evaluation}\n\nWrote {output.results} and {output.report}.")
    hosts.wait_for_all_hosts("evaluated")
    return results


def _open_held_out(config: Config, model: str, workdir: Path) -> Tasks:
    """Tasks with data.eval_share. Of a run that made `model`, or else lies in `workdir`, it takes that run's split."""
    homes = (Workdir.of_model(model), Workdir(workdir))
    runs = [home.training_run() for home in homes if home and home.kind() in (Kind.TRAIN, Kind.AUTO)]
    home = next((run for run in runs if run.has_weights()), None)
    if home is None:
        return open_data(config).tasks
    trained, data = home.read_config()[0], config.data
    if data.train in (None, trained.data.train):
        data = dataclasses.replace(data, **{x: getattr(data, x) or getattr(trained.data, x) for x in _TABLE})
    for field in ("eval_share", "group_column"):
        if getattr(data, field) != (own := getattr(trained.data, field)):
            log.warning("The run in %s had data.%s=%s, so it may have trained on these pairs.", home, field, own)
    return open_data(dataclasses.replace(config, seed=trained.seed, data=data), home, keep=False).tasks


def _set_aside(output: Workdir) -> None:
    """Keeps the same model's earlier results, as results.1.json and so on."""
    for number in itertools.count(1):
        written = (output.results, output.report, output.outcomes)
        kept = {path: path.with_name(f"{path.stem}.{number}{path.suffix}") for path in written}
        if not any(copy.exists() for copy in kept.values()):
            break
    for path, copy in kept.items():
        if path.exists():
            files.copy_file(path, copy)
    log.info("The earlier results are kept as %s.", kept[output.results])


def _store_folder(data: DataConfig, workdir: Workdir, output: Workdir, model: Bundle) -> Path:
    """Returns the folder of the run's store, if the workdir has one that serves this model, and else a new one."""
    if output.path != workdir.path and not data.store and workdir.store.exists():
        try:
            return stores.image_store(workdir.store, model.image, data.store_dtype, subset_of([])).path
        except InputError:
            log.info("The run's embedding store is another image tower's, so this evaluation makes its own.")
    return output.store
