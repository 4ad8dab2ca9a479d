"""Every field, its default and its check; and how recipes and flags change them.

A recipe is a Python file whose `get_config()` returns an ml_collections `ConfigDict`, usually `defaults()` or another
`recipe(name)` with a few fields changed. `build` checks it and freezes it into a `Config`, which is all that the rest
of the package sees.
"""

import ast
import dataclasses
import difflib
import re
import runpy
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import ml_collections
import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt

from input_pipeline.errors import InputError

Share = Annotated[float, Field(ge=0, le=1)]
SomeShare = Annotated[float, Field(gt=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Head = Literal["none", "linear", "mlp"]
Format = Literal[
    "csv", "tsv", "jsonl", "parquet", "webdataset", "tfrecord", "array_record", "tfds", "coco", "folder", "npy"
]
Size = Literal["Ti", "S", "M", "B", "L", "So400m", "H", "g"]


@dataclass(frozen=True)
class ImageConfig:
    init: str | None = None  # a hub id, a folder or an .npz
    size: Annotated[int, Field(gt=0, le=4096)] | None = None  # None: the pretrained tower's own, or 224
    resize: Literal["squash", "crop", "pad"] | None = None  # None: the pretrained tower's own, or squash
    pooling: Literal["first", "mean"] | None = None
    head: Head = "none"
    # A random tower (u) has this architecture or, with no variant, that of `init`.
    family: Literal["vit", "clip"] = "vit"
    variant: Annotated[str, Field(pattern=r"^(Ti|S|M|B|L|So400m|H|g)/[1-9]\d*$")] | None = None
    depth: NonNegativeInt | None = None
    # A pretrained tower that trains (U) can be held back.
    unlock_step: NonNegativeInt = 0
    trained_blocks: PositiveInt | None = None  # only the last so many, and the final norm


@dataclass(frozen=True)
class TextConfig:
    init: str | None = None
    max_tokens: Annotated[int, Field(gt=0, le=2048)] | None = None  # None: a lit_jax model's own, or 64
    prefix: str | None = None  # put before each text, such as `query: `. None: what the model's files ask for.
    end_token: bool = True  # LiT's BERT has no [SEP]
    pooling: Literal["first", "last", "mean"] | None = None
    head: Head = "linear"
    dropout: BelowOne = 0.0
    random_windows: bool = False  # of captions past max_tokens, in training
    # A random tower (u) has this architecture and vocabulary or, where they are None, those of `init`.
    family: Literal["plain", "clip", "bert"] = "plain"
    variant: Size | None = None
    depth: NonNegativeInt | None = None
    tokenizer: str | None = None  # a file, folder or hub id; `wordpiece` or `sentencepiece` learns one
    vocab_size: PositiveInt = 32_000  # the most that a learned vocabulary has


@dataclass(frozen=True)
class LossConfig:
    name: Literal["softmax", "sigmoid", "psd", "distill"] = "softmax"
    initial_scale: Positive = 10.0
    max_scale: Positive | None = 100.0
    mask_groups: bool = True  # rows of one group are not each other's negatives
    per_device: bool = False
    initial_bias: float = -10.0  # sigmoid
    # psd
    targets: Literal["swapped", "column", "forward"] = "swapped"
    teacher_temperature: Positive = 0.1
    split: Literal["dynamic", "static"] = "dynamic"
    alpha_schedule: Literal["cosine", "linear", "step", "constant"] = "cosine"
    alpha_start: Share = 0.8
    alpha_end: Share = 0.2
    # distill
    teacher: str | None = None
    teacher_weight: NotNegative = 1.0


@dataclass(frozen=True)
class OptimizerConfig:
    name: Literal["adamw", "adafactor"] = "adamw"
    learning_rate: NotNegative = 1e-3  # the heads', and that of any group below that is None
    image_rate: NotNegative | None = None
    text_rate: NotNegative | None = None
    scale_rate: NotNegative | None = None  # the log scale and the sigmoid loss's bias
    weight_decay: NotNegative = 0.05  # multiplied by the rate, as in optax and PyTorch but not big_vision
    warmup_steps: NonNegativeInt | None = None  # None: a tenth of the run. Never more than half of it.
    clip_norm: Positive | None = 1.0
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.999
    epsilon: Positive = 1e-8


@dataclass(frozen=True)
class AugmentConfig:
    min_crop_area: SomeShare | None = None  # turns on the random resized crop
    flip: bool = False
    randaugment_ops: NonNegativeInt = 0
    randaugment_magnitude: Annotated[float, Field(ge=0, le=10)] = 10.0


@dataclass(frozen=True)
class DataConfig:
    train: str | None = None  # a source, or several joined by ::
    weights: tuple[Positive, ...] = ()  # each source's part of the batches. With none, they count as one source.
    alternate: bool = False  # with weights: each batch comes whole from one source, as in LiT
    eval: str | None = None
    eval_share: BelowOne = 0.0  # of the training groups, held out in place of data.eval
    zero_shot: str | None = None
    templates: Annotated[tuple[Annotated[str, Field(pattern=r"\{\}")], ...], Field(min_length=1)] | None = None
    format: Format | None = None
    split: str | None = None  # of data.train, where it has several. None: the training split.
    image_folder: str | None = None  # where a table's images are, if not beside it
    image_column: str | None = None
    caption_column: str | None = None
    group_column: str | None = None
    id_column: str | None = None  # what --mode=encode calls a row
    language_column: str | None = None  # retrieval is then also scored within each language
    yfcc: Literal["sample", "joint"] | None = None  # reads title, description and tags: one of them, or a loss each
    exclude: str | None = None  # a table of images to leave out, such as --mode=dedup writes
    max_unreadable: Share = 0.05
    epoch: Literal["pairs", "pictures"] = "pairs"  # what an epoch visits once
    share: SomeShare = 1.0  # of the training images
    shuffled_captions: Share = 0.0  # noise, for studies
    store: str | None = None  # None: WORKDIR/store where a store can serve; `off`: never
    store_dtype: Literal["float16", "float32"] = "float16"


@dataclass(frozen=True)
class EvalConfig:
    tasks: tuple[str, ...] = ()  # named benchmarks: `cifar10`, or `imagenet_a=FOLDER`
    data_dir: str | None = None  # where their data is. None: TFDS's own folder.
    prompts: str | None = None  # the folder of CLIP_benchmark's JSON files. None: that of the installed package.
    language: str = "en"  # of the named tasks' prompts
    class_names: str | None = None  # a file of names for the classes of data.zero_shot
    templates: str | None = None  # a file of templates, one a line
    probe_train: str | None = None  # labelled images that the probes fit on. They are scored on data.zero_shot.
    few_shot: tuple[PositiveInt, ...] = ()  # examples a class, for LiT's ridge regression
    linear_probe: bool = False


@dataclass(frozen=True)
class DedupConfig:
    threshold: SomeShare = 0.9  # the cosine from which two images count as one


@dataclass(frozen=True)
class SweepConfig:
    variants: tuple[dict[str, Any], ...] = ()  # each has a "name", and fields to change, such as "loss.name"
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1)] = (0, 1, 2)


@pydantic.with_config(extra="forbid", allow_inf_nan=False)
@dataclass(frozen=True)
class Config:
    seed: Seed = 0
    steps: PositiveInt | None = None  # or epochs
    epochs: Positive | None = None
    batch_size: Annotated[int, Field(ge=2)] = 256
    microbatch_size: PositiveInt | Literal["auto"] | None = None  # auto: compiles ever smaller ones until one fits
    fsdp: PositiveInt = 1  # the most devices that share one copy of the weights and the optimizer's state
    locking: Annotated[str, Field(pattern=r"^[LUu]{2}$")] = "LU"
    init: str | None = None  # a finished model, whose towers, heads and scale stand in for the fields that make them
    embed_dim: PositiveInt | None = None  # None: the width of a tower without a head, or else the image tower's
    head_bias: bool = False
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    kernels: str = "auto"  # auto: the fastest that proves correct on this device. Or `plain`, or a kernel's name.
    remat: bool = False
    scan_layers: bool = False  # a loop over the blocks, which compiles sooner
    profile_step: PositiveInt | None = None  # traces five steps from this one, into WORKDIR/profile
    log_every: PositiveInt = 10
    eval_every: PositiveInt | None = None  # besides the start and the end
    checkpoint_every: PositiveInt = 500
    checkpoint_minutes: Positive | None = 15.0  # the longest between two checkpoints
    keep_checkpoints: PositiveInt = 2  # besides the best
    best_score: str | None = None  # None: the mean of both R@1, or else the first score
    final_model: Literal["last", "best"] = "last"
    max_skipped_steps: PositiveInt = 10  # non-finite ones in a row
    least_aligned: NonNegativeInt | None = None  # pairs to list. None: 1,000 if the run saw every example.
    searches: tuple[str, ...] = ()  # tried on data.eval after training
    image: ImageConfig = field(default_factory=ImageConfig)
    text: TextConfig = field(default_factory=TextConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    data: DataConfig = field(default_factory=DataConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    dedup: DedupConfig = field(default_factory=DedupConfig)
    sweep: SweepConfig = field(default_factory=SweepConfig)


def defaults() -> ml_collections.ConfigDict:
    return ml_collections.ConfigDict(dataclasses.asdict(Config()), type_safe=False).lock()


def shipped_recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "configs"  # wheel or clone
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def recipe(name: str) -> ml_collections.ConfigDict:
    """The config of a recipe file, or of a shipped recipe by its bare name."""
    shipped = shipped_recipes()
    path = Path(name) if Path(name).is_file() else shipped.get(name.removeprefix("configs/").removesuffix(".py"))
    if path is None:
        raise InputError(f"{name} is neither a file nor a shipped recipe. Those are: {', '.join(shipped)}.")
    if path.suffix != ".py":
        raise InputError(f"{name} is not a recipe, which is a Python file with a get_config().")
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        config = get_config() if get_config else None
    except InputError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise InputError(f"{path}{f', line {lines[-1]}' if lines else ''}: {' '.join(str(error).split())}") from None
    if not isinstance(config, ml_collections.ConfigDict):
        raise InputError(f"{path} needs a get_config() that returns a ConfigDict, such as lit_jax.config.defaults().")
    return config


def build(base: ml_collections.ConfigDict | Config | Mapping[str, Any], changes: Mapping[str, Any] = {}) -> Config:
    """`base` with `changes`, checked. Changes go by dotted name, and may be text, as flags are."""
    known = flatten(Config())
    values = known | flatten(base)
    changes = {name: _from_text(value, name, known) for name, value in changes.items()}
    if changes.get("steps") or changes.get("epochs"):  # either replaces the other
        values |= {"steps": None, "epochs": None}
    values |= changes
    nested: dict[str, Any] = {}
    for name, value in values.items():
        if name not in known:
            close = difflib.get_close_matches(name, known, 1) or [k for k in known if k.endswith(f".{name}")]
            raise InputError(f"The config has no field {name}." + (f" Did you mean {close[0]}?" if close else ""))
        section, _, leaf = name.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[leaf] = value
    try:
        config = pydantic.TypeAdapter(Config).validate_python(nested)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        name = ".".join(part for part in fault["loc"] if isinstance(part, str))
        advice = _ADVICE.get(name, fault["msg"]) if "pattern" in fault["type"] else fault["msg"]
        raise InputError(f"{name} cannot be {fault['input']!r}. {advice}.") from None
    _check_together(config)
    return config


def check_towers(config: Config) -> None:
    """For the modes that make a model. Those that are given one need none of this."""
    given = (config.data.train or "").lower().endswith(".npy")  # embeddings in place of an image tower
    for side, letter, tower in _towers(config)[given:]:
        if letter != "u" and not (tower.init or config.init):
            raise InputError(f"locking={config.locking} needs a pretrained {side} tower. Set --config.{side}.init.")
        if letter == "u" and not (tower.variant or tower.init or config.init):
            raise InputError(f"locking={config.locking} needs an architecture. Set --config.{side}.variant.")


def as_planned(config: Config) -> Config:
    """A plan needs no weights, so a `variant` can stand in for a pretrained tower that is not named."""
    letters = ["u" if tower.variant and not tower.init else letter for _, letter, tower in _towers(config)]
    return dataclasses.replace(config, locking="".join(letters))


def without_effect(config: Config, sweeping: bool) -> dict[str, str]:
    """The fields that this config does not read, each with the reason."""
    if sweeping:  # any variant may read any other field
        return {"seed": "in a sweep, which takes sweep.seeds"}
    unread: dict[str, str] = {}
    psd = ["targets", "teacher_temperature", "split", "alpha_schedule", "alpha_start", "alpha_end"]
    for loss, names in {"psd": psd, "sigmoid": ["initial_bias"], "distill": ["teacher_weight"]}.items():
        if config.loss.name != loss:
            unread |= {f"loss.{name}": f"without loss.name={loss}" for name in names}
    for side, letter, tower in _towers(config):
        if letter != "u":
            random_only = ("family", "variant", "depth", "tokenizer", "vocab_size")
            unread |= {f"{side}.{name}": f"on a pretrained tower (locking={config.locking})" for name in random_only}
        elif not tower.variant:
            unread[f"{side}.family"] = f"without {side}.variant"
        elif side == "image":
            unread["image.init"] = f"on a random tower (locking={config.locking})"
        if config.init:
            unread |= {f"{side}.{name}": "beside init" for name in ("init", "head", "variant", "tokenizer")}
    if config.init:
        unread |= dict.fromkeys(["embed_dim", "head_bias", "loss.initial_scale"], "beside init")
    return unread


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    """Dotted name -> value."""
    flat: dict[str, Any] = {}
    for name, value in (vars(config) if dataclasses.is_dataclass(config) else config).items():
        section = dataclasses.is_dataclass(value) or isinstance(value, Mapping | ml_collections.ConfigDict)
        flat |= flatten(value, f"{prefix}{name}.") if section else {prefix + name: value}
    return flat


_SPLIT_AT_COMMAS = ("sweep.seeds", "data.weights", "eval.tasks", "eval.few_shot")
_ADVICE = {
    "locking": "It is two letters, image then text: L (pretrained, locked), U (pretrained, trained) or u (random)",
    "image.variant": "It is a size (Ti, S, M, B, L, So400m, H or g) and a patch size, such as B/16",
    "data.templates": "Each template needs a {} for the class's name",
}


def _from_text(value: Any, name: str, known: Mapping[str, Any]) -> Any:
    """Pydantic reads numbers and booleans from text. None and lists are left to us."""
    if not isinstance(value, str):
        return value
    if name == "data.store" and value.lower() in ("off", "false", "on", "true"):
        return "off" if value.lower() in ("off", "false") else None
    if value in ("None", "none", "") and not name.endswith(".head"):
        return () if isinstance(known.get(name), tuple) else None
    if name == "data.templates" or isinstance(known.get(name), tuple):
        if not re.match(r"[\[(]", value):
            return re.split(",|::", value) if name in _SPLIT_AT_COMMAS else [value]
        try:
            return ast.literal_eval(value)
        except (ValueError, SyntaxError):
            raise InputError(f"{name} cannot be {value}. Write a list as in Python: ['one', 'two'].") from None
    return value.lower() if name.endswith(".head") else value


def _towers(config: Config) -> list[tuple[str, str, ImageConfig | TextConfig]]:
    return [("image", config.locking[0], config.image), ("text", config.locking[1], config.text)]


def _check_together(config: Config) -> None:
    image, loss = config.image, config.loss
    if config.steps and config.epochs:
        raise InputError("Give steps or epochs, not both. In a recipe, set the other to None.")
    if config.data.eval and config.data.eval_share:
        raise InputError("Give data.eval or data.eval_share, not both.")
    if (image.unlock_step or image.trained_blocks) and config.locking[0] != "U":
        raise InputError("image.unlock_step and image.trained_blocks need a locking that starts with U.")
    if (loss.name == "distill") != bool(loss.teacher):
        raise InputError("Distillation needs both --config.loss.name=distill and --config.loss.teacher=MODEL.")
    if loss.max_scale and loss.initial_scale > loss.max_scale:
        raise InputError(f"loss.initial_scale={loss.initial_scale:g} is above loss.max_scale={loss.max_scale:g}.")
    if config.searches and not (config.data.eval or config.data.eval_share):
        raise InputError("searches look through the pictures of data.eval. Set it, or --config.searches=None.")
