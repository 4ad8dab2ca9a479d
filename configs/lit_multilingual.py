"""LiT in any of some 50 languages, on a CPU: lit_small's image tower, and a multilingual MiniLM-L12.

    python -m lit_jax.main --config=configs/lit_multilingual.py --workdir=runs/multilingual \\
        --config.data.train=train.de.tsv::train.zh.tsv --config.data.store=runs/mine/store

The store of a lit_small run on the same images serves as it is, so nothing is embedded.
The towers and rates are ours.
"""

from ml_collections import ConfigDict

from lit_jax.config import recipe


def get_config() -> ConfigDict:
    config = recipe("lit_small")
    config.text.init = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    config.text.max_tokens = 32
    config.steps = 200
    return config
