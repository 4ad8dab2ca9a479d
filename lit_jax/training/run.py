"""A whole run: check everything, embed, train, and write the model and its results."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from input_pipeline.errors import InputError
from lit_jax import formats, sharding
from lit_jax.config import Config, flatten
from lit_jax.evaluation.results import Evaluation
from lit_jax.runtime import hosts
from lit_jax.training import baseline, blend, build, divergence, finish, held_out, loop, precompute, resuming
from lit_jax.training.callbacks import Callback
from lit_jax.training.data import Data, open_data
from lit_jax.training.init import initial_model, token_space
from lit_jax.training.logging import summary
from lit_jax.training.logging.trackers import check_installed, tracking
from lit_jax.training.loop_settings import LoopSettings
from lit_jax.workdir import Digests, Kind, Workdir

log = logging.getLogger(__name__)


def train(
    config: Config,
    workdir: Path,
    mesh: Mesh | None = None,
    *,
    accept_changes: bool = False,
    callbacks: Sequence[Callback] = (),
    data: Data | None = None,
    show: bool = True,
) -> finish.Results:
    """Starts or resumes the run in `workdir`.

    Args:
        config: the whole run's settings.
        workdir: where the run keeps its checkpoints, model and results.
        mesh: the devices to train on. By default, all of them.
        accept_changes: resume although the config or the data has changed.
        callbacks: functions `callback(step, metrics)`, called for each logged step and each evaluation. If one
            returns True, the run finishes with that step's model, and a later call goes on from there.
        data: stands in for the sources that the config names.
        show: print the scores and where the model is. Warnings are logged either way.

    Returns:
        What results.json holds.

    Raises:
        InputError: for any fault that the user can mend, divergence and a full disk among them.
        KeyboardInterrupt: after Ctrl-C, SIGTERM or SIGHUP, once a checkpoint is saved.
    """
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError("callbacks must be a list of functions, each of which takes a step and its metrics.")
    check_installed(config.tracker)
    Workdir(workdir).check(Kind.TRAIN, config)
    config = resuming.as_started(Workdir(workdir), config)
    # Before any download, what no consent can change. Consent is asked for below, when all changes are known.
    resuming.check(Workdir(workdir), config, {}, accept_changes=True)
    run = build.Run(config, mesh, workdir, data)
    config, digests = run.config, _check(run, workdir, accept_changes)
    with Workdir(workdir).claim(Kind.TRAIN, config):
        changes = resuming.check(Workdir(workdir), config, digests, accept_changes)  # another run may just have ended
        if not changes and resuming.is_finished(Workdir(workdir), config):
            log.info("The run in %s has already finished.", workdir)
            results = Workdir(workdir).read_results()
        else:
            for change in changes:
                log.warning("Going on although %s.", change)
            with tracking(config.tracker, flatten(config), workdir) as trackers:
                _prepare(run, workdir, digests)
                results = _finish(run, workdir, _fit(run, workdir, [*trackers, *callbacks]))
    if hosts.is_lead():
        if show:
            summary.show(results, workdir)
        for warning in results.get("warnings", ()):
            log.warning(warning)
    return results


def embed(config: Config, workdir: Path, mesh: Mesh | None = None) -> None:
    """Makes or extends the embedding store, and nothing else."""
    reason = precompute.obstacle(config.data, config.augment, config.locking)
    if reason and not precompute.stores_captions(config):
        raise InputError(f"This config uses no embedding store: {reason}.")
    config = resuming.as_started(Workdir(workdir), config)
    data = open_data(config, workdir)
    config, path = token_space.within_disk(config, data, workdir), precompute.folder(config.data, workdir)
    finished = formats.load_model(config.init) if config.init else None
    how = (config.precision, mesh or sharding.make_mesh(), config.kernels, data.lanes)
    if not reason:
        image = initial_model.image_tower(config, finished)
        precompute.fill(
            precompute.store_at(path, image, config.data.store_dtype, data.share()), image, data.images(), *how
        )
    if precompute.stores_captions(config):
        text = initial_model.text_tower(config, data.sample, finished)
        store = precompute.caption_store_in(path, text, config.data.store_dtype, data.share(data.captions))
        precompute.fill(store, text, data.captions, *how)
    data.check_unreadable()
    finish.count_unreadable(data)
    log.info("The embeddings are in %s.", path)


def _check(run: build.Run, workdir: Path, accept_changes: bool) -> Digests:
    """Refuses a workdir or store of another run, and hosts that disagree. Returns the digests of what the run reads."""
    config, steps = run.config, run.trainer.steps
    if steps < (saved := resuming.last_saved(Workdir(workdir))) and accept_changes:
        raise InputError(f"{workdir} is at step {saved}, past the {steps} steps that are asked for.")
    digests = run.data.digests() | resuming.model_digests(config, run.start, run.teacher)
    resuming.check(Workdir(workdir), config, digests, accept_changes)
    everything = resuming.fingerprint((steps, config.seed, config.batch_size, sorted(digests.items())))
    if np.ptp(hosts.from_all_hosts(np.uint32(int(everything[:8], 16)))):
        raise InputError("The hosts disagree on the data, weights or settings. Give all the same files and flags.")
    run.teacher_store, run.store, run.caption_store  # noqa: B018  (opening them checks them)
    if config.baseline:
        formats.load_model(config.baseline, weights=False)
    return digests


def _prepare(run: build.Run, workdir: Path, digests: Digests) -> None:
    """Says what the run will do, fills its stores, and records it in the workdir."""
    config = run.config
    pairs = summary.describe(run.data, run.texts)
    summary.warn_of_leaks(run.data)
    run.data.check_unreadable()
    run.precompute()
    run.data.check_unreadable()
    run.fit_heads()
    if run.trainer.steps:
        summary.announce(run.trainer, pairs, run.trained, config.locking, config.loss.name, config.batch_size)
    hosts.wait_for_all_hosts("checked")
    if hosts.is_lead():
        if run.data.split:
            held_out.write(run.data.split, workdir, config.data)
        Workdir(workdir).write_config(config, digests)
        summary.write_parameters(Workdir(workdir).parameters, run.trained, run.locked)
    hosts.wait_for_all_hosts("recorded")


def _fit(run: build.Run, workdir: Path, callbacks: Sequence[Callback]) -> loop.Outcome:
    config, tasks, evaluate = run.config, run.data.tasks, run.evaluate
    if not run.trainer.steps:
        evaluation = evaluate(run.trained, True)
        for callback in callbacks if tasks else ():
            callback(0, evaluation.scores)
        return loop.Outcome(run.trained, 0, evaluation, 0, Evaluation(), None)
    settings = LoopSettings.of(config, run.trainer.steps)
    try:
        return loop.Loop(run.trainer, settings, run.frozen(), run.batches, evaluate, callbacks).fit(
            run.trained, Workdir(workdir)
        )
    except divergence.Diverged as error:
        error.args = (f"{error} {divergence.advice(config.optimizer, resuming.last_saved(Workdir(workdir)))}",)
        raise


def _finish(run: build.Run, workdir: Path, outcome: loop.Outcome) -> finish.Results:
    """Uses the model before writing it, so that one whose embeddings are not finite is never written."""
    config, data, more = run.config, run.data, dict[str, Any]()
    if config.blend and outcome.model_step:
        start, end = (run.merged(weights) for weights in (run.trained, outcome.weights))
        outcome, more["blend"] = blend.choose(
            outcome._replace(weights=end), start, config.blend, run.evaluate, config.best_score
        )
    model = run.model(outcome.weights)
    if config.baseline:
        more["baseline"] = baseline.score(config.baseline, data.tasks, run.trainer.compute, workdir)
    scores, saw_all = outcome.evaluation.scores, outcome.step * config.batch_size >= run.plan.sampler.examples
    if count := (1000 * saw_all if config.least_aligned is None else config.least_aligned):
        path = Workdir(workdir).least_aligned
        scores = scores | finish.list_least_aligned(path, model, data, run.store, count, outcome.evaluation)
    more |= {
        "scores": scores,
        "searches": data.tasks.search(model, run.store, config.searches),
        "unreadable_pictures": finish.count_unreadable(data),
        "stopped_early": outcome.stopped_early,
    }
    return finish.write(workdir, model, outcome, more, dataclasses.asdict(config))
