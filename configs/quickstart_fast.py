"""The README's first run: finds emoji by name, with lit_fast's heads over two locked towers. It needs no data of yours.

    lit-jax --config=quickstart_fast --workdir=runs/demo

The pictures are Twemoji, by Twitter, Inc. and other contributors (CC BY 4.0). The names are the Unicode CLDR's.
"""

from ml_collections import ConfigDict

from lit_jax.config import recipe


def get_config() -> ConfigDict:
    config, demo = recipe("lit_fast"), recipe("quickstart")
    config.data, config.searches = demo.data, demo.searches
    config.text.max_tokens = 16
    config.batch_size = 128
    config.steps = 100
    return config
