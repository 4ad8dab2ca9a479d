"""Adds to a published model, SigLIP 2 B/16, what a few hundred pairs or more can teach it. Its towers stay locked.

    lit-jax --config=adapt --workdir=runs/adapted --config.data.train=train.tsv --config.data.eval=val.tsv

Each image and caption is embedded once, and the fit then takes seconds. --config.init names another model.

    adapt               residual heads on the centred embeddings, added to the closed form
    adapt:centred       centring alone
    adapt:closed_form   centring and the closed form, with no steps
    adapt:heads         centring and the residual heads
    adapt:pool          like adapt, and the image tower's attention pool trains too, from its stored tokens

With adapt:pool, --config.image.trained_blocks=2 also trains the last two blocks.
"""

from ml_collections import ConfigDict

from lit_jax import InputError
from lit_jax.config import defaults

METHODS = ("all", "centred", "closed_form", "heads", "pool")


def get_config(method: str = "all") -> ConfigDict:
    if method not in METHODS:
        raise InputError(f"There is no adapt:{method}. Choose adapt, or adapt: and one of {', '.join(METHODS[1:])}.")
    config = defaults()
    config.init = "google/siglip2-base-patch16-224"
    config.locking = "LL"
    config.adapt.strength = 0.75
    config.steps = 100
    config.loss.initial_scale = 14
    config.optimizer.scale_rate = 0
    config.optimizer.weight_decay = 0  # it would pull the weights toward zero, and not toward the published model
    config.least_aligned = 0
    if method in ("centred", "heads"):
        config.adapt.closed_form = 0
    if method == "closed_form":
        config.adapt.closed_form = 0.5
    if method in ("centred", "closed_form"):
        config.steps = 0
    if method == "pool":
        config.locking = "UL"
        config.batch_size = 64
        config.image.trained_blocks = 0
        config.optimizer.image_rate = 1e-4
    return config
