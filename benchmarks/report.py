"""The check's results as Markdown, in the form of docs/performance.md."""

from collections.abc import Iterable
from typing import Any

from benchmarks.works import SHAPES, TARGETS, Work

PEER = "PyTorch"
Row = dict[str, Any]


def markdown(results: dict[str, Any]) -> str:
    """From the content of the JSON file."""
    rows, machine, works = results["rows"], results["machine"], SHAPES[results["shapes"]]
    hardware = f"{machine['cores']} cores of {machine['processor']}"
    hardware = hardware if machine["backend"] == "cpu" else f"One {machine['device']} with {hardware}"
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    targets = TARGETS if (machine["backend"], results["shapes"]) == ("gpu", "device") else {}
    right = [[row["name"], _outcome(row), row.get("found", "")] for row in rows if row["name"] not in works]
    fast = [row for name in works for row in rows if row["name"] == name and row["side"] != PEER]
    method = f"Medians of {results['repeats']} after a warm-up."
    parts = [
        f"{hardware}. {versions}. "
        + ("At these tiny shapes the times mean nothing." if results["shapes"] == "tiny" else method),
        _table(["Check", "Result", "Found"], right),
        _table(
            ["Work", "Shape or setting", "lit_jax", "TFLOP/s", "Memory", PEER, "Ratio"],
            [_speed(row, works, rows, targets) for row in fast if not (row["setting"] and row["status"] == "not run")],
        ),
    ]
    if left := [
        f"{row['name']} with `{row['setting']}`" for row in fast if row["setting"] and row["status"] == "not run"
    ]:
        parts.append(f"No time was left for {', '.join(left)}.")
    for row in rows:
        kernels = [
            [f"`{x['name']}`", f"{x['ms']:.2f}", f"{x['share']:.0%}"] for x in row.get("costliest_kernels", [])[:8]
        ]
        parts.append(_table([f"Costliest kernels of {row['name']}", "ms a step", "Share"], kernels))
    return "\n\n".join(filter(None, parts))


def progress(row: Row) -> str:
    name = " ".join(filter(None, [row["name"], row["setting"], f"in {PEER}" * (row["side"] == PEER)]))
    return f"{name}: {_outcome(row)}"


def _speed(row: Row, works: dict[str, Work], rows: list[Row], targets: dict[str, float]) -> list[str]:
    name, work = row["name"], works[row["name"]]
    peer = next((x for x in rows if (x["name"], x["side"]) == (work.peer or name, PEER)), {})
    theirs = [f"{_rate(work, seconds)} in {precision}" for precision, seconds in peer.get("by_precision", {}).items()]
    ours, flops, memory, ratio = _outcome(row), "", "", ""
    if "seconds" in row:
        ours = _rate(work, row["seconds"]) + f", {ours}" * (row["status"] != "passed")
        flops = f"{row['flops'] / row['seconds'] / 1e12:.3g}" if "flops" in row else ""
        memory = _size(row["memory"]) if "memory" in row else ""
        if "seconds" in peer:
            ratio = f"{peer['seconds'] / works[peer['name']].batch / (row['seconds'] / work.batch):.2f}"
            ratio += f" (target {targets[name]})" if name in targets and not row["setting"] else ""
    if row["setting"]:
        return ["", f"`{row['setting']}`", ours, flops, memory, "", ratio]
    theirs_cell = f"{work.peer}'s" if work.peer and peer else "; ".join(theirs) or (_outcome(peer) if peer else "")
    return [name, str(work), ours, flops, memory, theirs_cell, ratio]


def _outcome(row: Row) -> str:
    return f"**failed**: {row['fault']}" if "fault" in row else row["status"]


def _rate(work: Work, seconds: float) -> str:
    unit = {"embed": "images", "images": "images", "fill": "images", "captions": "captions"}.get(work.kind, "pairs")
    value, unit = (1000 * seconds, "ms") if work.kind in ("loss", "product") else (work.batch / seconds, f"{unit}/s")
    return f"{value:,.{(value < 100) + (value < 10)}f} {unit}"


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def _table(header: list[str], lines: Iterable[list[str]]) -> str:
    body = [f"| {' | '.join(cell.replace('|', '/') for cell in line)} |" for line in lines]
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *body]) if body else ""
