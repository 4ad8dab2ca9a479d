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
    """Counts a device's operations in the matrix products and convolutions that the results need.

    XLA's own count takes a loop's body once, and so misses most of the microbatches, loss tiles and scanned layers.
    """
    needed, _ = partial_eval.dce_jaxpr(program.jaxpr, [True] * len(program.out_avals))
    return _flops(needed, devices) / devices


def _flops(program: core.Jaxpr, devices: int) -> float:
    total = 0.0
    for equation in program.eqns:
        name = equation.primitive.name
        if name in ("dot_general", "conv_general_dilated"):
            total += _product_flops(equation)
        repeats = 1
        if name == "scan":
            repeats = equation.params["length"]
        elif name == "shard_map":
            repeats = devices
        for inner in core.jaxprs_in_params(equation.params):
            total += repeats * _flops(inner, devices)
    return total


def _product_flops(equation: core.JaxprEqn) -> float:
    """Counts a multiplication and an addition for each term of each entry of the result."""
    left, right, result = (x.aval.shape for x in (*equation.invars, *equation.outvars))  # type: ignore[attr-defined]
    dimensions = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        (contracted, _), _ = dimensions
        terms = math.prod(left[axis] for axis in contracted)
    else:
        output_channels = right[dimensions.rhs_spec[0]]
        dilation = math.prod(equation.params["lhs_dilation"])  # a dilated input is mostly zeros, which are skipped
        terms = math.prod(right) // output_channels / dilation
    return 2 * math.prod(result) * terms


def memory(compiled: jax.stages.Compiled) -> int:
    """Returns the bytes that stay on a device between steps, plus those that a step needs besides."""
    used = compiled.memory_analysis()
    assert used is not None
    results = used.output_size_in_bytes - used.alias_size_in_bytes
    return used.argument_size_in_bytes + used.temp_size_in_bytes + results + used.generated_code_size_in_bytes


def collectives(compiled: jax.stages.Compiled) -> dict[str, Collective]:
    """Counts the collectives by kind. One in a loop counts for each trip, where the compiler states how many."""
    kinds = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
    found: dict[str, dict[str, Collective]] = collections.defaultdict(dict)
    for code, runs in _computations(compiled.as_text() or ""):
        for name, result, kind, rest in re.findall(rf"(\S+) = (.+?) ({kinds})(?:-done)?\((.*)", code):
            chain = re.search(r'chain_id="?(\d+)', rest)  # a TPU repeats one in each fusion that it overlaps with
            key = chain[1] if chain else name
            found[kind][key] = Collective(runs, runs * _size(result))

    totals = {}
    for kind in sorted(found):
        each = found[kind].values()
        totals[kind] = Collective(sum(one.calls for one in each), sum(one.bytes for one in each))
    return totals


def _size(hlo_type: str) -> int:
    """Returns the bytes of an array or tuple whose type is written like `f32[8,128]`."""
    total = 0
    for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", hlo_type):
        item_bytes = int(bits or 8) // 8  # `pred` names no bits
        total += item_bytes * math.prod(map(int, re.findall(r"\d+", shape)))
    return total


def _computations(program: str) -> Iterator[tuple[str, int]]:
    """Yields the text of each computation of an HLO module, and how often it runs."""
    computations = re.findall(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", program, re.M | re.S)
    runs: collections.Counter[str] = collections.Counter()
    for name, code in reversed(computations):  # callers come after what they call
        its_runs = runs[name] or 1  # nothing calls the entry
        for callee, rest in re.findall(r"(?:body|calls|to_apply)=%([\w.-]+)(.*)", code):
            stated = re.search(r'known_trip_count":\{"n":"(\d+)', rest)
            trips = int(stated[1]) if stated else 1
            runs[callee] += its_runs * trips
        yield code, its_runs
