"""LiT on your own pairs, with the paper's towers: ViT-B/16, locked, and BERT-base.

    python -m lit_jax.main --config=configs/lit_pairs.py --workdir=runs/mine \\
        --config.data.train=train.tsv --config.data.eval=val.tsv --config.data.zero_shot=class_folders/

The rates are ours, and far below the paper's 1e-3, which is meant for batches of 16,384 from millions of pairs.
"""

from ml_collections import ConfigDict

from lit_jax.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.image.init = "google/vit-base-patch16-224"
    config.text.init = "google-bert/bert-base-uncased"
    config.epochs = 10
    config.checkpoint_minutes = 5
    config.optimizer.learning_rate = 1e-3
    config.optimizer.text_rate = 5e-5
    config.optimizer.image_rate = 1e-5  # for lockings that train it
    config.optimizer.scale_rate = 1e-2
    return config
