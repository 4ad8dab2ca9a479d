"""What every format writes can be read by those whom the umask allows, and tells nothing of this machine."""

import dataclasses
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import sentencepiece

import lit_jax
from input_pipeline.text import vocabulary
from input_pipeline.text.tokenizer import Tokenizer
from lit_jax.formats import model_folder
from lit_jax.formats.export import FORMATS, export
from tests import exported, toys

QUICK = [format for format in ("lit_jax", *FORMATS) if format != "savedmodel"]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A model whose vocabulary was learned from a file, which SentencePiece notes in it."""
    folder = tmp_path_factory.mktemp("corpus")
    (folder / "corpus.txt").write_text("\n".join(exported.TEXTS[:5]).lower())
    options = {"vocab_size": 80, "hard_vocab_limit": False, "eos_id": 1, "unk_id": 2, "bos_id": -1, "pad_id": 0}
    sentencepiece.SentencePieceTrainer.train(
        input=folder / "corpus.txt", model_prefix=folder / "own", minloglevel=2, **options
    )
    pieces = vocabulary.read(folder / "own.model")
    assert bytes(folder) in pieces.to_bytes()
    model = exported.MODELS["siglip"]()
    spec = dataclasses.replace(model.spec, text=dataclasses.replace(model.spec.text, vocab_size=pieces.size))
    return exported.with_weights(spec, Tokenizer(pieces, model.tokenizer.framing))


@pytest.fixture
def group_umask():
    before = os.umask(0o027)
    yield
    os.umask(before)


@pytest.mark.parametrize("format", [*QUICK, pytest.param("savedmodel", marks=pytest.mark.heavy)])
def test_a_format_follows_the_umask_and_holds_no_local_path(format, plain, tmp_path, group_umask, monkeypatch):
    exported.without_xla_flags(monkeypatch)
    # These two treat a BERT in a way of their own.
    model = exported.MODELS["sigmoid"]() if format in ("open_clip", "sentence_transformers") else plain
    model = dataclasses.replace(model, seen=np.arange(200, dtype=np.uint8))
    data = str(tmp_path / "data/train.tsv")
    config = {"init": str(tmp_path / "source"), "data": {"train": data}}
    facts = {"config": config, "scores": {"top1": 0.5}, "caveats": [f"2 pairs are also in {data}."]}
    output = tmp_path / "out"
    if format == "lit_jax":
        model_folder.write(model, output, facts)
        read = model_folder.read(output).tokenizer.vocabulary
        assert read.encode(exported.TEXTS) == model.tokenizer.vocabulary.encode(exported.TEXTS)
    else:
        export(model, format, output, facts)
        assert json.loads((output / "export.json").read_bytes())["logit_bias"] == model.weights["logit_bias"]

    assert {(path.is_dir(), path.stat().st_mode & 0o777) for path in [output, *output.rglob("*")]} == {
        (True, 0o750),
        (False, 0o640),
    }
    local = [tmp_path.parent, Path(lit_jax.__file__).parents[1], Path(np.__file__).parent.parent, sys.prefix]
    local += [f"{tempfile.gettempdir()}/", f"{Path.home()}/"]
    for path, content in toys.contents(output).items():
        assert not [place for place in local if os.fsencode(place) in content], path.name
        assert (model.seen.tobytes() in content) == (format == "lit_jax" and path.name == "seen.safetensors")

    card = (output / "README.md").read_text()
    scale, bias = map(float, re.search(r"Logits \| (\S+) x cosine (\S+)", card).groups())
    np.testing.assert_allclose(np.log(scale), model.weights["log_scale"], atol=1e-5)
    np.testing.assert_allclose(bias, model.weights["logit_bias"], atol=1e-5)
    assert "2 pairs are also in train.tsv." in card
