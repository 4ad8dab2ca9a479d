"""A whole run: check everything, embed, train, and write the model and its results."""

import dataclasses
import logging
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from input_pipeline.batches import batches
from input_pipeline.embeddings.store import Store
from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax import formats, sharding
from lit_jax.config import Config
from lit_jax.evaluation.results import Evaluation
from lit_jax.inference import Model
from lit_jax.models import two_tower
from lit_jax.models.two_tower import Weights
from lit_jax.runtime import hosts
from lit_jax.training import finish, fitting, initial_model, locked_towers, loop, precompute, summary, workdir_lock
from lit_jax.training import workdir as workdirs
from lit_jax.training.data import count_steps, make_feed, make_plan, open_data
from lit_jax.training.step import Frozen, Trainer

log = logging.getLogger(__name__)


def train(config: Config, workdir: Path, mesh: Mesh | None = None, *, accept_changes: bool = False) -> finish.Results:
    """Starts or resumes the run in `workdir`, and returns the content of its results.json."""
    run = Run(config, workdir, mesh or sharding.make_mesh(fsdp=config.fsdp), accept_changes)
    workdirs.check_shared(workdir)
    with workdir_lock.exclusive(workdir):
        changes = workdirs.check(workdir, config, run.digests, accept_changes)  # another run may just have ended
        if not changes and workdirs.is_finished(workdir, config):
            log.info("The run in %s has already finished.", workdir)
            return summary.show(files.read_json(workdir / "results.json"), workdir)
        for change in changes:
            log.warning("Going on although %s.", change)
        return summary.show(run.train(), workdir)


def embed(config: Config, workdir: Path, mesh: Mesh | None = None) -> None:
    """Makes or extends the embedding store, and nothing else."""
    if reason := precompute.obstacle(config):
        raise InputError(f"This config uses no embedding store: {reason}.")
    data = open_data(config)
    tower = initial_model.image_tower(config, formats.load_model(config.init) if config.init else None)
    store = precompute.open_store(config, workdir, tower)
    assert store is not None
    precompute.fill(store, tower, data.images(), config, mesh or sharding.make_mesh())
    finish.count_unreadable(data)
    log.info("%s holds %d pictures.", store.path, len(store))


class Run:
    def __init__(self, config: Config, workdir: Path, mesh: Mesh, accept_changes: bool) -> None:
        """Opens and checks everything, and writes nothing."""
        self.config, self.workdir, self.mesh = config, workdir, mesh
        # Before any download, what no consent can change. Consent is asked for below, when all changes are known.
        workdirs.check(workdir, config, {}, accept_changes=True)
        self.data = data = open_data(config)
        settled = fitting.with_microbatches(config, mesh) if config.microbatch_size == "auto" else config
        self.plan = make_plan(settled, data.train, mesh)
        steps = count_steps(config, self.plan)
        if steps < (saved := workdirs.last_saved(workdir)) and accept_changes:
            raise InputError(f"{workdir} is at step {saved}, past the {steps} steps that are asked for.")
        self.start = start = initial_model.assemble(config, data.train, self._random)
        self.teacher = teacher = formats.load_model(config.loss.teacher) if config.loss.teacher else None
        self.trainer = Trainer(settled, steps, mesh, start.spec, teacher.spec if teacher else None)
        self.trained, self.locked = locked_towers.split(config, start.spec, start.weights)
        self.digests = data.digests() | workdirs.model_digests(config, start, teacher)
        workdirs.check(workdir, config, self.digests, accept_changes)
        everything = workdirs.fingerprint((steps, config.seed, config.batch_size, sorted(self.digests.items())))
        if np.ptp(hosts.from_all_hosts(np.uint32(int(everything[:8], 16)))):
            raise InputError("The hosts disagree on the data, weights or settings. Give all the same files and flags.")
        self.store = store = precompute.open_store(config, workdir, start.image)
        self.teacher_store = precompute.open_teacher_store(config, workdir, teacher.image, store) if teacher else None

    def train(self) -> finish.Results:
        config, plan, teacher, tasks = self.config, self.plan, self.teacher, self.data.tasks
        feed = make_feed(config, plan, self.start, self.store)
        teacher_feed = make_feed(config, plan, teacher, self.teacher_store) if teacher else None
        summary.announce(self.trainer, plan, self.trained, feed.texts)
        summary.warn_of_leaks(self.data)
        if self.store is not None:
            precompute.fill(self.store, self.start.image, self.data.images(), config, self.mesh)
        if teacher and self.teacher_store is not None:
            precompute.fill(self.teacher_store, teacher.image, self.data.images()[:1], config, self.mesh)
        hosts.wait_for_all_hosts("checked")
        if hosts.is_lead():
            workdirs.record(self.workdir, config, self.digests)
        hosts.wait_for_all_hosts("recorded")

        taught = _in_use(teacher.weights, self.teacher_store) if teacher else {}
        frozen = sharding.shard(Frozen(_in_use(self.locked, self.store), taught), self.mesh)
        evaluations: dict[int, Evaluation] = {}

        def evaluate(weights: Weights, step: int) -> loop.Scores:
            if not tasks:
                return {}
            if step < self.trainer.steps:
                return tasks.scores(self._model(weights), self.store)
            evaluations[step] = tasks.evaluate(self._model(weights), self.store)
            return evaluations[step].scores

        weights, step = loop.fit(
            self.trainer,
            self.trained,
            frozen,
            lambda steps: batches(plan, steps, feed, teacher_feed),
            evaluate,
            self.workdir,
        )
        model = self._model(weights)
        evaluation = evaluations.get(step) or tasks.evaluate(model, self.store)
        saw_all = self.trainer.steps * config.batch_size >= plan.sampler.examples
        return finish.write(config, self.workdir, model, step, evaluation, self.data, self.store, saw_all)

    def _random(self, part: str, spec: two_tower.Part, seed: int) -> Weights:
        """Under FSDP they are made in their shards, and no device or host ever holds them whole."""
        if self.mesh.shape["fsdp"] == 1:
            return jax.device_get(two_tower.random_weights(part, spec, seed))
        shardings = sharding.in_shards(two_tower.part_shapes(part, spec), self.mesh)
        return jax.jit(lambda: two_tower.random_weights(part, spec, seed), out_shardings=shardings)()

    def _model(self, trained: Weights) -> Model:
        whole = dataclasses.replace(self.start, weights=self.locked | sharding.gather(trained, self.mesh))
        return Model(whole, self.trainer.compute, self.mesh)


def _in_use(weights: Weights, store: Store | None) -> Weights:
    """With a store, the image tower need not take room on the devices."""
    return {name: x for name, x in weights.items() if store is None or not name.startswith("image.")}
