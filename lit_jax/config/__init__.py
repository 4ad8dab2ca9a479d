"""The config: `build(recipe("lit_small"), {"steps": 100})` checks a recipe and freezes it into a `Config`."""

from lit_jax.config import roles
from lit_jax.config.conditions import TOKEN_HEADS
from lit_jax.config.fields import (
    AdaptConfig,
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
from lit_jax.config.for_mode import check_for_mode
from lit_jax.config.overrides import build
from lit_jax.config.recipes import Computed, defaults, recipe, shipped_recipes

__all__ = [
    "TOKEN_HEADS",
    "AdaptConfig",
    "AugmentConfig",
    "Computed",
    "Config",
    "DataConfig",
    "EvalConfig",
    "ImageConfig",
    "LossConfig",
    "OptimizerConfig",
    "TextConfig",
    "build",
    "check_for_mode",
    "defaults",
    "flatten",
    "recipe",
    "roles",
    "shipped_recipes",
]
