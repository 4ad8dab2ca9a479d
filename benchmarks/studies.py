"""Sums up the sweeps that test the papers' claims. It prints each study's table, and draws its figure.

  python -m benchmarks.studies lockings runs/lockings --figure lockings.svg
  python -m benchmarks.studies psd runs/clean runs/noisy runs/kilogram --ablations runs/ablation --figure psd.svg

The sweeps need validation pairs in `data.eval`, and test pairs in `eval.tasks=test=TABLE`. Rates and steps are chosen
by the mean recall on the first, averaged over the seeds. Only the second is reported.
"""

import argparse
import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from jaxtyping import Float

from benchmarks.report import table
from lit_jax.config import Config
from lit_jax.workdir import Workdir

VALIDATION = "mean_recall"
TEST = "test/mean_recall"
LOCKINGS = ("LU", "Lu", "UU", "Uu", "uu")
LOCKING_SCORES = {TEST: "Mean recall on test pairs", "zero_shot_top1": "Zero-shot", "few_shot_10": "10-shot probe"}
LOSSES = {"softmax": "Softmax", "psd": "PSD"}
ABLATION = [  # in the paper's order
    "softmax",
    "forward, static",
    "swapped, static",
    "forward, dynamic",
    "swapped, dynamic",
    "forward, annealed",
    "swapped, annealed",
]


@dataclasses.dataclass(frozen=True)
class Variant:
    """One setting of a sweep."""

    config: Config
    evaluations: list[list[dict[str, float]]]  # for each seed, the lines of metrics that have scores

    @property
    def steps(self) -> list[int]:
        return [int(line["step"]) for line in self.evaluations[0]]

    def curves(self, score: str) -> Float[np.ndarray, "seeds evaluations"]:
        return 100 * np.array([[line[score] for line in seed] for seed in self.evaluations])

    @property
    def validation(self) -> Float[np.ndarray, " evaluations"]:
        return self.curves(VALIDATION).mean(axis=0)

    def cell(self, score: str, evaluation: int = -1) -> str:
        """Returns a score's mean and standard deviation over the seeds."""
        values = self.curves(score)[:, evaluation]
        if len(values) == 1:
            return f"{values[0]:.1f}"
        return f"{values.mean():.1f} ± {values.std(ddof=1):.1f}"

    def best_cell(self) -> str:
        best = int(self.validation.argmax())
        return f"{self.cell(TEST, best)} (step {self.steps[best]:,} of {self.steps[-1]:,})"


def read(sweep: Path) -> list[Variant]:
    """Reads the finished trials of a sweep."""
    runs = collections.defaultdict(list)
    for results in sorted(sweep.glob("*/seed_*/results.json")):
        runs[results.parents[1]].append(Workdir(results.parent))
    if not runs:
        raise SystemExit(f"{sweep} has no finished trial.")
    variants = []
    for seeds in runs.values():
        config, _ = seeds[0].read_config()
        evaluations = [[line for line in run.read_metrics() if VALIDATION in line] for run in seeds]
        variants.append(Variant(config, evaluations))
    return variants


def best_at_the_end(variants: Sequence[Variant]) -> Variant:
    return max(variants, key=lambda variant: variant.validation[-1])


def best_at_any_step(variants: Sequence[Variant]) -> Variant:
    return max(variants, key=lambda variant: variant.validation.max())


def lockings(sweep: Path) -> plt.Figure:
    variants = read(sweep)
    figure, panels = _panels(list(LOCKING_SCORES.values()))
    lines = []
    for number, locking in enumerate(LOCKINGS):
        chosen = best_at_the_end([variant for variant in variants if variant.config.locking == locking])
        for panel, score in zip(panels, LOCKING_SCORES, strict=True):
            _draw(panel, chosen, score, label=locking, color=f"C{number}")
        optimizer = chosen.config.optimizer
        rates = f"{optimizer.image_rate:g}, {optimizer.text_rate:g}"
        recalls = [chosen.cell(name) for name in (TEST, "test/text_to_image_r1", "test/image_to_text_r1")]
        probes = [chosen.cell("few_shot_10", 0), chosen.cell("few_shot_10")]
        lines.append([locking, rates, *recalls, chosen.cell("zero_shot_top1"), *probes])
    panels[0].legend(frameon=False)
    recalls = ["Mean recall", "Text to image R@1", "Image to text R@1"]
    print(table(["Locking", "Rates", *recalls, "Zero-shot", "Probe before", "Probe after"], lines))
    return figure


def psd(sweeps: Sequence[Path], ablations: Sequence[Path]) -> plt.Figure:
    figure, panels = _panels([sweep.name for sweep in sweeps] + ["The ablation"])
    lines = []
    for sweep, panel in zip(sweeps, panels, strict=False):
        variants = read(sweep)
        for number, (loss, name) in enumerate(LOSSES.items()):
            own = [variant for variant in variants if variant.config.loss.name == loss]
            last = best_at_the_end(own)
            _draw(panel, last, TEST, first=1, label=name, color=f"C{number}")  # step 0 is at chance
            lines.append([sweep.name, name, best_at_any_step(own).best_cell(), last.cell(TEST)])
    panels[0].set_ylabel("Mean recall on test pairs")
    panels[0].legend(frameon=False)
    print(table(["Pairs", "Loss", "Best step", "Last step"], lines))
    print()
    _ablations(ablations, panels[-1])
    return figure


def _ablations(sweeps: Sequence[Path], panel: plt.Axes) -> None:
    """Compares the last steps, as the paper does. Each sweep is a column of the table, and each seed a dot."""
    header = ["Targets and split"]
    cells = collections.defaultdict(list)
    for number, sweep in enumerate(sweeps):
        variants = {_ablation_row(variant.config): variant for variant in read(sweep)}
        header.append(f"{variants['softmax'].config.steps:,} steps")
        rows, recalls = [], []
        for row in ABLATION:
            cells[row].append(variants[row].cell(TEST))
            for recall in variants[row].curves(TEST)[:, -1]:
                rows.append(row)
                recalls.append(recall)
        panel.scatter(recalls, rows, s=10, color=f"C{2 + number}", label=header[-1])
    panel.invert_yaxis()
    panel.set_xlabel("Mean recall on test pairs")
    panel.legend(frameon=False, ncols=len(sweeps), loc="upper center", bbox_to_anchor=(0.5, -0.2))
    print(table(header, [[row, *cells[row]] for row in ABLATION]))


def _ablation_row(config: Config) -> str:
    loss = config.loss
    if loss.name == "softmax":
        return "softmax"
    split = loss.split if loss.alpha_schedule == "constant" else "annealed"
    return f"{loss.targets}, {split}"


def _panels(titles: Sequence[str]) -> tuple[plt.Figure, list[plt.Axes]]:
    figure, panels = plt.subplots(1, len(titles), figsize=(3.2 * len(titles), 3), layout="constrained")
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(title, fontsize="medium")
        panel.set_xlabel("Step")
        panel.spines[["top", "right"]].set_visible(False)
    return figure, list(panels)


def _draw(panel: plt.Axes, variant: Variant, score: str, label: str | None, color: str, first: int = 0) -> None:
    """Draws the seeds' mean and range, from the `first` evaluation on."""
    steps, curves = variant.steps[first:], variant.curves(score)[:, first:]
    panel.plot(steps, curves.mean(axis=0), label=label, color=color)
    panel.fill_between(steps, curves.min(axis=0), curves.max(axis=0), color=color, alpha=0.2, linewidth=0)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    studies = parser.add_subparsers(dest="study", required=True)
    of_lockings = studies.add_parser("lockings")
    of_lockings.add_argument("sweep", type=Path, help="the workdir of locking_study")
    of_psd = studies.add_parser("psd")
    of_psd.add_argument("sweeps", type=Path, nargs="+", help="workdirs of psd_study, whose names title their panels")
    of_psd.add_argument("--ablations", type=Path, nargs="+", required=True, help="workdirs of psd_ablation:stored")
    for study in (of_lockings, of_psd):
        study.add_argument("--figure", type=Path, required=True)
    arguments = parser.parse_args(argv)

    # Text stays text, and the same results give the same file.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lit_jax", "font.size": 9})
    if arguments.study == "lockings":
        figure = lockings(arguments.sweep)
    else:
        figure = psd(arguments.sweeps, arguments.ablations)
    figure.savefig(arguments.figure, metadata={"Date": None})


if __name__ == "__main__":
    main()
