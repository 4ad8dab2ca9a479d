"""config.json: the record that ties a workdir to one run, so that no other overwrites it.

It holds the config, the format version of the workdir and its checkpoints, and digests of what the run read. Tables
and weights are compared by those digests and not by path, so a run still resumes after its files have moved.
"""

import dataclasses
import hashlib
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax import config as configs
from lit_jax.config import Config
from lit_jax.formats import Bundle, bundle
from lit_jax.runtime import hosts
from lit_jax.training.checkpoints.manager import saved_steps
from lit_jax.training.logging import metrics_writer

FORMAT_VERSION = 1
OUTPUTS = ("model", "checkpoints", "metrics.jsonl", "results.json", "least_aligned.csv", "report.html")

NO_TOKENS = "no_room_for_tokens"

Digests = Mapping[str, str | None]

_BY_DIGEST = {"data.train", "data.eval", "data.zero_shot", "init", "image.init", "text.init", "text.tokenizer"}
_BY_DIGEST |= {"loss.teacher", "data.format", "data.image_column", "data.caption_column", "data.group_column"}
_BY_DIGEST |= {"data.exclude", "data.id_column", "data.language_column", "data.split", "data.image_folder"}
_BY_DIGEST |= {"eval.data_dir", "eval.prompts", "eval.class_names", "eval.templates", "eval.probe_train", "data.lanes"}
_BY_DIGEST |= {"data.label_column"}
_FREE = {"microbatch_size", "fsdp", "remat", "scan_layers", "profile_step", "log_every", "eval_every", "searches"}
_FREE |= {"checkpoint_every", "checkpoint_minutes", "keep_checkpoints", "max_skipped_steps", "least_aligned"}
_FREE |= {"final_model", "data.store", "data.max_unreadable", "sweep.variants", "sweep.seeds", "dedup.threshold"}
_FREE |= {"kernels", "extra", "data.unchanged", "data.keep_columns", "tracker", "baseline", "blend", "patience"}
_FREE |= {"eval.hub_reference", "auto.minutes"}
# A checkpoint means nothing under other values of these, so no consent can change them.
_FIXED = {"seed", "locking", "image.trained_blocks", "optimizer.name", "the architecture", "best_score"}
_FIXED |= {"init", "image.init", "text.init", "text.tokenizer", "image.lora_rank", "text.lora_rank"}
_FIXED |= {"image.feature_blocks", "text.feature_blocks", "image.anchor_blocks", "text.anchor_blocks"}
_SCORING = ("data.eval", "data.zero_shot", "data.templates", "eval.")


def fingerprint(plain: object) -> str:
    """A digest of lists, tuples, strings and numbers."""
    return hashlib.sha256(repr(plain).encode()).hexdigest()


def model_digests(config: Config, start: Bundle, teacher: Bundle | None = None) -> dict[str, str | None]:
    """Of the files that the model came from. Random weights follow from the seed."""
    shapes = sorted((name, np.shape(weight)) for name, weight in start.weights.items())
    heads = {name: weight for name, weight in start.weights.items() if not name.startswith(("image.", "text."))}
    return {
        "the architecture": fingerprint(shapes),
        "init": config.init and bundle.digest(heads),
        "image.init": None if config.locking[0] == "u" else bundle.digest(start.image.weights),
        "text.init": None if config.locking[1] == "u" else bundle.digest(start.text.weights),
        "text.tokenizer": fingerprint(start.tokenizer.vocabulary.pieces()),
    } | ({"loss.teacher": bundle.digest(teacher.weights)} if teacher else {})


def check(workdir: Path, config: Config, digests: Digests, accept_changes: bool = False) -> list[str]:
    """Refuses a workdir that belongs to anything but this run. Returns the changes that were accepted."""
    if workdir.is_file():
        raise InputError(f"The workdir {workdir} is a file.")
    if not (workdir / "config.json").exists():
        if taken := [name for name in OUTPUTS if (workdir / name).exists()]:
            raise InputError(f"{workdir} holds a {taken[0]} that no run of lit_jax recorded. Choose another --workdir.")
        return []
    earlier, recorded = read(workdir)
    if has_started(workdir) and bool(earlier.auto.minutes) != bool(config.auto.minutes):
        kind = "with" if earlier.auto.minutes else "without"
        raise InputError(f"{workdir} belongs to a run {kind} --config=auto. Choose another --workdir.")
    if not has_started(workdir):
        return []  # it failed before its first step, perhaps for want of the very change that is now made
    there, here = configs.flatten(earlier), configs.flatten(config)
    changes = {
        name: f"{name} is {there[name]} there and {here[name]} here"
        for name in here
        if there[name] != here[name] and name not in _FREE | _BY_DIGEST
    } | {name: f"{name} has changed" for name, digest in digests.items() if recorded.get(name, digest) != digest}
    scoring = (
        _SCORING if config.final_model == "best" or config.patience else ()
    )  # old scores would compete with new ones
    fixed = [change for name, change in changes.items() if name in _FIXED or name.startswith(scoring)]
    if fixed or (changes and not accept_changes):
        store = there["data.store"] or workdir / "store"
        reuse = f" --config.data.store={store} reuses this one's embeddings." if files.path(store).is_dir() else ""
        listed = "; ".join(fixed or changes.values())
        consent = "" if fixed else "Go on regardless with --accept_changes, or choose"
        raise InputError(f"{workdir} belongs to another run: {listed}. {consent or 'Choose'} another --workdir.{reuse}")
    return list(changes.values())


def has_started(workdir: Path) -> bool:
    """Whether a run in `workdir` has taken a step."""
    if last_saved(workdir) or (workdir / "model").exists() or any(map(has_started, workdir.glob("candidates/*"))):
        return True
    return any(line["step"] for line in metrics_writer.read(workdir))


def trained_in(workdir: Path) -> Path:
    """The workdir of the run that trained this one's model: itself, or under --config=auto the winner's."""
    results = files.read_json(workdir / "results.json") if (workdir / "results.json").exists() else {}
    winner = workdir / results["candidates"][results["winner"]]["folder"] if "winner" in results else workdir
    return winner if (winner / "config.json").exists() else workdir  # the candidates may have been cleared away


def as_started(workdir: Path, config: Config) -> Config:
    """A started run keeps its image size where the config names none, as an older recipe may have set one.

    It also keeps to pooled features if the disk had no room for tokens when it began.
    """
    if not ((workdir / "config.json").exists() and has_started(workdir)):
        return config
    earlier, _ = read(workdir)
    config = without_tokens(config) if earlier.extra.get(NO_TOKENS) else config
    size = config.image.size or earlier.image.size
    return dataclasses.replace(config, image=dataclasses.replace(config.image, size=size))


def without_tokens(config: Config) -> Config:
    """The config with the closed form alone, in place of heads that pool tokens."""
    image, text = (dataclasses.replace(tower, head="linear") for tower in (config.image, config.text))
    heads: dict[str, Any] = {"image": image, "text": text, "head_init": "closed_form", "head_bias": True}
    length: dict[str, Any] = {"steps": 0, "epochs": None} if config.locking == "LL" else {}
    return dataclasses.replace(config, extra=config.extra | {NO_TOKENS: True}, **heads, **length)


def recorded_lanes(workdir: Path) -> int | None:
    """Those of a run that has started. The first release had one."""
    started = (workdir / "config.json").exists() and has_started(workdir)
    return int(read(workdir)[1].get("data.lanes") or 1) if started else None


def last_saved(workdir: Path) -> int:
    """The step of the latest checkpoint, or 0."""
    return max(saved_steps(workdir / "checkpoints"), default=0)


def record(workdir: Path, config: Config, digests: Digests) -> None:
    (workdir / "results.json").unlink(missing_ok=True)  # first, or a kill could leave them under the new config
    entries = {"format_version": FORMAT_VERSION, **dataclasses.asdict(config), "digests": digests}
    files.write_json(workdir / "config.json", entries)


def is_finished(workdir: Path, config: Config) -> bool:
    """Whether the run has made all that `config` asks for."""
    if not ((workdir / "results.json").exists() and (workdir / "model").exists()):
        return False
    if files.read_json(workdir / "results.json").get("stopped_early"):
        return False
    earlier, _ = read(workdir)
    last = ("least_aligned", "searches", "final_model", "patience", "blend", "baseline")
    return all(getattr(earlier, name) == getattr(config, name) for name in last) and earlier.eval == config.eval


def check_shared(folder: Path) -> None:
    """Makes the folder, and refuses it unless all hosts see the same one."""
    files.make_folder(folder)
    token = folder / f".hosts-{hosts.from_all_hosts(np.uint32(secrets.randbits(32)))[0]}"
    if hosts.is_lead():
        with files.writing("to", folder):
            token.write_bytes(b"")
    hosts.wait_for_all_hosts("token")
    seen = hosts.from_all_hosts(np.bool_(token.exists())).all()
    if hosts.is_lead():
        token.unlink()
    if not seen:
        raise InputError(f"The hosts do not all see the same {folder}. Put it on a shared file system.")


def read(workdir: Path) -> tuple[Config, Digests]:
    entries = files.read_versioned(workdir / "config.json", FORMAT_VERSION)
    digests = entries.pop("digests", {})
    del entries["format_version"]
    return configs.build(entries), digests
