"""The config: `build(recipe("lit_small"), {"steps": 100})` checks a recipe and freezes it into a `Config`."""

from lit_jax.config.fields import (
    AugmentConfig,
    Config,
    DataConfig,
    EvalConfig,
    ImageConfig,
    LossConfig,
    OptimizerConfig,
    TextConfig,
    flatten,
)
from lit_jax.config.overrides import build
from lit_jax.config.recipes import Computed, defaults, recipe, shipped_recipes

__all__ = ["Computed", "Config", "build", "defaults", "flatten", "recipe", "shipped_recipes"]
__all__ += ["AugmentConfig", "DataConfig", "EvalConfig", "ImageConfig", "LossConfig", "OptimizerConfig", "TextConfig"]
