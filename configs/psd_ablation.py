"""The seven rows of the PSD paper's ablation on COCO.

    python -m lit_jax.main --mode=sweep --config=configs/psd_ablation.py --workdir=runs/psd_ablation \\
        --config.data.train=coco/dataset_coco.json@karpathy_train

The paper's: the rows. Ours: an alpha of 0.5 where it is not annealed. The rest is as in psd_coco.
Its results, as zero-shot ImageNet / mean R@1 on COCO, are below. We have not reproduced them.

                 baseline       static         dynamic        annealed
    forward      8.18 / 27.58   6.23 / 20.40   8.37 / 25.64   8.87 / 26.18
    swapped      8.18 / 27.58   8.46 / 23.51   8.81 / 26.24   9.51 / 28.48

`psd_ablation:stored` runs the same rows on a CPU, with MLP heads over the stored features of two small locked towers.
docs/results.md has our results for that.
"""

from ml_collections import ConfigDict

from lit_jax import InputError
from lit_jax.config import recipe


def get_config(towers: str = "paper") -> ConfigDict:
    if towers == "paper":
        config = recipe("psd_coco")
    elif towers == "stored":
        config = _heads_over_stored_features()
    else:
        raise InputError(f"There is no psd_ablation:{towers}. Choose psd_ablation, or psd_ablation:stored.")
    constant = {"loss.alpha_schedule": "constant", "loss.alpha_start": 0.5}
    splits = {"static": constant | {"loss.split": "static"}, "dynamic": constant, "annealed": {}}
    config.sweep.variants = [{"name": "baseline", "loss.name": "softmax"}] + [
        {"name": f"{targets}, {split}", "loss.targets": targets, **changes}
        for split, changes in splits.items()
        for targets in ("forward", "swapped")
    ]
    return config


def _heads_over_stored_features() -> ConfigDict:
    config = recipe("lit_small")
    config.locking = "LL"
    config.image.head = config.text.head = "mlp"
    config.head_bias = True
    config.embed_dim = 256
    config.loss.name = "psd"
    config.batch_size = 512
    config.steps = 100  # with this rate, the best for the baseline on Flickr8k's validation pairs
    config.optimizer.learning_rate = 6e-3
    config.least_aligned = 0
    return config
