"""LiT on your own pairs, on a CPU: DINOv2-small at 112 pixels, locked, and MiniLM-L6.

    python -m lit_jax.main --config=configs/lit_small.py --workdir=runs/mine \\
        --config.data.train=train.tsv --config.data.eval=val.tsv --config.data.zero_shot=class_folders/

The towers and rates are ours. It makes 300 steps, whatever the data; for more, set --config.epochs.
"""

from pathlib import Path

from ml_collections import ConfigDict

from input_pipeline.io import files
from lit_jax.config import Computed, defaults

IMAGE_TOWER = "facebook/dinov2-small"


def image_size(model: str | None, tower: str | None) -> int | None:
    """DINOv2 was also trained on small crops. A finished model, or any other tower, keeps its own size."""
    if tower and not model and is_dinov2_small(str(tower)):
        return 112
    return None


def is_dinov2_small(tower: str) -> bool:
    """Knows a local copy by its settings, whatever its folder is called."""
    file = Path(tower).expanduser() / "config.json"
    if not file.is_file():
        return tower == IMAGE_TOWER
    match files.read_json(file):
        case {"model_type": "dinov2", "hidden_size": 384}:
            return True
    return False


def get_config() -> ConfigDict:
    config = defaults()
    config.image.init = IMAGE_TOWER
    config.image.size = Computed(image_size, config.get_ref("init"), config.image.get_ref("init"))
    config.image.resize = "squash"
    config.text.init = "sentence-transformers/all-MiniLM-L6-v2"
    config.text.max_tokens = 24
    config.steps = 300
    config.checkpoint_minutes = 2
    config.optimizer.learning_rate = 2e-3
    config.optimizer.text_rate = 2e-4
    config.optimizer.image_rate = 2e-5  # for lockings that train it
    config.optimizer.scale_rate = 2e-2
    config.optimizer.warmup_steps = 20
    return config
