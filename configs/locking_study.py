"""Four lockings at equal pairs seen, in runs short enough for a CPU.

    python -m lit_jax.main --mode=sweep --config=configs/locking_study.py --workdir=runs/locking_study \\
        --config.data.train=train.tsv --config.data.eval=val.tsv

Every value is ours. The paper's comparison, which we have not reproduced, is locking_sweep.
docs/results.md has our results.
"""

from ml_collections import ConfigDict

from lit_jax.config import recipe


def get_config() -> ConfigDict:
    config = recipe("lit_small")
    config.image.size = 56
    config.batch_size = 32
    config.steps = 25
    config.optimizer.warmup_steps = 3
    config.sweep.variants = [
        {"name": "LU"},
        {"name": "Lu", "locking": "Lu"},
        {"name": "UU", "locking": "UU"},
        {"name": "uu", "locking": "uu", "optimizer.image_rate": 2e-4},
    ]
    return config
