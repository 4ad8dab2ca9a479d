import dataclasses
import importlib.util
import re

import jax
import jax.numpy as jnp
import pytest

import lit_jax
from input_pipeline.footprint import HostFootprint
from lit_jax import sharding
from lit_jax.modes import plan
from lit_jax.planning import cost, hardware
from lit_jax.training import build
from tests import toys

SCRATCH = {"locking": "uu", "image.variant": "Ti/8", "image.size": 32, "image.depth": 4, "image.head": "linear"}
SCRATCH |= {"text.variant": "Ti", "text.depth": 4, "text.max_tokens": 16, "text.vocab_size": 100, "batch_size": 64}


def flops(config, devices=1):
    return cost.flops(build.abstract_step(config, toys.mesh(devices)).traced.jaxpr, devices)


def test_flops_agree_with_xlas_count_and_do_not_depend_on_loops_or_devices(toy):
    config = toy.config(**SCRATCH)
    unrolled = build.abstract_step(config, toys.mesh(1))
    counted = cost.flops(unrolled.traced.jaxpr)
    assert counted == pytest.approx(unrolled.traced.lower().cost_analysis()["flops"], rel=0.05)
    scanned = build.abstract_step(dataclasses.replace(config, scan_layers=True), toys.mesh(1)).traced
    assert scanned.lower().cost_analysis()["flops"] < 0.6 * counted
    assert cost.flops(scanned.jaxpr) == pytest.approx(counted, rel=0.01)
    assert 8 * flops(config, 8) == pytest.approx(counted, rel=0.01)
    assert flops(dataclasses.replace(config, microbatch_size=8)) == pytest.approx(4 / 3 * counted, rel=0.05)


def test_a_plan_that_does_not_fit_names_settings_that_do_and_auto_trains_with_them(toy, monkeypatch, capsys):
    config = toy.config(batch_size=64, data__store="off", locking="UU", image__size=64)
    needed = build.abstract_step(config, toys.mesh(8)).memory
    monkeypatch.setattr(hardware, "local_memory", lambda: int(needed * 0.8))
    monkeypatch.setattr(hardware, "local_flops", lambda dtype: 1e9)
    with pytest.raises(lit_jax.InputError, match=r"With --config\.microbatch_size=(\d) it does") as refusal:
        plan.run(config)
    assert "does not fit" in capsys.readouterr().out
    size = int(re.search(r"size=(\d)", str(refusal.value))[1])
    assert "it fits" in plan.run(dataclasses.replace(config, microbatch_size=size))["Memory"]

    auto = dataclasses.replace(config, microbatch_size="auto")
    assert build.Run(auto, toys.mesh(8)).sampler.microbatches == 64 // size


def test_fsdp_divides_what_a_device_holds_and_scatters_the_gradients(toy):
    whole, sharded = (build.abstract_step(toy.config(**SCRATCH), toys.mesh(8, fsdp)) for fsdp in (1, 8))
    assert sharded.resident < whole.resident / 7
    assert "reduce_scatter" in str(sharded.traced.jaxpr)


def test_a_collective_in_nested_loops_counts_for_each_trip():
    def nested(x):
        def inner(x):
            return jax.lax.fori_loop(0, 5, lambda _, x: jax.lax.psum(jnp.sin(x), "replica"), x)

        return jax.lax.fori_loop(0, 3, lambda _, x: inner(jnp.cos(x)), jax.lax.psum(x, "replica"))

    rows = sharding.by_rows(toys.mesh(2))
    program = jax.shard_map(nested, mesh=rows.mesh, in_specs=rows.spec, out_specs=rows.spec, check_vma=False)
    assert cost.collectives(jax.jit(program).lower(jnp.ones(14)).compile()) == {"all-reduce": (16, 16 * 7 * 4)}


@pytest.mark.parametrize(("name", "words"), [("v9-8", "not a name like"), ("v5e-12", "4, 8, 16"), ("v4-4", "8, 16")])
def test_an_unknown_topology_is_refused(name, words):
    with pytest.raises(lit_jax.InputError, match=words):
        hardware.pod(name)


@pytest.mark.heavy
@pytest.mark.skipif(importlib.util.find_spec("libtpu") is None, reason="needs libtpu")
@pytest.mark.parametrize(
    ("loss", "topology", "chips"),
    [("softmax", "2xv5e-4", 8), ("sigmoid", "v6e-4", 4), ("psd", "v4-8", 4), ("distill", "v5p-8", 4)],
)
def test_a_step_of_each_loss_compiles_for_a_tpu(toy, loss, topology, chips):
    rows = plan.run(toy.config(loss__name=loss, batch_size=32, microbatch_size=2, fsdp=8), topology)
    assert rows["Devices"].startswith(f"{chips} x TPU") and "4 shards, in bfloat16" in rows["Devices"]
    assert "it fits" in rows["Memory"] and "all-gather" in rows["Collectives"]


def test_a_plan_gives_each_hosts_share_and_warns_of_limits(toy, caplog):
    rows = plan.run(toy.config(batch_size=64), images=4_000_000_000, hosts=64)
    assert "data.lanes=64: each holds 62,500,000 of 4,000,000,000" in rows["Hosts"]
    assert "its part of the store is 3.5 GB" in rows["Host disk"]  # 16 dimensions of 2 bytes, and 24 bytes more
    assert "lane" not in caplog.text

    def limits(images, hosts, lanes, row=0):
        return " ".join(HostFootprint(images, hosts, lanes, row, 1e6, 32 * 10**9).limits(2**38))

    assert not limits(10**8, 64, 64, 1560) and "LIT_JAX_CACHE_GB" in limits(4 * 10**9, 64, 64, 1560)
    assert "data.lanes=256" in limits(4 * 10**9, 256, 64) and not limits(2**33, 256, 256)
    assert all(words in limits(4 * 10**9, 1, 1) for words in ("at most 2,147,483,647 pairs", "256 GiB of memory"))
