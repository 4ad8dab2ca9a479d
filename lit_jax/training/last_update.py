"""Tests a run's final weights.

Each step's loss tests the update before it, which leaves only the last update untested. So we take one more step and
drop its result. Reusing the compiled step costs neither a compilation nor memory.
"""

from collections.abc import Iterable

from input_pipeline.batches import Batch
from lit_jax import sharding
from lit_jax.models.two_tower import Weights
from lit_jax.training.divergence import Diverged
from lit_jax.training.step import Frozen, State, Trainer

# Without held-out data, a loss counts as worse once it has risen by this factor and this much more.
WORSE_FACTOR = 1.05
WORSE_MARGIN = 0.01


def check(
    trainer: Trainer, state: State, frozen: Frozen, batches: Iterable[Batch], initial: Weights | None
) -> str | None:
    """Tests the weights in `state`, which it uses up.

    Args:
        trainer: the run's.
        state: the state after the last step.
        frozen: the locked weights.
        batches: recent batches, on the devices. The weights must work on one of them, as a batch may be at fault.
        initial: the starting weights, if their loss on the same batch is to be compared.

    Returns:
        How the loss has risen since the start, if it has.

    Raises:
        Diverged: if no batch gives a finite loss and gradient.
    """
    step = state.step.item()
    for batch in batches:
        state, metrics = trainer.step(state, frozen, batch)
        was_skipped = metrics["streak"].item() > 0
        if not was_skipped:
            break
    else:
        raise Diverged(step, "after the last update, the loss or its gradient is not finite")
    if initial is None:
        return None

    # The same step number gives the same dropout and the same point in PSD's schedule.
    state = state._replace(weights=sharding.shard(initial, trainer.mesh), step=state.step - 1)
    _, initial_metrics = trainer.step(state, frozen, batch)
    loss, initial_loss = metrics["loss"].item(), initial_metrics["loss"].item()
    if loss > WORSE_FACTOR * initial_loss + WORSE_MARGIN:
        return f"the loss on the last batch is {loss:.3g}, and {initial_loss:.3g} with the starting weights"
    return None
