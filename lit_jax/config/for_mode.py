"""What a mode makes of a config: it refuses what it cannot run, and names each setting that changes nothing."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from input_pipeline.errors import InputError
from lit_jax.config import checks, options, overrides, roles
from lit_jax.config.conditions import SIDES
from lit_jax.config.fields import OPEN_FIELDS, Config, flatten
from lit_jax.config.roles import InAuto
from lit_jax.config.setting import AUTO, BUILDING, TRAIN

log = logging.getLogger(__name__)

Changes = Mapping[str, Any]


def check_for_mode(config: Config, mode: str, recipe: overrides.Base, changes: Changes) -> None:
    """Refuses a config that the mode cannot run, and logs a warning for each setting without effect.

    It may trace the user's registered code, so several hosts must have connected before.

    Args:
        config: What `build(recipe, changes)` returned.
        mode: A value of --mode.
        recipe: What the config was built from.
        changes: The user's flags or overrides, by dotted name.

    Raises:
        InputError: A tower has nothing to start from, a sweep's variant is wrong, or the mode cannot run auto.
    """
    if config.auto.minutes and mode in BUILDING - TRAIN:
        raise InputError(f"auto chooses among several runs, and --mode={mode} needs one. Name its recipe.")
    built_sides = [side for side in SIDES if mode in roles.of(f"{side}.init").modes]
    for run in _runs(config, mode):
        checks.check_towers(run, built_sides)
    for name, reason in sorted(without_effect(config, mode, recipe, changes).items()):
        log.warning("%s has no effect %s.", name, reason)


def without_effect(config: Config, mode: str, recipe: overrides.Base, changes: Changes) -> dict[str, str]:
    """Returns the settings that change nothing, each with the reason. The arguments are those of `check_for_mode`.

    A recipe serves several modes, so of its own settings only a sweep's variants and the options count.
    """
    if mode == "train" and config.auto.minutes:
        mode = "auto"
    runs = _runs(config, mode)
    found = _unread(changes, mode, runs)
    if mode == "sweep":
        varied = {name for variant in config.sweep.variants for name in variant if name in roles.ALL}
        found |= _unread(varied, mode, runs)
        found |= dict.fromkeys(_set_by_sweep(config) & changes.keys(), "in this sweep, which sets it for every trial")

    # A field that nothing reads still counts if the recipe computes one from it that is read.
    for name in list(found.keys() & changes.keys()):
        followers = overrides.followers_of(name, recipe, changes)
        if followers - _unread(followers, mode, runs).keys():
            del found[name]
    return _unread_options(mode, runs) | found


def _runs(config: Config, mode: str) -> list[Config]:
    """Returns the configs that the mode works with."""
    if mode == "plan":
        return [checks.as_planned(config)]
    if mode != "sweep" or not config.sweep.variants:
        return [config]
    runs = []
    for variant in config.sweep.variants:
        changes = {name: value for name, value in variant.items() if name != "name"}
        try:
            runs.append(overrides.build(config, changes))
        except InputError as error:
            raise InputError(f"Variant {variant.get('name', '')}: {error}") from None
    return runs


def _set_by_sweep(config: Config) -> set[str]:
    """Returns the fields of which no trial keeps the config's own value."""
    if not config.sweep.variants:
        return {"seed"}
    return {"seed"} | set.intersection(*map(set, config.sweep.variants))


def _unread(names: Iterable[str], mode: str, runs: list[Config]) -> dict[str, str]:
    """Returns those of the fields that no run reads, each with the first run's reason."""
    found = {}
    for name in names:
        reasons = [_reason(name, mode, run) for run in runs]
        if all(reasons):
            found[name] = reasons[0]
    return found


def _reason(name: str, mode: str, config: Config) -> str:
    """Returns why the mode does not read a field of this config, or "" if it does."""
    if name in config.extra:
        return "here: it is the recipe's own, and no field that is read follows it"
    role = roles.of(name)
    if mode not in role.modes:
        if mode not in AUTO:
            return f"with --mode={mode}"
        if role.in_auto is InAuto.CHOSEN:
            return "with --config=auto, which chooses it"
        return "with --config=auto"
    for condition in role.unless:
        if mode in condition.modes and condition.holds(config):
            return condition.reason.format(config=config)
    return ""


def _unread_options(mode: str, runs: list[Config]) -> dict[str, str]:
    """Returns the keys of the options that no run's loss, towers or heads read, each with a reason."""
    unread: dict[str, str] = {}
    read: set[str] = set()
    for run in runs:
        values = flatten(run)
        for field in OPEN_FIELDS:
            if field == "extra" or not values[field] or _reason(field, mode, run):
                continue
            reasons = options.unread(run, field)
            unread |= {f"{field}.{key}": reason for key, reason in reasons.items()}
            read |= {f"{field}.{key}" for key in values[field] if key not in reasons}
    return {name: reason for name, reason in unread.items() if name not in read}
