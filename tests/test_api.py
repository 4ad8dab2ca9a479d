import logging
import os
import signal
import sys
import tempfile
import warnings

import jax
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import lit_jax
from lit_jax.inference.encoders import ImageEncoder
from tests import toys


def global_state():
    loggers = [logging.getLogger(name) for name in ("", "absl", "lit_jax", "input_pipeline")]
    return (
        {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"},
        dict(jax.config.values),
        [(logger.level, logger.disabled, logger.propagate, list(logger.handlers)) for logger in loggers],
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        (list(sys.path), list(warnings.filters), np.random.get_state()[1].tolist()),  # noqa: NPY002
    )


def test_pairs_in_memory_train_as_files_do_and_leave_nothing_behind(toy, tmp_path, monkeypatch):
    def train(pairs, **keywords):
        overrides = toy.fields(data__store=tmp_path / "store", eval__include_trained=True)
        return lit_jax.train(pairs, toy.recipe, overrides=overrides, **keywords)

    from_files = train(toy.table, eval=toy.table, workdir=tmp_path / "run")
    assert from_files.results == lit_jax.load(tmp_path / "run").results and from_files.results["step"] == 6

    forms = [str, lambda path: path, Image.open, lambda path: np.asarray(Image.open(path)), lambda p: p.read_bytes()]
    pairs = [(forms[row // 2 % 5](toy.folder / name), caption) for row, (name, caption) in enumerate(toy.rows)]
    table = pa.table({"image": [str(toy.folder / name) for name, _ in toy.rows], "text": [c for _, c in toy.rows]})
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    before, seen = global_state(), {}
    in_memory = train(pairs, eval=table, callbacks=[seen.__setitem__])
    assert global_state() == before and not list((tmp_path / "scratch").glob("lit_jax_*"))
    assert in_memory.results["scores"] == pytest.approx(from_files.results["scores"], abs=1e-4)
    assert list(seen) == list(range(7)) and "text_to_image_r1" in seen[0] and seen[6]["loss"] > 0
    np.testing.assert_allclose(in_memory.encode_images(toys.picture(0)), from_files.encode_images(toys.picture(0)))

    monkeypatch.setattr(ImageEncoder, "run", lambda *_: pytest.fail("the store knows images by their content"))
    copies = [(image.copy() if isinstance(image, np.ndarray) else image, caption) for image, caption in pairs]
    assert train(copies, callbacks=[lambda step, _: True]).results["step"] < 6


def test_bad_arguments_are_refused(toy):
    with pytest.raises(lit_jax.InputError, match="no field stepz"):
        lit_jax.train(toy.table, overrides={"stepz": 1})
    with pytest.raises(lit_jax.InputError, match="does not exist"):
        lit_jax.train("nowhere.csv")


def interrupt():
    signal.raise_signal(signal.SIGINT)


def fail():
    raise ZeroDivisionError


@pytest.mark.parametrize(("step", "fault", "raised"), [(2, interrupt, KeyboardInterrupt), (6, fail, ZeroDivisionError)])
def test_a_run_that_is_cut_short_without_a_workdir_is_kept_and_goes_on(
    toy, tmp_path, monkeypatch, caplog, step, fault, raised
):
    def train(callback, **keywords):
        return lit_jax.train(toy.table, toy.recipe, overrides=toy.fields(), callbacks=[callback], **keywords)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(raised) as error:
        train(lambda now, _: now == step and fault())
    (kept,) = tmp_path.glob("lit_jax_*")
    assert f'workdir="{kept}"' in caplog.text and str(kept) in error.value.__notes__[0]
    seen = []
    assert train(lambda now, _: seen.append(now), workdir=kept).results["step"] == 6
    assert seen == list(range(step + 1, 7))


def test_a_run_that_fails_before_a_checkpoint_leaves_nothing(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(lit_jax.InputError, match="larger than"):
        lit_jax.train(toy.table, toy.recipe, overrides=toy.fields(batch_size=128))
    assert not list(tmp_path.glob("lit_jax_*"))


def test_the_consent_that_a_refusal_advises_can_be_given(toy, tmp_path):
    def train(steps, **keywords):
        return lit_jax.train(toy.table, toy.recipe, workdir=tmp_path, overrides=toy.fields(steps=steps), **keywords)

    train(1)
    with pytest.raises(lit_jax.InputError, match="accept_changes=True"):
        train(2)
    assert train(2, accept_changes=True).results["step"] == 2
