"""Teaches a text model to find emoji by name, in a few minutes on a laptop and with no data of yours.

    lit-jax --config=quickstart --workdir=runs/demo

This is LiT: the image tower is locked, and the text tower trains. The heads start from a closed-form fit, as in
`quickstart_fast`, so one epoch is enough.

The images are Twemoji, by Twitter, Inc. and other contributors (CC BY 4.0). The names are the Unicode CLDR's.
"""

from ml_collections import ConfigDict

from lit_jax.config import recipe


def get_config() -> ConfigDict:
    config = recipe("quickstart_fast")
    config.locking = "LU"
    config.head_ridge = 0.4
    config.batch_size = 128
    config.steps = 14
    config.log_every = 2
    config.loss.initial_scale = 7  # the start already separates the training pairs, so a larger one gives no gradient
    config.optimizer.learning_rate = 2e-4
    config.optimizer.warmup_steps = 2
    return config
