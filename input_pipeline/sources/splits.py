"""Training, validation and test splits: how a source shows them, and which one to read.

A source shows its splits in a column, or in the names of its folders and files. The words are those that Hugging Face's
`datasets` knows, and a few more.
"""

import dataclasses
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from input_pipeline.errors import InputError
from input_pipeline.io.columns import as_text
from input_pipeline.pairs import Pairs, image_names
from input_pipeline.sources.table import Options

log = logging.getLogger(__name__)

ALL = "all"
KARPATHY = {"karpathy_train": "train+restval", "karpathy_val": "val", "karpathy_test": "test"}
ROLES = {
    "training": "train(?:ing|val)?|restval",
    "validation": "val(?:id|idation)?|dev",
    "test": "test(?:ing)?|eval(?:uation)?|h[eo]ld[-_]?out",
}
_WORD = f"(?:{'|'.join(ROLES.values())})(?:set)?"
_WITHIN = f"(?i)(?:^|[^a-z])(?P<word>{_WORD})(?:[^a-z]|$)"  # train2014, flickr_test


class Met(str):
    """A split that the choice of files, or the user's own reader, may have met already. Only a column can narrow it."""


def role_of(name: str) -> str | None:
    """`training`, `validation` or `test`, by the first such word in a name."""
    found = re.search(_WITHIN, name)
    return next((role for role, words in ROLES.items() if found and re.match(f"(?i){words}", found["word"])), None)


def is_training(folder: Path) -> bool:
    """True for a folder named as a training split. Names in it, such as COCO_val2014_1.jpg, set nothing aside."""
    return role_of(folder.name) == "training"


def is_name(text: str) -> bool:
    """True for the usual names of splits, such as `dev` or `train+val`."""
    return text == ALL or all(re.fullmatch(_WORD, part) for part in KARPATHY.get(text, text).split("+"))


def choose(source: object, names: Sequence[str], options: Options, certain: bool = False) -> list[str]:
    """The splits to read, out of those that a source has.

    Args:
        source: What messages call it.
        names: Its splits. "" stands for what belongs to none.
        options: Its `split` decides. Without one it is the training split, or for `evaluation` the validation split or
            else the test split. Encoding (`only`) reads them all.
        certain: The names are surely splits. Otherwise they count as such only if they show two roles.

    Raises:
        InputError: If the source lacks that split.
    """
    if options.split == ALL or (options.only and not options.split):
        return list(names)
    if options.lane and not options.split:  # a rule for each row alone, since a lane may lack some of the splits
        kept = [name for name in names if role_of(name) in (None, "training")]
        if names and not kept:
            raise InputError(f"A lane of {source} has no training split. Name another, as in {source}@{names[0]}.")
        return kept
    shown = sorted(filter(None, names))
    has = f"{source} has the split{'s' * (len(shown) > 1)} {', '.join(shown)[:300]}"
    if options.split:
        if not shown:
            raise InputError(f"{source} has no splits. Leave out @{options.split}, and data.split.")
        parts = [_called(part, names) for part in KARPATHY.get(options.split, options.split).split("+")]
        if not all(parts):
            raise InputError(f"{has}, and no {options.split}. Name one, as in {source}@{shown[0]}.")
        return list(dict.fromkeys(name for part in parts for name in part))

    roles, wanted = _roles(names), ("validation", "test") if options.evaluation else ("training",)
    if len(roles) < 2 and not (certain and len(names) > 1):
        unknown = len(shown) > 1 and not all(map(role_of, shown))
        if roles - set(wanted) or (unknown and (roles or "".join(shown).isdecimal())):
            use = "scored" if options.evaluation else "read"
            log.warning("%s, and all of it is %s. To choose, add @SPLIT.", has, use)
        return list(names)
    if not (role := next((role for role in wanted if role in roles), None)):
        raise InputError(f"{has}, and none for {wanted[0]}. Name one, as in {source}@{shown[0]}.")
    chosen = [name for name in names if role_of(name) == role]
    log.info("%s. Reading %s.", has, " and ".join(chosen))
    if "" in names:
        log.warning("%s: leaving out what belongs to no split. @all reads everything.", source)
    return chosen


def _called(asked: str, names: Sequence[str]) -> list[str]:
    """The split of that name or, failing that, of that role: `val` finds `validation`."""
    same = [name for name in names if name.lower() == asked.lower()]
    return same or [name for name in names if is_name(asked.lower()) and role_of(name) == role_of(asked) is not None]


def _roles(names: Iterable[str]) -> set[str]:
    return set(filter(None, map(role_of, names)))


def of_paths(paths: pa.Array, asked: str | None = None, within: bool = True) -> pa.Array | None:
    """Each path's split, or None if they show none.

    A folder called `test` is one, and so is the start of `test-00000-of-00004`. With `within`, so is a word in a longer
    name, but only if every path has one or a split is `asked` for: test_tube/ beside dog/ is no split.
    """

    def extract(pattern: str) -> pa.Array | None:
        if not pc.any(pc.match_substring_regex(paths, pattern)).as_py():  # which is far quicker than extracting
            return None
        return pc.utf8_lower(pc.struct_field(pc.extract_regex(paths, pattern), "word").fill_null(""))

    own = [part for part in (asked or "").split("+") if re.fullmatch(r"[\w-]+", part)]
    whole = extract(rf"(?i)(?:^|/)(?P<word>{'|'.join([_WORD, *own])})(?:/|-\d+-of-\d)")
    found = [] if whole is None else whole.unique().to_pylist()
    if not within or len(_roles(found)) > 1 or {part.lower() for part in own} & set(found):
        return whole
    words = extract(_WITHIN)
    return words if words is not None and (asked or words.index("").as_py() < 0) else whole


def refuse_unclear(source: object, paths: Iterable[str], labels: pa.Array | None, options: Options) -> None:
    """Refuses paths such as a_train/, a_test/ and b/, which `of_paths` did not take for splits, and which may be."""
    if options.split or options.only or (labels is not None and len(_roles(labels.unique().to_pylist())) > 1):
        return
    marks = (re.search(r"(?<![a-z])(train|test|val(?:id|idation)?)(?![a-z])", path.lower()) for path in paths)
    if len(_roles(found := sorted({mark[1] for mark in marks if mark}))) > 1:
        example = "train" if "train" in found and not options.evaluation else max(set(found) - {"train"})
        raise InputError(
            f"{source} seems to hold the splits {', '.join(found)}. Name one, as in {source}@{example}, "
            "or read everything with @all."
        )


def choose_files(source: object, paths: Sequence[str], options: Options) -> tuple[list[str], Options]:
    """The shards or tables of the wanted split, and the options for their rows."""
    labels = of_paths(as_text(path.encode(errors="replace").decode() for path in paths), options.split)
    refuse_unclear(source, paths, labels, options)
    names = [] if labels is None else labels.unique().to_pylist()
    if labels is None or len(names) < 2:  # a column may still tell: Flickr30k on the Hub has all its splits in test-*
        if options.evaluation and not options.split and _roles(names) == {"training"}:
            log.warning("%s has only a training split, unless its rows say otherwise.", source)
        return list(paths), as_met(options) if _called(options.split or ALL, names) else options
    chosen = choose(source, names, options)
    kept = [path for path, label in zip(paths, labels.to_pylist(), strict=True) if label in chosen]
    return kept, options if len(names) == len(chosen) and not options.split else within(chosen, options)


def as_met(options: Options) -> Options:
    return dataclasses.replace(options, split=options.split and Met(options.split))


def within(chosen: Sequence[str], options: Options) -> Options:
    """The options for the rows of a chosen split. A training split's own column may still set some aside."""
    training = _roles(chosen) == {"training"} and options.split != ALL
    return dataclasses.replace(options, split=None if training else ALL, evaluation=False)


def select(source: object, pairs: Pairs, options: Options, by_path: pa.Array | None = None) -> Pairs:
    """The pairs of the wanted split, told by their column or else `by_path`, which has each image's split."""
    labels = pairs.splits
    names = [] if labels is None else labels.unique().to_pylist()
    if not _roles(names) and options.split not in names:
        if isinstance(options.split, Met):
            return dataclasses.replace(pairs, splits=None)
        if by_path is not None:
            labels = by_path.take(pairs.picture)
            names = labels.unique().to_pylist()
    chosen = choose(source, names, options)
    if len(chosen) == len(names):
        return dataclasses.replace(pairs, splits=None)
    return dataclasses.replace(pairs, splits=labels).filter(np.asarray(pc.is_in(labels, as_text(chosen))))


def warn_of_folders(source: object, pairs: Pairs) -> None:
    """For a table that lists images of several splits' folders. It is read whole: COCO's own training lists do so."""
    names = image_names(pairs.pictures)
    labels = of_paths(names[:: max(1, len(names) // 10_000)], within=False)
    if labels is not None and len(_roles(found := sorted(filter(None, labels.unique().to_pylist())))) > 1:
        folders = ", ".join(found)
        log.warning("%s lists images of the folders %s, and all are read. For one, add @SPLIT.", source, folders)
