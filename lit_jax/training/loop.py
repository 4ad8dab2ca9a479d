"""The training loop: steps, evaluations and checkpoints, from the latest checkpoint to the last step."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from input_pipeline.batches import Batch
from lit_jax import sharding
from lit_jax.evaluation.results import Evaluation
from lit_jax.model import NotFinite
from lit_jax.models.two_tower import Weights
from lit_jax.runtime import hosts
from lit_jax.training import best
from lit_jax.training.checkpoints.manager import Checkpoints, Damaged
from lit_jax.training.divergence import Diverged
from lit_jax.training.logging.monitor import Monitor
from lit_jax.training.preemption import Preemption, Stopped
from lit_jax.training.prefetch import Prefetcher
from lit_jax.training.step import Frozen, State, Trainer

log = logging.getLogger(__name__)

Callback = Callable[[int, dict[str, float]], object]

LOSS_MARGIN = 1.05  # without held-out data, a loss must rise by this factor to count as worse


@dataclasses.dataclass(frozen=True)
class Settings:
    """The config's fields that the loop reads."""

    batch_size: int
    log_every: int
    eval_every: int | None
    profile_step: int | None
    checkpoint_every: int | None
    checkpoint_minutes: float | None
    keep_checkpoints: int
    max_skipped_steps: int
    best_score: str | None
    final_model: str
    patience: int | None = None


class Outcome(NamedTuple):
    weights: Weights  # the model's trained weights
    model_step: int  # their step: the last, or the best
    evaluation: Evaluation  # of those weights
    step: int  # the last that was taken
    scores_before: dict[str, float]
    decline: str | None  # how the last step is worse than the start, if it is
    interrupted: bool = False  # by a callback, so that the same call goes on


@dataclasses.dataclass
class Loop:
    """One run's steps. With several hosts, all run it, and all take each decision alike."""

    trainer: Trainer
    settings: Settings
    frozen: Frozen
    batches: Callable[[range], Iterator[Batch]]  # this host's rows of the given steps
    evaluate: Callable[[Weights, bool], Evaluation]  # of trained weights; True asks for the slow scores too
    callbacks: Sequence[Callback] = ()

    def fit(self, initial: Weights, workdir: Path) -> Outcome:
        """Trains from the latest checkpoint in `workdir`, or else from the `initial` weights.

        Raises:
            Diverged: if training breaks the weights. The checkpoints that remain were seen to work.
            Stopped: after a signal, once a checkpoint is saved.
        """
        trainer, settings, steps = self.trainer, self.settings, self.trainer.steps
        before = self.evaluate(initial, False).scores
        start_merit = best.merit(before, settings.best_score)
        with ExitStack() as stack:
            checkpoints = stack.enter_context(closing(Checkpoints(workdir / "checkpoints", settings.keep_checkpoints)))
            like = trainer.abstract_state(initial)
            state, start = checkpoints.resume(like) or (trainer.initial_state(initial), 0)
            if start:
                log.info("Resuming from step %d.", start)
            feed = stack.enter_context(closing(Prefetcher(self._on_devices(range(start, steps)))))
            monitor = stack.enter_context(closing(self._monitor(workdir, start)))
            preemption = stack.enter_context(closing(Preemption(trainer.mesh, settings.checkpoint_minutes)))
            stack.callback(lambda: checkpoints.confirm(monitor.working))  # when a step fails, too
            monitor.write_start(before)
            listening = _on_any_host(bool(self.callbacks))
            ended = start == steps or self._out_of_patience(start, checkpoints.best(start_merit)[0])
            done = ended or bool(listening and before and not start and self._call_back(0, before))
            step, signal, batch, evaluation = start, None, None, None

            while not (done or signal):
                step += 1
                batch, waited = feed.take(running=state.step)
                monitor.profile(step)
                state, metrics = trainer.step(state, self.frozen, batch)
                signal, save = preemption.poll()
                done = ended = step == steps
                evaluation = self._evaluate(state, step, done) if done or _due(step, settings.eval_every) else None
                scores = evaluation.scores if evaluation is not None else {}
                logged = bool(done or scores or _due(step, settings.log_every))
                monitor.add(step, metrics, scores, waited, logged)
                if listening and logged and self._call_back(step, monitor.latest()) and not done:
                    done, evaluation = True, self._evaluate(state, step, True)
                    if scores := evaluation.scores:
                        self._call_back_again(monitor, step, scores)
                merit = best.merit(scores, settings.best_score)
                is_best = merit is not None and merit > checkpoints.best(start_merit)[1]
                if scores and not (done or is_best) and self._out_of_patience(step, checkpoints.best(start_merit)[0]):
                    log.info("Stopping at step %d: %d evaluations have brought no new best.", step, settings.patience)
                    done, ended, evaluation = True, True, self._evaluate(state, step, True)
                if done or save or is_best or _due(step, settings.checkpoint_every):
                    monitor.flush()  # a checkpoint's steps are in metrics.jsonl before it exists
                    checkpoints.confirm(monitor.working)
                    checkpoints.save(step, state, merit)
                    preemption.saved()
                checkpoints.confirm(monitor.working)

            if done and evaluation is None:  # no step was left to take
                evaluation = self._evaluate(state, step, True)
            # A copy on the host, because the test of the last update uses up the state.
            weights = jax.device_get(sharding.gather(state.weights, trainer.mesh)) if done else {}
            compare = initial if done and not before else None
            decline = self._try_last_update(state, step, None if monitor.streak else batch, compare) if step else None
            checkpoints.confirm(step)
            checkpoints.wait()
            if signal := preemption.received():
                raise Stopped(signal, step)

            assert evaluation is not None
            decline = decline or best.decline(before, evaluation.scores, settings.best_score)
            outcome = Outcome(weights, step, evaluation, step, before, decline, not ended)
            if (settings.final_model == "best" or settings.patience) and start_merit is not None:
                return self._with_best_model(outcome, checkpoints, initial, like.weights)
            return outcome

    def _out_of_patience(self, step: int, best_step: int) -> bool:
        patience, every = self.settings.patience, self.settings.eval_every
        return bool(patience and every and _due(step, every) and step - best_step >= patience * every)

    def _monitor(self, workdir: Path, start: int) -> Monitor:
        settings = self.settings
        return Monitor(
            workdir, start, self.trainer.steps, settings.batch_size, settings.max_skipped_steps, settings.profile_step
        )

    def _on_devices(self, steps: range) -> Iterator[Batch]:
        return (sharding.distribute(batch, self.trainer.mesh) for batch in self.batches(steps))

    def _evaluate(self, state: State, step: int, full: bool) -> Evaluation:
        try:
            return self.evaluate(state.weights, full)
        except NotFinite:
            raise Diverged(step, "the model's embeddings are not finite") from None

    def _call_back(self, step: int, metrics: dict[str, float]) -> bool:
        """Calls each callback. Returns whether one returned True, on any host."""
        return _on_any_host(stop_is_asked(self.callbacks, step, metrics))

    def _call_back_again(self, monitor: Monitor, step: int, scores: dict[str, float]) -> None:
        """Reports the evaluation that follows a stop."""
        if scores.keys() - (metrics := monitor.latest()).keys():
            monitor.write(step, scores)
            self._call_back(step, metrics | scores)

    def _try_last_update(self, state: State, step: int, batch: Batch | None, initial: Weights | None) -> str | None:
        """Tests the final weights with one more step, whose update is dropped. It uses up `state`.

        The loss of each step tests the update before it, which leaves only the last one untested. Reusing the
        compiled step costs neither a compilation nor memory.

        Args:
            state: the state after `step`.
            step: the last step.
            batch: that step's batch, unless it was skipped. Without one, recent batches are read again.
            initial: the starting weights, if their loss on the same batch is to be compared.

        Returns:
            How the loss has risen since the start, if it has.
        """
        recent = range(max(0, step - self.settings.max_skipped_steps), step)
        for trial in self._on_devices(recent) if batch is None else [batch]:
            state, after = self.trainer.step(state, self.frozen, trial)
            if not after["streak"].item():
                break
        else:
            raise Diverged(step, "after the last update, the loss or its gradient is not finite")
        if initial is None:
            return None
        state = state._replace(weights=sharding.shard(initial, self.trainer.mesh), step=state.step - 1)
        then, now = self.trainer.step(state, self.frozen, trial)[1]["loss"].item(), after["loss"].item()
        worse = now > LOSS_MARGIN * then + 0.01
        return f"the loss on the last batch is {now:.3g}, and {then:.3g} with the starting weights" if worse else None

    def _with_best_model(self, last: Outcome, checkpoints: Checkpoints, initial: Weights, like: Weights) -> Outcome:
        start_merit = best.merit(last.scores_before, self.settings.best_score)
        while True:
            step, merit = checkpoints.best(start_merit)
            if step == last.step or (best.merit(last.evaluation.scores, self.settings.best_score) or 0) > merit:
                return last
            try:
                weights = checkpoints.weights(step, like) if step else initial
                return last._replace(weights=weights, model_step=step, evaluation=self.evaluate(weights, True))
            except Damaged as fault:
                checkpoints.set_aside(step, fault)


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def stop_is_asked(callbacks: Sequence[Callback], step: int, metrics: dict[str, float]) -> bool:
    """Calls every callback. Only True asks for a stop, since a lambda may return anything."""
    answers = [callback(step, dict(metrics)) for callback in callbacks]
    return any(answer is True or answer is np.True_ for answer in answers)


def _on_any_host(flag: bool) -> bool:
    return bool(hosts.from_all_hosts(np.bool_(flag)).any())
