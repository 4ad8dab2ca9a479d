"""Variants of one config over several seeds, ending in a table of means and spreads."""

import logging
import re
import statistics
from pathlib import Path
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax import config as configs
from lit_jax import features, sharding
from lit_jax.config import Config, checks
from lit_jax.evaluation.scores import is_headline, label
from lit_jax.runtime import hosts
from lit_jax.training import resuming, run
from lit_jax.training.gradient_cache import count_microbatches
from lit_jax.training.logging import summary
from lit_jax.workdir import Kind, Workdir

log = logging.getLogger(__name__)

Table = dict[str, dict[str, list[float]]]  # variant -> score -> its value under each seed


class Trial(NamedTuple):
    variant: str
    config: Config
    workdir: Path


def sweep(config: Config, workdir: Path, mesh: Mesh | None = None, *, accept_changes: bool = False) -> Table:
    """Each trial is an ordinary run in a folder of its own, so a sweep resumes, and can gain variants and seeds."""
    Workdir(workdir).check(Kind.SWEEP, config)
    planned = trials(config, workdir)
    planned = [trial._replace(config=resuming.as_started(Workdir(trial.workdir), trial.config)) for trial in planned]
    for trial in planned:
        data = trial.config.data
        if not (data.eval or data.eval_share or data.zero_shot or trial.config.eval.tasks):
            raise InputError("A sweep compares scores. Set --config.data.eval or --config.data.zero_shot.")
        checks.check_towers(trial.config)
        count_microbatches(trial.config.batch_size, trial.config.microbatch_size, (mesh or sharding.make_mesh()).size)
        Workdir(trial.workdir).check(Kind.TRAIN, trial.config)
        resuming.check(Workdir(trial.workdir), trial.config, {}, accept_changes)
    with Workdir(workdir).claim(Kind.SWEEP, config):
        return _run(planned, workdir, mesh, accept_changes)


def _run(planned: list[Trial], workdir: Path, mesh: Mesh | None, accept_changes: bool) -> Table:
    table: Table = {trial.variant: {} for trial in planned}
    failed = []
    for number, trial in enumerate(planned, 1):
        log.info("Trial %d of %d: %s, seed %d.", number, len(planned), trial.variant, trial.config.seed)
        try:
            scores = run.train(trial.config, trial.workdir, mesh, accept_changes=accept_changes)["scores"]
        except InputError as error:
            if number == 1 or jax.process_count() > 1:  # the fault is probably everyone's, or hosts would part ways
                raise
            log.warning("%s", error)
            failed.append(f"{trial.variant}, seed {trial.config.seed}: {error}")
            continue
        if "text_to_image_r1" in scores:
            scores = {"mean_r1": (scores["text_to_image_r1"] + scores["image_to_text_r1"]) / 2} | scores
        for name, score in scores.items():
            table[trial.variant].setdefault(name, []).append(score)
    if hosts.is_lead():
        _report(table, workdir)
    if failed:
        raise InputError(f"{len(failed)} of {len(planned)} trials failed, and are not in the table. {failed[0]}")
    return table


def trials(config: Config, workdir: Path) -> list[Trial]:
    """Every variant under the first seed, then under the next."""
    variants = config.sweep.variants or ({"name": "base"},)
    names = [str(variant.get("name", "")) for variant in variants]
    folders = [folder(name) for name in names]
    if not all(folders) or len(set(folders)) < len(folders):
        raise InputError(
            f'Each of sweep.variants needs a "name" of its own, with a letter or digit. They are: {names}.'
        )
    planned = []
    for seed in dict.fromkeys(config.sweep.seeds):
        for name, place, variant in zip(names, folders, variants, strict=True):
            changes = {field: value for field, value in variant.items() if field != "name"}
            try:
                trial = configs.build(config, changes | {"seed": seed})
            except InputError as error:
                raise InputError(f"Variant {name}: {error}") from None
            trial = configs.build(trial, {"data.store": _store(trial, workdir)})
            planned.append(Trial(name, trial, workdir / place / f"seed_{seed}"))
    return planned


def folder(name: str) -> str:
    """LU and Lu must stay apart on disks that ignore letter case."""
    slug = re.sub(r"\W+", "_", name).strip("_")
    return slug if slug == slug.lower() else f"{slug}_{resuming.fingerprint(name)[:6]}"


def _store(config: Config, workdir: Path) -> str | None:
    """Trials with the same locked tower share a store."""
    if features.why_nothing_is_stored(features.choose(config, workdir)):
        return "off" if config.data.store == "off" else None
    image = config.image
    tower: tuple[object, ...] = (
        config.init,
        image.init,
        image.size,
        image.resize,
        image.pooling,
        config.data.store_dtype,
    )
    if image.feature_blocks or image.head in checks.TOKEN_HEADS:
        tower += (image.feature_blocks, image.head in checks.TOKEN_HEADS and image.anchor_blocks)
    return config.data.store or str(workdir / f"store_{resuming.fingerprint(tower)[:6]}")


def _report(table: Table, workdir: Path) -> None:
    """sweep.csv has every score. The screen gets the headline ones, in percent."""
    rows = [
        (variant, name, len(values), statistics.mean(values), statistics.stdev(values) if values[1:] else None)
        for variant, scores in table.items()
        for name, values in scores.items()
    ]
    files.write_csv(Workdir(workdir).sweep_table, [("variant", "score", "seeds", "mean", "standard_deviation"), *rows])
    cells = {
        (variant, name): f"{100 * mean:.1f}" + ("" if spread is None else f" ± {100 * spread:.1f}")
        for variant, name, _, mean, spread in rows
        if name.endswith(("1", "auroc")) and is_headline(name)
    }
    names = list(dict.fromkeys(name for _, name in cells))
    lines = [["variant", *map(label, names)], *([v, *(cells.get((v, n), "") for n in names)] for v in table)]
    print("\nMean ± standard deviation over seeds, in percent\n")
    summary.show_table(lines)
