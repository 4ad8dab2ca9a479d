"""The best model for your pairs that can be found in 20 minutes, starting from a published one: SigLIP 2 B/16.

    lit-jax --config=auto --workdir=runs/mine --config.data.train=train.tsv

It embeds the pairs once, compares what can be fitted to them by cross-validation, and fits the winner on all of them.
--config.auto.minutes sets the time. --config.data.eval names pairs that score the winner, and choose nothing.
"""

from ml_collections import ConfigDict

from lit_jax.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.auto.minutes = 20
    return config
