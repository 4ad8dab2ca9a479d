"""What a program costs one device, read off it without running it."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax
from jax.extend import core
from jax.interpreters import partial_eval


class Collective(NamedTuple):
    calls: int
    bytes: int  # of their results


def flops(program: core.ClosedJaxpr, devices: int = 1) -> float:
    """Of the matrix products and convolutions that the results need.

    XLA's own count takes a loop's body once, and so misses most of the microbatches, loss tiles and scanned layers.
    """
    needed, _ = partial_eval.dce_jaxpr(program.jaxpr, [True] * len(program.out_avals))
    return _flops(needed, devices) / devices


def _flops(program: core.Jaxpr, devices: int) -> float:
    total = 0.0
    for equation in program.eqns:
        name, settings = equation.primitive.name, equation.params
        if name in ("dot_general", "conv_general_dilated"):
            left, right, result = (x.aval.shape for x in (*equation.invars, *equation.outvars))  # type: ignore[attr-defined]
            if name == "dot_general":
                summed = math.prod(left[axis] for axis in settings["dimension_numbers"][0][0])
            else:  # a dilated input is mostly zeros, which are skipped
                outputs = right[settings["dimension_numbers"].rhs_spec[0]]
                summed = math.prod(right) // outputs / math.prod(settings["lhs_dilation"])
            total += 2 * math.prod(result) * summed
        repeats = {"scan": settings.get("length"), "shard_map": devices}.get(name) or 1
        total += repeats * sum(_flops(inner, devices) for inner in core.jaxprs_in_params(settings))
    return total


def memory(compiled: jax.stages.Compiled) -> int:
    """The bytes that stay on a device between steps, plus those that a step needs besides."""
    used = compiled.memory_analysis()
    assert used is not None
    results = used.output_size_in_bytes - used.alias_size_in_bytes
    return used.argument_size_in_bytes + used.temp_size_in_bytes + results + used.generated_code_size_in_bytes


def collectives(compiled: jax.stages.Compiled) -> dict[str, Collective]:
    """By kind, as the compiler left them. One in a loop counts for each trip, where the compiler states how many."""
    kinds = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
    found: dict[str, dict[str, Collective]] = collections.defaultdict(dict)
    for code, runs in _computations(compiled.as_text() or ""):
        for name, result, kind, rest in re.findall(rf"(\S+) = (.+?) ({kinds})(?:-done)?\((.*)", code):
            arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result)
            size = sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape))) for bits, shape in arrays)
            chain = re.search(r'chain_id="?(\d+)', rest)  # a TPU repeats one in each fusion that it overlaps with
            found[kind][chain[1] if chain else name] = Collective(runs, runs * size)
    return {kind: Collective(*map(sum, zip(*each.values(), strict=True))) for kind, each in sorted(found.items())}


def _computations(program: str) -> Iterator[tuple[str, int]]:
    """The text of each computation of an HLO module, and how often it runs. Callers come after what they call."""
    runs: collections.Counter[str] = collections.Counter()
    for name, code in reversed(re.findall(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", program, re.M | re.S)):
        mine = runs[name] or 1
        for callee, rest in re.findall(r"(?:body|calls|to_apply)=%([\w.-]+)(.*)", code):
            trips = re.search(r'known_trip_count":\{"n":"(\d+)', rest)
            runs[callee] += mine * (int(trips[1]) if trips else 1)
        yield code, mine
