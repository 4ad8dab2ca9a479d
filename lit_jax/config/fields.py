"""Every field of the config, with its type, its default, its range and its meaning.

The string under a field is its meaning, which `--help=config` and docs/reference.md show.
"""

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
    init: str | None = None
    """The pretrained image tower: a hub id, a folder or an .npz."""
    size: Annotated[int, Field(gt=0, le=4096)] | None = None
    """The side of the square that images are resized to. None: the pretrained tower's own, or 224."""
    resize: Literal["squash", "crop", "pad"] | None = None
    """How an image is made square. None: the pretrained tower's own way, or squash."""
    pooling: Literal["first", "mean"] | None = None
    """Takes a ViT's class token, or the mean of its patches. None: the tower's own way."""
    head: str = "none"
    """What follows the tower: none, linear, mlp, anchors, joined, or a registered name."""
    family: str = "vit"
    """A random tower's kind: vit or clip. A registered name stands in for `image.init` under any locking."""
    variant: Annotated[str, Field(pattern=r"^(Ti|S|M|B|L|So400m|H|g)/[1-9]\d*$")] | None = None
    """A random tower's size and patch, such as B/32. None: the architecture of `image.init`."""
    depth: NonNegativeInt | None = None
    """A random tower's number of blocks. None: its architecture's own."""
    unlock_step: NonNegativeInt = 0
    """The step from which a pretrained tower trains, under a locking that starts with U."""
    trained_blocks: PositiveInt | None = None
    """Trains only the last so many blocks, and the final norm. None: the whole tower."""
    lora_rank: PositiveInt | None = None
    """Trains only updates of this rank to the blocks' matrices (LoRA)."""
    feature_blocks: tuple[int, ...] = ()
    """The head reads the class token and the mean patch after these blocks; -1 is the last."""
    anchor_blocks: PositiveInt = 1
    """The heads anchors and joined pool the tokens of the last so many feature blocks. Both towers need the same."""
    options: Options = field(default_factory=dict, hash=False)
    """Settings for a registered image tower."""

    @property
    def is_custom(self) -> bool:
        return self.family not in ("vit", "clip")


@dataclass(frozen=True)
class TextConfig:
    init: str | None = None
    """The pretrained text tower: a hub id, a folder or an .npz."""
    max_tokens: Annotated[int, Field(gt=0, le=2048)] | None = None
    """Longer texts are truncated to this. None: a lit_jax model's own, or at most 64."""
    prefix: str | None = None
    """Put before each text, such as `query: `. None: what the model's files ask for."""
    end_token: bool = True
    """Ends each text with the tokenizer's end token. LiT's BERT has no [SEP]."""
    pooling: Literal["first", "last", "mean", "max", "sqrt_mean", "weighted_mean"] | None = None
    """How the tokens' outputs become one vector. None: the tower's own way."""
    head: str = "linear"
    """What follows the tower: none, linear, mlp, anchors, joined, or a registered name."""
    lora_rank: PositiveInt | None = None
    """Trains only updates of this rank to the blocks' matrices (LoRA)."""
    feature_blocks: tuple[int, ...] = ()
    """The head reads the mean token after these blocks; 0 is before all, -1 the last."""
    anchor_blocks: PositiveInt = 1
    """The heads anchors and joined pool the tokens of the last so many feature blocks. Both towers need the same."""
    dropout: BelowOne = 0.0
    """The dropout rate on the embeddings and both residual branches, while the tower trains."""
    random_windows: bool = False
    """Trains on a random stretch of each caption that is too long, not on its start."""
    family: str = "plain"
    """A random tower's kind: plain, clip or bert. Or a registered name."""
    variant: Size | None = None
    """A random tower's size. None: the architecture of `text.init`."""
    depth: NonNegativeInt | None = None
    """A random tower's number of blocks. None: its architecture's own."""
    tokenizer: str | None = None
    """A random tower's: a file, folder or hub id; wordpiece or sentencepiece learns one. None: `text.init`'s."""
    vocab_size: PositiveInt = 32_000
    """The most tokens that a learned vocabulary has."""
    options: Options = field(default_factory=dict, hash=False)
    """Settings for a registered text tower."""

    @property
    def is_custom(self) -> bool:
        return self.family not in ("plain", "clip", "bert")


@dataclass(frozen=True)
class LossConfig:
    name: str = "softmax"
    """The loss: softmax, sigmoid, psd, distill, regression, or a registered name."""
    initial_scale: Positive = 10.0
    """The logit scale (one over the temperature) at the start."""
    max_scale: Positive | None = 100.0
    """The logit scale is capped at this after each update. None: no cap."""
    mask_groups: bool = True
    """Rows of one image or group are not each other's negatives."""
    mask_equal_captions: bool = True
    """Rows with equal captions are not each other's negatives."""
    per_device: bool = False
    """Contrasts pairs only within each device, as in LiT's ablation."""
    initial_bias: float = -10.0
    """The sigmoid loss's bias at the start."""
    targets: Literal["swapped", "column", "forward"] = "swapped"
    """PSD's soft targets: swapped is the paper's equation 4, column its figure 2, forward its baseline."""
    teacher_temperature: Positive = 0.1
    """The temperature of PSD's soft targets."""
    split: Literal["dynamic", "static"] = "dynamic"
    """PSD draws the rows that keep one-hot targets for each batch (dynamic) or for each epoch (static)."""
    alpha_schedule: Literal["cosine", "linear", "step", "constant"] = "cosine"
    """How PSD's alpha goes from its start to its end."""
    alpha_start: Share = 0.8
    """PSD's alpha, the share of rows with one-hot targets, at the first step."""
    alpha_end: Share = 0.2
    """PSD's alpha at the last step."""
    teacher: str | None = None
    """The frozen model that the distill loss learns from: a folder, a hub id or a LiT .npz."""
    teacher_weight: NotNegative = 1.0
    """The weight of the teacher's term in the distill loss."""
    options: Options = field(default_factory=dict, hash=False)
    """Settings for a registered loss."""


@dataclass(frozen=True)
class OptimizerConfig:
    name: Literal["adamw", "adafactor"] = "adamw"
    """The optimizer. Adafactor is LiT's variant."""
    learning_rate: NotNegative = 1e-3
    """The peak learning rate of the heads, and of any group that has no rate of its own."""
    image_rate: NotNegative | None = None
    """The image tower's peak learning rate. None: `optimizer.learning_rate`."""
    text_rate: NotNegative | None = None
    """The text tower's peak learning rate. None: `optimizer.learning_rate`."""
    scale_rate: NotNegative | None = None
    """The peak learning rate of the log scale and the sigmoid loss's bias. None: `optimizer.learning_rate`."""
    weight_decay: NotNegative = 0.05
    """The kernels' decay. It is multiplied by the rate, as in optax and PyTorch but not big_vision."""
    warmup_steps: NonNegativeInt | None = None
    """The steps over which the rate rises, never more than half of the run. None: a tenth of it."""
    clip_norm: Positive | None = 1.0
    """Gradients are clipped to this global norm. None: no clipping."""
    beta1: BelowOne = 0.9
    """The decay of the gradients' running mean."""
    beta2: BelowOne = 0.999
    """The decay of the squared gradients' running mean. For Adafactor, its cap."""
    epsilon: Positive = 1e-8
    """Added to the denominator of AdamW's update."""


@dataclass(frozen=True)
class AugmentConfig:
    min_crop_area: SomeShare | None = None
    """Turns on the random resized crop, which keeps at least this share of the area."""
    flip: bool = False
    """Mirrors half of the images."""
    randaugment_ops: NonNegativeInt = 0
    """How many of RandAugment's operations an image gets."""
    randaugment_magnitude: Annotated[float, Field(ge=0, le=10)] = 10.0
    """The strength of those operations, from 0 to 10."""


@dataclass(frozen=True)
class DataConfig:
    train: str | None = None
    """The training pairs: a source, such as a table's path, or several joined by ::."""
    weights: tuple[Positive, ...] = ()
    """Each source's part of the batches. With none, they count as one source."""
    alternate: bool = False
    """With `data.weights`, each batch comes whole from one source, as in LiT."""
    eval: str | None = None
    """Held-out pairs, for retrieval scores and the validation loss."""
    eval_share: BelowOne = 0.0
    """The share of the training groups to hold out, in place of `data.eval`."""
    near_copy_cosine: SomeShare | None = 0.95
    """Images whose stored embeddings are this close stay on one side of the held-out split. None: only copies do."""
    queries: str | None = None
    """A table of queries with their right images, optionally graded, for nDCG@10, MRR and precision."""
    gallery: str | None = None
    """The images to search for `data.queries`. None: those that the table names."""
    zero_shot: str | None = None
    """Labelled images for zero-shot classification, such as a folder for each class."""
    templates: Annotated[tuple[Annotated[str, Field(pattern=r"\{\}")], ...], Field(min_length=1)] | None = None
    """Prompts for the classes of `data.zero_shot`, each with a {}. None: three such as `a photo of a {}.`"""
    format: str | None = None
    """The sources' format, such as csv or webdataset, or a registered name. None: told from the path."""
    split: str | None = None
    """The split of `data.train` to use, where it has several. None: the training split."""
    image_folder: str | None = None
    """Where a table's images are, if not beside it."""
    image_column: str | None = None
    """The column of images or their paths. None: found by its name."""
    caption_column: str | None = None
    """The column of captions. None: found by its name."""
    group_column: str | None = None
    """Rows with one value in this column, such as a product's, count as matches. None: rows of one image."""
    id_column: str | None = None
    """The column by which --mode=encode names a row."""
    language_column: str | None = None
    """The column of each caption's language. Retrieval is then also scored within each language."""
    label_column: str | None = None
    """The column of classes, for a table in `data.zero_shot` or `eval.probe_train`."""
    source_column: str | None = None
    """For --mode=teach, the column of sentences in a language that the model knows. None: found by its name."""
    translation_columns: tuple[str, ...] = ()
    """For --mode=teach, the columns of their translations. With none, they are found by their names."""
    keep_columns: tuple[str, ...] = ()
    """The columns that --mode=encode writes beside each embedding."""
    yfcc: Literal["sample", "joint"] | None = None
    """Reads YFCC's title, description and tags: one of them at random (sample), or a loss for each (joint)."""
    exclude: str | None = None
    """A table of images to leave out of training, such as --mode=dedup writes."""
    max_unreadable: Share = 0.05
    """The run stops if more than this share of the images cannot be read."""
    epoch: Literal["pairs", "pictures"] = "pairs"
    """What an epoch visits once: each pair, or each image with one of its captions."""
    share: SomeShare = 1.0
    """Trains on this random share of the images."""
    shuffled_captions: Share = 0.0
    """The share of training captions to shuffle among the images: noise, for studies."""
    lanes: PositiveInt | None = None
    """The number of parts of the data, of which a host opens only its own. None: 64 if it is large, or 1."""
    unchanged: bool = False
    """Promises that no image has changed since the run began, so a restart need not look at each file."""
    store: str | None = None
    """The folder of a locked tower's embeddings, or off. None: WORKDIR/store where a store can serve."""
    store_dtype: Literal["float16", "float32"] = "float16"
    """The type of the stored embeddings."""


@dataclass(frozen=True)
class EvalConfig:
    protocol: Literal["relevant", "papers"] = "relevant"
    """Whether an equal caption of another image counts as a hit (relevant) or, as in the papers, as a miss."""
    tasks: tuple[str, ...] = ()
    """Named benchmarks, such as `cifar10` or `imagenet_a=FOLDER`."""
    data_dir: str | None = None
    """Where the named benchmarks' data is. None: TFDS's own folder."""
    prompts: str | None = None
    """The folder of CLIP_benchmark's JSON files. None: that of the installed package."""
    language: str = "en"
    """The language of the named benchmarks' prompts."""
    class_names: str | None = None
    """A file of names for the classes of `data.zero_shot`."""
    templates: str | None = None
    """A file of prompt templates for every task, one a line."""
    probe_train: str | None = None
    """Labelled images that the probes fit on. They are scored on `data.zero_shot`."""
    few_shot: tuple[PositiveInt, ...] = ()
    """The numbers of examples a class with which to fit LiT's ridge regression."""
    linear_probe: bool = False
    """Also scores a linear classifier fitted on the image embeddings."""
    hub_reference: str | None = None
    """Training pairs, for recall with hub correction beside the plain one."""


@dataclass(frozen=True)
class DedupConfig:
    threshold: SomeShare = 0.9
    """The cosine from which --mode=dedup counts two images as one."""


@dataclass(frozen=True)
class SweepConfig:
    variants: tuple[dict[str, Any], ...] = ()
    """What --mode=sweep compares: dicts with a "name" and fields to change, such as "loss.name"."""
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1)] = (0, 1, 2)
    """The seeds under which each variant trains."""


@dataclass(frozen=True)
class AutoConfig:
    minutes: Positive | None = None
    """The time in which to find the best model. None: train this config as it is."""
    published: str | None = "google/siglip-base-patch16-224"
    """The published model to beat."""


@pydantic.with_config(extra="forbid", allow_inf_nan=False)
@dataclass(frozen=True)
class Config:
    seed: Seed = 0
    """Fixes the random weights, the order of batches, dropout and augmentation."""
    steps: NonNegativeInt | None = None
    """How long to train; give this or `epochs`. 0 keeps the starting model, such as a closed-form fit."""
    epochs: Positive | None = None
    """How long to train, in passes over the data; give this or `steps`."""
    batch_size: Annotated[int, Field(ge=2)] = 256
    """The pairs in a step, over all devices. Each is contrasted with all the others."""
    microbatch_size: PositiveInt | Literal["auto"] | None = None
    """The pairs that a device runs at once, to save memory. auto finds a size that fits. None: all."""
    fsdp: PositiveInt = 1
    """The most devices that share one copy of the weights and the optimizer's state."""
    locking: Annotated[str, Field(pattern=r"^[LUu]{2}$")] = "LU"
    """Two letters, image tower then text tower: L (pretrained, locked), U (pretrained, trained), u (random)."""
    init: str | None = None
    """A finished model to go on from. Its towers, heads and scale stand in for the fields that make them."""
    embed_dim: PositiveInt | None = None
    """The embeddings' width. None: that of a tower without a head, or else the image tower's."""
    head_bias: bool = False
    """Gives the heads a bias."""
    head_init: Literal["random", "closed_form"] = "random"
    """How the heads start. closed_form fits the linear heads before the first step."""
    head_ridge: Positive | None = None
    """The closed form's ridge, as a share of the features' mean variance. None: 1.2 times features over images."""
    head_options: Options = field(default_factory=dict, hash=False)
    """Settings for a registered head."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type to compute in. auto: bfloat16 on most accelerators, float32 on a CPU."""
    kernels: str = "auto"
    """auto: the fastest kernels that prove correct on this device. Or plain, or a kernel's name."""
    remat: bool = False
    """Recomputes each block's activations in the backward pass, to save memory."""
    scan_layers: bool = False
    """Runs the blocks as a loop, which compiles sooner."""
    profile_step: PositiveInt | None = None
    """Traces five steps from this one, into WORKDIR/profile."""
    log_every: PositiveInt = 10
    """The steps between two lines of metrics."""
    eval_every: PositiveInt | None = None
    """The steps between two evaluations. None: only at the start and the end."""
    checkpoint_every: PositiveInt | None = None
    """The steps between two checkpoints, besides those by the clock."""
    checkpoint_minutes: Positive | None = 15.0
    """The longest time between two checkpoints."""
    keep_checkpoints: PositiveInt = 2
    """How many of the latest checkpoints to keep, besides the best."""
    best_score: str | None = None
    """The score that picks the best checkpoint. None: the mean of both R@1, or else the first score."""
    final_model: Literal["last", "best"] = "last"
    """Which checkpoint becomes the run's model."""
    patience: PositiveInt | None = None
    """Stops after so many evaluations in a row without a new best."""
    blend: tuple[Share, ...] = ()
    """Shares of the trained weights to try against the starting ones. The best blend is kept."""
    baseline: str | None = None
    """A published model to score on the same held-out data."""
    tracker: Literal["wandb", "mlflow"] | None = None
    """Also sends the config and the metrics to Weights & Biases or MLflow."""
    max_skipped_steps: PositiveInt = 10
    """The run fails after so many steps in a row whose loss or gradient is not finite."""
    least_aligned: NonNegativeInt | None = None
    """How many of the worst-fitting training pairs to list. None: 1,000 if the run saw every example."""
    searches: tuple[str, ...] = ()
    """Texts to search the held-out images for, after training."""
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
    extra: Options = field(default_factory=dict, hash=False)
    """The fields that a recipe added, by dotted name."""


OPEN_FIELDS = ("image.options", "text.options", "loss.options", "head_options", "extra")


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    """A config in any form as {dotted name: value}. Each of the OPEN_FIELDS stays one value, a dict."""
    flat: dict[str, Any] = {}
    for name, value in (vars(config) if dataclasses.is_dataclass(config) else config).items():
        value = value.to_dict() if isinstance(value, ml_collections.ConfigDict) else value
        section = (dataclasses.is_dataclass(value) or isinstance(value, Mapping)) and prefix + name not in OPEN_FIELDS
        flat |= flatten(value, f"{prefix}{name}.") if section else {prefix + name: value}
    return flat
