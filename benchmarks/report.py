"""Measurements as a Markdown table, under the machine that gave them."""

import contextlib
import platform
import re
from importlib import metadata
from pathlib import Path

from benchmarks.timing import Measurement
from benchmarks.worker import Outcome
from benchmarks.works import Work
from input_pipeline.io.tf import cores

Sides = dict[str, Outcome]  # "ours", and what it is compared with


def machine(backend: str, device: str, rate: float, peer_rate: float | None) -> str:
    processor, versions = platform.machine(), [f"Python {platform.python_version()}"]
    with contextlib.suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    for package in ("jax", "flax", "torch", "open_clip_torch", "transformers"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    host = f"{cores()} cores of {processor}"
    hardware = f"{host}, float32" if backend == "cpu" else f"One {device} with {host}, bfloat16"
    rates = f"{rate / 1e12:.3g} TFLOP/s in XLA" + (f" and {peer_rate / 1e12:.3g} in PyTorch" if peer_rate else "")
    return f"{hardware}; a large matrix product runs at {rates}. {', '.join(versions)}."


def table(works: dict[str, Work], results: dict[str, Sides], rate: float) -> str:
    lines = [["Work", "Shape", "lit_jax", "Products", "Memory", "Peer", "Ratio"], ["---"] * 7]
    for name, sides in results.items():
        work, ours = works[name], sides["ours"]
        peers = {side: outcome for side, outcome in sides.items() if side != "ours"}
        memory = _memory(ours).removeprefix(" in ")
        share = f"{ours.flops / ours.seconds / rate:.0%}" if isinstance(ours, Measurement) and ours.flops else ""
        peer = "; ".join(f"{side}: {_rate(work, outcome)}{_memory(outcome)}" for side, outcome in peers.items())
        lines.append([name, str(work), _rate(work, ours), share, memory, peer, _ratio(work, ours, peers)])
    legend = (
        "Products: the share of XLA's rate. Ratio: our speed over the fastest peer's. Our memory is XLA's "
        "temporary allocation. PyTorch's, on a GPU, is its peak, which also counts weights, optimizer state and inputs."
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + f"\n\n{legend}"


def _rate(work: Work, outcome: Outcome) -> str:
    if isinstance(outcome, str):
        return outcome
    value = 1000 * outcome.seconds if work.unit == "ms" else work.batch / outcome.seconds
    return f"{value:,.{(value < 100) + (value < 10)}f} {work.unit}"


def _ratio(work: Work, ours: Outcome, peers: Sides) -> str:
    seconds = [peer.seconds for peer in peers.values() if isinstance(peer, Measurement)]
    if isinstance(ours, str) or not seconds:
        return ""
    ratio = min(seconds) / ours.seconds
    return f"{ratio:.2f}" + ("" if work.has_peer else f" ({1 / ratio - 1:+.1%} time)")


def _memory(outcome: Outcome) -> str:
    return f" in {_size(outcome.memory)}" if isinstance(outcome, Measurement) and outcome.memory else ""


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
