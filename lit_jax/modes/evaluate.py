"""--mode=eval: scores any model, and writes results.json and report.html."""

import dataclasses
import itertools
import logging
from pathlib import Path
from typing import Any

from input_pipeline.embeddings import external
from input_pipeline.embeddings.store import Share, Store
from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax import __version__, formats, sharding
from lit_jax.config import Config, DataConfig
from lit_jax.evaluation.run import open_alone
from lit_jax.evaluation.tasks.task_set import Tasks
from lit_jax.formats import Bundle, bundle
from lit_jax.model import Model
from lit_jax.models.layers import Compute
from lit_jax.reports import report
from lit_jax.runtime import hosts
from lit_jax.training import precompute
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

    wanted = [(images, chosen) for images, chosen in tasks.wanted if external.store_of(images) is None]
    store, mesh = _open_store(config.data, workdir, output, loaded, Share.of(wanted)), sharding.make_mesh()
    if store is not None:
        precompute.fill(store, loaded.image, wanted, config.precision, mesh, config.kernels)
    compute = Compute.choose(config.precision, kernels=config.kernels)
    evaluation = tasks.evaluate(Model(loaded, compute, mesh), store)
    results = {"format_version": FORMAT_VERSION, "lit_jax": __version__, "model": model, "weights": digest}
    results |= {"precision": str(compute.dtype), **evaluation.record()}
    if hosts.is_lead():
        if earlier and earlier != results:
            _set_aside(output)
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
    return open_data(dataclasses.replace(config, seed=trained.seed, data=data), home.path, keep=False).tasks


def _set_aside(output: Workdir) -> None:
    """Keeps the same model's earlier results, as results.1.json and so on."""
    for number in itertools.count(1):
        kept = {path: path.with_name(f"{path.stem}.{number}{path.suffix}") for path in (output.results, output.report)}
        if not any(copy.exists() for copy in kept.values()):
            break
    for path, copy in kept.items():
        if path.exists():
            files.copy_file(path, copy)
    log.info("The earlier results are kept as %s.", kept[output.results])


def _open_store(data: DataConfig, workdir: Path, output: Workdir, model: Bundle, share: Share) -> Store | None:
    if data.store == "off":
        return None
    if data.store:
        return precompute.store_at(files.path(data.store), model.image, data.store_dtype, share)
    if output.path != workdir and Workdir(workdir).store.exists():
        try:
            return precompute.store_at(Workdir(workdir).store, model.image, data.store_dtype, share)
        except InputError:
            log.info("The run's embedding store is another image tower's, so this evaluation makes its own.")
    return precompute.store_at(output.store, model.image, data.store_dtype, share)
