"""Checks that lit_jax is right on this device, and times it beside PyTorch. It prints Markdown and writes JSON.

  python -m benchmarks.check --data flickr8k
  python -m benchmarks.check --only B,E --setting remat=true --setting=--xla_gpu_enable_triton_gemm=false
  python -m benchmarks.check --cpu

The exit status is 0 if every row passed, 1 if one failed or got no time (settings may go untried), and 2 if the check
could not start.
"""

import argparse
import dataclasses
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import pairs, report, scheduler, works
from benchmarks.worker import Job
from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax.config import Config, build

RIGHT = {
    "main job": "benchmarks.command_line:main_job",
    "kill and resume": "benchmarks.command_line:kill_and_resume",
    **{f"{loss} gradients": "benchmarks.numerics:gradients" for loss in ("softmax", "psd", "sigmoid", "distill")},
    "fused kernels": "benchmarks.numerics:fused_kernels",
}
PEER = "benchmarks.peers:measure"
HUNG = 0.45  # of the budget: a job that takes longer to prepare, or to be timed, is stopped


def main(argv: Sequence[str] | None = None) -> int:
    began, (parser, arguments) = time.monotonic(), _parse(argv)
    deadline = began + 60 * arguments.minutes - min(10, 6 * arguments.minutes)  # ending takes a little too
    patience = 60 * HUNG * arguments.minutes
    with tempfile.TemporaryDirectory(prefix="lit_jax_check_") as scratch:
        _set_environment(arguments.cpu, arguments.shapes, scratch)
        found = dict(scheduler.run([Job("machine", "benchmarks.machine:describe", scratch)], 1, deadline, patience))
        machine = next(iter(found.values()), {"status": "out of time"})
        if machine["status"] != "passed":
            parser.exit(2, f"{machine.get('log', '')}JAX did not start: {machine.get('fault', 'out of time')}\n")
        if machine["backend"] == "cpu" and not arguments.cpu:
            parser.exit(2, "JAX sees no GPU or TPU. Install its plugin (the cuda or tpu extra), or give --cpu.\n")
        if not arguments.data:
            pairs.draw(Path(scratch, "drawn"))
        shapes = arguments.shapes
        repeats, data = (
            arguments.repeats or (1 if shapes == "tiny" else 7),
            str(arguments.data or Path(scratch, "drawn")),
        )
        base = Job("", "", scratch, "", shapes, machine["backend"], data, tuple(arguments.towers), repeats)
        stages = plan(base, arguments.only, arguments.setting, machine["kernels"])
        rows = {
            job: {"name": job.name, "side": report.PEER if job.function == PEER else "lit_jax", "setting": job.setting}
            | {"status": "not run"}
            for stage in stages
            for job in stage
        }
        results = {"format_version": 1, "machine": machine, "shapes": shapes, "repeats": repeats}
        results["rows"] = list(rows.values())
        files.write_json(arguments.json, results)
        for stage in stages:
            for job, result in scheduler.run(stage, arguments.jobs or _jobs_at_once(machine), deadline, patience):
                rows[job] |= result
                files.write_json(arguments.json, results | {"seconds": round(time.monotonic() - began)})
                print(
                    f"{result.get('log', '')}[{time.monotonic() - began:3.0f} s] {report.progress(rows[job])}",
                    file=sys.stderr,
                )
    print(report.markdown(results))
    return int(any("fault" in row or (row["status"] != "passed" and not row["setting"]) for row in rows.values()))


def plan(base: Job, only: list[str], settings: list[str] | None, kernels: list[str]) -> list[list[Job]]:
    """The Right jobs, then the Fast ones: each work and its peer, and after all of those the settings."""
    shapes = works.SHAPES[base.shapes]
    right = [dataclasses.replace(base, name=name, function=RIGHT[name]) for name in RIGHT if name in only]
    ours, fast = {}, []
    for name in (name for name in only if name in shapes):
        ours[name] = dataclasses.replace(
            base, name=name, function="benchmarks.command_line:loop" if name == "loop" else "benchmarks.ours:measure"
        )
        fast.append(ours[name])
        if base.backend != "tpu":
            fast.append(dataclasses.replace(base, name=shapes[name].peer or name, function=PEER))
    tried = works.settings(base.shapes, base.backend, kernels) if settings is None else dict.fromkeys(settings, only)
    for setting, names in tried.items():
        fast += [dataclasses.replace(job, setting=setting) for name, job in ours.items() if setting and name in names]
    return [right, list(dict.fromkeys(fast))]


def _jobs_at_once(machine: dict[str, Any]) -> int:
    if machine["backend"] == "gpu":  # a job that waits holds its weights and inputs
        return max(1, min(8, machine["cores"] // 2, round(machine["device_memory"] / 9e9)))
    return min(4, machine["cores"]) if machine["backend"] == "cpu" else 1  # a TPU serves one process


def _set_environment(cpu: bool, shapes: str, scratch: str) -> None:
    """For all jobs. Their caches start empty unless the user names some."""
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.9")
    os.environ.setdefault("LIT_JAX_CACHE", f"{scratch}/cache")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{os.environ['LIT_JAX_CACHE']}/xla")
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")  # jobs share many small programs
    if cpu and shapes == "tiny":  # nearly all the time would go into optimising
        os.environ.setdefault(
            "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
        )
    if cpu:
        os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    elif os.environ.get("JAX_PLATFORMS"):  # the CPU gives the reference
        os.environ["JAX_PLATFORMS"] = ",".join(dict.fromkeys([*os.environ["JAX_PLATFORMS"].split(","), "cpu"]))


def _parse(argv: Sequence[str] | None) -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.check", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    groups = {"right": list(RIGHT), "fast": list(works.CHECKED), "gradients": [x for x in RIGHT if "gradients" in x]}
    groups |= {"main": ["main job"], "resume": ["kill and resume"], "kernels": ["fused kernels"]}
    groups |= {name: [name] for name in works.SHAPES["device"]}
    add = parser.add_argument
    add("--cpu", action="store_true", help="run on the CPU, by default at tiny shapes")
    add("--data", type=Path, metavar="FOLDER", help="real pairs, as train.tsv and val.tsv; default: drawn ones")
    add(
        "--towers", nargs=2, default=(), metavar=("IMAGE", "TEXT"), help="folders of pretrained towers for the main job"
    )
    add(
        "--json",
        type=Path,
        default=Path("check.json"),
        metavar="FILE",
        help="rewritten after each row; default: check.json",
    )
    add("--minutes", type=float, default=9, help="the time budget; default: 9")
    add("--only", default="right,fast", metavar="ROWS", help=f"any of {', '.join(groups)}; default: right,fast")
    add("--setting", action="append", help="FIELD=VALUE or an XLA flag, to try in place of the usual ones; '': none")
    add("--shapes", choices=works.SHAPES, help="cpu: those of the published CPU figures")
    add("--repeats", type=int, help="timed calls of each work; default: 7")
    add("--jobs", type=int, help="how many may compile side by side; default: by cores and memory")
    arguments = parser.parse_args(argv)

    if unknown := [name for name in arguments.only.split(",") if name not in groups]:
        parser.error(f"There is no row {unknown[0]!r}. Choose from {', '.join(groups)}.")
    arguments.only = [row for name in arguments.only.split(",") for row in groups[name]]
    arguments.shapes = arguments.shapes or ("tiny" if arguments.cpu else "device")
    if "C_million" in arguments.only and arguments.shapes != "device":
        parser.error("C_million has only --shapes=device.")
    for name in ("minutes", "repeats", "jobs"):
        if getattr(arguments, name) is not None and not 0 < getattr(arguments, name) < 10**4:
            parser.error(f"--{name} must be above 0 and below 10,000.")
    needed = [arguments.data / f"{split}.tsv" for split in ("train", "val") if arguments.data]
    if missing := [
        path for path in [*needed, *map(Path, arguments.towers), arguments.json.parent] if not path.exists()
    ]:
        parser.error(f"{missing[0]} does not exist.")
    if arguments.json.is_dir():
        parser.error(f"--json names a file, and {arguments.json} is a folder.")
    try:
        for setting in arguments.setting or ():
            build(Config(), Job("", "", "", setting).fields)
    except InputError as error:
        parser.error(str(error))
    arguments.data, arguments.towers = (
        arguments.data and arguments.data.resolve(),
        map(os.path.abspath, arguments.towers),
    )
    return parser, arguments


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # so that the jobs are stopped too
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
