"""The best model for your pairs that can be found in 20 minutes, and never one behind a published model.

    lit-jax --config=auto --workdir=runs/mine --config.data.train=train.tsv

It holds out some groups and tries candidates, the cheapest first. --config.auto.minutes sets the time.
--config.data.eval names pairs on which only the winner is scored, so they play no part in the choice.
"""

from ml_collections import ConfigDict

from lit_jax.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.auto.minutes = 20
    return config
