"""What a run tells its user, before and after."""

import importlib.util
import itertools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from input_pipeline.batches import Texts
from input_pipeline.embeddings.identities import Index
from input_pipeline.io import files
from lit_jax.evaluation import scores
from lit_jax.models.two_tower import Weights
from lit_jax.reports import tables
from lit_jax.runtime import hosts
from lit_jax.training.data import Data
from lit_jax.training.step import Trainer
from lit_jax.workdir import Workdir

log = logging.getLogger(__name__)

MANY_UNKNOWN = 0.05


def announce(trainer: Trainer, pairs: int, trained: Weights, locking: str, loss: str, batch_size: int) -> None:
    log.info(
        f"Training {sum(weight.size for weight in trained.values()) / 1e6:.1f}M weights (locking {locking}, "
        f"{loss} loss) on {pairs:,} pairs: {trainer.steps:,} steps of {batch_size:,}, "
        f"on {trainer.mesh.size} x {jax.devices()[0].device_kind}."
    )


def describe(data: Data, texts: Texts) -> int:
    """Logs the training data in two lines, warns if the tokenizer does not suit it, and returns its number of pairs."""
    framing, unknown, counts = texts.tokenizer.framing, texts.unknown, []
    for lane in data.by_lane:
        by_source = [] if lane.source is None else np.bincount(lane.source).tolist()
        counts.append([len(lane), len(lane.pictures), int(np.count_nonzero(np.bincount(lane.group))), *by_source])
    pairs, images, groups, *by_source = map(sum, itertools.zip_longest(*data.lanes.gather(counts), fillvalue=0))
    line = f"{pairs:,} pairs of {images:,} images"
    line += f" in {groups:,} groups" if groups < images else ""
    line += f" ({' + '.join(f'{count:,}' for count in by_source)} pairs)" if by_source else ""
    line += f", in {data.lanes.count} lanes" if data.lanes.count > 1 else ""
    median, most, longest = np.searchsorted(texts.histogram.cumsum(), texts.histogram.sum() * np.array([0.5, 0.95, 1]))
    log.info("Data: %s.", line)
    log.info(
        f"Captions: median {median} tokens, 95% within {most}, longest {longest}. "
        f"{texts.truncated:.1%} are truncated (text.max_tokens={framing.max_tokens} has room for {framing.room}), "
        f"and {unknown:.1%} of tokens are unknown."
    )
    if unknown > MANY_UNKNOWN:
        log.warning(
            f"The vocabulary does not know {unknown:.0%} of the captions' tokens. Choose a text tower of their "
            "language with --config.text.init, or learn a vocabulary for a random one (text.tokenizer=wordpiece)."
        )
    return int(pairs)


def warn_of_leaks(data: Data) -> None:
    """Of the very same images. Copies of them are for --mode=dedup."""
    for images, wanted in data.tasks.tested:
        tested = images.identities[wanted]
        rows = Index(tested[tested.any(axis=1)]).find(data.train.pictures.identities)
        if count := len(hosts.union_over_hosts(np.unique(rows[rows >= 0]))):
            log.warning(
                f"{count:,} of the {len(wanted):,} images of {images.unreadable.source} are trained on too, so its "
                "scores will flatter the model. --mode=dedup lists them for data.exclude."
            )


def write_parameters(path: Path, trained: Weights, locked: Weights) -> None:
    """Writes tables of the trained and the locked weights, where clu is installed."""
    if importlib.util.find_spec("clu"):
        from clu.parameter_overview import get_parameter_overview

        parts = {"Trained": trained, "Locked": locked}
        tables = (f"{name}\n{get_parameter_overview(x, include_stats=False)}\n" for name, x in parts.items() if x)
        with files.atomic_write(path) as file:
            file.write("\n".join(tables).encode())


def show_table(lines: Sequence[Sequence[str]]) -> None:
    """Prints a header and rows as a Markdown table."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in (lines[0], ["-" * width for width in widths], *lines[1:]):
        print("| " + " | ".join(map(str.ljust, line, widths)) + " |")


def show_scores(names: Sequence[str], columns: Mapping[str, Mapping[str, float]]) -> None:
    """Prints a line for each named score, with its value under each title."""
    width = max([22, *(len(scores.label(name)) for name in names)]) + 2

    def line(label: str, cells: Sequence[str]) -> str:
        return label.ljust(width) + "".join(x.rjust(max(8, len(y) + 2)) for x, y in zip(cells, columns, strict=True))

    if names:
        print("\n" + line("held-out, %", list(columns)))
    for name in names:
        print(line(scores.label(name), [scores.show(name, x[name]) if name in x else "" for x in columns.values()]))


def show(results: dict[str, Any], workdir: Path) -> None:
    """Prints a run's results."""
    if "candidates" in results:
        print()
        show_table(tables.candidates(results))
        print("\n".join(tables.notes_on_candidates(results)))
    columns = {"baseline": results.get("baseline", {}).get("scores"), "before": results["scores_before"]}
    columns = {title: found for title, found in columns.items() if found}
    columns["after" if "before" in columns else "score"] = results["scores"]
    show_scores(list(filter(scores.is_headline, results["scores"])), columns)
    if "baseline" in columns:
        print(f"The baseline is {results['baseline']['model']}, as it is.")
    if results["searches"]:
        print("\nsearches among the held-out images")
    for query, names in results["searches"].items():
        print(f"  {query:<28}{'  '.join(names)}")
    if results.get("stopped_early"):
        print(f"\nA callback stopped the run at step {results['step']}. Without it, the same call goes on.")
    print(f"\nThe report: {Workdir(workdir).report}")
    print(f'The model: lit_jax.load("{Workdir(workdir).model}")')
