"""Finds emoji by name, with a closed-form fit over two locked towers, and no data of yours.

    lit-jax --config=quickstart_fast --workdir=runs/demo

The images are Twemoji, by Twitter, Inc. and other contributors (CC BY 4.0). The names are the Unicode CLDR's.
"""

from ml_collections import ConfigDict

from lit_jax.config import recipe


def get_config() -> ConfigDict:
    config = recipe("lit_fast:closed_form")
    config.data.train = "demo:emoji/train"
    config.data.eval = "demo:emoji/val"
    config.searches = ("something to eat", "a happy face", "an animal", "a way to travel", "what time is it?")
    config.text.max_tokens = 16
    config.image.size = 168  # in the same time, more pixels gain more than anchors or training do
    return config
