"""Every field of the config, with its type, its default and its range."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import ml_collections
import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt

Share = Annotated[float, Field(ge=0, le=1)]
SomeShare = Annotated[float, Field(gt=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
# Settings for the user's own code, as they will be when read back from config.json or model.json.
Options = Annotated[dict[str, Any], pydantic.AfterValidator(lambda x: json.loads(json.dumps(x, default=str)))]
Size = Literal["Ti", "S", "M", "B", "L", "So400m", "H", "g"]


@dataclass(frozen=True)
class ImageConfig:
    init: str | None = None  # a hub id, a folder or an .npz
    size: Annotated[int, Field(gt=0, le=4096)] | None = None  # None: the pretrained tower's own, or 224
    resize: Literal["squash", "crop", "pad"] | None = None  # None: the pretrained tower's own, or squash
    pooling: Literal["first", "mean"] | None = None
    head: str = "none"  # none, linear, mlp, or a registered name
    # A random tower (u) has this architecture or, with no variant, that of `init`.
    family: str = "vit"  # vit, clip, or a registered name, which stands in for `init` under any locking
    variant: Annotated[str, Field(pattern=r"^(Ti|S|M|B|L|So400m|H|g)/[1-9]\d*$")] | None = None
    depth: NonNegativeInt | None = None
    # A pretrained tower that trains (U) can be held back.
    unlock_step: NonNegativeInt = 0
    trained_blocks: PositiveInt | None = None  # only the last so many, and the final norm
    lora_rank: PositiveInt | None = None  # trains only updates of this rank to the blocks' matrices (LoRA)
    feature_blocks: tuple[int, ...] = ()  # the head reads the class token and mean patch after these; -1 is the last
    options: Options = field(default_factory=dict, hash=False)

    @property
    def is_custom(self) -> bool:
        return self.family not in ("vit", "clip")


@dataclass(frozen=True)
class TextConfig:
    init: str | None = None
    max_tokens: Annotated[int, Field(gt=0, le=2048)] | None = None  # None: a lit_jax model's own, or 64
    prefix: str | None = None  # put before each text, such as `query: `. None: what the model's files ask for.
    end_token: bool = True  # LiT's BERT has no [SEP]
    pooling: Literal["first", "last", "mean", "max", "sqrt_mean", "weighted_mean"] | None = None
    head: str = "linear"
    lora_rank: PositiveInt | None = None  # trains only updates of this rank to the blocks' matrices (LoRA)
    feature_blocks: tuple[int, ...] = ()  # the head reads the mean token after these; 0 is before all, -1 the last
    dropout: BelowOne = 0.0
    random_windows: bool = False  # of captions past max_tokens, in training
    # A random tower (u) has this architecture and vocabulary or, where they are None, those of `init`.
    family: str = "plain"  # plain, clip, bert, or a registered name
    variant: Size | None = None
    depth: NonNegativeInt | None = None
    tokenizer: str | None = None  # a file, folder or hub id; `wordpiece` or `sentencepiece` learns one
    vocab_size: PositiveInt = 32_000  # the most that a learned vocabulary has
    options: Options = field(default_factory=dict, hash=False)

    @property
    def is_custom(self) -> bool:
        return self.family not in ("plain", "clip", "bert")


@dataclass(frozen=True)
class LossConfig:
    name: str = "softmax"  # softmax, sigmoid, psd, distill, or a registered name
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
    options: Options = field(default_factory=dict, hash=False)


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
    format: str | None = None  # such as csv or webdataset, or a registered name. None: told from the path.
    split: str | None = None  # of data.train, where it has several. None: the training split.
    image_folder: str | None = None  # where a table's images are, if not beside it
    image_column: str | None = None
    caption_column: str | None = None
    group_column: str | None = None
    id_column: str | None = None  # what --mode=encode calls a row
    language_column: str | None = None  # retrieval is then also scored within each language
    label_column: str | None = None  # of a table in data.zero_shot or eval.probe_train
    keep_columns: tuple[str, ...] = ()  # those that --mode=encode writes beside each embedding
    yfcc: Literal["sample", "joint"] | None = None  # reads title, description and tags: one of them, or a loss each
    exclude: str | None = None  # a table of images to leave out, such as --mode=dedup writes
    max_unreadable: Share = 0.05
    epoch: Literal["pairs", "pictures"] = "pairs"  # what an epoch visits once
    share: SomeShare = 1.0  # of the training images
    shuffled_captions: Share = 0.0  # noise, for studies
    lanes: PositiveInt | None = None  # parts of the data, of which a host opens only its own. None: 64 if large, or 1.
    unchanged: bool = False  # no image has changed since the run began, so a restart need not look at each file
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
    hub_reference: str | None = None  # training pairs, for recall with hub correction beside the plain one


@dataclass(frozen=True)
class DedupConfig:
    threshold: SomeShare = 0.9  # the cosine from which two images count as one


@dataclass(frozen=True)
class SweepConfig:
    variants: tuple[dict[str, Any], ...] = ()  # each has a "name", and fields to change, such as "loss.name"
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1)] = (0, 1, 2)


@dataclass(frozen=True)
class AutoConfig:
    minutes: Positive | None = None  # the time in which to find the best model. None: train this config as it is.
    published: str | None = "google/siglip-base-patch16-224"  # the model to beat


@pydantic.with_config(extra="forbid", allow_inf_nan=False)
@dataclass(frozen=True)
class Config:
    seed: Seed = 0
    steps: NonNegativeInt | None = None  # or epochs. 0 keeps the starting model, such as a closed-form fit.
    epochs: Positive | None = None
    batch_size: Annotated[int, Field(ge=2)] = 256
    microbatch_size: PositiveInt | Literal["auto"] | None = None  # auto: compiles ever smaller ones until one fits
    fsdp: PositiveInt = 1  # the most devices that share one copy of the weights and the optimizer's state
    locking: Annotated[str, Field(pattern=r"^[LUu]{2}$")] = "LU"
    init: str | None = None  # a finished model, whose towers, heads and scale stand in for the fields that make them
    embed_dim: PositiveInt | None = None  # None: the width of a tower without a head, or else the image tower's
    head_bias: bool = False
    head_init: Literal["random", "closed_form"] = "random"  # closed_form fits the linear heads before the first step
    head_ridge: Positive = 0.3  # the closed form's, as a share of the features' mean variance
    head_options: Options = field(default_factory=dict, hash=False)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    kernels: str = "auto"  # auto: the fastest that proves correct on this device. Or `plain`, or a kernel's name.
    remat: bool = False
    scan_layers: bool = False  # a loop over the blocks, which compiles sooner
    profile_step: PositiveInt | None = None  # traces five steps from this one, into WORKDIR/profile
    log_every: PositiveInt = 10
    eval_every: PositiveInt | None = None  # besides the start and the end
    checkpoint_every: PositiveInt | None = None  # in steps, besides those by the clock
    checkpoint_minutes: Positive | None = 15.0  # the longest between two checkpoints
    keep_checkpoints: PositiveInt = 2  # besides the best
    best_score: str | None = None  # None: the mean of both R@1, or else the first score
    final_model: Literal["last", "best"] = "last"
    patience: PositiveInt | None = None  # stops after so many evaluations in a row without a new best
    blend: tuple[Share, ...] = ()  # shares of the trained weights to try against the starting ones; the best is kept
    baseline: str | None = None  # a published model, which is scored on the same held-out data
    tracker: Literal["wandb", "mlflow"] | None = None  # also sends the config and the metrics there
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
    auto: AutoConfig = field(default_factory=AutoConfig)
    extra: Options = field(default_factory=dict, hash=False)  # the fields that a recipe added, by dotted name


OPEN_FIELDS = ("image.options", "text.options", "loss.options", "head_options", "extra")


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    """A config in any form as {dotted name: value}. Each of the OPEN_FIELDS stays one value, a dict."""
    flat: dict[str, Any] = {}
    for name, value in (vars(config) if dataclasses.is_dataclass(config) else config).items():
        value = value.to_dict() if isinstance(value, ml_collections.ConfigDict) else value
        section = (dataclasses.is_dataclass(value) or isinstance(value, Mapping)) and prefix + name not in OPEN_FIELDS
        flat |= flatten(value, f"{prefix}{name}.") if section else {prefix + name: value}
    return flat
