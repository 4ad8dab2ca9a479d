import dataclasses
import itertools
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

from lit_jax import sharding
from tests import toys
from tests.training.steps import Setup, assert_close


@dataclasses.dataclass(frozen=True)
class Chip:
    id: int
    process_index: int
    slice_index: int
    coords: tuple[int, int, int]
    device_kind: str
    platform: str = "tpu"
    core_on_chip: int = 0


def pod(kind, shape, slices=1):
    """Each host has 2 x 2 chips. Hosts are numbered in no order, and those of different slices take turns."""
    places = list(itertools.product(*map(range, shape)))
    trays = sorted({(x // 2, y // 2, z) for x, y, z in places})
    hosts = dict(zip(trays, np.random.default_rng(0).permutation(len(trays)).tolist(), strict=True))
    return [
        Chip(number, hosts[x // 2, y // 2, z] * slices + part, part, (x, y, z), kind)
        for number, (part, (x, y, z)) in enumerate(itertools.product(range(slices), places))
    ]


@pytest.mark.parametrize(
    ("kind", "shape", "slices", "fsdp", "sides"),
    [
        ("TPU v5 lite", (16, 16, 1), 1, 16, [1, 1, 16]),
        ("TPU v6 lite", (8, 8, 1), 2, 256, [1, 8, 8]),
        ("TPU v4", (4, 4, 8), 1, 16, [1, 4, 4]),
        ("TPU v5p", (4, 4, 4), 3, 4, [1, 1, 4]),
    ],
)
def test_an_fsdp_group_takes_whole_axes_of_one_slices_torus(kind, shape, slices, fsdp, sides):
    chips = pod(kind, shape, slices)
    grid = sharding.arrange(chips, fsdp)
    assert grid.size == len(set(grid.flat)) == len(chips) and grid.shape[1] == np.prod(sides)
    for group in grid:
        assert len({chip.slice_index for chip in group}) == 1
        assert sorted(len(set(axis)) for axis in zip(*(chip.coords for chip in group), strict=True)) == sides


def test_without_fsdp_a_small_slice_is_one_ring():
    ring = np.array([chip.coords for chip in sharding.arrange(pod("TPU v5 lite", (4, 4, 1)), 1).flat])
    assert (np.abs(ring - np.roll(ring, 1, axis=0)).sum(axis=1) == 1).all()


def test_any_group_size_one_hosts_chips_and_chips_that_form_no_box_give_a_mesh():
    chips = pod("TPU v5 lite", (8, 8, 1))
    assert sharding.arrange(chips, 5).shape == (16, 4)
    for host in range(16):
        assert sharding.arrange([chip for chip in chips if chip.process_index == host], 1).shape == (4, 1)
    assert sharding.arrange([chips[0], chips[1], chips[9]], 3).shape == (1, 3)


def test_other_devices_go_in_order_of_host():
    cards = [dataclasses.replace(chip, platform="gpu", device_kind="H100") for chip in pod("", (4, 4, 1))]
    assert [[card.process_index for card in row] for row in sharding.arrange(cards, 6)] == [[n] * 4 for n in range(4)]


def test_a_mesh_that_interleaves_the_hosts_gives_the_same_gradients(toy, monkeypatch):
    """Dropout's masks and PSD's split go by a row's place in the batch."""
    setup = Setup(toy.config(loss__name="psd", text__dropout=0.3, fsdp=2), 4)
    wanted, fed_by = setup.dense_gradients(), [1, 0, 0, 1]
    quarters = [2, 0, 1, 3]  # host 0 has the first two, and host 1 the others
    fed = jax.tree.map(lambda rows: np.concatenate([np.split(rows, 4)[n] for n in quarters]), setup.host_batch)
    setup.batch = sharding.distribute(fed, setup.mesh)
    monkeypatch.setattr(sharding, "_hosts", lambda mesh: fed_by)
    assert_close(setup.gradients(), wanted)


HOST = """
import sys
import jax
import numpy as np
from lit_jax import sharding
from lit_jax.runtime import hosts

host = int(sys.argv[2])
hosts.connect(sys.argv[1], 2, host)
mesh = jax.sharding.Mesh(np.array(jax.devices())[[3, 0, 1, 2]].reshape(2, 2), sharding.AXES)
rows = sharding.distribute(np.arange(6) + 6 * host, mesh)
ordered = jax.jit(sharding.in_order_of_hosts, static_argnums=1)(rows, mesh)
print("ordered", sharding.gather(ordered, mesh).tolist())
"""


@pytest.mark.heavy
def test_two_interleaved_hosts_each_feed_one_stretch_of_rows():
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = [sys.executable, "-c", HOST, f"127.0.0.1:{free.getsockname()[1]}"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": str(toys.ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    for process in [subprocess.Popen([*command, host], env=environment, **pipes) for host in "01"]:
        assert f"ordered {list(range(12))}" in toys.finish(process)


def test_gathered_weights_are_on_the_host():
    mesh, weights = toys.mesh(4, 4), {"kernel": np.arange(32.0).reshape(4, 8), "bias": np.ones(3)}
    whole = sharding.gather(sharding.shard(weights, mesh), mesh)
    assert all(isinstance(whole[name], np.ndarray) and (whole[name] == weights[name]).all() for name in weights)
