"""--mode=teach: a new language for a finished model, from parallel sentences (Reimers and Gurevych, 2020).

A student text tower learns to give a sentence and its translations their target: the teacher's embedding of the source
sentence. The targets are `External` features, so the student goes through the stages of any run. The workdir holds:

targets/   the teacher's embeddings
student/   the student's run: its checkpoints, metrics and report
model/     the teacher's image side, joined to the student's text side
"""

import dataclasses
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from input_pipeline import contents
from input_pipeline.errors import InputError
from input_pipeline.pairs import Pairs
from input_pipeline.seen import Seen
from lit_jax import config as configs
from lit_jax import formats, sharding
from lit_jax.config import Config, checks, flatten, roles
from lit_jax.config.roles import Resume
from lit_jax.evaluation import gains, scores
from lit_jax.evaluation.results import Evaluation
from lit_jax.evaluation.tasks import translations
from lit_jax.formats import Bundle, bundle, model_card, model_folder
from lit_jax.model import Model
from lit_jax.modes import teach_data
from lit_jax.reports import report
from lit_jax.runtime import hosts
from lit_jax.training import build, resuming, seen_images
from lit_jax.training import run as stages
from lit_jax.training.data import open_data
from lit_jax.training.logging import summary
from lit_jax.training.logging.trackers import check_installed, tracking
from lit_jax.workdir import Kind, Results, Workdir

log = logging.getLogger(__name__)

_UNREAD = [name for name, role in roles.ALL.items() if "teach" not in role.modes]


def run(
    config: Config,
    model: str,
    workdir: Path,
    accept_changes: bool = False,
    mesh: Mesh | None = None,
    changed: Collection[str] = (),
) -> Results:
    """Starts or resumes teaching a model the translations in `data.train`.

    Args:
        config: The student's settings.
        model: The teacher, as `lit_jax.load` takes it.
        workdir: Where the new model and its results go.
        accept_changes: Resume although the config, the sentences or the teacher's text side has changed.
        mesh: The devices to train on. By default, all of them.
        changed: The fields that the user has set by name.

    Returns:
        What results.json holds.
    """
    folder = Workdir(workdir)
    _refuse_other_inputs(config)
    config = resuming.as_started(folder.student, _only_what_is_read(config, folder.student), changed)
    _check(config, folder)
    tables = teach_data.read_tables(config.data)
    mesh = mesh or sharding.make_mesh(fsdp=config.fsdp)
    teacher = Model(formats.load_model(model), build.make_compute(config, mesh), mesh)

    with folder.claim(Kind.TEACH, config):
        _check_image_side(teacher.bundle, folder)
        hosts.check_shared(folder.targets)
        paths, pairs = {}, {}
        for part, table in tables.items():
            targets, pairs[part] = teach_data.with_targets(table, getattr(config.data, part), teacher, folder.targets)
            paths[part] = targets.path
        student = _student(_student_config(config, paths), pairs, folder.student, mesh)

        before = _train(student, folder, accept_changes)
        if before is None:
            log.info("The run in %s has already finished.", folder)
            results = folder.read_results()
        else:
            settings = dataclasses.asdict(config)
            settings["loss"]["teacher"] = model  # which the card and the report name
            results = _conclude(student, teacher, before, folder, settings)
    if hosts.is_lead():
        _show(results, folder)
    return results


def join(image_side: Bundle, text_side: Bundle) -> Bundle:
    """Returns the first model with the text tower, text head and tokenizer of the second.

    It keeps the first's scale and bias, and its record of the images that it was trained on.
    """
    spec = dataclasses.replace(image_side.spec, text=text_side.spec.text, text_head=text_side.spec.text_head)
    weights = {name: weight for name, weight in image_side.weights.items() if not name.startswith("text")}
    weights |= {name: weight for name, weight in text_side.weights.items() if name.startswith("text")}
    return dataclasses.replace(image_side, spec=spec, weights=weights, tokenizer=text_side.tokenizer)


def _refuse_other_inputs(config: Config) -> None:
    """Refuses a field that names a model, data or a score which teaching would pass over."""
    values, defaults = flatten(config), flatten(Config())
    for name in _UNREAD:
        names_an_input = roles.of(name).resume in (Resume.DIGEST, Resume.FIXED_DIGEST, Resume.FINISH)
        # Any recipe may give the student its settings, and most of them name an image tower.
        if names_an_input and name != "image.init" and values[name] != defaults[name]:
            raise InputError(
                f"--mode=teach takes no {name}. The teacher is --model, and the student starts from text.init. "
                "To score the result on images, use --mode=eval afterwards."
            )


def _only_what_is_read(config: Config, student: Workdir) -> Config:
    """Puts each field that teaching does not read back to its default, or to what a started student has recorded."""
    neutral = Config()
    if student.config.exists() and student.has_started():
        neutral, _ = student.read_config()
    values = flatten(neutral)
    changes = {name: values[name] for name in _UNREAD}
    return configs.build(config, changes | {"locking": f"L{config.locking[1]}"})


def _check(config: Config, workdir: Workdir) -> None:
    """Refuses what can be refused before the teacher has embedded anything."""
    if not config.data.train:
        raise InputError("Name the parallel sentences with --config.data.train=TABLE.")
    student = _student_config(config, {"train": Path("targets.npy")})
    checks.check_towers(student)
    check_installed(config.tracker)
    workdir.check(Kind.TEACH, config)
    workdir.student.check(Kind.TRAIN, student)


def _check_image_side(teacher: Bundle, workdir: Workdir) -> None:
    """Refuses to replace a model that another teacher made. What it encoded would no longer be searchable."""
    if not model_folder.is_one(workdir.model):
        return
    taught = model_folder.read(workdir.model)
    again = join(teacher, taught)
    same_settings = (again.spec, again.preprocessing) == (taught.spec, taught.preprocessing)
    if not same_settings or bundle.digest(again.weights) != bundle.digest(taught.weights):
        raise InputError(f"{workdir.model} has the image side of another teacher. Choose another --workdir.")


def _student_config(config: Config, targets: Mapping[str, Path]) -> Config:
    """Returns the config of the student's run, whose data are the files of targets."""
    data = dataclasses.replace(
        config.data,
        train=str(targets["train"]),
        eval=str(targets["eval"]) if "eval" in targets else None,
        source_column=None,
        translation_columns=(),
    )
    return dataclasses.replace(config, data=data)


def _student(config: Config, pairs: Mapping[str, Pairs], workdir: Workdir, mesh: Mesh) -> build.Run:
    """Opens the student's run, which is scored on sentences that it does not train on."""
    student = build.Run(config, mesh, workdir, open_data(config, workdir, pairs))
    tasks = teach_data.without_trained_translations(student.data, config.eval.include_trained)
    # A student of version 0.1 goes on with the scores that its checkpoints are compared by.
    if not any(scores.RECALLS[0] in line for line in workdir.read_metrics()):
        tasks = teach_data.as_translations(tasks)
    student.data = dataclasses.replace(student.data, tasks=tasks)
    return student


def _train(student: build.Run, workdir: Workdir, accept_changes: bool) -> Evaluation | None:
    """Trains the student. Returns its scores before the first step, or None if nothing was left to do."""
    config, folder = student.config, workdir.student
    digests = stages.check(student, folder, accept_changes)
    # The digest of a table's pairs already covers its targets.
    digests = {name: digest for name, digest in digests.items() if not name.startswith(contents.IMAGE_OF)}
    with folder.claim(Kind.TRAIN, config):
        changes = resuming.check(folder, config, digests, accept_changes)
        for change in changes:
            log.warning("Going on although %s.", change)
        is_joined = workdir.results.exists() and workdir.model.exists()
        if is_joined and not changes and resuming.is_finished(folder, config):
            return None
        hosts.wait_for_all_hosts("looked for the results")
        if hosts.is_lead():
            workdir.results.unlink(missing_ok=True)  # they mark the run as finished
        with tracking(config.tracker, flatten(config), folder.path) as trackers:
            stages.prepare(student, folder, digests)
            outcome = stages.fit(student, folder, trackers)
            stages.conclude(student, folder, outcome)
    return outcome.before


def _conclude(
    student: build.Run, teacher: Model, before: Evaluation, workdir: Workdir, settings: dict[str, Any]
) -> Results:
    """Writes the joined model, its report and its results, and returns those."""
    trained = model_folder.read(workdir.student.model)
    tasks = teach_data.as_translations(student.data.tasks)
    after = tasks.evaluate(Model(trained, teacher.compute, teacher.mesh), student.features, full=False)
    untaught = tasks.evaluate(Model(join(trained, teacher.bundle), teacher.compute, teacher.mesh), full=False)
    before = translations.of_retrieval(dataclasses.replace(before, tasks={}))

    course = workdir.student.read_results()
    results = {name: course[name] for name in ("format_version", "step", "model_step", "loss", "warnings")}
    results |= {"scores_teacher": untaught.scores, "scores_before": before.scores, **after.record()}
    results["gains"] = {
        "teacher": gains.record(gains.between(untaught, after)),
        "before": gains.record(gains.between(before, after)),
    }
    if hosts.is_lead():
        seen = _seen_images(teacher.bundle, student.config, workdir)
        joined = dataclasses.replace(join(teacher.bundle, trained), seen=seen.to_bytes() if seen else None)
        model_folder.write(joined, workdir.model, model_card.facts_of(settings, results))
        gains.write(workdir.outcomes, after)
        metrics = workdir.student.read_metrics()
        for line in metrics:
            line.pop("image_spread", None)  # that of the targets, which never change
        report.write(workdir.student.path, results, after, settings, metrics)
        workdir.write_results(results)
    hosts.wait_for_all_hosts("taught")
    return results


def _seen_images(teacher: Bundle, student: Config, workdir: Workdir) -> Seen:
    """Returns the images that have shaped the joined model: through its teachers, and through `text.init`."""
    records = [Seen.from_bytes(teacher.seen, "the teacher"), seen_images.before(student)]
    if model_folder.is_one(workdir.model):
        records.append(Seen.from_bytes(model_folder.read_seen(workdir.model), workdir.model))
    return Seen.union(records)


def _show(results: Results, workdir: Workdir) -> None:
    columns = {"teacher": results["scores_teacher"], "before": results["scores_before"], "after": results["scores"]}
    columns = {title: found for title, found in columns.items() if found}  # a run without steps has no before
    summary.show_scores(list(results["scores"]), columns, results.get("gains"))
    for caveat in results.get("caveats", ()):
        print(caveat)
    print(f"\nThe report: {workdir.student.report}")
    print(f'The model: lit_jax.load("{workdir.model}")')
    for warning in results["warnings"]:
        log.warning("%s", warning)
