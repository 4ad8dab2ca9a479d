"""Compiles the GPU shapes for an H100 that is not there, and prints what the compiler made of them. It times nothing.

pip install ".[cuda]"; python -m benchmarks.without_gpu B C G
"""

import argparse
import dataclasses
import math
import re
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.experimental import topologies
from jax.sharding import Mesh

from benchmarks import ours
from benchmarks.works import SHAPES, Work
from lit_jax import losses, sharding
from lit_jax.config import build
from lit_jax.planning import cost
from lit_jax.training.build import abstract_step

WORKS = ("A", "B", "C", "C_million", "E", "G")
H100 = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 } dnn_version_info { major: 9 minor: 22 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 85000000000 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}"""
# Tuning takes a real card. With cuBLAS doing every product, the fused kernels are all the rest.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.without_gpu", description=__doc__)
    parser.add_argument("works", nargs="+", choices=WORKS)
    names = parser.parse_args().works
    jax.config.update("jax_platforms", "cpu")
    mesh = sharding.make_mesh(topologies.get_topology_desc("", "cuda", target_config=H100, topology="1x1x1").devices)
    print("| Work | Memory | Products | Other kernels move |\n|---|---|---|---|")
    for name in names:
        traced = _trace(SHAPES["device"][name], mesh)
        compiled = traced.lower().compile(UNTUNED)
        moved = _moved(compiled.as_text())
        cells = [name, f"{cost.memory(compiled) / 2**30:.1f} GiB", f"{cost.flops(traced.jaxpr) / 1e12:,.1f} TFLOP"]
        print("|", " | ".join([*cells, f"{moved / 1e9:.0f} GB" if moved else ""]), "|", flush=True)


def _trace(work: Work, mesh: Mesh) -> jax.stages.Traced:
    if work.kind == "loss":
        side = jax.ShapeDtypeStruct((work.batch, work.width), jnp.bfloat16, sharding=sharding.by_rows(mesh))
        loss = jax.value_and_grad(lambda image, text: losses.softmax_loss(image, text, 10.0, mesh=mesh), (0, 1))
        return jax.jit(loss).trace(side, side)
    with tempfile.TemporaryDirectory() as folder:
        config = build(ours.configure(work, Path(folder)), {"data.store": "off"} if work.kind == "live" else {})
        return abstract_step(dataclasses.replace(config, locking="uu" if work.kind == "clip" else "Lu"), mesh).traced


def _moved(program: str) -> int | None:
    """Adds up the bytes of all fused kernels' inputs and outputs. Returns None if a loop hides them."""
    sizes = {}
    total = 0
    entry = program[program.index("\nENTRY") :]
    for name, result, kind, operands in re.findall(r"(%\S+) = (.*?) ([a-z-]+)\((.*?)\)", entry):
        arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", result)
        sizes[name] = sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", dims))) for bits, dims in arrays)
        if kind == "fusion" and not name.startswith("%dynamic_slice_fusion"):  # which is cuBLAS reading a slice
            total += sizes[name] + sum(sizes[operand] for operand in re.findall(r"%[\w.-]+", operands))
    return None if " while(" in entry else total


if __name__ == "__main__":
    main()
