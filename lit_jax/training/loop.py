"""Steps, from the latest checkpoint to the last."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from input_pipeline.batches import Batch
from input_pipeline.errors import InputError
from lit_jax import sharding
from lit_jax.config import Config
from lit_jax.evaluation.scores import lower_is_better
from lit_jax.models.two_tower import Weights
from lit_jax.training.checkpoints import Checkpoints
from lit_jax.training.monitor import Monitor
from lit_jax.training.preemption import Preemption, Stopped
from lit_jax.training.prefetch import Prefetcher
from lit_jax.training.step import Frozen, Trainer

log = logging.getLogger(__name__)

Scores = dict[str, float]


def fit(
    trainer: Trainer,
    trained: Weights,
    frozen: Frozen,
    batches: Callable[[range], Iterator[Batch]],
    evaluate: Callable[[Weights, int], Scores],
    workdir: Path,
) -> tuple[Weights, int]:
    """The trained weights of the run's model, and their step: the last, or the best."""
    config, steps, mesh = trainer.config, trainer.steps, trainer.mesh
    with ExitStack() as stack:
        checkpoints = stack.enter_context(closing(Checkpoints(workdir / "checkpoints", config.keep_checkpoints)))
        like, start = trainer.abstract_state(trained), max(checkpoints.steps, default=0)
        if start:
            log.info("Resuming from step %d.", start)
        state = checkpoints.restore(start, like) if start else trainer.initial_state(trained)
        on_devices = (sharding.distribute(batch, mesh) for batch in batches(range(start, steps)))
        feed = stack.enter_context(closing(Prefetcher(on_devices)))
        scores = {} if start else evaluate(state.weights, 0)
        merit(config, scores)  # a name that is no score fails now
        monitor = stack.enter_context(closing(Monitor(config, workdir, start, steps)))
        interrupts = stack.enter_context(closing(Preemption(mesh, config.checkpoint_minutes)))
        if scores:
            monitor.write(0, scores)

        for step in range(start + 1, steps + 1):
            batch, waited = feed.take(running=state.step)
            monitor.profile(step)
            state, metrics = trainer.step(state, frozen, batch)
            last, request = step == steps, interrupts.poll()
            due = last or (config.eval_every and step % config.eval_every == 0)
            scores = evaluate(state.weights, step) if due else {}
            monitor.add(step, metrics, scores, waited)
            checkpoints.check()
            rating = merit(config, scores)
            best = rating is not None and rating > checkpoints.best_merit
            if last or best or request.save or step % config.checkpoint_every == 0:
                monitor.flush()  # a checkpoint's steps are in the journal before it exists
                if last or not monitor.streak:
                    checkpoints.save(step, state, rating)
                    interrupts.saved()
            if request.signal and not last:
                checkpoints.wait()
                raise Stopped(request.signal, max(checkpoints.steps, default=None))

        if number := interrupts.unanswered():
            checkpoints.wait()
            raise Stopped(number, steps)
        if config.final_model == "best" and checkpoints.best not in (None, steps):
            checkpoints.wait()
            return checkpoints.weights(checkpoints.best, like.weights), checkpoints.best
    return state.weights, steps


def merit(config: Config, scores: Scores) -> float | None:
    """What makes one checkpoint better than another."""
    if not scores:
        return None
    if config.best_score is None and "text_to_image_r1" in scores:
        return (scores["text_to_image_r1"] + scores["image_to_text_r1"]) / 2
    name = config.best_score or next(iter(scores))
    if name not in scores:
        raise InputError(f"best_score={name} is none of this run's scores: {', '.join(scores)}.")
    return -scores[name] if lower_is_better(name) else scores[name]
