"""Fine-tunes a whole published model on your own pairs: SigLIP B/16, with both towers training.

    python -m lit_jax.main --config=configs/finetune.py --workdir=runs/finetuned \\
        --config.data.train=train.tsv --config.data.eval=val.tsv

--config.locking=LU keeps the image tower as it is, and is much faster. A CLIP or LiT model in --config.init also needs
--config.loss.name=softmax. The rates are ours, and low, because the model already works and can forget.
"""

from ml_collections import ConfigDict

from lit_jax.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.init = "google/siglip-base-patch16-224"
    config.locking = "UU"
    config.loss.name = "sigmoid"
    config.loss.max_scale = None  # SigLIP's is 117
    config.epochs = 3
    config.microbatch_size = 32
    config.checkpoint_minutes = 5
    config.optimizer.learning_rate = 1e-5
    config.optimizer.image_rate = 3e-6
    config.optimizer.beta2 = 0.95  # as in SigLIP's own training
    return config
