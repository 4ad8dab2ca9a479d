"""Teaches a finished model another language from parallel sentences, with no images.

    python -m lit_jax.main --mode=teach --model=runs/mine --config=new_language --workdir=runs/korean \\
        --config.data.train=parallel.tsv

The method is Reimers and Gurevych's (arXiv 2004.09813). The tower, which knows some 50 languages already, the head and
the rates are ours.
"""

from ml_collections import ConfigDict

from lit_jax.config import Computed, defaults


def held_out_fraction(eval_table: str | None) -> float:
    """Some sentences are held out, unless a table of them is given."""
    if eval_table:
        return 0.0
    return 0.05


def get_config() -> ConfigDict:
    config = defaults()
    config.text.init = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    config.text.max_tokens = 32
    config.head_bias = True  # a model's text embeddings share a large mean
    config.head_init = "closed_form"
    config.loss.name = "regression"
    config.data.eval_share = Computed(held_out_fraction, config.data.get_ref("eval"))
    config.batch_size = 128
    config.steps = 200
    config.least_aligned = 0
    config.optimizer.learning_rate = 1e-3
    config.optimizer.text_rate = 1e-4
    return config
