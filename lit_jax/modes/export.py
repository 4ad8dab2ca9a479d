"""--mode=export: a model, or one of a run's checkpoints, in another format."""

import dataclasses
import logging
from contextlib import closing
from pathlib import Path

import jax

from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax import formats, sharding
from lit_jax.formats import Bundle, model_card, model_folder
from lit_jax.formats import export as exports
from lit_jax.training import initial_model, locked_towers
from lit_jax.training import workdir as workdirs
from lit_jax.training.checkpoints import Checkpoints
from lit_jax.training.data import open_data

log = logging.getLogger(__name__)


def run(model: str, step: str | None, format: str, output: Path) -> None:
    """With a `step` (a number, `latest` or `best`), `model` is a run's workdir. `lit_jax` is our own format."""
    exports.check_output(format, output, [*exports.FORMATS, "lit_jax"])
    path = files.path(model)
    if step:
        bundle, number = _checkpoint(path, step)
        log.info("Exporting step %d.", number)
        facts = _facts(path)
        if not facts or facts["step"] != number:  # the run's scores are another step's
            facts = {"config": files.read_json(path / "config.json"), "step": number}
    else:
        bundle, facts = formats.load_model(model), _facts(path)
    if format == "lit_jax":
        model_folder.write(bundle, output, facts)
        log.info("Wrote %s.", output)
    else:
        exports.export(bundle, format, output, facts)


def _facts(model: Path) -> model_card.Facts | None:
    """For the card, where the model is a finished run's."""
    workdir = model.parent if model.name == "model" else model
    if not ((workdir / "results.json").exists() and (workdir / "config.json").exists()):
        return None
    config, results = (files.read_json(workdir / name) for name in ("config.json", "results.json"))
    return {"config": config, "scores": results["scores"], "step": results.get("model_step", results["step"])}


def at_step(workdir: Path, step: str) -> Bundle:
    return _checkpoint(workdir, step)[0]


def _checkpoint(workdir: Path, step: str) -> tuple[Bundle, int]:
    """A checkpoint has the trained weights. The rest come from the finished model, or from where the run got them."""
    if not ((workdir / "config.json").exists() and (workdir / "checkpoints").exists()):
        raise InputError(f"{workdir} has no checkpoints. With --step, --model names a run's workdir.")
    with closing(Checkpoints(workdir / "checkpoints", read_only=True)) as checkpoints:
        named = {"latest": max(checkpoints.steps, default=None), "best": checkpoints.best}
        number = ({str(saved): saved for saved in checkpoints.steps} | named).get(step)
        if number is None:
            saved = ", ".join(map(str, checkpoints.steps)) or "none"
            raise InputError(f"{workdir} has no checkpoint {step}. Its checkpoints are: {saved}.")
        config, _ = workdirs.read(workdir)
        if (workdir / "results.json").exists() and model_folder.is_one(workdir / "model"):  # else it may be stale
            start = model_folder.read(workdir / "model")
        else:
            start = initial_model.assemble(config, open_data(config).train)
            workdirs.check(workdir, config, workdirs.model_digests(config, start))
        trained, locked = locked_towers.split(config, start.spec, start.weights)
        here = sharding.everywhere(sharding.make_mesh(jax.local_devices()[:1]))
        like = {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here) for name, x in trained.items()}
        return dataclasses.replace(start, weights=locked | jax.device_get(checkpoints.weights(number, like))), number
