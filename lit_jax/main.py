"""Trains a text model to read an image model.

  lit-jax --config=quickstart --workdir=runs/demo
  lit-jax --config=lit_pairs --workdir=runs/mine --config.data.train=train.tsv
  lit-jax --mode=eval --model=runs/mine --workdir=runs/scores --config.data.eval=val.tsv
  lit-jax --mode=search --model=runs/mine --index=photos.parquet --query="a dog on a beach"
  lit-jax --mode=export --model=runs/mine --format=onnx --output=exported

--config.NAME=VALUE sets any field of the config, and --help=config lists them. The same command again resumes a run.
`python -m lit_jax.main` is the same as `lit-jax`.
"""

import argparse
import contextlib
import inspect
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from tqdm import tqdm

from input_pipeline.errors import InputError
from input_pipeline.io import files
from lit_jax import config as configs
from lit_jax.config import checks, recipes, reference
from lit_jax.modes.table import MODES
from lit_jax.runtime import allocator, startup

# The config's sections that these modes read. They are given a finished model, which brings all the rest.
SECTIONS_READ = {
    "eval": ("data", "eval", "precision", "kernels", "seed"),
    **dict.fromkeys(("encode", "search"), ("data", "eval.hub_reference", "precision", "kernels")),
}
LOST = 75  # the exit status of one of several hosts after a fault that is not in the input, such as another's death


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line with these flags, by default the process's own, and returns its exit status."""
    flags, changes = _parse(sys.argv[1:] if argv is None else argv)
    # So that these too let the embedding store keep its work. nohup has SIGHUP ignored.
    ending = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, _interrupt) for number in ending}
    try:
        _run(flags, changes)
    except (InputError, OSError) as error:
        return _fail(flags, str(error))
    except Exception as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" in str(error):
            return _fail(flags, "Out of memory. Set --config.microbatch_size=auto, or ask --mode=plan what would fit.")
        if not (flags.coordinator or flags.cluster):
            raise
        return _fail(flags, traceback.format_exc(), LOST)
    except KeyboardInterrupt as stop:
        saved, status = getattr(stop, "saved", None), 128 + getattr(stop, "number", signal.SIGINT)
        return _fail(flags, f"\nStopped. The same command resumes{f' from step {saved}' if saved else ''}.", status)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
    return 0


def _run(flags: argparse.Namespace, changes: dict[str, str]) -> None:
    if flags.topology:  # only the TPU compiler is wanted, which must not look for a chip or for cloud metadata
        os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="true")
    _show_messages(logging.WARNING)
    for file in flags.imports:
        with recipes.users_file(Path(file)):
            pass
    config = configs.build(configs.recipe(flags.config) if flags.config else configs.Config(), changes)
    if _arguments(flags.mode).get("config"):
        if config.auto.minutes and flags.mode != "train":
            raise InputError(f"auto chooses among several runs, and --mode={flags.mode} needs one. Name its recipe.")
        effective = checks.as_planned(config) if flags.mode == "plan" else config
        if flags.mode != "teach":  # whose image tower is that of --model
            checks.check_towers(effective)
        unread = checks.without_effect(effective, flags.mode == "sweep")
    else:
        read = SECTIONS_READ.get(flags.mode, ())
        unread = {x: f"with --mode={flags.mode}" for x in changes if x not in read and x.partition(".")[0] not in read}
    checks.warn_of_unread(unread, changes)
    values: dict[str, Any] = vars(flags) | {"config": config, "runs": [files.path(run) for run in flags.runs or ()]}
    paths = ("workdir",) if flags.mode == "export" else ("workdir", "output")  # an export's may be hf://
    values |= {name: files.path(values[name]) for name in paths if values[name]}

    _start_jax(flags)
    values["changed"] = frozenset(changes)
    parameters = inspect.signature(MODES[flags.mode]).parameters
    MODES[flags.mode](**{name: values[name] for name in parameters if values[name] is not None})


def _arguments(mode: str) -> dict[str, bool]:
    """A mode's flags, each with whether it must be given."""
    parameters = inspect.signature(MODES[mode]).parameters
    required = {name: parameter.default is parameter.empty for name, parameter in parameters.items()}
    required.pop("changed", None)
    return required | ({"config": False} if mode in SECTIONS_READ else {})


def _start_jax(flags: argparse.Namespace) -> None:
    startup.prepare_process(several_hosts=bool(flags.coordinator or flags.cluster))
    import jax

    from lit_jax.runtime import hosts

    if flags.coordinator or flags.cluster:
        hosts.connect(flags.coordinator, flags.hosts, flags.host)
        signal.signal(signal.SIGTERM, _interrupt)  # JAX has just taken it over
    elif jax.process_count() > 1:
        raise InputError("This machine is one of a pod's hosts. Run the command on all of them, with --cluster.")
    _show_messages(logging.INFO if hosts.is_lead() else logging.WARNING)


def _interrupt(number: int, _: object) -> NoReturn:
    stop = KeyboardInterrupt()
    stop.number = number  # type: ignore[attr-defined]
    raise stop


def _fail(flags: argparse.Namespace, message: str, status: int = 1) -> int:
    with contextlib.suppress(OSError):  # the terminal may be gone
        print(message, file=sys.stderr, flush=True)
    if flags.coordinator or flags.cluster:  # an orderly exit would wait for hosts that are waiting for this one
        os._exit(status)
    return status


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, dict[str, str]]:
    parser = argparse.ArgumentParser(
        "lit-jax",
        description=__doc__,
        epilog="modes:\n"
        + "".join(f"  {name:<8}{mode.__doc__}\n" for name, mode in MODES.items())
        + "\nrecipes:\n  "
        + "\n  ".join(configs.shipped_recipes()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        add_help=False,
    )
    parser.add_argument(
        "-h", "--help", action=_Help, nargs="?", metavar="WORD", help="this text, or the config's fields that have WORD"
    )
    parser.add_argument("--mode", default="train", choices=MODES, metavar="MODE", help="see below; default: train")
    parser.add_argument("--config", help="a recipe's file, or a shipped recipe's name; FILE:ARG calls get_config(ARG)")
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="FILE",
        help="run this Python file first, for what it registers",
    )
    parser.add_argument("--workdir", help="where the run keeps what it makes: a folder, or gs://")
    parser.add_argument("--accept_changes", action="store_true", help="resume although the config has changed")
    models = parser.add_argument_group("eval, encode, search, export and report")
    models.add_argument("--model", help="a model folder, a run's workdir, a hub id or a LiT .npz")
    models.add_argument("--step", help="export this checkpoint of the run --model: a number, latest or best")
    models.add_argument(
        "--format",
        help="sentence_transformers, open_clip, transformers, onnx, onnx_float16, onnx_int8, savedmodel, stablehlo, "
        "npz or lit_jax",
    )
    models.add_argument("--public", action="store_true", help="let all see an export to --output=hf://user/name")
    models.add_argument("--source", help="what to encode; for search, where the images are if they have moved")
    models.add_argument("--side", choices=["images", "captions"], help="default: images, or with --update the file's")
    models.add_argument("--update", action="store_true", help="encode only what is new or changed since --output")
    models.add_argument("--index", help="what to search: a file from --mode=encode")
    models.add_argument("--query", action="append", help="a text, or an image's file; may be repeated")
    models.add_argument("--k", type=int, default=10, help="hits for each query; default: 10")
    models.add_argument("--filter", action="append", help="such as 'price<20' or 'brand=Acme'; may be repeated")
    models.add_argument("--hub_correction", action="store_true", help="rank by the cosine less the index's hub_bias")
    models.add_argument("--runs", nargs="+", metavar="WORKDIR", help="what to compare")
    models.add_argument("--output", help="the file or folder to write")
    plan = parser.add_argument_group("plan")
    plan.add_argument("--topology", help="such as v5e-256, or 4xv6e-64 for four slices; default: the local devices")
    plan.add_argument("--pictures", type=int, help="how many the data has, for what each host needs")
    several = parser.add_argument_group("several hosts")
    several.add_argument("--cluster", action="store_true", help="learn the next three from the TPU pod or Slurm")
    several.add_argument("--coordinator", metavar="ADDRESS:PORT", help="of host 0")
    several.add_argument("--hosts", type=int, help="how many there are; also for plan")
    several.add_argument("--host", type=int, help="which this is, from 0")
    fields = {word.partition("=")[0] for word in argv if word.startswith("--config.")}
    for name in fields:
        parser.add_argument(name, dest=name, nargs="?", const="true", help=argparse.SUPPRESS)
    defaults = configs.flatten(configs.Config())
    for name in (word[2:].partition("=")[0] for word in argv if word.startswith("--")):
        if name in defaults:
            parser.exit(2, f"There is no flag --{name}. Write --config.{name}.\n")

    flags = parser.parse_args(argv)
    _check_flags(parser, flags)
    return flags, {name.removeprefix("--config."): getattr(flags, name) for name in sorted(fields)}


def _check_flags(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> None:
    taken = _arguments(flags.mode)
    if missing := [f"--{name}" for name, required in taken.items() if required and not getattr(flags, name)]:
        parser.exit(2, f"--mode={flags.mode} needs {' and '.join(missing)}. See --help.\n")
    for name in sorted({name for mode in MODES for name in _arguments(mode)} - {"config", "workdir", "hosts", *taken}):
        if getattr(flags, name) != parser.get_default(name):
            parser.exit(2, f"--mode={flags.mode} takes no --{name}. See --help.\n")
    given = [value is not None for value in (flags.coordinator, None if "hosts" in taken else flags.hosts, flags.host)]
    if any(given) and not (all(given) and 0 <= flags.host < flags.hosts):
        parser.exit(2, "--coordinator, --hosts and --host go together, and --host counts from 0.\n")
    if (flags.coordinator or flags.cluster) and flags.mode not in ("train", "embed", "sweep", "teach", "eval"):
        parser.exit(2, f"--mode={flags.mode} runs on one host.\n")


class _Help(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, _: object, word: Any, option: str | None = None) -> NoReturn:
        with contextlib.suppress(BrokenPipeError):  # as after `| head`
            print(reference.help_text(word) if word else parser.format_help().rstrip(), flush=True)
        parser.exit()


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(("Warning: " if record.levelno > logging.INFO else "") + record.getMessage(), file=sys.stderr)


def _show_messages(level: int) -> None:
    for package in ("lit_jax", "input_pipeline"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_AboveBars()], False
        logger.setLevel(level)


def program() -> NoReturn:
    """`main` as a process of its own, which is free to start itself again."""
    allocator.restart_with_tunables()
    sys.exit(main())


if __name__ == "__main__":
    program()
