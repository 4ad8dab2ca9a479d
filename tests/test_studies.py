import json

from benchmarks import studies
from lit_jax.config import Config
from lit_jax.workdir import Workdir


def test_validation_pairs_choose_the_step_whose_test_score_is_reported(tmp_path):
    # Seed 0 alone would choose step 20, and so would the test pairs.
    by_seed = [[(0.1, 0.1), (0.5, 0.3), (0.6, 0.7)], [(0.1, 0.1), (0.6, 0.5), (0.4, 0.9)]]
    for seed, scores in enumerate(by_seed):
        run = Workdir(tmp_path / f"softmax/seed_{seed}")
        run.path.mkdir(parents=True)
        run.write_config(Config(), {})
        lines = [{"step": 10 * n, "mean_recall": val, "test/mean_recall": test} for n, (val, test) in enumerate(scores)]
        run.metrics.write_text("".join(json.dumps(line) + "\n" for line in [*lines, {"step": 15, "loss": 1.0}]))
        run.write_results({})

    (variant,) = studies.read(tmp_path)
    assert variant.best_cell() == "40.0 ± 14.1, at step 10"
    assert variant.cell() == "80.0 ± 14.1"
