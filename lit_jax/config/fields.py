"""Every field of the config, with its type, its range, its default, its role and its meaning.

    remat: bool = setting(False, FREE, STEP, unless=[when.NO_STEPS])

This field is False by default, and a resumed run is free to change it. The modes that build a step read it, unless the
run takes no steps. setting.py has these words, and conditions.py the cases.

The string under a field is its meaning, which `--help=config` and docs/reference.md show.
"""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import ml_collections
import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt

from lit_jax.config import conditions as when
from lit_jax.config.setting import (
    AUTO,
    BUILDING,
    CALIBRATE,
    DEDUP,
    EMBED,
    ENCODE,
    EVAL,
    EVERY_MODE,
    HELD_OUT,
    IMAGE_TOWER,
    ON_IMAGES,
    PLAN,
    SCORING,
    SEARCH,
    SOURCES,
    STEP,
    SWEEP,
    TAG,
    TEACH,
    TEXT_TOWER,
    TRAIN,
    TRAINING,
    InAuto,
    Resume,
    section,
    setting,
)

FREE = Resume.FREE
FINISH = Resume.FINISH
DIGEST = Resume.DIGEST
CONSENT = Resume.CONSENT
FIXED = Resume.FIXED
FIXED_DIGEST = Resume.FIXED_DIGEST
WINNER = InAuto.WINNER
CHOSEN = InAuto.CHOSEN

AUGMENTING = TRAIN | SWEEP | PLAN | EMBED  # the last two only learn that no store can serve


def _as_list(names: Any) -> Any:
    """Lets one name, or None, stand for a list of names."""
    if names is None:
        return ()
    if isinstance(names, list | tuple):
        return tuple(map(str, names))
    return (str(names),)


Names = Annotated[tuple[str, ...], pydantic.BeforeValidator(_as_list)]
Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
# Settings for the user's own code, as they will be when read back from config.json or model.json.
Options = Annotated[dict[str, Any], pydantic.AfterValidator(lambda x: json.loads(json.dumps(x, default=str)))]
Size = Literal["Ti", "S", "M", "B", "L", "So400m", "H", "g"]
SizeAndPatch = Annotated[str, Field(pattern=r"^(Ti|S|M|B|L|So400m|H|g)/[1-9]\d*$")]
TextPooling = Literal["first", "last", "mean", "max", "sqrt_mean", "weighted_mean"]
Locking = Annotated[str, Field(pattern=r"^[LUu]{2}$")]
Template = Annotated[str, Field(pattern=r"\{\}")]
Templates = Annotated[tuple[Template, ...], Field(min_length=1)]


@dataclass(frozen=True)
class ImageConfig:
    init: str | None = setting(
        None,
        FIXED_DIGEST,
        IMAGE_TOWER,
        unless=[when.BESIDE_INIT, when.EXTERNAL, when.registered("image"), when.NEW_IMAGE_TOWER],
    )
    """The pretrained image tower: a hub id, a folder or an .npz."""
    size: Annotated[int, Field(gt=0, le=4096)] | None = setting(None, CONSENT, IMAGE_TOWER, unless=[when.EXTERNAL])
    """The side of the square that images are resized to. None: the pretrained tower's own, or 224."""
    resize: Literal["squash", "crop", "pad"] | None = setting(None, CONSENT, IMAGE_TOWER - PLAN, unless=[when.EXTERNAL])
    """How an image is made square. None: the pretrained tower's own way, or squash."""
    pooling: Literal["first", "mean"] | None = setting(
        None,
        CONSENT,
        IMAGE_TOWER,
        unless=[when.EXTERNAL, when.registered("image"), when.intermediate_features("image")],
    )
    """Takes a ViT's class token, or the mean of its patches. None: the tower's own way."""
    head: str = setting("none", CONSENT, IMAGE_TOWER - DEDUP, unless=[when.BESIDE_INIT])
    """What follows the tower: none, linear, mlp, anchors, joined, or a registered name."""
    family: str = setting(
        "vit",
        CONSENT,
        IMAGE_TOWER,
        unless=[when.BESIDE_INIT, when.EXTERNAL, when.pretrained("image"), when.no_variant("image")],
    )
    """The architecture of a randomly initialised tower: vit or clip. A registered name replaces `image.init` under any
    locking."""
    variant: SizeAndPatch | None = setting(
        None,
        CONSENT,
        ON_IMAGES | PLAN,
        unless=[when.BESIDE_INIT, when.EXTERNAL, when.registered("image"), when.pretrained("image")],
    )
    """A random tower's size and patch, such as B/32. None: the architecture of `image.init`."""
    depth: NonNegativeInt | None = setting(
        None, CONSENT, ON_IMAGES | PLAN, unless=[when.registered("image"), when.pretrained("image")]
    )
    """A random tower's number of blocks. None: its architecture's own."""
    unlock_step: NonNegativeInt = setting(0, CONSENT, ON_IMAGES, unless=[when.NO_STEPS])
    """The step from which a pretrained tower trains, under a locking that starts with U."""
    trained_blocks: NonNegativeInt | None = setting(None, FIXED, ON_IMAGES | PLAN | EMBED, unless=[when.NO_STEPS])
    """Trains only this many of the last blocks, with the final norm and any attention pool. None: the whole tower."""
    lora_rank: PositiveInt | None = setting(None, FIXED, ON_IMAGES | PLAN, unless=[when.NO_STEPS])
    """Trains the tower with LoRA of this rank. None: its weights train directly."""
    feature_blocks: tuple[int, ...] = setting((), FIXED, IMAGE_TOWER - DEDUP, unless=[when.BESIDE_INIT, when.EXTERNAL])
    """The blocks whose class token and mean patch are the head's input; -1 is the last. Empty: the tower's usual
    output."""
    anchor_blocks: PositiveInt = setting(
        1, FIXED, IMAGE_TOWER - DEDUP, unless=[when.BESIDE_INIT, when.no_token_head("image")]
    )
    """For the heads `anchors` and `joined`, which pool a tower's tokens themselves: how many of the last
    `feature_blocks` they pool. Both towers need the same number."""
    options: Options = setting({}, CONSENT, IMAGE_TOWER, unless=[when.BESIDE_INIT, when.EXTERNAL])
    """Settings for a registered image tower."""

    @property
    def is_custom(self) -> bool:
        return self.family not in ("vit", "clip")


@dataclass(frozen=True)
class TextConfig:
    init: str | None = setting(None, FIXED_DIGEST, TEXT_TOWER, unless=[when.BESIDE_INIT, when.NEW_TEXT_TOWER])
    """The pretrained text tower: a hub id, a folder or an .npz."""
    max_tokens: Annotated[int, Field(gt=0, le=2048)] | None = setting(None, CONSENT, TEXT_TOWER)
    """Longer texts are truncated to this. None: a lit_jax model's own, or at most 64."""
    change_length: Literal["if_harmless", "if_trained", "always"] = setting("if_harmless", CONSENT, TEXT_TOWER)
    """When `text.max_tokens` may replace a pretrained tower's own length: only if its embeddings stay the same, also if
    the tower trains, or always. Setting `text.max_tokens` yourself sets this to if_trained."""
    prefix: str | None = setting(None, CONSENT, TEXT_TOWER - PLAN)
    """A prefix for each text, such as `query: `. None: the one that the model's files ask for."""
    end_token: bool = setting(True, CONSENT, TEXT_TOWER - PLAN)
    """Ends each text with the tokenizer's end token. LiT's BERT has no [SEP]."""
    pooling: TextPooling | None = setting(
        None, CONSENT, TEXT_TOWER, unless=[when.registered("text"), when.intermediate_features("text")]
    )
    """How the tokens' outputs become one vector. None: the tower's own way."""
    head: str = setting("linear", CONSENT, TEXT_TOWER, unless=[when.BESIDE_INIT])
    """What follows the tower: none, linear, mlp, rbf, anchors, joined, or a registered name."""
    lora_rank: PositiveInt | None = setting(None, FIXED, STEP, unless=[when.NO_STEPS])
    """Trains the tower with LoRA of this rank. None: its weights train directly."""
    feature_blocks: tuple[int, ...] = setting((), FIXED, TEXT_TOWER, unless=[when.BESIDE_INIT])
    """The blocks whose mean token is the head's input; 0 is the token embeddings, and -1 the last block. Empty: the
    tower's usual output."""
    anchor_blocks: PositiveInt = setting(1, FIXED, TEXT_TOWER, unless=[when.BESIDE_INIT, when.no_token_head("text")])
    """For the heads `anchors` and `joined`, which pool a tower's tokens themselves: how many of the last
    `feature_blocks` they pool. Both towers need the same number."""
    dropout: BelowOne = setting(0.0, CONSENT, STEP, unless=[when.locked("text"), when.NO_STEPS])
    """The dropout rate on the embeddings and both residual branches, while the tower trains."""
    random_windows: bool = setting(False, CONSENT, TEXT_TOWER, unless=[when.NO_STEPS])
    """Trains on a random window of each caption that is too long, not on its start."""
    family: str = setting(
        "plain", CONSENT, TEXT_TOWER, unless=[when.BESIDE_INIT, when.pretrained("text"), when.no_variant("text")]
    )
    """The architecture of a randomly initialised tower: plain, clip, bert, or a registered name."""
    variant: Size | None = setting(
        None, CONSENT, STEP, unless=[when.BESIDE_INIT, when.registered("text"), when.pretrained("text")]
    )
    """A random tower's size. None: the architecture of `text.init`."""
    depth: NonNegativeInt | None = setting(
        None, CONSENT, STEP, unless=[when.registered("text"), when.pretrained("text")]
    )
    """A random tower's number of blocks. None: its architecture's own."""
    tokenizer: str | None = setting(None, FIXED_DIGEST, TEXT_TOWER, unless=[when.BESIDE_INIT, when.pretrained("text")])
    """The tokenizer of a randomly initialised tower: a file, folder or hub id. wordpiece or sentencepiece learns one
    from the captions. None: that of `text.init`."""
    vocab_size: PositiveInt = setting(
        32_000, CONSENT, TEXT_TOWER, unless=[when.BESIDE_INIT, when.pretrained("text"), when.GIVEN_VOCABULARY]
    )
    """The most tokens that a learned vocabulary has."""
    options: Options = setting({}, CONSENT, TEXT_TOWER, unless=[when.BESIDE_INIT])
    """Settings for a registered text tower."""

    @property
    def is_custom(self) -> bool:
        return self.family not in ("plain", "clip", "bert")


@dataclass(frozen=True)
class LossConfig:
    name: str = setting("softmax", CONSENT, STEP)
    """The loss: softmax, sigmoid, psd, distill, regression, or a registered name."""
    initial_scale: Positive = setting(10.0, CONSENT, TRAINING, unless=[when.HEADS_OF_INIT, when.TEACHERS_SCALE])
    """The logit scale (one over the temperature) at the start."""
    max_scale: Positive | None = setting(100.0, CONSENT, TRAINING, unless=[when.TEACHERS_SCALE, when.NO_STEPS])
    """The logit scale is capped at this after each update. None: no cap."""
    mask_groups: bool = setting(True, CONSENT, STEP, unless=[when.REGRESSION, when.NO_STEPS])
    """Pairs with the same image or group are not used as each other's negatives."""
    mask_equal_captions: bool = setting(True, CONSENT, STEP, unless=[when.REGRESSION, when.NO_STEPS])
    """Pairs with equal captions are not used as each other's negatives."""
    per_device: bool = setting(False, CONSENT, STEP, unless=[when.REGRESSION, when.NO_STEPS])
    """Contrasts pairs only within each device, as in LiT's ablation."""
    initial_bias: float = setting(-10.0, CONSENT, TRAINING, unless=[when.loss_is_not("sigmoid")])
    """The sigmoid loss's bias at the start."""
    targets: Literal["swapped", "column", "forward"] = setting(
        "swapped", CONSENT, STEP, unless=[when.NOT_PSD, when.NO_STEPS]
    )
    """PSD's soft targets: swapped is the paper's equation 4, column its figure 2, forward its baseline."""
    teacher_temperature: Positive = setting(0.1, CONSENT, TRAINING, unless=[when.NOT_PSD, when.NO_STEPS])
    """The temperature of PSD's soft targets."""
    split: Literal["dynamic", "static"] = setting("dynamic", CONSENT, STEP, unless=[when.NOT_PSD, when.NO_STEPS])
    """PSD draws the rows that keep one-hot targets for each batch (dynamic) or for each epoch (static)."""
    alpha_schedule: Literal["cosine", "linear", "step", "constant"] = setting(
        "cosine", CONSENT, TRAINING, unless=[when.NOT_PSD, when.NO_STEPS]
    )
    """How PSD's alpha goes from its start to its end."""
    alpha_start: Fraction = setting(0.8, CONSENT, TRAINING, unless=[when.NOT_PSD, when.NO_STEPS])
    """PSD's alpha, the fraction of rows with one-hot targets, at the first step."""
    alpha_end: Fraction = setting(0.2, CONSENT, TRAINING, unless=[when.NOT_PSD, when.CONSTANT_ALPHA, when.NO_STEPS])
    """PSD's alpha at the last step."""
    teacher: str | None = setting(None, DIGEST, ON_IMAGES | PLAN, unless=[when.NO_STEPS])
    """The frozen model that the distill loss learns from: a folder, a hub id or a LiT .npz."""
    teacher_weight: NotNegative = setting(1.0, CONSENT, ON_IMAGES, unless=[when.loss_is_not("distill"), when.NO_STEPS])
    """The weight of the teacher's term in the distill loss."""
    options: Options = setting({}, CONSENT, STEP, unless=[when.NO_STEPS])
    """Settings for a registered loss."""


@dataclass(frozen=True)
class OptimizerConfig:
    name: Literal["adamw", "adafactor"] = setting("adamw", FIXED, STEP)
    """The optimizer. Adafactor is LiT's variant."""
    learning_rate: NotNegative = setting(1e-3, CONSENT, TRAINING)
    """The peak learning rate of the heads. The towers and the logit scale use it too, unless they have their own."""
    image_rate: NotNegative | None = setting(None, CONSENT, ON_IMAGES, unless=[when.locked("image")])
    """The image tower's peak learning rate. None: `optimizer.learning_rate`."""
    text_rate: NotNegative | None = setting(None, CONSENT, TRAINING, unless=[when.locked("text")])
    """The text tower's peak learning rate. None: `optimizer.learning_rate`."""
    scale_rate: NotNegative | None = setting(None, CONSENT, TRAINING, unless=[when.REGRESSION])
    """The peak learning rate of the log scale and the sigmoid loss's bias. None: `optimizer.learning_rate`."""
    weight_decay: NotNegative = setting(0.05, CONSENT, TRAINING, unless=[when.NO_KERNEL_TRAINS])
    """The weight decay of the weight matrices. It is multiplied by the learning rate, as in optax and PyTorch but not
    big_vision."""
    warmup_steps: NonNegativeInt | None = setting(None, CONSENT, TRAINING)
    """The steps over which the rate rises, never more than half of the run. None: a tenth of it."""
    clip_norm: Positive | None = setting(1.0, CONSENT, STEP)
    """Gradients are clipped to this global norm. None: no clipping."""
    beta1: BelowOne = setting(0.9, CONSENT, TRAINING)
    """The decay of the gradients' running mean."""
    beta2: BelowOne = setting(0.999, CONSENT, TRAINING)
    """The decay of the squared gradients' running mean. For Adafactor, its cap."""
    epsilon: Positive = setting(1e-8, CONSENT, TRAINING, unless=[when.ADAFACTOR])
    """Added to the denominator of AdamW's update."""


@dataclass(frozen=True)
class AugmentConfig:
    min_crop_area: PositiveFraction | None = setting(None, CONSENT, AUGMENTING, in_auto=CHOSEN)
    """Turns on the random resized crop, which keeps at least this fraction of the area."""
    flip: bool = setting(False, CONSENT, AUGMENTING, in_auto=CHOSEN)
    """Mirrors half of the images."""
    randaugment_ops: NonNegativeInt = setting(0, CONSENT, AUGMENTING, in_auto=CHOSEN)
    """How many of RandAugment's operations an image gets."""
    randaugment_magnitude: Annotated[float, Field(ge=0, le=10)] = setting(
        10.0, CONSENT, TRAIN | SWEEP, unless=[when.NO_RANDAUGMENT], in_auto=CHOSEN
    )
    """The strength of those operations, from 0 to 10."""


@dataclass(frozen=True)
class DataConfig:
    train: str | None = setting(None, DIGEST, HELD_OUT | TEACH | PLAN, unless=[when.TRAINING_PAIRS_UNREAD])
    """The training pairs: a source, such as a table's path, or several joined by ::."""
    weights: tuple[Positive, ...] = setting((), CONSENT, ON_IMAGES, unless=[when.NO_STEPS])
    """Each source's weight in the batches. With no weights, the sources are joined into one."""
    alternate: bool = setting(False, CONSENT, ON_IMAGES, unless=[when.NO_STEPS])
    """With `data.weights`, each batch comes whole from one source, as in LiT."""
    eval: str | None = setting(None, DIGEST, HELD_OUT | TEACH | CALIBRATE, scoring=True, in_auto=WINNER)
    """Held-out pairs, for retrieval scores, the validation loss and the cut-offs of `min_score="auto"`."""
    eval_share: BelowOne = setting(0.0, CONSENT, HELD_OUT | TEACH, scoring=True)
    """The fraction of the training images to hold out, in place of `data.eval`. A group is held out whole."""
    near_copy_cosine: PositiveFraction | None = setting(
        0.9, CONSENT, HELD_OUT, unless=[when.NO_HELD_OUT_PAIRS], scoring=True
    )
    """Images whose stored embeddings have at least this cosine are near-copies, and stay on one side of a held-out
    split. None: near-copies are not looked for."""
    queries: str | None = setting(None, DIGEST, HELD_OUT | TEACH, unless=[when.PARALLEL], scoring=True, in_auto=WINNER)
    """A table of queries with their right images, optionally graded, for nDCG@10, MRR and precision."""
    gallery: str | None = setting(
        None, DIGEST, HELD_OUT | TEACH, unless=[when.PARALLEL, when.NO_QUERIES], scoring=True, in_auto=WINNER
    )
    """The images to search for `data.queries`. None: those that the table names."""
    zero_shot: str | None = setting(None, DIGEST, HELD_OUT, scoring=True, in_auto=WINNER)
    """Labelled images for zero-shot classification, such as a folder for each class."""
    templates: Templates | None = setting(
        None, FINISH, SCORING | TAG, unless=[when.NO_ZERO_SHOT, when.TEMPLATES_FILE], scoring=True, in_auto=WINNER
    )
    """Prompts for `data.zero_shot` and --mode=tag, each with a {}. None: three such as `a photo of a {}.`"""
    format: str | None = setting(None, DIGEST, SOURCES | TEACH, unless=[when.PARALLEL])
    """The sources' format, such as csv or webdataset, or a registered name. None: found from the path."""
    split: str | None = setting(None, DIGEST, SOURCES | TEACH)
    """The split of `data.train` to use, where it has several. None: the training split."""
    image_folder: str | None = setting(None, DIGEST, SOURCES | TEACH, unless=[when.PARALLEL])
    """Where a table's images are, if not beside it."""
    image_column: str | None = setting(None, DIGEST, SOURCES | TEACH, unless=[when.PARALLEL])
    """The column of images or their paths. None: found by its name."""
    caption_column: str | None = setting(None, DIGEST, SOURCES | TEACH, unless=[when.PARALLEL, when.NO_HUB_REFERENCE])
    """The column of captions. None: found by its name."""
    caption_templates: tuple[str, ...] = setting(
        (), DIGEST, SOURCES | TEACH, unless=[when.PARALLEL, when.NO_HUB_REFERENCE]
    )
    """Templates that make captions from a row's columns, such as `{colour} {type} for {gender}`."""
    group_column: str | None = setting(None, DIGEST, HELD_OUT | CALIBRATE | TEACH, unless=[when.PARALLEL])
    """Rows with the same value in this column, such as a product's id, count as matches. None: only rows of the same
    image do."""
    count_column: str | None = setting(None, DIGEST, HELD_OUT)
    """The column that says how often a row occurred, such as its clicks. Rows are weighted by it."""
    id_column: str | None = setting(None, DIGEST, HELD_OUT | ENCODE, unless=[when.NO_MIXTURE])
    """The column of ids. --mode=encode writes it for each row, and a log of clicks in `data.train` is joined to the
    catalogue by it."""
    language_column: str | None = setting(None, FINISH, SCORING, unless=[when.NO_HELD_OUT_PAIRS])
    """The column of each caption's language. Retrieval is then also scored within each language."""
    label_column: str | None = setting(None, DIGEST, HELD_OUT, unless=[when.NO_ZERO_SHOT], in_auto=WINNER)
    """The column of classes, for a table in `data.zero_shot` or `eval.probe_train`."""
    parallel: bool = setting(True, FIXED, TEACH)
    """For --mode=teach, whether `data.train` holds sentences with their translations. False: captions and queries."""
    phrases: NonNegativeInt = setting(0, DIGEST, TEACH, unless=[when.PARALLEL])
    """For --mode=teach, how many of the texts' commonest words and pairs of words to add, as short queries."""
    source_column: str | None = setting(None, DIGEST, TEACH, unless=[when.PLAIN_TEXTS])
    """For --mode=teach, the column of sentences in a language that the model knows. None: found by its name."""
    translation_columns: tuple[str, ...] = setting((), DIGEST, TEACH, unless=[when.PLAIN_TEXTS])
    """For --mode=teach, the columns of their translations. With none, they are found by their names."""
    keep_columns: tuple[str, ...] = setting((), FREE, ENCODE)
    """The columns that --mode=encode writes as metadata beside each embedding."""
    yfcc: Literal["sample", "joint"] | None = setting(
        None, CONSENT, HELD_OUT | PLAN, unless=[when.TRAINING_PAIRS_UNREAD]
    )
    """Reads YFCC's title, description and tags: one of them at random (sample), or a loss for each (joint)."""
    exclude: str | None = setting(None, DIGEST, TRAINING | EMBED | EVAL | ENCODE)
    """A table of images to leave out of training, such as --mode=dedup writes."""
    max_unreadable: Fraction = setting(0.05, FREE, SOURCES | TEACH, unless=[when.PARALLEL, when.NO_HUB_REFERENCE])
    """The run stops if more than this fraction of the images cannot be read."""
    epoch: Literal["pairs", "pictures"] = setting("pairs", CONSENT, TRAINING, unless=[when.YFCC, when.NO_STEPS])
    """What an epoch visits once: each pair (pairs), or each image with one of its captions (pictures)."""
    share: PositiveFraction = setting(1.0, CONSENT, (TRAINING | EMBED) - AUTO, in_auto=CHOSEN)
    """Trains on a random subset with this fraction of the images."""
    shuffled_captions: Fraction = setting(0.0, CONSENT, TRAINING)
    """The fraction of training captions to shuffle among the images: noise, for studies."""
    lanes: PositiveInt | None = setting(None, DIGEST, TRAINING | EMBED | PLAN)
    """The number of parts (lanes) that the data is divided into, so that each host reads only its own. None: 64 for
    large data, and otherwise 1."""
    unchanged: bool = setting(False, FREE, ON_IMAGES | EMBED | DEDUP)
    """Promises that no image has changed since the run began, so a restart need not look at each file."""
    store: str | None = setting(None, FREE, EVERY_MODE - SEARCH - TAG, in_auto=CHOSEN)
    """The folder that keeps the locked towers' embeddings, or off. None: WORKDIR/store, if the run can use a store."""
    store_dtype: Literal["float16", "float32"] = setting(
        "float16", CONSENT, EVERY_MODE - SEARCH - TAG, unless=[when.STORE_OFF, when.NOTHING_LOCKED, when.NO_STORE_NAMED]
    )
    """The type of the stored embeddings."""


@dataclass(frozen=True)
class EvalConfig:
    protocol: Literal["relevant", "papers"] = setting(
        "relevant", FINISH, SCORING | TEACH | CALIBRATE, unless=[when.NO_HELD_OUT_PAIRS], scoring=True, in_auto=WINNER
    )
    """How retrieval scores an image that has the query's caption but is not its pair: as a hit (relevant), or as a miss
    (papers)."""
    include_trained: bool = setting(False, CONSENT, SCORING | TEACH, unless=[when.NO_HELD_OUT_DATA], scoring=True)
    """Also scores the images that the model was trained on. By default they are left out."""
    tasks: tuple[str, ...] = setting((), FINISH, HELD_OUT, scoring=True, in_auto=WINNER)
    """Named benchmarks, such as `cifar10` or `imagenet_a=FOLDER`, or further held-out pairs, as in `test=test.tsv`."""
    data_dir: str | None = setting(None, DIGEST, HELD_OUT, unless=[when.NO_CLASSES], scoring=True, in_auto=WINNER)
    """Where the named benchmarks' data is. None: TFDS's own folder."""
    prompts: str | None = setting(None, DIGEST, HELD_OUT, unless=[when.NO_TASKS], scoring=True, in_auto=WINNER)
    """The folder of CLIP_benchmark's JSON files. None: that of the installed package."""
    language: str = setting("en", FINISH, HELD_OUT, unless=[when.NO_TASKS], scoring=True, in_auto=WINNER)
    """The language of the named benchmarks' prompts."""
    class_names: str | None = setting(None, DIGEST, SCORING, scoring=True, in_auto=WINNER)
    """A file of names for the classes of `data.zero_shot`."""
    templates: str | None = setting(None, DIGEST, SCORING | TAG, unless=[when.NO_CLASSES], scoring=True, in_auto=WINNER)
    """A file of prompt templates for every task, one a line."""
    probe_train: str | None = setting(None, DIGEST, SCORING | EMBED, scoring=True, in_auto=WINNER)
    """Labelled images that the probes fit on. They are scored on `data.zero_shot`."""
    few_shot: tuple[PositiveInt, ...] = setting((), FINISH, SCORING | EMBED, scoring=True, in_auto=WINNER)
    """The numbers of examples a class with which to fit LiT's ridge regression."""
    linear_probe: bool = setting(False, FINISH, SCORING | EMBED, scoring=True, in_auto=WINNER)
    """Also scores a linear classifier fitted on the image embeddings."""
    hub_reference: str | None = setting(None, FINISH, SOURCES - DEDUP - CALIBRATE, in_auto=WINNER)
    """Training pairs from which to find hubs, the items that are close to many queries. Recall is then also given with
    their scores lowered (hub correction)."""


@dataclass(frozen=True)
class DedupConfig:
    threshold: PositiveFraction = setting(0.9, FREE, DEDUP)
    """--mode=dedup counts two images as duplicates if their cosine is at least this."""


@dataclass(frozen=True)
class SweepConfig:
    variants: tuple[dict[str, Any], ...] = setting((), FREE, SWEEP)
    """What --mode=sweep compares: dicts with a "name" and fields to change, such as "loss.name"."""
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1)] = setting((0, 1, 2), FREE, SWEEP)
    """The seeds under which each variant trains."""


@dataclass(frozen=True)
class AdaptConfig:
    strength: PositiveFraction | None = setting(None, CONSENT, ON_IMAGES | PLAN)
    """Adapts the model in `init` by adding a trained linear correction to its embeddings, scaled by this. Lower values
    keep more of its skill outside your domain. None: no adapting."""
    closed_form: BelowOne = setting(0.25, CONSENT, ON_IMAGES - AUTO, unless=[when.NOT_ADAPTING], in_auto=CHOSEN)
    """An adapted model's cosine is mixed with that of a closed-form fit (CCA), which gets this weight. 0 leaves it
    out."""


@dataclass(frozen=True)
class AutoConfig:
    minutes: Positive | None = setting(None, FREE, TRAIN | AUTO, in_auto=CHOSEN)
    """The minutes in which auto looks for the best model. None: train this config as it is."""
    published: Names = setting(
        ("google/siglip2-base-patch16-224",), DIGEST, AUTO, unless=[when.INIT_TO_BEAT, when.EXTERNAL], in_auto=CHOSEN
    )
    """The published model that auto tries to improve, or several, which then share the time. None: it only joins a
    separately pretrained image tower and text tower."""


@pydantic.with_config(extra="forbid", allow_inf_nan=False)
@dataclass(frozen=True)
class Config:
    seed: Seed = setting(0, FIXED, HELD_OUT | TEACH)
    """Fixes the random weights, the order of batches, dropout and augmentation."""
    steps: NonNegativeInt | None = setting(None, CONSENT, STEP - AUTO, in_auto=CHOSEN)
    """How long to train; give this or `epochs`. 0 keeps the starting model, such as a closed-form fit."""
    epochs: Positive | None = setting(None, CONSENT, STEP - AUTO, in_auto=CHOSEN)
    """How long to train, in passes over the data; give this or `steps`."""
    batch_size: Annotated[int, Field(ge=2)] = setting(256, CONSENT, STEP | EMBED, unless=[when.NO_STEPS])
    """The pairs in a step, over all devices. Each is contrasted with all the others."""
    microbatch_size: PositiveInt | Literal["auto"] | None = setting(None, FREE, STEP, unless=[when.NO_STEPS])
    """The pairs that a device runs at once, to save memory. auto finds what fits, if need be with remat. None: all."""
    fsdp: PositiveInt = setting(1, FREE, STEP)
    """The most devices that share one copy of the weights and the optimizer's state."""
    locking: Locking = setting("LU", FIXED, BUILDING - AUTO, in_auto=CHOSEN)
    """Two letters, image tower then text tower: L (pretrained, locked), U (pretrained, trained), u (random)."""
    init: str | None = setting(None, FIXED_DIGEST, IMAGE_TOWER, in_auto=CHOSEN)
    """A finished model to start from. Its towers, heads and logit scale are used in place of the fields that would
    build them."""
    keep_image_side: bool = setting(False, FIXED, ON_IMAGES | PLAN)
    """Keeps the image tower and head of `init` as they are, so that its indexes of images serve the new model too."""
    embed_dim: PositiveInt | None = setting(None, CONSENT, ON_IMAGES | PLAN, unless=[when.BESIDE_INIT])
    """The embeddings' width. None: that of a tower without a head, or else the image tower's."""
    head_bias: bool = setting(False, CONSENT, STEP, unless=[when.BESIDE_INIT, when.NO_DENSE_HEAD])
    """Gives the heads a bias."""
    head_init: Literal["random", "closed_form"] = setting(
        "random", CONSENT, TRAINING, unless=[when.BESIDE_INIT, when.JOINED_HEADS]
    )
    """How the heads start. closed_form fits linear heads (by CCA or ridge regression) or an rbf text head to the
    training pairs before the first step."""
    head_ridge: Positive | None = setting(None, CONSENT, TRAINING, unless=[when.HEADS_OF_INIT, when.NO_CLOSED_FORM])
    """The closed form's ridge, as a fraction of the features' mean variance. None: one that suits the data."""
    head_options: Options = setting({}, CONSENT, STEP, unless=[when.BESIDE_INIT])
    """Settings for a registered head. For rbf, `centres` is the most texts that it compares with: 4,096 by default."""
    precision: Literal["auto", "float32", "bfloat16", "int8"] = setting("auto", CONSENT, EVERY_MODE)
    """The type to compute in. auto is bfloat16 on most accelerators, and float32 on a CPU. int8 runs locked towers
    faster, and only on a CPU."""
    kernels: str = setting("auto", FREE, EVERY_MODE)
    """The attention kernel: plain, a kernel's name, or auto for the fastest that proves correct on this device."""
    remat: bool = setting(False, FREE, STEP, unless=[when.BOTH_LOCKED, when.NO_STEPS])
    """Recomputes each block's activations in the backward pass, to save memory."""
    scan_layers: bool = setting(False, FREE, STEP)
    """Runs the blocks as a loop, which compiles sooner."""
    profile_step: PositiveInt | None = setting(None, FREE, TRAINING, unless=[when.ENDS_BEFORE_PROFILE])
    """Traces five steps from this one, into WORKDIR/profile."""
    log_every: PositiveInt = setting(10, FREE, TRAINING, unless=[when.NO_STEPS])
    """The steps between two lines of metrics."""
    eval_every: PositiveInt | None = setting(
        None, FREE, TRAINING, unless=[when.PLAIN_TEXTS, when.NO_HELD_OUT_DATA, when.NO_STEPS]
    )
    """The steps between two evaluations. None: only at the start and the end."""
    checkpoint_every: PositiveInt | None = setting(None, FREE, TRAINING, unless=[when.NO_STEPS])
    """The steps between two checkpoints, besides those by the clock."""
    checkpoint_minutes: Positive | None = setting(15.0, FREE, TRAINING, unless=[when.NO_STEPS])
    """The longest time between two checkpoints."""
    keep_checkpoints: PositiveInt = setting(2, FREE, TRAINING, unless=[when.NO_STEPS])
    """How many of the latest checkpoints to keep, besides the best."""
    best_score: str | None = setting(
        None, FIXED, TRAINING, unless=[when.PLAIN_TEXTS, when.NO_HELD_OUT_DATA], in_auto=WINNER
    )
    """The score that picks the best checkpoint. None: the mean of both R@1, or else the first score."""
    final_model: Literal["last", "best"] = setting(
        "last",
        FINISH,
        TRAINING - AUTO,
        unless=[when.PLAIN_TEXTS, when.NO_HELD_OUT_DATA, when.PATIENCE, when.NO_STEPS],
        in_auto=CHOSEN,
    )
    """Which checkpoint becomes the run's model."""
    patience: PositiveInt | None = setting(
        None, FINISH, TRAINING - AUTO, unless=[when.PLAIN_TEXTS, when.NO_STEPS], in_auto=CHOSEN
    )
    """Stops after this many evaluations in a row without a new best score."""
    blend: tuple[Fraction, ...] = setting(
        (), FINISH, TRAINING - AUTO, unless=[when.PLAIN_TEXTS, when.NO_STEPS], in_auto=CHOSEN
    )
    """Mixes the starting and the trained weights (WiSE-FT), with each of these fractions of the trained. The mix that
    scores best becomes the model."""
    baseline: str | None = setting(None, FINISH, ON_IMAGES, in_auto=WINNER)
    """A published model to score on the same held-out data."""
    tracker: Literal["wandb", "mlflow"] | None = setting(None, FREE, TRAINING)
    """Also sends the config and the metrics to Weights & Biases or MLflow."""
    max_skipped_steps: PositiveInt = setting(10, FREE, TRAINING, unless=[when.NO_STEPS])
    """The run fails after this many steps in a row whose loss or gradient is not finite."""
    least_aligned: NonNegativeInt | None = setting(None, FINISH, TRAINING, in_auto=WINNER)
    """How many of the training pairs with the lowest cosine to list, since wrong captions gather there. None: 1,000
    under auto or if the run saw every example, and otherwise none."""
    searches: tuple[str, ...] = setting((), FINISH, ON_IMAGES, in_auto=WINNER)
    """Texts to search the held-out images for, after training."""
    image: ImageConfig = section(ImageConfig, unless=[when.not_embedded("image")])
    text: TextConfig = section(TextConfig, unless=[when.not_embedded("text")])
    loss: LossConfig = section(LossConfig)
    optimizer: OptimizerConfig = section(OptimizerConfig, unless=[when.NO_STEPS])
    augment: AugmentConfig = section(AugmentConfig, unless=[when.NO_STEPS])
    data: DataConfig = section(DataConfig)
    eval: EvalConfig = section(EvalConfig)
    dedup: DedupConfig = section(DedupConfig)
    sweep: SweepConfig = section(SweepConfig)
    adapt: AdaptConfig = section(AdaptConfig)
    auto: AutoConfig = section(AutoConfig)
    extra: Options = setting({}, FREE, EVERY_MODE)
    """The fields that a recipe added, by dotted name."""


OPEN_FIELDS = ("image.options", "text.options", "loss.options", "head_options", "extra")


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    """Returns a config in any form as {dotted name: value}. Each of the OPEN_FIELDS stays one value, a dict."""
    fields = vars(config) if dataclasses.is_dataclass(config) else config
    flat: dict[str, Any] = {}
    for key, value in fields.items():
        name = prefix + key
        if isinstance(value, ml_collections.ConfigDict):
            value = value.to_dict()
        is_nested = dataclasses.is_dataclass(value) or isinstance(value, Mapping)
        if is_nested and name not in OPEN_FIELDS:
            flat |= flatten(value, f"{name}.")
        else:
            flat[name] = value
    return flat


DEFAULTS = flatten(Config())
