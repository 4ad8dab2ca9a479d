"""Checks that take several fields together."""

import dataclasses

from input_pipeline.errors import InputError
from lit_jax.config.fields import Config, ImageConfig, TextConfig


def check_together(config: Config) -> None:
    """Refuses fields that contradict each other."""
    image, loss = config.image, config.loss
    if config.steps and config.epochs:
        raise InputError("Give steps or epochs, not both. In a recipe, set the other to None.")
    if config.data.eval and config.data.eval_share:
        raise InputError("Give data.eval or data.eval_share, not both.")
    if (image.unlock_step or image.trained_blocks) and config.locking[0] != "U":
        raise InputError("image.unlock_step and image.trained_blocks need a locking that starts with U.")
    if (loss.name == "distill") != bool(loss.teacher):
        raise InputError("Distillation needs both --config.loss.name=distill and --config.loss.teacher=MODEL.")
    if loss.max_scale and loss.initial_scale > loss.max_scale:
        raise InputError(f"loss.initial_scale={loss.initial_scale:g} is above loss.max_scale={loss.max_scale:g}.")
    if config.searches and not (config.data.eval or config.data.eval_share):
        raise InputError("searches look through the pictures of data.eval. Set it, or --config.searches=None.")


def check_towers(config: Config) -> None:
    """Refuses a tower that has nothing to start from. Only the modes that make a model need this."""
    external = (config.data.train or "").lower().endswith(".npy")  # embeddings in place of an image tower
    for side, letter, tower in _towers(config)[external:]:
        if letter != "u" and not (tower.init or config.init):
            raise InputError(f"locking={config.locking} needs a pretrained {side} tower. Set --config.{side}.init.")
        if letter == "u" and not (tower.variant or tower.init or config.init):
            raise InputError(f"locking={config.locking} needs an architecture. Set --config.{side}.variant.")


def as_planned(config: Config) -> Config:
    """The config with a random tower in place of each pretrained one that has only a `variant`, for plans."""
    letters = ["u" if tower.variant and not tower.init else letter for _, letter, tower in _towers(config)]
    return dataclasses.replace(config, locking="".join(letters))


def without_effect(config: Config, sweeping: bool) -> dict[str, str]:
    """The fields that this config does not read, each with the reason."""
    if sweeping:  # any variant may read any other field
        return {"seed": "in a sweep, which takes sweep.seeds"}
    unread: dict[str, str] = {}
    psd = ["targets", "teacher_temperature", "split", "alpha_schedule", "alpha_start", "alpha_end"]
    for loss, names in {"psd": psd, "sigmoid": ["initial_bias"], "distill": ["teacher_weight"]}.items():
        if config.loss.name != loss:
            unread |= {f"loss.{name}": f"without loss.name={loss}" for name in names}
    for side, letter, tower in _towers(config):
        if letter != "u":
            random_only = ("family", "variant", "depth", "tokenizer", "vocab_size")
            unread |= {f"{side}.{name}": f"on a pretrained tower (locking={config.locking})" for name in random_only}
        elif not tower.variant:
            unread[f"{side}.family"] = f"without {side}.variant"
        elif side == "image":
            unread["image.init"] = f"on a random tower (locking={config.locking})"
        if config.init:
            unread |= {f"{side}.{name}": "beside init" for name in ("init", "head", "variant", "tokenizer")}
    if config.init:
        unread |= dict.fromkeys(["embed_dim", "head_bias", "loss.initial_scale"], "beside init")
    return unread


def _towers(config: Config) -> list[tuple[str, str, ImageConfig | TextConfig]]:
    return [("image", config.locking[0], config.image), ("text", config.locking[1], config.text)]
