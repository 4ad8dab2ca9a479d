"""--config=auto: a sweep that chooses its own variants, from cheap to dear, and keeps the best model.

Each candidate is an ordinary run under candidates/, on the same held-out groups. auto.json records what was decided
and what it cost, so that the same command goes on where it was stopped.
"""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jax.errors import JaxRuntimeError
from jax.sharding import Mesh

from input_pipeline.embeddings import external
from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax import config as configs
from lit_jax import formats, sharding
from lit_jax.config import Config, roles
from lit_jax.evaluation.results import Evaluation
from lit_jax.evaluation.scores import RECALLS
from lit_jax.models import two_tower
from lit_jax.modes import trials
from lit_jax.modes.auto import choice, ladder, sizing
from lit_jax.modes.auto.ladder import Candidate, Changes, Skip
from lit_jax.planning import hardware
from lit_jax.reports import tables
from lit_jax.runtime import hosts
from lit_jax.training import baseline, build, finish, resuming, run
from lit_jax.training.callbacks import Callback, stop_is_asked
from lit_jax.training.data import Data, open_data
from lit_jax.training.logging import summary
from lit_jax.workdir import Kind, Results, Workdir

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
HELD_OUT, FEWEST_HELD_OUT, MOST_HELD_OUT = 0.2, 100, 1000  # a share of the groups, and limits on their number
FEWEST_GROUPS = 10
MAX_UNREADABLE = 0.25  # in a candidate, whose held-out set may be so small that one bad file is 5% of it
# These are for the winner alone, so that the choice never sees the test data.
_FOR_THE_WINNER = tuple(name for name, role in roles.ALL.items() if role.in_auto is roles.InAuto.WINNER)
_NOT_PASSED_ON = tuple(name for name, role in roles.ALL.items() if role.in_auto is not roles.InAuto.PASSED)

Row = dict[str, Any]  # a candidate's entry in auto.json


def train(
    config: Config,
    workdir: Path,
    mesh: Mesh | None = None,
    *,
    accept_changes: bool = False,
    callbacks: Sequence[Callback] = (),
    in_memory: Mapping[str, Any] = {},
    show: bool = True,
) -> Results:
    """Like `training.run.train`, for a config with `auto.minutes`. `in_memory` may hold the train and eval pairs."""
    Workdir(workdir).check(Kind.AUTO, config)
    config = resuming.as_started(Workdir(workdir), config)
    whole = configs.build(config, {"data.eval_share": 0, "data.share": 1, "data.lanes": 1, "searches": ()})
    data = open_data(whole, None, in_memory)
    models = {"init": config.init, "image.init": config.image.init, "text.init": config.text.init}
    digests = data.digests() | {f"the name in {field}": name for field, name in models.items()}
    with Workdir(workdir).claim(Kind.AUTO, config):
        changed = resuming.check(Workdir(workdir), config, digests, accept_changes)
        search = Search(config, workdir, mesh or sharding.make_mesh(fsdp=config.fsdp), data, in_memory)
        search.open(anew=bool(changed) or not Workdir(workdir).has_started())
        if (
            search.record["minutes"] >= search.minutes
            and resuming.is_finished(Workdir(workdir), config)
            and not changed
        ):
            log.info("The search in %s has already finished.", workdir)
            results = Workdir(workdir).read_results()
        else:
            hosts.wait_for_all_hosts("read")
            if hosts.is_lead():
                Workdir(workdir).write_config(config, digests)
            search.climb(callbacks)
            results = search.finish()
    if hosts.is_lead():
        if show:
            summary.show(results, workdir)
        for warning in results["warnings"]:
            log.warning(warning)
    return results


class Search:
    record: dict[str, Any]

    def __init__(self, config: Config, workdir: Path, mesh: Mesh, data: Data, in_memory: Mapping[str, Any]) -> None:
        self.config, self.workdir, self.mesh, self.in_memory = config, workdir, mesh, in_memory
        self.minutes, self.digest = float(config.auto.minutes or 0), data.digests()["data.train"]
        self.stopped = False  # by one of the user's callbacks
        self.sample = sizing.Sample.of(data.train)
        self.ladder = ladder.Ladder(config, self.sample)
        defaults = configs.flatten(Config())
        self.asked = {name: x for name, x in configs.flatten(config).items() if x != defaults[name]}
        if (groups := self.sample.groups) < FEWEST_GROUPS:
            raise InputError(f"auto needs {FEWEST_GROUPS} images or groups, and {config.data.train} has {groups}.")

    def open(self, anew: bool) -> None:
        """Reads auto.json, or else measures the devices and decides how much to hold out."""
        if not anew:
            self.record = files.read_versioned(Workdir(self.workdir).auto_state, FORMAT_VERSION)
            return
        dtype = build.make_compute(self.config, self.mesh).dtype
        rate = hosts.this().gather(hardware.local_flops(dtype, repeats=5))[0] * self.mesh.size
        self.record = {"format_version": FORMAT_VERSION, "minutes": 0, "rate": rate, "candidates": {}}
        groups, asked = self.sample.groups, self.config.data.eval_share
        count = min(MOST_HELD_OUT, max(HELD_OUT * groups, min(FEWEST_HELD_OUT / 2, groups / 3)))
        self.record["eval_share"] = asked or count / groups
        self.record["eval_share"] = asked or float(f"{min(count, self._affordable(count)) / groups:.2g}")

    def _affordable(self, groups: float) -> float:
        """How many groups the published model scores in a third of the time, by its time for the `groups` held out."""
        if not self.ladder.published_name:
            return groups
        try:
            seconds = self._seconds(next(self.ladder.published()), 1)
        except InputError as error:
            raise InputError(f"{error} --config.auto.published=None goes on without that model.") from None
        fewest = max(FEWEST_GROUPS, FEWEST_HELD_OUT * self.sample.groups / self.sample.images)
        return max(fewest, groups * 60 * self.minutes / 3 / seconds)

    def climb(self, callbacks: Sequence[Callback]) -> None:
        rows, held = self.record["candidates"], self.record["eval_share"] * self.sample.groups
        log.info(
            f"Looking for the best model for up to {self.minutes:g} minutes (--config.auto.minutes), on about "
            f"{held:,.0f} held-out groups of {self.sample.groups:,}."
        )
        for name, forms in self.ladder.rungs().items():
            try:
                if self.stopped and "scores" not in rows.get(name, {}):
                    raise Skip("a callback stopped the search")
                if "recipe" not in rows.get(name, {}):
                    rows[name] = self._plan(forms(), is_last=name == "LoRA")
                if "scores" not in rows[name] or rows[name]["stopped"]:
                    self._run(name, rows[name], callbacks)
                self.ladder.no_room |= rows[name]["no_room"]
                self.ladder.merits[name] = float(self._ranks(name).reciprocal.mean())
            except Skip as reason:
                rows[name] = {"skipped": str(reason), "seconds": rows.get(name, {}).get("seconds", 0)}
            except (InputError, JaxRuntimeError) as error:  # the second is what a device without memory raises
                if not self.ladder.merits or hosts.this().count > 1:  # the fault is everyone's, or hosts would part
                    raise
                log.warning("%s: %s", name, error)
                rows[name] = {"skipped": f"it failed: {error}", "seconds": rows.get(name, {}).get("seconds", 0)}
        self.record["minutes"] = 0 if self.stopped else self.minutes
        self._save()

    @property
    def _left(self) -> float:
        return 60 * self.minutes - sum(row.get("seconds", 0) for row in self.record["candidates"].values())

    @property
    def _pace(self) -> float:
        """The time that the finished candidates took, over what was expected. A store that was full flatters it."""
        done = [row for row in self.record["candidates"].values() if "scores" in row]
        return max(0.5, sum(row["seconds"] for row in done) / sum(row["expected"] for row in done)) if done else 1.0

    def _plan(self, forms: Iterator[Candidate], is_last: bool) -> Row:
        """The first form that fits in half of the time left with all the data, or else the cheapest on a share."""
        allowed, candidates = self._left / self._pace / (1 if is_last else 2), list(forms)
        shares = [0.8**n for n in range(1, 60) if 0.8**n * self._training_pairs >= ladder.FEWEST_PAIRS]
        cheapest = min(candidates, key=lambda candidate: self._seconds(candidate, 1))
        for candidate, share in [*((each, 1.0) for each in candidates), *((cheapest, share) for share in shares)]:
            if (seconds := self._seconds(candidate, share)) <= allowed:
                return candidate._asdict() | {"share": share, "expected": seconds, "seconds": 0}
        if self.ladder.merits:
            raise Skip(f"it would take {tables.duration(self._pace * self._seconds(cheapest, 1))}")
        return cheapest._asdict() | {"share": share, "expected": seconds, "seconds": 0}  # there must be some model

    @property
    def _training_pairs(self) -> float:
        return self.sample.pairs * (1 - self.record["eval_share"])

    def _config(self, candidate: Candidate, share: float) -> Config:
        batch, steps = sizing.batch_and_steps(share * self._training_pairs, self.mesh.size)
        steps = max(1, math.ceil(candidate.passes * steps * batch / self.asked.get("batch_size", batch)))
        sized: Changes = {"batch_size": batch, "steps": steps, "data.share": share, "data.lanes": 1}
        sized |= {"data.eval_share": self.record["eval_share"], "data.max_unreadable": MAX_UNREADABLE}
        large = "text.lora_rank" in candidate.changes or (batch > 256 and candidate.passes)
        sized["microbatch_size"] = "auto" if large else None
        if candidate.changes.get("final_model") == "best":
            sized["eval_every"] = max(1, steps // 5)
        users = {
            name: value
            for name, value in self.asked.items()
            if name not in _NOT_PASSED_ON and not name.startswith(("auto.", "eval."))
        }
        return ladder.build(candidate, users, sized, build.store_folder(self.config, Workdir(self.workdir)))

    def _seconds(self, candidate: Candidate, share: float) -> float:
        config, rows = self._config(candidate, share), self.record["candidates"].values()
        stored = max((row.get("stored", 0) for row in rows if row.get("images") == candidate.images), default=0)
        work = self._work(self._config(candidate, 1))
        return sizing.seconds(config, work, self.sample, self.record["rate"], stored)

    @functools.cached_property
    def _work(self) -> Any:
        return functools.cache(
            lambda config: sizing.work(config, self.sample, ladder.tokenizer_of(config.init or config.text.init))
        )

    def _trial(self, name: str) -> trials.Trial:
        row = self.record["candidates"][name]
        config = self._config(Candidate(*(row[field] for field in Candidate._fields)), row["share"])
        row.setdefault(
            "folder", f"candidates/{trials.folder_name(name)}_{resuming.fingerprint((config, self.digest))[:6]}"
        )
        return trials.Trial(name, config, Workdir(self.workdir / row["folder"]))

    def _run(self, name: str, row: Row, callbacks: Sequence[Callback]) -> None:
        _, config, workdir = self._trial(name)
        folder = workdir.path
        some = f" on {row['share']:.0%} of the pairs" if row["share"] < 1 else ""
        log.info("\nTrying %s%s: about %s.", name, some, tables.duration(self._pace * row["expected"]))
        self._save()
        _download(config)
        began, left = time.monotonic(), self._left

        def stop(step: int, metrics: dict[str, float]) -> bool:
            self.stopped |= stop_is_asked(callbacks, step, metrics)
            return self.stopped or (step > 0 and time.monotonic() - began > left)

        try:
            data = open_data(config, Workdir(folder), {key: x for key, x in self.in_memory.items() if key == "train"})
            results = run.train(config, folder, self.mesh, callbacks=[stop], data=data, show=False)
        finally:
            row["seconds"] += time.monotonic() - began
            self._save()
        shapes = two_tower.shapes(formats.load_model(str(folder), weights=False).spec)
        row["seconds"] = hosts.this().gather(row["seconds"])[0]  # so that all hosts plan alike
        self.stopped = any(hosts.this().gather(self.stopped))
        row["stopped"] = self.stopped and bool(results["stopped_early"])
        row["no_room"] = resuming.NO_TOKENS in Workdir(folder).read_config()[0].extra
        row["bytes"] = 4 * sum(math.prod(like.shape) for like in shapes.values())
        row["stored"] = sizing.used_share(config) * (config.locking[0] == "L")
        row |= {key: {score: results[key][score] for score in RECALLS} for key in ("intervals", "scores")}
        self._save()

    def _ranks(self, name: str) -> choice.Ranks:
        return choice.Ranks.of(self.workdir / self.record["candidates"][name]["folder"])

    def _save(self) -> None:
        if hosts.is_lead():
            files.write_json(Workdir(self.workdir).auto_state, self.record)

    def finish(self) -> Results:
        """Writes the winner as the workdir's model. The user's test data, which chose nothing, scores it."""
        name = choice.winner({name: self._ranks(name) for name in self.ladder.merits})
        _, winner, workdir = self._trial(name)
        folder = workdir.path
        log.info("\nThe winner: %s.", name)
        changes = {field: x for field, x in self.asked.items() if field in _FOR_THE_WINNER or field.startswith("eval.")}
        changes |= {"init": str(Workdir(folder).model), "steps": 0, "locking": "LL", "head_init": "random", "blend": ()}
        changes |= {"image.lora_rank": None, "text.lora_rank": None, "data.share": 1}
        changes["data.store"] = winner.data.store if winner.locking[0] == "L" else "off"
        if self.config.data.eval:
            changes["data.eval_share"] = 0
        config = configs.build(winner, changes)
        scoring = build.Run(config, self.mesh, Workdir(folder), open_data(config, Workdir(folder), self.in_memory))
        scoring.precompute()
        model, tasks, trained = (
            scoring.model(scoring.trained),
            scoring.data.tasks,
            Workdir(folder).read_results(),
        )
        evaluation = scoring.evaluate(scoring.trained)
        shown = ("folder", "share", "seconds", "bytes", "scores", "intervals", "skipped")
        rows = self.record["candidates"]
        more = {
            "winner": name,
            "candidates": {
                each: {key: rows[each][key] for key in shown if key in rows[each]} for each in self.ladder.rungs()
            },
            "optimistic": not self.config.data.eval and (len(self.ladder.merits) > 1 or bool(winner.steps)),
            "stopped_early": self.stopped,
            "searches": tasks.search(model, scoring.features, config.searches),
            "unreadable_pictures": trained["unreadable_pictures"],
        }
        more |= {key: trained[key] for key in ("step", "model_step", "loss", "skipped_steps")}
        more |= {"scores_before": {}, "worse_than_start": False, "warnings": [], "gains": {}}
        if config.baseline:
            finish.add_baseline(more, config, tasks, model, evaluation, Workdir(self.workdir))
        if hosts.is_lead():
            for file in (Workdir(folder).metrics.name, Workdir(folder).held_out_pairs.name):
                (self.workdir / file).unlink(missing_ok=True)
                if (folder / file).exists():
                    files.copy_file(folder / file, self.workdir / file)
        return finish.write(Workdir(self.workdir), model, evaluation, more, winner)


def _download(config: Config) -> None:
    """Fetches a candidate's weights before its clock starts."""
    if config.init:
        formats.load_model(config.init)
    if config.text.init:
        formats.load_text_tower(config.text.init)
    if config.image.init and not (config.image.is_custom or external.is_external(config.data.train)):
        formats.load_image_tower(config.image.init)
