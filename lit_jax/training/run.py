"""A whole run: check everything, embed, train, and write the model and its results."""

import logging
from pathlib import Path

import numpy as np
from jax.sharding import Mesh

from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax import formats, sharding
from lit_jax.config import Config
from lit_jax.evaluation.results import Evaluation
from lit_jax.models.two_tower import Weights
from lit_jax.runtime import hosts
from lit_jax.training import build, finish, initial_model, loop, precompute, summary, workdir_lock
from lit_jax.training import workdir as workdirs
from lit_jax.training.data import open_data

log = logging.getLogger(__name__)


def train(config: Config, workdir: Path, mesh: Mesh | None = None, *, accept_changes: bool = False) -> finish.Results:
    """Starts or resumes the run in `workdir`, and returns the content of its results.json."""
    # Before any download, what no consent can change. Consent is asked for below, when all changes are known.
    workdirs.check(workdir, config, {}, accept_changes=True)
    run = build.Run(config, mesh, workdir)
    digests = _check(run, workdir, accept_changes)
    workdirs.check_shared(workdir)
    with workdir_lock.exclusive(workdir):
        changes = workdirs.check(workdir, config, digests, accept_changes)  # another run may just have ended
        if not changes and workdirs.is_finished(workdir, config):
            log.info("The run in %s has already finished.", workdir)
            return summary.show(files.read_json(workdir / "results.json"), workdir)
        for change in changes:
            log.warning("Going on although %s.", change)
        return summary.show(_train(run, workdir, digests), workdir)


def embed(config: Config, workdir: Path, mesh: Mesh | None = None) -> None:
    """Makes or extends the embedding store, and nothing else."""
    if reason := precompute.obstacle(config.data, config.augment, config.locking):
        raise InputError(f"This config uses no embedding store: {reason}.")
    data = open_data(config)
    tower = initial_model.image_tower(config, formats.load_model(config.init) if config.init else None)
    store = precompute.open_store(config.data, config.augment, config.locking, workdir, tower)
    assert store is not None
    precompute.fill(store, tower, data.images(), config.precision, mesh or sharding.make_mesh())
    finish.count_unreadable(data)
    log.info("%s holds %d pictures.", store.path, len(store))


def _check(run: build.Run, workdir: Path, accept_changes: bool) -> workdirs.Digests:
    """Refuses a workdir or store of another run, and hosts that disagree. Returns the digests of what the run reads."""
    config, steps = run.config, run.trainer.steps
    if steps < (saved := workdirs.last_saved(workdir)) and accept_changes:
        raise InputError(f"{workdir} is at step {saved}, past the {steps} steps that are asked for.")
    digests = run.data.digests() | workdirs.model_digests(config, run.start, run.teacher)
    workdirs.check(workdir, config, digests, accept_changes)
    everything = workdirs.fingerprint((steps, config.seed, config.batch_size, sorted(digests.items())))
    if np.ptp(hosts.from_all_hosts(np.uint32(int(everything[:8], 16)))):
        raise InputError("The hosts disagree on the data, weights or settings. Give all the same files and flags.")
    run.teacher_store, run.store  # noqa: B018  (opening them checks them)
    return digests


def _train(run: build.Run, workdir: Path, digests: workdirs.Digests) -> finish.Results:
    config, trainer, tasks = run.config, run.trainer, run.data.tasks
    summary.announce(trainer, run.plan, run.trained, run.feeds[0].texts)
    summary.warn_of_leaks(run.data)
    run.precompute()
    hosts.wait_for_all_hosts("checked")
    if hosts.is_lead():
        workdirs.record(workdir, config, digests)
    hosts.wait_for_all_hosts("recorded")
    evaluations: dict[int, Evaluation] = {}

    def evaluate(weights: Weights, step: int) -> loop.Scores:
        if not tasks:
            return {}
        if step < trainer.steps:
            return tasks.scores(run.model(weights), run.store)
        evaluations[step] = tasks.evaluate(run.model(weights), run.store)
        return evaluations[step].scores

    weights, step = loop.fit(trainer, run.trained, run.frozen(), run.batches, evaluate, workdir)
    model = run.model(weights)
    evaluation = evaluations.get(step) or tasks.evaluate(model, run.store)
    saw_all = trainer.steps * config.batch_size >= run.plan.sampler.examples
    return finish.write(config, workdir, model, step, evaluation, run.data, run.store, saw_all)
