"""--mode=teach: a new language for a finished model, from parallel sentences (Reimers and Gurevych, 2020).

The teacher's embedding of a source sentence stands where an image's would, and the sentence and its translations are
its captions. So the student is an ordinary run on external embeddings. The workdir holds:

targets/   the teacher's embeddings
student/   that run: its checkpoints, metrics and report
model/     the teacher's image side, joined to the student's text side
"""

import dataclasses
import hashlib
import logging
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jax.sharding import Mesh

from input_pipeline.embeddings.external import ExternalEmbeddings, open_matrix
from input_pipeline.errors import InputError
from input_pipeline.io import columns, files
from input_pipeline.pairs import Pairs
from input_pipeline.sources import Options, parallel
from lit_jax import formats, sharding
from lit_jax.config import Config, ImageConfig, checks, flatten
from lit_jax.evaluation.tasks.embedder import Cache, Embedder
from lit_jax.formats import Bundle, model_card, model_folder
from lit_jax.model import Model
from lit_jax.runtime import hosts
from lit_jax.training import build
from lit_jax.training import run as training
from lit_jax.training.data import open_data
from lit_jax.training.logging import summary
from lit_jax.workdir import Kind, Workdir

log = logging.getLogger(__name__)

_REFUSED: tuple[str, ...] = ("init", "baseline", "searches", "loss.teacher", "data.weights", "data.zero_shot")
_REFUSED += ("eval.tasks", "eval.hub_reference")

Scores = dict[str, float]


def run(
    config: Config, model: str, workdir: Path, accept_changes: bool = False, mesh: Mesh | None = None
) -> dict[str, Any]:
    """Starts or resumes teaching `model` the translations in data.train. Returns the content of results.json."""
    _check(config, workdir)
    data = config.data
    options = {"train": Options(split=data.split), "eval": Options(evaluation=True)}
    tables = {
        name: parallel.read(source, options[name], data.source_column, data.translation_columns)
        for name in options
        if (source := getattr(data, name))
    }
    if "eval" in tables and (count := pc.is_in(tables["eval"]["source"], tables["train"]["source"]).to_numpy().sum()):
        log.warning("%d sentences of %s are trained on too, so its scores will flatter the model.", count, data.eval)
    mesh = mesh or sharding.make_mesh(fsdp=config.fsdp)
    teacher = Model(formats.load_model(model), build.make_compute(config, mesh), mesh)
    with Workdir(workdir).claim(Kind.TEACH, config):
        hosts.check_shared(Workdir(workdir).targets)
        paths, pairs = {}, {}
        for name, table in tables.items():
            paths[name], pairs[name] = _as_pairs(table, getattr(data, name), teacher, Workdir(workdir).targets)
        log.info("Below, an image is the teacher's embedding of a source sentence.")
        student, folder = _student_config(config, paths), Workdir(workdir).student.path
        opened = open_data(student, Workdir(folder), pairs)
        results = training.train(student, folder, mesh, accept_changes=accept_changes, data=opened, show=False)
        trained = formats.load_model(str(Workdir(folder).model))
        untaught = Model(join(trained, teacher.bundle), teacher.compute, mesh)
        found = {"scores_teacher": opened.tasks.evaluate(untaught, None, full=False).scores} | results
        results = {name: results[name] for name in ("format_version", "step", "model_step", "loss", "warnings")}
        results |= {name: _recalls(found[name]) for name in ("scores_teacher", "scores_before", "scores")}
        if hosts.is_lead():
            told = dataclasses.replace(config, loss=dataclasses.replace(config.loss, teacher=model))
            facts = model_card.facts_of(dataclasses.asdict(told), results)
            model_folder.write(join(teacher.bundle, trained), Workdir(workdir).model, facts)
            Workdir(workdir).write_results(results)
            _show(results, workdir)
        hosts.wait_for_all_hosts("taught")
    return results


def join(image_side: Bundle, text_side: Bundle) -> Bundle:
    """The first model with the text tower, text head and tokenizer of the second."""
    spec = dataclasses.replace(image_side.spec, text=text_side.spec.text, text_head=text_side.spec.text_head)
    weights = {name: weight for name, weight in image_side.weights.items() if not name.startswith("text")}
    weights |= {name: weight for name, weight in text_side.weights.items() if name.startswith("text")}
    return dataclasses.replace(image_side, spec=spec, weights=weights, tokenizer=text_side.tokenizer)


def _check(config: Config, workdir: Path) -> None:
    """What can be refused before the teacher has embedded anything."""
    if not config.data.train:
        raise InputError("Name the parallel sentences with --config.data.train=TABLE.")
    values = flatten(config)
    if given := [name for name in _REFUSED if values[name]]:
        raise InputError(
            f"--mode=teach takes no {given[0]}. The teacher is --model, and the student starts from text.init. "
            "Score the result on images with --mode=eval."
        )
    checks.check_towers(_student_config(config, {"train": Path("targets.npy")}))
    Workdir(workdir).check(Kind.TEACH, config)


def _student_config(config: Config, targets: dict[str, Path]) -> Config:
    """The image side is the targets as they are: no tower, and no head."""
    sources: dict[str, Any] = {name: str(path) for name, path in targets.items()}
    data = dataclasses.replace(config.data, source_column=None, translation_columns=(), **sources)
    return dataclasses.replace(config, data=data, image=ImageConfig(), embed_dim=None, locking=f"L{config.locking[1]}")


def _as_pairs(table: pa.Table, source: str, teacher: Model, folder: Path) -> tuple[Path, Pairs]:
    """The file of the teacher's embeddings, and a pair for each distinct source sentence and each translation."""
    sentences, sentence = columns.distinct(table["source"].combine_chunks())
    path, index = _embed(sentences, teacher, folder), np.arange(len(sentences))
    targets = ExternalEmbeddings(path, open_matrix(path), sentences, index)
    targets.unreadable.source = source
    captions = columns.gather([sentences, *table["translation"].chunks])
    languages = columns.gather(
        [pa.repeat(columns.as_text([parallel.SOURCE])[0], len(index)), *table["language"].chunks]
    )
    return path, Pairs(targets, np.concatenate([index, sentence]), captions, index, languages=languages)


def _embed(sentences: pa.Array, teacher: Model, folder: Path) -> Path:
    """The file is named after all that made it, so a resumed run reads the very same targets, on any device."""
    bundle, hasher = teacher.bundle, hashlib.blake2b(teacher.digest("text").encode(), digest_size=12)
    hasher.update(repr((bundle.spec.text, bundle.tokenizer.framing)).encode())
    for part in columns.buffers(sentences):
        hasher.update(part.data)
    path = folder / f"{hasher.hexdigest()}.npy"
    if not hosts.from_all_hosts(np.bool_(path.exists())).all():
        embeddings = Embedder(teacher, None, (Cache(), Cache()), progress_bars=True).captions(sentences)
        if hosts.is_lead():
            with files.atomic_write(path, "the teacher's embeddings") as file:
                np.save(file, embeddings.astype(np.float16))
        hosts.wait_for_all_hosts("targets")
    return path


def _recalls(found: Scores) -> Scores:
    """How often a held-out sentence is nearest to the teacher's embedding of its own source, in each language."""
    return {
        name.removeprefix("language_").replace("text_to_image", "finds_source"): score
        for name, score in found.items()
        if name.startswith("language_") and name.endswith(("text_to_image_r1", "text_to_image_r10"))
    }


def _show(results: dict[str, Any], workdir: Path) -> None:
    titles = {"teacher": "scores_teacher", "before": "scores_before", "after": "scores"}  # steps=0 has no before
    summary.show_scores(list(results["scores"]), {title: results[key] for title, key in titles.items() if results[key]})
    print(f"\nThe report: {Workdir(workdir).student.report}")
    print(f'The model: lit_jax.load("{Workdir(workdir).model}")')
