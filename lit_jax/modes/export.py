"""--mode=export: a model, or one of a run's checkpoints, in another format."""

import dataclasses
import logging
import math
from contextlib import closing
from pathlib import Path

import jax

from input_pipeline.errors import InputError
from input_pipeline.io import files
from input_pipeline.text.learn_vocabulary import LEARNERS
from lit_jax import formats, sharding
from lit_jax.config.checks import TOKEN_HEADS
from lit_jax.formats import Bundle, model_card, model_folder
from lit_jax.formats import export as exports
from lit_jax.formats.export import upload
from lit_jax.training import best, locked_towers, lora
from lit_jax.training import workdir as workdirs
from lit_jax.training.checkpoints.manager import Checkpoints
from lit_jax.training.data import open_data
from lit_jax.training.init import initial_model
from lit_jax.training.logging import metrics_writer

log = logging.getLogger(__name__)


def run(model: str, step: str | None, format: str, output: Path | str, public: bool = False) -> None:
    """With a `step` (a number, `latest` or `best`), `model` is a run's workdir. `lit_jax` is our own format."""
    exports.check_output(format, output, [*exports.FORMATS, "lit_jax"], public)
    path = files.path(model)
    if step:
        bundle, number = at_step(path, step)
        log.info("Exporting step %d.", number)
        facts = _facts(path)
        if not facts or facts["step"] != number or facts["config"].get("blend"):  # the scores are of other weights
            facts = {"config": files.read_json(path / "config.json"), "step": number}
    else:
        bundle, facts = formats.load_model(model), _facts(path)
    if format != "lit_jax":
        exports.export(bundle, format, output, facts, public)
        return
    exports.check_finite(bundle)
    if hub_id := upload.repository(output):
        with upload.staging(hub_id, public) as staged:
            model_folder.write(bundle, staged, facts)
    else:
        model_folder.write(bundle, files.path(output), facts)
        log.info("Wrote %s.", output)


def _facts(model: Path) -> model_card.Facts | None:
    """For the card, where the model is a finished run's."""
    workdir = model.parent if model.name == "model" else model
    if not ((workdir / "results.json").exists() and (workdir / "config.json").exists()):
        return None
    config, results = map(files.read_json, (workdirs.trained_in(workdir) / "config.json", workdir / "results.json"))
    return model_card.facts_of(config, results)


def _best_step(workdir: Path, checkpoints: Checkpoints, best_score: str | None) -> int | None:
    """0 if no checkpoint scores above the run's start, and None if nothing was scored."""
    lines = metrics_writer.read(workdir)
    before = {name: x for name, x in lines[0].items() if name != "step"} if lines and not lines[0]["step"] else {}
    step, merit = checkpoints.best(best.merit(before, best_score))
    return step if math.isfinite(merit) else None


def at_step(workdir: Path, step: str) -> tuple[Bundle, int]:
    """A checkpoint has the trained weights. The rest come from the finished model, or from where the run got them."""
    if not ((workdir / "config.json").exists() and (workdir / "checkpoints").exists()):
        raise InputError(f"{workdir} has no checkpoints. With --step, --model names a run's workdir.")
    with closing(Checkpoints(workdir / "checkpoints")) as checkpoints:
        config, _ = workdirs.read(workdir)
        named = {"latest": max(checkpoints.steps, default=None), "0": 0}
        if step == "best":
            named["best"] = _best_step(workdir, checkpoints, config.best_score)
        number = ({str(saved): saved for saved in checkpoints.steps} | named).get(step)
        if number is None:
            saved = ", ".join(map(str, checkpoints.steps)) or "none"
            raise InputError(f"{workdir} has no checkpoint {step}. Its checkpoints are: {saved}.")
        facts = _facts(workdir)  # without them, the model may be stale
        merged = config.image.lora_rank or config.text.lora_rank  # the model no longer has the starting matrices
        if facts and model_folder.is_one(workdir / "model") and (facts["step"] == 0 or (number and not merged)):
            start = model_folder.read(workdir / "model")
        else:
            if not number and (config.head_init == "closed_form" or config.image.head in TOKEN_HEADS):
                raise InputError("This run's starting heads were fitted, and not kept. --config.steps=0 makes them.")
            learned = config.text.tokenizer in LEARNERS
            start = initial_model.assemble(config, open_data(config, workdir, keep=False).sample if learned else None)
            workdirs.check(workdir, config, workdirs.model_digests(config, start))
        if not number:
            return start, 0
        trained, locked = locked_towers.for_run(config, start.spec, start.weights)
        here = sharding.everywhere(sharding.make_mesh(jax.local_devices()[:1]))
        like = {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here) for name, x in trained.items()}
        trained = jax.device_get(lora.merged(checkpoints.weights(number, like), locked))
        return dataclasses.replace(start, weights=locked | trained), number
