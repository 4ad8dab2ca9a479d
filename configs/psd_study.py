"""PSD against the softmax loss, in LiT with small towers, each at two rates and two lengths.

    python -m lit_jax.main --mode=sweep --config=configs/psd_study.py --workdir=runs/psd_study \\
        --config.data.train=train.tsv --config.data.eval=val.tsv --config.eval.tasks=test=test.tsv

For noisy captions, add --config.data.shuffled_captions=0.3. Every value is ours. The paper has no such experiment, and
we have not reproduced any of its own. docs/results.md has our results.
"""

import itertools

from ml_collections import ConfigDict

from lit_jax.config import recipe


def get_config() -> ConfigDict:
    config = recipe("lit_small")
    config.batch_size = 512
    config.eval_every = 50
    config.best_score = "mean_recall"
    config.sweep.variants = [
        {
            "name": f"{loss}, {steps} steps at {rate:g}",
            "loss.name": loss,
            "steps": steps,
            "optimizer.text_rate": rate,
        }
        for loss, steps, rate in itertools.product(("softmax", "psd"), (250, 1000), (1e-4, 4e-4))
    ]
    return config
