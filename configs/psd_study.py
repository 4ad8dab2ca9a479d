"""PSD against the softmax loss, in `lit_small`, with an evaluation along the way for each run's best step.

    python -m lit_jax.main --mode=sweep --config=configs/psd_study.py --workdir=runs/psd_study \\
        --config.data.train=train.tsv --config.data.eval=val.tsv --config.eval.tasks=test=test.tsv

For noisy captions, add --config.data.shuffled_captions=0.3. Every value is ours. The paper has no such experiment, and
we have not reproduced any of its own. docs/results.md has our results.
"""

from ml_collections import ConfigDict

from lit_jax.config import recipe


def get_config() -> ConfigDict:
    config = recipe("lit_small")
    config.eval_every = 75
    config.best_score = "mean_recall"
    config.least_aligned = 0
    config.sweep.variants = [{"name": "softmax"}, {"name": "psd", "loss.name": "psd"}]
    return config
