"""Checks that take several fields together."""

import dataclasses
import logging
import re
from collections.abc import Iterable, Mapping

from input_pipeline.errors import InputError
from lit_jax.config.fields import AugmentConfig, Config, ImageConfig, TextConfig

log = logging.getLogger(__name__)

TOKEN_HEADS = ("anchors", "joined")  # these read a tower's tokens
CHOSEN_BY_AUTO = ("locking", "steps", "epochs", "data.share", *(f"augment.{name}" for name in vars(AugmentConfig())))


def check_together(config: Config) -> None:
    """Refuses fields that contradict each other."""
    image, loss = config.image, config.loss
    if config.steps is not None and config.epochs:
        raise InputError("Give steps or epochs, not both. In a recipe, set the other to None.")
    if config.data.eval and config.data.eval_share:
        raise InputError("Give data.eval or data.eval_share, not both.")
    if (image.unlock_step or image.trained_blocks) and config.locking[0] != "U":
        raise InputError("image.unlock_step and image.trained_blocks need a locking that starts with U.")
    for side, letter, tower in _towers(config):
        if tower.lora_rank and letter != "U":
            raise InputError(f"{side}.lora_rank needs a pretrained tower that trains: a U in locking={config.locking}.")
    for name in ("head", "anchor_blocks") if {image.head, config.text.head} & {*TOKEN_HEADS} else ():
        if len({*(both := (getattr(image, name), getattr(config.text, name)))}) > 1:
            raise InputError(f"image.{name}={both[0]} and text.{name}={both[1]}: anchors need the same on both.")
    scored = config.data.eval or config.data.eval_share or config.data.zero_shot or config.data.queries
    scored = scored or config.eval.tasks
    for name, used in {"patience": config.patience, "blend": config.blend[1:], "baseline": config.baseline}.items():
        if used and not (scored or config.auto.minutes):
            raise InputError(f"{name} needs held-out data. Set --config.data.eval_share=0.1, or --config.data.eval.")
    if config.auto.minutes and config.data.store == "off":
        raise InputError("The candidates of auto share their embeddings, so data.store cannot be off. Name a folder.")
    if loss.max_scale and loss.initial_scale > loss.max_scale:
        raise InputError(f"loss.initial_scale={loss.initial_scale:g} is above loss.max_scale={loss.max_scale:g}.")
    if config.searches and not (config.data.eval or config.data.eval_share or config.auto.minutes):
        raise InputError("searches look through the images of data.eval. Set it, or --config.searches=None.")


def check_names(config: Config) -> None:
    """Refuses a loss, head, tower or source that nobody has registered. Default names cost no import."""
    if config.data.format:
        from input_pipeline.sources.registry import SOURCES

        SOURCES[config.data.format]
    if config.loss.name != "softmax" or config.loss.teacher:
        from lit_jax.losses.registry import LOSSES

        if LOSSES[config.loss.name].teacher != bool(config.loss.teacher):
            name = config.loss.name if LOSSES[config.loss.name].teacher else "distill"
            raise InputError(f"Distillation needs both --config.loss.name={name} and --config.loss.teacher=MODEL.")
    for side, _, tower in _towers(config):
        if tower.is_custom or tower.head not in ("none", "linear"):
            from lit_jax.models.two_tower import PARTS

            PARTS[side][tower.family], PARTS[f"{side}_head"][tower.head]


def check_towers(config: Config) -> None:
    """Refuses a tower that has nothing to start from. Only the modes that make a model need this."""
    if config.auto.minutes:
        return
    external = bool(re.search(r"(?i)\.npy(@[^/]+)?\s*$", config.data.train or ""))  # embeddings in place of a tower
    for side, letter, tower in _towers(config)[external:]:
        if tower.is_custom or tower.init or config.init:
            continue
        if letter != "u":
            raise InputError(f"locking={config.locking} needs a pretrained {side} tower. Set --config.{side}.init.")
        if not tower.variant:
            raise InputError(f"locking={config.locking} needs an architecture. Set --config.{side}.variant.")


def as_planned(config: Config) -> Config:
    """The config with a random tower in place of each pretrained one that has only a `variant`, for plans."""
    letters = [
        "u" if tower.variant and not (tower.init or tower.is_custom) else letter for _, letter, tower in _towers(config)
    ]
    return dataclasses.replace(config, locking="".join(letters))


def without_effect(config: Config, sweeping: bool = False) -> dict[str, str]:
    """The fields that this config does not read, each with the reason."""
    if sweeping:  # any variant may read any other field
        return {"seed": "in a sweep, which takes sweep.seeds"}
    if config.auto.minutes:
        return dict.fromkeys(CHOSEN_BY_AUTO, "with --config=auto, which chooses it")
    unread: dict[str, str] = {}
    psd = ["targets", "teacher_temperature", "split", "alpha_schedule", "alpha_start", "alpha_end"]
    for loss, names in {"psd": psd, "sigmoid": ["initial_bias"], "distill": ["teacher_weight"]}.items():
        if config.loss.name != loss and config.loss.name in ("softmax", "psd", "sigmoid", "distill"):
            unread |= {f"loss.{name}": f"without loss.name={loss}" for name in names}
    for side, letter, tower in _towers(config):
        if tower.is_custom:
            ours = ("variant", "depth", "pooling", *["init"] * (side == "image"))
            unread |= {f"{side}.{name}": f"with {side}.family={tower.family}" for name in ours}
        elif letter != "u":
            random_only = ("family", "variant", "depth", "tokenizer", "vocab_size")
            unread |= {f"{side}.{name}": f"on a pretrained tower (locking={config.locking})" for name in random_only}
        elif not tower.variant:
            unread[f"{side}.family"] = f"without {side}.variant"
        elif side == "image":
            unread["image.init"] = f"on a random tower (locking={config.locking})"
        if config.init:
            unread |= {f"{side}.{name}": "beside init" for name in ("init", "head", "family", "variant", "tokenizer")}
    if config.init:
        unread |= dict.fromkeys(["image.feature_blocks", "text.feature_blocks"], "beside init")
        unread |= dict.fromkeys(["embed_dim", "head_bias", "head_init", "loss.initial_scale"], "beside init")
    return unread


def warn_of_unread(unread: Mapping[str, str], changed: Iterable[str]) -> None:
    for name in sorted(unread.keys() & changed):
        log.warning("%s has no effect %s.", name, unread[name])


def _towers(config: Config) -> list[tuple[str, str, ImageConfig | TextConfig]]:
    return [("image", config.locking[0], config.image), ("text", config.locking[1], config.text)]
