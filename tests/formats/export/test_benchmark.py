import numpy as np
import pytest

import lit_jax
from benchmarks import onnx


@pytest.mark.heavy
def test_the_onnx_benchmark_gives_the_models_own_recall(toy, capsys):
    onnx.main([f"--model={toy.model}", f"--pairs={toy.table}"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [row[0] for row in rows] == ["`onnx`", "`onnx_float16`", "`onnx_int8`"]
    model, (names, captions) = lit_jax.load(toy.model), map(np.array, zip(*toy.rows, strict=True))
    cosines = model.encode_texts(captions.tolist()) @ model.encode_images([toy.folder / name for name in names]).T
    assert float(rows[0][4]) == pytest.approx(100 * np.mean(names[cosines.argmax(1)] == names), abs=0.06)
