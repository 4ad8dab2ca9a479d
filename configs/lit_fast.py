"""Heads over two locked towers: lit_small's, and on few pairs both better and faster than it.

    lit-jax --config=lit_fast --workdir=runs/mine --config.data.train=train.tsv --config.data.eval=val.tsv

Each image and caption goes through its tower once. The heads join a closed-form fit with anchor pooling.
`lit_fast:closed_form` is the first alone: it takes no steps, and a small part of the disk.
"""

from ml_collections import ConfigDict

from lit_jax import InputError
from lit_jax.config import recipe


def get_config(heads: str = "joined") -> ConfigDict:
    if heads not in ("joined", "closed_form"):
        raise InputError(f"There is no lit_fast:{heads}. Choose lit_fast, or lit_fast:closed_form.")
    config = recipe("lit_small")
    config.locking = "LL"
    config.image.feature_blocks = (-4, -1)
    config.text.feature_blocks = (0, -4, -1)
    config.head_init = "closed_form"
    config.head_bias = True
    if heads == "closed_form":
        config.image.head = config.text.head = "linear"
        config.embed_dim = 256
        config.steps = 0
        return config
    config.image.head = config.text.head = "joined"
    config.image.anchor_blocks = config.text.anchor_blocks = 2
    config.embed_dim = 768
    config.loss.initial_scale = 14
    config.optimizer.learning_rate = config.optimizer.scale_rate = 3e-3
    config.optimizer.clip_norm = None
    return config
