"""--mode=teach: another text side for a finished model. It reads a new language, or it is small and quick.

A student text tower learns to give each text its target, the teacher's embedding. A translation has the target of its
source sentence (Reimers and Gurevych, 2020). The targets are `External` features, so the student goes through the
stages of any run. The workdir holds:

teacher_store/  for a query encoder, the features of the teacher's towers
targets/        the teacher's embeddings
student/        the student's run: its checkpoints, metrics and report
model/          the teacher's image side, joined to the student's text side
"""

import dataclasses
import logging
from collections.abc import Collection, Mapping
from pathlib import Path

from jax.sharding import Mesh

from input_pipeline import contents
from input_pipeline.errors import InputError
from input_pipeline.pairs import Pairs
from input_pipeline.seen import Seen
from lit_jax import config as configs
from lit_jax import features, formats, sharding
from lit_jax.config import Config, DataConfig, checks, conditions, flatten, roles
from lit_jax.config.roles import Resume
from lit_jax.evaluation import calibration, gains, scores
from lit_jax.evaluation.results import Evaluation
from lit_jax.evaluation.tasks import translations
from lit_jax.formats import Bundle, bundle, model_card, model_folder
from lit_jax.model import Model
from lit_jax.models import rbf
from lit_jax.modes import teach_data, teach_queries
from lit_jax.reports import report
from lit_jax.runtime import hosts
from lit_jax.training import build, resuming, seen_images
from lit_jax.training import run as stages
from lit_jax.training.data import open_data
from lit_jax.training.init.text_side import choose as choose_text_tower
from lit_jax.training.logging import summary
from lit_jax.training.logging.trackers import check_installed, tracking
from lit_jax.workdir import Kind, Results, Workdir

log = logging.getLogger(__name__)

_UNCALIBRATED = (
    "The teacher's cut-offs for min_score=auto do not hold for the student. For its own, run --mode=calibrate on it, "
    "with held-out pairs in --config.data.eval."
)


def run(
    config: Config,
    model: str,
    workdir: Path,
    accept_changes: bool = False,
    mesh: Mesh | None = None,
    changed: Collection[str] = (),
    index: str | None = None,
) -> Results:
    """Starts or resumes teaching a model the texts or translations in `data.train`.

    Args:
        config: The student's settings.
        model: The teacher, as `lit_jax.load` takes it.
        workdir: Where the new model and its results go.
        accept_changes: Resume although the config, the sentences or the teacher's text side has changed.
        mesh: The devices to train on. By default, all of them.
        changed: The fields that the user has set by name.
        index: Images that the teacher has encoded, on which a query encoder's hits are compared with the teacher's.

    Returns:
        What results.json holds.
    """
    folder = Workdir(workdir)
    _refuse_other_inputs(config)
    config = resuming.as_started(folder.student, _only_what_is_read(config, folder.student), changed)
    _check(config, folder)
    mesh = mesh or sharding.make_mesh(fsdp=config.fsdp)
    if config.data.parallel:
        if index:
            raise InputError("--index is for --config=query_encoder. Score a new language with --mode=eval.")
        results = _new_language(config, model, folder, accept_changes, mesh)
    else:
        results = _query_encoder(config, model, folder, accept_changes, mesh, index)
    if hosts.is_lead():
        _show(results, folder)
    return results


def _new_language(config: Config, model: str, workdir: Workdir, accept_changes: bool, mesh: Mesh) -> Results:
    tables = teach_data.read_tables(config.data)
    teacher = Model(formats.load_model(model), build.make_compute(config, mesh), mesh)
    with workdir.claim(Kind.TEACH, config):
        _check_image_side(teacher.bundle, workdir)
        hosts.check_shared(workdir.targets)
        paths, pairs = {}, {}
        for part, table in tables.items():
            name = getattr(config.data, part)
            targets, pairs[part] = teach_data.with_targets(table, name, teacher, workdir.targets)
            paths[part] = targets.path
        student = _student(_student_config(config, paths), pairs, workdir.student, mesh)

        before = _train(student, workdir, accept_changes)
        if before is None:
            log.info("The run in %s has already finished.", workdir)
            return workdir.read_results()
        trained = model_folder.read(workdir.student.model)
        tasks = teach_data.as_translations(student.data.tasks)
        after = tasks.evaluate(Model(trained, teacher.compute, teacher.mesh), student.features, full=False)
        untaught = tasks.evaluate(Model(join(trained, teacher.bundle), teacher.compute, teacher.mesh), full=False)
        before = translations.of_retrieval(dataclasses.replace(before, tasks={}))
        results = _results(workdir, after, {"teacher": untaught, "before": before})
        _write(_joined(teacher.bundle, trained, student.config, workdir), after, results, config, model, workdir)
    return results


def _query_encoder(
    config: Config, model: str, workdir: Workdir, accept_changes: bool, mesh: Mesh, index: str | None
) -> Results:
    """A finished student is only scored again, which is quick. So it may be given another index or other queries."""
    lesson = teach_queries.read(config, seen_images.of_model(model), index)
    choose_text_tower(config, None, None, weights=False)  # a mistyped text.init must not wait for the teacher
    teacher = Model(formats.load_model(model), build.make_compute(config, mesh), mesh)
    teach_queries.check_index(lesson, teacher)
    with workdir.claim(Kind.TEACH, config):
        _check_image_side(teacher.bundle, workdir)
        teach_queries.check_same_texts(lesson, config, teacher, workdir)
        hosts.check_shared(workdir.targets)
        sides = teach_queries.embed(lesson, config, model, teacher, workdir.teacher_store)
        targets, pairs = teach_data.of_texts(lesson.taught, str(config.data.train), teacher, sides, workdir.targets)
        students_config = _with_centres(_student_config(config, {"train": targets.path}), len(pairs))
        data = open_data(students_config, workdir.student, {"train": pairs})
        _train(build.Run(students_config, mesh, workdir.student, data), workdir, accept_changes)

        joined = _joined(teacher.bundle, model_folder.read(workdir.student.model), students_config, workdir)
        student = Model(joined, teacher.compute, mesh)
        theirs, ours = teach_queries.compare(lesson, teacher, sides, student)
        results = _results(workdir, ours, {"teacher": theirs})
        if any(map(features.is_int8, sides)):
            results["precision"] = "int8"
        results["text_sides"] = {"teacher": teach_queries.cost(teacher), "student": teach_queries.cost(student)}
        if not joined.calibration:  # the teacher's cut-offs are of its own cosines, and are not passed on
            joined = joined.with_calibration(calibration.fit(ours.right_hits.get("retrieval")))
        if teacher.calibration and not joined.calibration:
            results["warnings"].append(_UNCALIBRATED)
        _write(joined, ours, results, config, model, workdir)
    return results


def join(image_side: Bundle, text_side: Bundle) -> Bundle:
    """Returns the first model with the text tower, text head and tokenizer of the second.

    It keeps the first's scale and bias, and its record of the images that it was trained on.
    """
    spec = dataclasses.replace(image_side.spec, text=text_side.spec.text, text_head=text_side.spec.text_head)
    weights = {name: weight for name, weight in image_side.weights.items() if not name.startswith("text")}
    weights |= {name: weight for name, weight in text_side.weights.items() if name.startswith("text")}
    return dataclasses.replace(image_side, spec=spec, weights=weights, tokenizer=text_side.tokenizer)


def _unread(config: Config) -> list[str]:
    """Lists the fields that teaching does not read, or that only its other job does."""
    this_job = conditions.PARALLEL if config.data.parallel else conditions.PLAIN_TEXTS
    return [name for name, role in roles.ALL.items() if "teach" not in role.modes or this_job in role.unless]


def _refuse_other_inputs(config: Config) -> None:
    """Refuses a field that names a model, data or a score which teaching would pass over."""
    values, defaults = flatten(config), flatten(Config())
    for name in _unread(config):
        names_an_input = roles.of(name).resume in (Resume.DIGEST, Resume.FIXED_DIGEST, Resume.FINISH)
        # Any recipe may give the student its settings, and most of them name an image tower.
        if names_an_input and name != "image.init" and values[name] != defaults[name]:
            raise InputError(
                f"--mode=teach takes no {name} with this recipe. The teacher is --model, and the student starts from "
                "text.init. To score the result on images, use --mode=eval afterwards."
            )


def _only_what_is_read(config: Config, student: Workdir) -> Config:
    """Puts each field that teaching does not read back to its default, or to what a started student has recorded."""
    neutral = Config()
    if student.config.exists() and student.has_started():
        neutral, _ = student.read_config()
    values = flatten(neutral)
    changes = {name: values[name] for name in _unread(config)}
    return configs.build(config, changes | {"locking": f"L{config.locking[1]}"})


def _check(config: Config, workdir: Workdir) -> None:
    """Refuses what can be refused before the teacher has embedded anything."""
    if not config.data.train:
        texts = "parallel sentences" if config.data.parallel else "captions and queries"
        raise InputError(f"Name the {texts} with --config.data.train=TABLE.")
    centres = config.head_options.get("centres", rbf.CENTRES)
    if config.text.head == "rbf" and not (isinstance(centres, int) and centres > 1):
        raise InputError(f"head_options.centres must be a whole number of at least 2, not {centres!r}.")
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
    if not data.parallel:  # the user's sources, split and store are then only the teacher's
        data = DataConfig(data.train, parallel=False, store_dtype=data.store_dtype)
    return dataclasses.replace(config, data=data)


def _with_centres(config: Config, texts: int) -> Config:
    """Gives an rbf head no more centres than there are texts."""
    if config.text.head != "rbf":
        return config
    centres = min(texts, config.head_options.get("centres", rbf.CENTRES))
    return dataclasses.replace(config, head_options=config.head_options | {"centres": centres})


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


def _results(workdir: Workdir, student: Evaluation, others: Mapping[str, Evaluation]) -> Results:
    """Returns the student's scores, beside those of the models that it is compared with."""
    course = workdir.student.read_results()
    results = {name: course[name] for name in ("format_version", "step", "model_step", "loss", "warnings")}
    results |= {"scores_before": {}, **student.record(), "gains": {}}
    for name, evaluation in others.items():
        results[f"scores_{name}"] = evaluation.scores
        results["gains"][name] = gains.record(gains.between(evaluation, student))
    return results


def _joined(teacher: Bundle, trained: Bundle, student: Config, workdir: Workdir) -> Bundle:
    """Joins the two, and records the images that have shaped the result: through its teachers, and `text.init`."""
    records = [Seen.from_bytes(teacher.seen, "the teacher"), seen_images.before(student)]
    if model_folder.is_one(workdir.model):
        records.append(Seen.from_bytes(model_folder.read_seen(workdir.model), workdir.model))
    joined = seen_images.given_to(join(teacher, trained), Seen.union(records))
    return _with_own_calibration(joined, workdir.model)


def _with_own_calibration(model: Bundle, folder: Path) -> Bundle:
    """A model that is written again with the same weights keeps its cut-offs, which the user may have added."""
    if not (folder / model_folder.CALIBRATION).is_file() or not model_folder.is_one(folder):
        return model
    written = model_folder.read(folder)
    if bundle.digest(written.weights) != bundle.digest(model.weights):
        return model
    return model.with_calibration(written.calibration)


def _write(
    model: Bundle, evaluation: Evaluation, results: Results, config: Config, teacher: str, workdir: Workdir
) -> None:
    """Writes the joined model, its report and its results."""
    settings = dataclasses.asdict(config)
    settings["loss"]["teacher"] = teacher  # which the card and the report name
    hosts.wait_for_all_hosts("scored")
    if hosts.is_lead():
        model_folder.write(model, workdir.model, model_card.facts_of(settings, results))
        gains.write(workdir.outcomes, evaluation)
        metrics = workdir.student.read_metrics()
        for line in metrics:
            line.pop("image_spread", None)  # that of the targets, which never change
        report.write(workdir.student.path, results, evaluation, settings, metrics)
        workdir.write_results(results)
    hosts.wait_for_all_hosts("taught")


def _show(results: Results, workdir: Workdir) -> None:
    columns = {"teacher": results["scores_teacher"], "before": results["scores_before"], "after": results["scores"]}
    if "text_sides" in results:
        columns["student"] = columns.pop("after")
    columns = {title: found for title, found in columns.items() if found}  # a run without steps has no before
    names = [name for name in results["scores"] if "finds_source" in name or scores.is_headline(name)]
    summary.show_scores(names, columns, results.get("gains"))
    for name, cost in results.get("text_sides", {}).items():
        size, milliseconds = cost["weights"] / 1e6, cost["query_milliseconds"]
        print(f"The {name}'s text side has {size:,.1f}M weights, and takes {milliseconds:,.1f} ms a query here.")
    for caveat in results.get("caveats", ()):
        print(caveat)
    print(f"\nThe report: {workdir.student.report}")
    print(f'The model: lit_jax.load("{workdir.model}")')
    for warning in results["warnings"]:
        log.warning("%s", warning)
