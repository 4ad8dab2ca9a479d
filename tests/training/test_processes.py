"""Real processes: killed and restarted, and two at once on loopback."""

import json
import shutil

import numpy as np
import pytest

from input_pipeline.embeddings.store import Provenance, Store
from lit_jax.formats import model_folder
from lit_jax.training import run
from lit_jax.workdir import Workdir
from tests import toys
from tests.training.faults import address
from tests.training.steps import assert_close

TIMINGS = ("pairs_per_second", "input_wait")  # the only entries that differ between two equal runs


def outcome(workdir):
    lines = [{name: x for name, x in line.items() if name not in TIMINGS} for line in Workdir(workdir).read_metrics()]
    return lines, model_folder.read(workdir / "model").weights


def stored(workdir):
    """Every embedding, in the order of the identities. With lanes, an evaluation image may have been stored twice."""
    settings = json.loads((workdir / "store/store.json").read_text())
    store = Store(workdir / "store", Provenance(**{k: v for k, v in settings.items() if k != "format_version"}))
    ids = np.concatenate([np.load(shard) for shard in (workdir / "store").glob("*.ids.npy")])
    return store.read(store.find(np.unique(ids, axis=0)))


def assert_same_metrics(got, wanted):
    for one, other in zip(outcome(got)[0], outcome(wanted)[0], strict=True):
        assert_close(one, other)


KILLED = {"checkpoint_every": 10, "loss.name": "psd", "text.dropout": 0.1, "batch_size": 12, "data.epoch": "pictures"}
KILLED |= {"text.random_windows": True, "text.max_tokens": 6}
KILLED |= {"data.eval_share": 0.1, "eval_every": 25, "final_model": "best"}
POD = {"fsdp": 2, "data.lanes": 2, "data.unchanged": True, "data.eval_share": 0}


@pytest.mark.parametrize(
    ("hosts", "kills", "fields"),
    [
        pytest.param(1, 4, {}, marks=pytest.mark.heavy, id="one_host_4_kills"),
        pytest.param(2, 4, POD, marks=pytest.mark.heavy, id="two_hosts_4_kills"),
        pytest.param(1, 30, {}, marks=pytest.mark.slow, id="one_host_30_kills"),
        pytest.param(2, 100, POD, marks=pytest.mark.slow, id="two_hosts_100_kills"),
    ],
)
def test_a_run_killed_at_random_and_short_of_disk_ends_as_an_unbroken_one(tmp_path, hosts, kills, fields):
    toy, images = toys.Toy(tmp_path), range(hosts * (64 + 8 * kills))
    if fields is POD:
        fields = POD | {"data.eval": shutil.copy(toy.table, tmp_path / "val.tsv")}
    for seed in images:
        toys.picture(100 + seed).save(tmp_path / f"{seed}.png")
    toy.write([*toy.rows, *((f"{seed}.png", toy.rows[seed % 64][1]) for seed in images)])
    fields = KILLED | {"steps": 30 + 8 * kills} | fields
    for name, count in (("whole", 0), ("broken", kills)):
        flags = [str(hosts), str(count), *toy.flags(tmp_path / name, **fields)]
        process = toys.start(flags, module="tests.training.faults")
        output = process.communicate()[0]  # each attempt has its own time limit
        assert process.returncode == 0, output[-20_000:]
    assert output.count("Killing host") == kills and "Resuming from step" in output and "Cannot write" in output
    assert not list((tmp_path / "broken/checkpoints").glob("*.damaged*"))
    np.testing.assert_equal(outcome(tmp_path / "broken"), outcome(tmp_path / "whole"))
    np.testing.assert_equal(stored(tmp_path / "broken"), stored(tmp_path / "whole"))


@pytest.mark.heavy
def test_hosts_with_workdirs_of_their_own_stop_before_any_work(toy, tmp_path):
    cluster = [f"--coordinator={address()}", "--hosts=2"]
    processes = [toys.start([*toy.flags(tmp_path / str(host)), *cluster, f"--host={host}"]) for host in (0, 1)]
    outputs = [process.communicate(timeout=240)[0] for process in processes]
    assert all(process.returncode for process in processes) and not toys.contents(tmp_path)
    assert "do not all see the same" in "".join(outputs)


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    from tests.training import host

    toy, coordinator = toys.Toy(tmp_path_factory.mktemp("hosts")), address()
    host.prepare(toy)
    one, two = toy.folder / "one", toy.folder / "two"
    one.mkdir(), two.mkdir()
    processes = [toys.start([str(toy.folder), coordinator, str(n)], 2, "tests.training.host") for n in (0, 1)]
    try:
        host.work(toy, one)
        outputs = [toys.finish(process) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return toy, one, two, outputs


@pytest.mark.heavy
class TestTwoHostsOfTwoDevices:
    def test_losses_and_raw_gradients_are_one_processs_with_and_without_fsdp(self, done):
        _, one, two, _ = done
        assert_close(dict(np.load(two / "gradients.npz")), dict(np.load(one / "gradients.npz")))

    @pytest.mark.parametrize("name", ["uneven", "lone", "lanes"])
    def test_awkward_data_embeds_trains_and_evaluates_alike(self, done, name):
        _, one, two, _ = done
        assert len(list((two / name / "store").glob("*.ids.npy"))) >= 2
        np.testing.assert_allclose(stored(two / name), stored(one / name), atol=1e-5)
        assert_same_metrics(two / name, one / name)
        listed = [(folder / name / "least_aligned.csv").read_text().splitlines() for folder in (one, two)]
        assert [line.rsplit(",", 1)[0] for line in listed[0]] == [line.rsplit(",", 1)[0] for line in listed[1]]

    def test_images_that_only_one_host_met_count_as_unreadable(self, done):
        results = json.loads((done[2] / "broken/results.json").read_text())
        assert list(results["unreadable_pictures"].values()) == [8]

    def test_the_eval_mode_scores_alike(self, done):
        assert_close(*(json.loads((folder / "eval/results.json").read_text())["scores"] for folder in done[1:3]))

    def test_one_hosts_callback_stops_both_and_one_hosts_damaged_shard_sends_both_back(self, done):
        _, one, two, outputs = done
        assert all("called off at 3" in output for output in outputs)
        assert sorted(path.name for path in (two / "fallen/checkpoints").iterdir()) == ["10", "3.damaged", "8"]
        assert_same_metrics(two / "fallen", one / "resumed")

    @pytest.mark.parametrize("devices", [1, 8])
    def test_sigterm_to_one_host_saves_on_both_and_other_devices_continue(self, done, tmp_path, devices):
        from tests.training import host

        toy, one, two, outputs = done
        assert all("stopped at 5" in output for output in outputs)
        workdir = shutil.copytree(two / "resumed", tmp_path / "run")
        run.train(toy.config(**host.RESUMED), workdir, toys.mesh(devices, 4))
        assert_same_metrics(workdir, one / "resumed")
