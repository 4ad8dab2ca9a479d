"""The training loop, from the latest checkpoint to the last step.

`_take_steps` is the loop itself. `fit` opens what it needs, and `_finish` turns its last state into the run's model.
When to stop is in stopping.py, and when to save in saving.py. With several hosts, all run this code and take each
decision alike.

The update that breaks the weights shows only in the loss of the next step. So a checkpoint is provisional until a later
step has tested its weights, and is then confirmed. No step follows the last one, so `_save_and_test` takes one more.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import jax

from input_pipeline.batches import Batch
from lit_jax import sharding
from lit_jax.evaluation.results import Evaluation
from lit_jax.model import NotFinite
from lit_jax.models.two_tower import Weights
from lit_jax.training import best, last_update, stopping
from lit_jax.training.callbacks import Callback, Callbacks
from lit_jax.training.checkpoints.manager import Checkpoints
from lit_jax.training.divergence import Diverged
from lit_jax.training.logging.monitor import Monitor
from lit_jax.training.loop_settings import LoopSettings
from lit_jax.training.preemption import Preemption, Requests, Stopped
from lit_jax.training.prefetch import Prefetcher
from lit_jax.training.saving import Saver
from lit_jax.training.step import Frozen, State, Trainer
from lit_jax.training.stopping import Stop
from lit_jax.workdir import Workdir

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """What training gave."""

    weights: Weights  # the model's trained weights
    model_step: int  # their step: the last, or the best
    evaluation: Evaluation  # of those weights
    step: int  # the last that was taken
    before: Evaluation  # of the starting weights
    decline: str | None  # how the last step is worse than the start, if it is
    stopped_early: bool = False  # by a callback. Calling `fit` again resumes.
    warnings: Sequence[str] = ()  # what the last step's metrics show to be wrong


class _Helpers(NamedTuple):
    """What works beside the loop."""

    monitor: Monitor  # logs each step's metrics, and raises if they show divergence
    callbacks: Callbacks  # shows the logged metrics to the user's functions
    preemption: Preemption  # watches for signals and the clock
    saver: Saver  # writes checkpoints


class _LastStep(NamedTuple):
    """Where the loop stopped, and why."""

    stop: Stop
    step: int
    state: State
    evaluation: Evaluation  # empty if that step was not evaluated
    batch: Batch | None  # None if the run stopped before it took a step


@dataclasses.dataclass(frozen=True)
class Loop:
    """Trains weights on a source of batches."""

    trainer: Trainer  # has the compiled step
    settings: LoopSettings
    frozen: Frozen  # the locked weights, which the step reads and never changes
    batches: Callable[[range], Iterator[Batch]]  # gives this host's rows of the given steps, counted from 0
    evaluate: Callable[[Weights, bool], Evaluation]  # scores weights; True adds the slow scores and the examples
    callbacks: Sequence[Callback] = ()

    def fit(self, initial: Weights, workdir: Workdir) -> Outcome:
        """Trains from the latest checkpoint in `workdir`, or else from the `initial` weights.

        Raises:
            Diverged: if training breaks the weights. The checkpoints that remain were seen to work.
            Stopped: after a signal, once a checkpoint is saved. An error in a callback also waits for one.
        """
        settings = self.settings
        before = self.evaluate(initial, False)
        with contextlib.ExitStack() as stack:
            checkpoints = stack.enter_context(closing(Checkpoints(workdir.checkpoints, settings.keep_checkpoints)))
            state, start = self._restore(checkpoints, initial)
            batches = stack.enter_context(closing(Prefetcher(self._on_devices(range(start, settings.steps)))))
            monitor = stack.enter_context(closing(Monitor(workdir, start, settings)))
            preemption = Preemption(self.trainer.mesh, settings.checkpoint_minutes)
            stack.enter_context(closing(preemption))
            saver = Saver(settings, checkpoints, monitor, preemption, before.scores)
            stack.callback(saver.confirm_tested)  # if a step fails, the checkpoints that worked are kept
            helpers = _Helpers(monitor, Callbacks(self.callbacks), preemption, saver)

            monitor.write_start(before.scores)
            if start == 0 and before.scores:
                helpers.callbacks.call(0, before.scores)
            last = self._take_steps(state, start, batches, helpers)
            return self._finish(last, initial, before, helpers)

    def _take_steps(self, state: State, step: int, batches: Prefetcher[Batch], helpers: _Helpers) -> _LastStep:
        """Trains on from `step` until there is a reason to stop."""
        settings = self.settings
        monitor, callbacks, preemption, saver = helpers
        batch, evaluation = None, Evaluation()
        # A resumed run may have no step left, and a callback may have asked to stop at step 0.
        stop = stopping.reason(settings, step, saver.best_step(step, {}), callbacks, Requests())

        while stop is None:
            step += 1
            # Waiting for a batch counts only once the devices have finished the step before.
            batch, seconds_waited = batches.take(running=state.step)
            monitor.profile(step)
            state, metrics = self.trainer.step(state, self.frozen, batch)

            evaluation = Evaluation()
            if settings.evaluates_at(step):
                evaluation = self._evaluate(state, step, full=step == settings.steps)
            scores = evaluation.scores

            # The monitor reads metrics a few steps late, so that the devices never wait. For a callback, they must.
            monitor.add(step, metrics, scores, seconds_waited)
            if callbacks.exist and settings.logs_at(step):
                callbacks.call(step, monitor.latest())

            requests = preemption.poll()  # to save, or to stop for a signal
            stop = stopping.reason(settings, step, saver.best_step(step, scores), callbacks, requests)
            if stop is None:  # `_finish` saves the last step
                saver.after_step(step, state, scores, requests)

        return _LastStep(stop, step, state, evaluation, batch)

    def _finish(self, last: _LastStep, initial: Weights, before: Evaluation, helpers: _Helpers) -> Outcome:
        """Evaluates and saves the last step, and chooses the run's model."""
        if last.stop is Stop.ABORTED:  # by a signal, or by an error in a callback
            self._save_and_test(last, helpers)
            raise self._error_to_raise(last.step, helpers)

        last = last._replace(evaluation=self._final_evaluation(last, helpers))
        scores = last.evaluation.scores
        # A copy on the host, because the extra step in `_save_and_test` donates the state.
        weights = jax.device_get(sharding.gather(last.state.weights, self.trainer.mesh))
        if before.scores:
            self._save_and_test(last, helpers)
            decline = best.decline(before.scores, scores, self.settings.best_score)
        else:  # without held-out data, only the training loss can show a decline
            decline = self._save_and_test(last, helpers, compare_with=initial)
        if helpers.preemption.signal_on_any_host() or helpers.callbacks.error is not None:  # since the last step
            raise self._error_to_raise(last.step, helpers)

        outcome = Outcome(
            weights=weights,
            model_step=last.step,
            evaluation=last.evaluation,
            step=last.step,
            before=before,
            decline=decline,
            stopped_early=last.stop is Stop.EARLY,
            warnings=helpers.monitor.warnings,
        )
        if self.settings.returns_best:
            like = self.trainer.abstract_state(initial).weights
            better = helpers.saver.earlier_best(last.step, scores, initial, like)
            if better is not None:
                step, weights = better
                return outcome._replace(weights=weights, model_step=step, evaluation=self.evaluate(weights, True))
        return outcome

    def _final_evaluation(self, last: _LastStep, helpers: _Helpers) -> Evaluation:
        """The full evaluation of the last step. After an early stop, it also logs the scores that are new."""
        took_the_final_step = last.batch is not None and last.step == self.settings.steps
        if took_the_final_step:  # the loop has already evaluated it in full
            return last.evaluation
        evaluation = self._evaluate(last.state, last.step, full=True)
        if last.stop is Stop.EARLY and last.batch is not None:
            metrics = helpers.monitor.complete_line(last.step, evaluation.scores)
            if metrics is not None:
                helpers.callbacks.call(last.step, metrics)
        return evaluation

    def _save_and_test(self, last: _LastStep, helpers: _Helpers, compare_with: Weights | None = None) -> str | None:
        """Saves the last step, and confirms it if its weights give a finite loss.

        Returns a sentence if that loss is higher than that of the weights in `compare_with`.
        """
        if last.step == 0:
            return None
        if last.batch is not None:
            helpers.saver.save(last.step, last.state, last.evaluation.scores)
        batches: Iterable[Batch]
        if last.batch is not None and not helpers.monitor.skipped_in_a_row:
            batches = [last.batch]
        else:  # a batch that was skipped for a loss that is not finite cannot test the weights, so several are tried
            batches = self._on_devices(range(max(0, last.step - self.settings.max_skipped_steps), last.step))
        risen = last_update.check(self.trainer, last.state, self.frozen, batches, compare_with)
        helpers.saver.confirm_last(last.step)
        return risen

    def _error_to_raise(self, step: int, helpers: _Helpers) -> BaseException:
        """What to raise once the checkpoint of `step` is safe: a callback's error, or else the signal."""
        if helpers.callbacks.error is not None:
            return helpers.callbacks.error
        return Stopped(helpers.preemption.signal_on_any_host(), saved=step)

    def _restore(self, checkpoints: Checkpoints, initial: Weights) -> tuple[State, int]:
        """The state to start from, and its step."""
        restored = checkpoints.resume(self.trainer.abstract_state(initial))
        if restored is None:
            return self.trainer.initial_state(initial), 0
        state, step = restored
        log.info("Resuming from step %d.", step)
        return state, step

    def _on_devices(self, steps: range) -> Iterator[Batch]:
        for batch in self.batches(steps):
            yield sharding.distribute(batch, self.trainer.mesh)

    def _evaluate(self, state: State, step: int, full: bool) -> Evaluation:
        try:
            return self.evaluate(state.weights, full)
        except NotFinite:
            raise Diverged(step, "the model's embeddings are not finite") from None
