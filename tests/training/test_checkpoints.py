"""Checkpoints by themselves: manifests, checksums, damage and a full disk."""

import contextlib
import logging
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath

from input_pipeline.errors import InputError
from lit_jax import sharding
from lit_jax.training.checkpoints import checksums
from lit_jax.training.checkpoints import manager as checkpoints
from lit_jax.training.checkpoints.manager import Checkpoints, Damaged
from lit_jax.training.checkpoints.orbax_settings import OrbaxSettings
from lit_jax.training.divergence import Diverged
from lit_jax.training.logging import metrics_writer
from lit_jax.training.step import State
from lit_jax.workdir import Workdir
from tests import toys
from tests.damage import file_size_limit


def state(step, mesh=None, **weights):
    rng = np.random.default_rng(step)
    weights = {"kernel": rng.normal(size=(16, 24)).astype(np.float32), "log_scale": np.float32(2)} | weights
    moments = {"mu": rng.normal(size=(16, 24)).astype(jnp.bfloat16)}
    whole = State(np.int32(step), np.uint32(7), weights, moments, np.int32(0), np.int32(0))
    return sharding.shard(whole, mesh or toys.mesh(1))


def like(mesh=None):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state(0, mesh))


def opened(folder, keep=2):
    return contextlib.closing(Checkpoints(folder, keep))


def save(folder, scores, keep=2, mesh=None):
    with opened(folder, keep) as saved:
        for step, score in scores.items():
            saved.save(step, state(step, mesh), score)
            saved.confirm(step)
    return folder


def resumed(folder, mesh=None):
    with opened(folder) as saved:
        found, step = saved.resume(like(mesh))
    np.testing.assert_equal(jax.device_get(found), jax.device_get(state(step)))
    return step


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return save(tmp_path_factory.mktemp("checkpoints"), {1: None, 2: 0.5}, mesh=toys.mesh(4, 4))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_checksum_follows_its_formula_whatever_the_sharding(dtype):
    array, total = np.random.default_rng(0).normal(size=(16, 24)).astype(dtype), 0
    for position, bits in enumerate(array.view(f"u{array.itemsize}").ravel().tolist()):
        hashed = (bits + position * 0x9E3779B9) % 2**32
        for multiplier in (0x85EBCA6B, 0xC2B2AE35):
            hashed = (hashed ^ hashed >> 16) * multiplier % 2**32
        total += hashed ^ hashed >> 16
    for mesh in (toys.mesh(1), toys.mesh(4, 4)):
        found = checksums.measure(sharding.shard({"x": array}, mesh))
        assert found == ({"x": total % 2**32}, {"x": float(np.abs(array).max())})


@pytest.mark.parametrize("flips", [2, pytest.param(60, marks=pytest.mark.slow)])
def test_a_flipped_bit_in_any_file_is_harmless_or_falls_back_and_deletes_nothing(two, tmp_path, caplog, flips):
    rng, fallbacks = np.random.default_rng(0), 0
    for file in sorted(path.relative_to(two) for path in (two / "2").rglob("*") if path.is_file()):
        for trial in range(flips):
            folder = shutil.copytree(two, tmp_path / f"{hash(file)}_{trial}")
            content = bytearray((folder / file).read_bytes())
            content[rng.integers(len(content))] ^= 1 << rng.integers(8)
            (folder / file).write_bytes(content)
            caplog.clear()
            if resumed(folder) == 1:
                fallbacks += 1
                assert names(folder) == ["1", "2.damaged"] and "2 is damaged" in caplog.text
                assert (folder / "2.damaged" / file.relative_to("2")).read_bytes() == content
    assert fallbacks >= 2 * flips


def test_other_arrays_under_a_manifest_fail_its_checksums_and_a_sole_checkpoint_is_left_alone(two, tmp_path):
    shutil.copytree(two / "1", tmp_path / "2")
    shutil.copy(two / "2" / checkpoints.MANIFEST, tmp_path / "2")
    before = toys.contents(tmp_path)
    with opened(tmp_path) as saved:
        with pytest.raises(Damaged, match="weights/kernel does not match its checksum"):
            saved.weights(2, like().weights)
        with pytest.raises(InputError, match="No other can be read"):
            saved.resume(like())
    assert toys.contents(tmp_path) == before


def test_a_checkpoint_counts_and_displaces_others_only_once_it_is_confirmed(tmp_path):
    save(tmp_path, {1: 0.7, 2: 0.7, 3: None, 4: 0.1}, keep=1)
    with opened(tmp_path, keep=1) as saved:
        assert (saved.best(), saved.best(0.7), saved.best(0.6)) == ((1, 0.7), (0, 0.7), (1, 0.7))
        saved.save(5, state(5), 0.9)
        saved.confirm(4)
        saved.wait()
        killed = shutil.copytree(tmp_path, tmp_path / "killed")
    assert names(killed) == ["1", "4", "5"] and resumed(killed, toys.mesh(4, 4)) == 4
    assert names(killed) == ["1", "4"] and names(tmp_path) == ["1", "4", "killed"]


@pytest.mark.parametrize(("name", "value"), [("kernel", np.nan), ("kernel", 1e30), ("log_scale", -1000)])
def test_a_plainly_broken_state_is_not_saved(tmp_path, name, value):
    with opened(tmp_path) as saved, pytest.raises(Diverged, match="by step 3"):
        saved.save(3, state(3, **{name: np.float32(value)}))
    assert not names(tmp_path)


@pytest.mark.parametrize("room", [0, 1000])
def test_a_full_disk_gives_one_line_and_keeps_the_checkpoints(two, tmp_path, caplog, room):
    folder = shutil.copytree(two, tmp_path / "checkpoints")
    with pytest.raises(InputError) as error, file_size_limit(room):
        save(folder, {3: None}, keep=1, mesh=toys.mesh(4, 4))
    assert str(error.value) == (
        f"Cannot write a checkpoint to {folder}: File too large. Make room. The same command then resumes."
    )
    assert names(folder) == ["1", "2"] and not [record for record in caplog.records if record.levelno > logging.INFO]


def test_metrics_on_a_full_disk_give_one_line(tmp_path):
    writer = metrics_writer.MetricsWriter(Workdir(tmp_path), 0)
    one_line = pytest.raises(InputError, match=r"^Cannot write the metrics to .*: File too large")
    with one_line, file_size_limit(300), contextlib.closing(writer):
        for step in range(100):
            writer.write(step, {"loss": 1.0})


def test_damaged_metrics_lose_only_their_own_lines(tmp_path, caplog):
    lines = [f'{{"step": {step}, "loss": 0.5}}\n'.encode() for step in range(5)]
    for junk in (
        b"\0" * 9,
        b"\xff{",
        b"[1]",
        b'{"loss": 1}',
        b'{"step": 2, "loss": "x"}',
        b"[" * 10**5,
        b'{"step": 1e999}',
    ):
        (tmp_path / "metrics.jsonl").write_bytes(b"".join([*lines[:2], junk + b"\n", *lines[3:], b'{"step": 5, "lo']))
        assert Workdir(tmp_path).read_metrics() == [{"step": step, "loss": 0.5} for step in (0, 1, 3, 4)]
    assert caplog.text.count("Leaving out 1 damaged line of") == 7


def test_orbax_is_sent_through_gcsfs_only_while_a_bucket_is_open(monkeypatch):
    monkeypatch.delenv("EPATH_USE_TF", raising=False)
    before = epath.gpath._is_tf_installed()
    with OrbaxSettings(remote=True):
        assert not epath.gpath._is_tf_installed()
    assert epath.gpath._is_tf_installed() == before and "EPATH_USE_TF" not in os.environ
