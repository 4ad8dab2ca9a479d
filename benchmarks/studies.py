"""Sums up the sweeps that compare PSD with the softmax loss. It prints their tables, and draws one figure.

  python -m benchmarks.studies runs/clean runs/noisy runs/kilogram --ablations runs/short runs/long --figure psd.svg

The sweeps need validation pairs in `data.eval`, and test pairs in `eval.tasks=test=TABLE`. The best step is chosen by
the mean recall on the first, averaged over the seeds. Only the second is reported.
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
from lit_jax.evaluation.scores import MEAN_RECALL
from lit_jax.modes.sweep_table import mean_and_spread
from lit_jax.workdir import Workdir

VALIDATION = MEAN_RECALL
TEST = f"test/{MEAN_RECALL}"
AXIS = "Mean recall on test pairs"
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
STYLE = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "lit_jax",  # the same results give the same file
}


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

    def cell(self, evaluation: int = -1) -> str:
        """Returns the test score's mean and standard deviation over the seeds."""
        return mean_and_spread(TEST, [seed[evaluation][TEST] for seed in self.evaluations])

    def best_cell(self) -> str:
        best = int(self.curves(VALIDATION).mean(axis=0).argmax())
        return f"{self.cell(best)}, at step {self.steps[best]:,}"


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


def _losses(sweeps: Sequence[Path], panels: Sequence[plt.Axes]) -> None:
    """Compares the two losses on each data set. A curve is the seeds' mean, and its band their range."""
    lines = []
    for sweep, panel in zip(sweeps, panels, strict=True):
        variants = {variant.config.loss.name: variant for variant in read(sweep)}
        for loss, name in LOSSES.items():
            variant = variants[loss]
            lines.append([sweep.name, name, variant.best_cell(), variant.cell()])
            steps, curves = variant.steps[1:], variant.curves(TEST)[:, 1:]  # step 0 is at chance
            panel.plot(steps, curves.mean(axis=0), marker=".", label=name)
            panel.fill_between(steps, curves.min(axis=0), curves.max(axis=0), alpha=0.2, linewidth=0)
        panel.set(title=sweep.name, xlabel="Step")
    panels[0].set_ylabel(AXIS)
    panels[0].legend(frameon=False)
    print(table(["Pairs", "Loss", "Best step", "Last step"], lines))


def _ablations(sweeps: Sequence[Path], panel: plt.Axes) -> None:
    """Compares the last steps, as the paper does. Each sweep is a column of the table, and each seed a dot."""
    header = ["Targets and split"]
    cells = collections.defaultdict(list)
    for number, sweep in enumerate(sweeps):
        variants = {_ablation_row(variant.config): variant for variant in read(sweep)}
        header.append(f"{variants['softmax'].config.steps:,} steps")
        rows, recalls = [], []
        for row in ABLATION:
            cells[row].append(variants[row].cell())
            for recall in variants[row].curves(TEST)[:, -1]:
                rows.append(row)
                recalls.append(recall)
        panel.scatter(recalls, rows, s=10, color=f"C{2 + number}", label=header[-1])
    panel.invert_yaxis()
    panel.set(title="The ablation", xlabel=AXIS)
    panel.legend(frameon=False, ncols=len(sweeps), loc="upper center", bbox_to_anchor=(0.5, -0.2))
    print(table(header, [[row, *cells[row]] for row in ABLATION]))


def _ablation_row(config: Config) -> str:
    loss = config.loss
    if loss.name == "softmax":
        return "softmax"
    split = loss.split if loss.alpha_schedule == "constant" else "annealed"
    return f"{loss.targets}, {split}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweeps", type=Path, nargs="+", help="workdirs of psd_study, whose names title their panels")
    parser.add_argument("--ablations", type=Path, nargs="+", required=True, help="workdirs of psd_ablation:stored")
    parser.add_argument("--figure", type=Path, required=True)
    arguments = parser.parse_args(argv)

    with plt.rc_context(STYLE):
        count = len(arguments.sweeps) + 1
        figure, panels = plt.subplots(1, count, figsize=(3 * count, 3.2), layout="constrained")
        _losses(arguments.sweeps, panels[:-1])
        print()
        _ablations(arguments.ablations, panels[-1])
        figure.savefig(arguments.figure, metadata={"Date": None})


if __name__ == "__main__":
    main()
