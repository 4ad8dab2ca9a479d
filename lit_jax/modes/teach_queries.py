"""--mode=teach on plain texts: what a query encoder learns from, and how it compares with its teacher."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from input_pipeline.embeddings.captions import Captions
from input_pipeline.embeddings.wanted import Wanted
from input_pipeline.errors import InputError
from input_pipeline.io import columns
from input_pipeline.pairs import strings
from input_pipeline.seen import Seen
from input_pipeline.sources import Options, mixture, texts
from input_pipeline.text import phrases
from lit_jax import features
from lit_jax.config import Config
from lit_jax.evaluation import agreement, outcomes, unseen
from lit_jax.evaluation.results import Evaluation
from lit_jax.evaluation.tasks.embedder import Cache, Embedder
from lit_jax.evaluation.tasks.queries import GradedSearch
from lit_jax.evaluation.tasks.retrieval import Retrieval
from lit_jax.evaluation.tasks.task_set import Tasks, open_tasks
from lit_jax.features import Sides
from lit_jax.model import Model
from lit_jax.models.layers import Compute
from lit_jax.modes.teach_data import file_name, plain
from lit_jax.runtime import hosts, latency
from lit_jax.search.index import Index
from lit_jax.search.queries import check_same_weights
from lit_jax.workdir import Workdir

log = logging.getLogger(__name__)

FEWEST_TEXTS = 10
MOST_COMPARED = 2000  # new texts, each of which the teacher has to embed and both models search for


@dataclasses.dataclass(frozen=True)
class Lesson:
    """The texts that the student is taught, and all that it is scored on.

    Attributes:
        taught: The user's texts that are not held out, and then their phrases.
        new: Texts that it is not taught in any case or spacing: those held out, and those of the tasks.
        tasks: Retrieval on `data.eval` and `data.queries`.
        index: The user's, on which the two models' hits are compared.
    """

    taught: list[str]
    new: list[str]
    tasks: Tasks
    index: Index | None


def read(config: Config, seen: Seen, index: str | None) -> Lesson:
    """Opens and checks all inputs. `seen` has the images that the teacher was trained on, which are not scored."""
    data = config.data
    given = texts.read_all(str(data.train), Options.of(data))
    kept, held_out = _split(given, data.eval_share, config.seed)
    if len(kept) < FEWEST_TEXTS:
        raise InputError(f"A query encoder needs {FEWEST_TEXTS} texts to learn from, and {data.train} has {len(kept)}.")
    taught = list(dict.fromkeys(kept + phrases.commonest(kept, data.phrases)))

    pairs = mixture.read_evaluation(data.eval, Options.of(data)) if data.eval else None
    tasks = unseen.only(open_tasks(data, config.eval, pairs), seen, config.eval.include_trained)
    known = set(map(plain, taught))
    asked = list(held_out)
    for field, its_texts in _texts_of(tasks).items():
        asked += its_texts
        if count := sum(plain(text) in known for text in its_texts):
            tasks.caveats.append(
                f"The student was taught {count:,} of the {len(its_texts):,} distinct texts of {field}, though not "
                "their images. The agreement leaves those out."
            )
    new = [text for text in dict.fromkeys(asked) if plain(text) not in known]
    if len(new) > MOST_COMPARED:
        new = [new[place * len(new) // MOST_COMPARED] for place in range(MOST_COMPARED)]
    if len(new) < 2:
        new = []
        tasks.caveats.append("Too few texts are new to the student to measure its agreement with the teacher.")
    return Lesson(taught, new, tasks, Index(index) if index else None)


def _split(given: Sequence[str], fraction: float, seed: int) -> tuple[list[str], list[str]]:
    """Holds out texts by their hashes, so that each stays on its side as the data grows."""
    keys = outcomes.text_keys(f"{seed} {plain(text)}" for text in given)
    kept, held_out = [], []
    for text, key in zip(given, keys.tolist(), strict=True):
        if key < fraction * 2**64:
            held_out.append(text)
        else:
            kept.append(text)
    return kept, held_out


def _texts_of(tasks: Tasks) -> dict[str, list[str]]:
    """Returns each task's distinct texts."""
    found = {}
    for field, task in tasks.tasks.items():
        if isinstance(task, Retrieval):
            found[field] = list(dict.fromkeys(strings(task.pairs.captions)))
        elif isinstance(task, GradedSearch):
            found[field] = list(strings(task.judgments.texts))
    return found


def check_index(lesson: Lesson, teacher: Model) -> None:
    index = lesson.index
    if index is None:
        return
    if index.side != "image":
        raise InputError(f"{index.name} holds captions, which only the teacher's text side can search. Name images.")
    check_same_weights(index.name, index.about, teacher.digest)
    index.search(teacher.encode_texts(latency.QUERY), 1)  # which refuses a damaged file, and rows of another width


def check_same_texts(lesson: Lesson, config: Config, teacher: Model, workdir: Workdir) -> None:
    """Refuses the workdir of a student that learned something else, before the teacher embeds anything."""
    if not workdir.student.has_started():
        return
    earlier, _ = workdir.student.read_config()
    if not str(earlier.data.train).endswith(file_name(columns.as_text(lesson.taught), teacher)):
        store = features.store_folder(config.data, workdir.teacher_store)
        raise InputError(
            f"{workdir} holds a student of other texts, or of another teacher. Choose another --workdir. "
            f"--config.data.store={store} reuses what the teacher has embedded."
        )


def embed(lesson: Lesson, config: Config, name: str, teacher: Model, folder: Path) -> Sides:
    """Returns the teacher's features of all texts and scored images. Only what no store has goes through a tower."""
    teacher = Model(teacher.bundle, Compute.choose(config.precision, kernels=config.kernels), teacher.mesh)  # or int8
    sides = features.for_model(name, teacher.image_encoder, config.data, folder)
    every_text = lesson.taught + lesson.new
    for its_texts in _texts_of(lesson.tasks).values():
        every_text += its_texts
    captions = Captions("The teacher", columns.as_text(every_text))
    sides.text.precompute(teacher.text_encoder, [Wanted.on_every_host(captions, None, hosts.this())])
    if lesson.tasks:
        features.precompute_for(sides.image, teacher.image_encoder, lesson.tasks.wanted)
    return sides


def compare(lesson: Lesson, teacher: Model, sides: Sides, student: Model) -> tuple[Evaluation, Evaluation]:
    """Returns the teacher's scores and the student's. Those include its agreement with the teacher."""
    theirs = lesson.tasks.evaluate(teacher, sides, full=False)
    ours = lesson.tasks.evaluate(student, Sides(sides.image))
    if not lesson.new:
        return theirs, ours

    embedder = Embedder(teacher, sides, (Cache(), Cache()), progress_bars=False)
    index = lesson.index
    if index is None and lesson.tasks:
        images, _ = embedder.images(*lesson.tasks.tested[0])
        index = Index(images)
    targets = embedder.captions(columns.as_text(lesson.new))
    return theirs, ours | agreement.between(lesson.new, targets, student.encode_texts(lesson.new), index)


def cost(model: Model) -> dict[str, Any]:
    """Returns the size of a model's text side, and the time that it takes for one query."""
    weights = sum(weight.size for name, weight in model.bundle.weights.items() if name.startswith("text"))
    return {"weights": weights, "query_milliseconds": latency.milliseconds(lambda: model.encode_texts(latency.QUERY))}
