"""What tables of any syntax share: which columns hold the pairs, and where their paths lead."""

import dataclasses
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from input_pipeline.errors import InputError
from input_pipeline.images.decoding import SUFFIXES
from input_pipeline.io import files
from input_pipeline.io.columns import Numbers, Strings, as_text, distinct, gather
from input_pipeline.io.columns import chunks as chunks_of
from input_pipeline.lanes import Lane
from input_pipeline.pairs import ImageSet, Pairs
from input_pipeline.sources import dividing
from input_pipeline.sources.image_files import image_files

log = logging.getLogger(__name__)

# Names are compared in lower case, without spaces and punctuation. Captions may be numbered: caption_1, caption_2.
USUAL_NAMES = {
    "image": r"(image|img|picture|photo)(path|file|filename|name)?|file(path|name)?|path",
    "caption": r"(captions?|title|text|txt|description|sentence)\d*",
}
# Taken only where there is none of the usual ones.
RARER_NAMES = {
    "image": r"(image|img|picture|photo)s(path)?",
    "caption": r"comment|(text|description|sentence)s|(caption|sentence|text)s?(text|raw|caption)|query",
}
YES_OR_NO = r"is(train|val|test)(?:ing|id|idation)?"  # as fastai's is_valid
SPLIT_NAMES = (r"(data|dataset|image)?split(name)?", r"subset|set|partition|fold|phase|usage", YES_OR_NO)
METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")
YFCC_NAMES = ("title", "description", "(user)?tags")


@dataclasses.dataclass(frozen=True)
class Options:
    format: str | None = None
    image_column: str | None = None
    caption_column: str | None = None
    group_column: str | None = None
    max_unreadable: float = 0.05
    id_column: str | None = None
    language_column: str | None = None
    yfcc: bool = False  # title, description and tags are all captions, in a source that has the three
    only: Literal["image", "caption"] | None = None  # the other may be missing
    split: str | None = None  # None: the training split, where a source has several
    image_folder: str | None = None  # where a table's images are, if not beside it
    evaluation: bool = False  # without a `split`, take the validation or test split
    keep_columns: tuple[str, ...] = ()  # whose cells become `Pairs.metadata`
    lazy: bool = dataclasses.field(default=False, repr=False)  # a large source is only found, not read
    lane: Lane | None = dataclasses.field(default=None, repr=False)  # the part of a large source to read

    @classmethod
    def of(cls, settings: object) -> "Options":
        """From any object that has the user's fields, such as a config's `data`."""
        by_the_caller = {"yfcc", "only", "evaluation", "keep_columns", "lazy", "lane"}
        names = {field.name for field in dataclasses.fields(cls)} - by_the_caller
        return cls(**{name: getattr(settings, name) for name in names})

    def for_index(self) -> "Options":
        """Without the fields that no index depends on."""
        return dataclasses.replace(self, format=None, max_unreadable=0, split=None, image_folder=None, evaluation=False)


class Columns(NamedTuple):
    image: int | None  # None only under `Options.only`
    captions: list[int]
    group: int | None
    id: int | None = None
    language: int | None = None
    split: int | None = None
    yfcc: bool = False
    answers: Mapping[str, str] = {}  # the split that each cell means, where its column holds yes or no
    kept: Sequence[int] = ()


class Row(NamedTuple):
    """One caption. A row of a table that has none comes with an empty one."""

    line: int
    image: str
    caption: str
    group: str = ""
    id: str = ""
    language: str = ""
    split: str = ""
    kind: int = -1  # as in `Pairs.kinds`
    kept: str = ""  # as in `Pairs.metadata`


# Rows in bulk
SCHEMA = pa.schema({name: pa.int64() if name in ("line", "kind") else pa.large_string() for name in Row._fields})


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold()) or name.strip()


def candidates(header: Sequence[str], role: str, options: Options) -> list[int]:
    """The columns that could play a role: image, caption, group, id or language."""
    named = getattr(options, f"{role}_column")
    if named in header:
        return [index for index, name in enumerate(header) if name == named]
    patterns = [re.escape(plain(named))] if named else [USUAL_NAMES[role], RARER_NAMES[role]]
    return _first_found(header, patterns[:1] if role == "image" and options.only == "caption" else patterns)


def _first_found(header: Sequence[str], patterns: Sequence[str]) -> list[int]:
    """The columns that fit the first pattern that any fits."""
    found = ([index for index, name in enumerate(header) if re.fullmatch(each, plain(name))] for each in patterns)
    return next(filter(None, found), [])


def split_column(header: Sequence[str]) -> int | None:
    return next(iter(_first_found([name.rpartition("/")[2] for name in header], SPLIT_NAMES)), None)


def names_image(cell: str) -> bool:
    """True for a file name with an image's suffix, and for a URL."""
    return re.sub(r"#\d+$", "", cell).lower().endswith(SUFFIXES) or bool(re.fullmatch(r"https?://\S+", cell))


def urls_error(path: object, where: str = "") -> InputError:
    return InputError(
        f"{path} gives its images as URLs{where}. Download them, for example with img2dataset, and give its output "
        "folder or the paths of the files."
    )


def refuse_urls(path: object, name: str, options: Options) -> None:
    if re.match(r"(https?|s3):/", name) and options.only != "caption":
        raise urls_error(path)


def find_column(
    path: object, header: Sequence[str], role: str, options: Options, taken: Sequence[int] = ()
) -> list[int]:
    """The column that plays a role, or for captions several numbered ones. Anything else is an `InputError`."""
    found = candidates(header, role, options)
    flag = f"--config.data.{role}_column"
    if not found:
        named = getattr(options, f"{role}_column")
        if role == "image" and not named and (urls := _first_found(header, [".*(url|link)"])):
            where = f", in the column {header[urls[0]]}"
            raise InputError(f"{urls_error(path, where)} If one of {', '.join(header)[:500]} has paths, use {flag}.")
        free = [name for index, name in enumerate(header) if name and index not in taken] or ["NAME"]
        raise InputError(
            f"{path} has no {f'column {named!r}' if named else f'{role} column'}. Its columns are: "
            f"{', '.join(header)[:500]}. Name one with {flag}={free[0 if role == 'image' else -1][:50]}."
        )
    numbered = role == "caption" and len({plain(header[index]).rstrip("0123456789") for index in found}) == 1
    if len(found) > 1 and not numbered:
        names = [header[index] for index in found]
        raise InputError(f"{path} has several {role} columns: {', '.join(names)}. Name one with {flag}={names[0]}.")
    return found


def find_columns(path: object, header: Sequence[str], options: Options) -> Columns:
    def find(role: str, taken: Sequence[int] = ()) -> list[int]:
        return find_column(path, header, role, options, taken)

    optional = options.only == "caption" and not options.image_column
    image = [] if optional and not candidates(header, "image", options) else find("image")
    yfcc = yfcc_columns(header, options)
    captions = [] if options.only == "image" else yfcc or find("caption", image)
    group, id, language = (
        find(role, image + captions)[0] if getattr(options, f"{role}_column") else None
        for role in ("group", "id", "language")
    )
    split = split_column(["" if index in image + captions else name for index, name in enumerate(header)])
    answers = {} if split is None else _answers(header[split])
    kept = [_kept_column(path, header, name) for name in options.keep_columns]
    return Columns(image[0] if image else None, captions, group, id, language, split, bool(yfcc), answers, kept)


def _kept_column(path: object, header: Sequence[str], name: str) -> int:
    found = [index for index, each in enumerate(header) if each == name]
    found = found or _first_found(header, [re.escape(plain(name))])
    if len(found) != 1:
        has = "several columns" if found else "no column"
        raise InputError(
            f"{path} has {has} {name!r} for data.keep_columns. Its columns are: {', '.join(header)[:500]}."
        )
    return found[0]


def _answers(column: str) -> dict[str, str]:
    if not (asked := re.fullmatch(YES_OR_NO, plain(column.rpartition("/")[2]))):
        return {}
    yes, no = asked[1], "test" if asked[1] == "train" else "train"
    return dict.fromkeys(("true", "yes", "1", "1.0"), yes) | dict.fromkeys(("false", "no", "0", "0.0"), no)


def yfcc_columns(header: Sequence[str], options: Options) -> list[int]:
    found = [[index for index, name in enumerate(header) if re.fullmatch(usual, plain(name))] for usual in YFCC_NAMES]
    return [indices[0] for indices in found] if options.yfcc and all(found) else []


def in_chunks(rows: Iterable[Row]) -> Iterator[pa.Table]:
    rows = iter(rows)
    while chunk := list(itertools.islice(rows, 16_384)):
        yield pa.table(list(zip(*chunk, strict=True)), schema=SCHEMA)


def spread(lines: np.ndarray, cells: Sequence[pa.Array], columns: Columns) -> pa.Table:
    """A table's rows as `Row`s: one for each caption."""
    blank = pa.repeat(as_text([""])[0], len(lines))
    captions = [cells[column] for column in columns.captions] or [blank]
    given = np.stack([pc.binary_length(texts).to_numpy() > 0 for texts in captions], axis=1)
    given[:, 0] |= ~given.any(axis=1)
    row, kind = np.nonzero(given)
    image, *others = (
        (blank if column is None else cells[column]).take(row)
        for column in (columns.image, columns.group, columns.id, columns.language, columns.split)
    )
    if columns.answers:
        others[-1] = as_text(columns.answers.get(cell.lower(), "") for cell in others[-1].to_pylist())
    caption = pa.concat_arrays(captions).take(kind * len(lines) + row)
    kept = pc.binary_join_element_wise(*([cells[column] for column in columns.kept] or [blank]), as_text(["\0"])[0])
    kinds = np.where(columns.yfcc, kind, -1)
    return pa.table([lines[row], image, caption, *others, kinds, kept.take(row)], schema=SCHEMA)


def collect(path: Path, chunks: Iterable[pa.Table], options: Options) -> Pairs:
    """The pairs of a table that names image files, of all its splits, with paths that start at the table."""

    def cleaned(chunk: pa.Table) -> pa.Table:
        refuse_urls(path, chunk["image"][0].as_py() if len(chunk) else "", options)
        return chunk.set_column(1, "image", _clean(chunk["image"]))

    found = Collected(path, map(cleaned, dividing.rows_of(path, chunks, SCHEMA, options)), options)
    refuse_urls(path, found.names[0].as_py(), options)
    return found.pairs(image_files(str(path), path.parent, found.names, options.max_unreadable))


class Collected:
    """Rows as columns. A row that lacks its image or its caption is reported and left out."""

    def __init__(self, path: Path, chunks: Iterable[pa.Table], options: Options) -> None:
        roles = ["image", "caption", *(r for r in ("group", "id", "language") if getattr(options, f"{r}_column"))]
        roles += ["kept"] * bool(options.keep_columns)
        texts, kinds = {role: Strings() for role in roles}, Numbers(np.int8)
        needed = [options.only] if options.only else roles[:2]
        incomplete = 0
        first_lines: list[int] = []
        for chunk in chunks:
            whole = np.all([pc.binary_length(chunk[role]).to_numpy() > 0 for role in needed], axis=0)
            if not whole.all():
                incomplete += int(np.sum(~whole))
                first_lines = [*first_lines, *chunk["line"].to_numpy()[~whole][:10]][:10]
                chunk = chunk.filter(whole)
            if options.only == "caption":
                names = pc.if_else(pc.equal(chunk["image"], ""), chunk["line"].cast(pa.large_string()), chunk["image"])
                chunk = chunk.set_column(1, "image", names)
            if "split" not in texts and pc.max(pc.binary_length(chunk["split"])).as_py():
                texts["split"] = Strings()
                texts["split"].add(pa.repeat(as_text([""])[0], kinds.count))
            for role, column in texts.items():
                column.add(chunk[role])
            kinds.add(chunk["kind"].to_numpy())
        wanted = [{"image": "an image", "caption": "a caption"}[role] for role in needed]
        if not kinds.count:
            raise InputError(f"{path} has no row with {' and '.join(wanted)}.")
        if incomplete:
            lines = ", ".join(map(str, first_lines)) + (", ..." if incomplete > 10 else "")
            log.warning("%s: leaving out %d row(s) without %s (line %s).", path, incomplete, " or ".join(wanted), lines)

        self._path, self._kinds = path, kinds.finish()
        self._texts = {role: column.finish() for role, column in texts.items()}
        self.names, self.image = distinct(self._texts.pop("image"))

    def pairs(self, images: ImageSet) -> Pairs:
        """`images` are those of `names`."""
        captions, labels, ids, languages, splits = map(self._texts.get, ("caption", "group", "id", "language", "split"))
        group = np.arange(len(images)) if labels is None else groups_of(self._path, images, self.image, labels)
        kinds = self._kinds if self._kinds.max() >= 0 else None
        pairs = Pairs(images, self.image, captions, group, ids, languages, kinds, group_labels=labels, splits=splits)
        return dataclasses.replace(pairs, metadata=self._texts.get("kept"))


def _clean(names: pa.ChunkedArray) -> pa.Array:
    """One spelling for each path. Python sees only those that may need it."""
    names = names.combine_chunks()
    odd = pc.match_substring_regex(names, r"\\|^~|//|(^|/)\.\.?(/|$)|/$|#\d+$|^[\[{]")
    odd = pc.and_not(odd, pc.starts_with(names, "gs://"))
    return pc.replace_with_mask(names, odd, as_text(map(clean_path, names.filter(odd).to_pylist())))


def clean_path(name: str) -> str:
    if listed := re.fullmatch(r"""\[(["'])([^"']+)\1\]""", name):  # a list of one
        name = listed[2]
    if struct := re.fullmatch(r"""\{'bytes': None, 'path': (["'])(.+)\1\}""", name):  # from `Dataset.to_csv`
        name = struct[2]
    if "#" in name and names_image(name):  # Flickr8k numbers the captions: 1.jpg#0
        name = re.sub(r"#\d+$", "", name)
    return name if files.is_remote(name) else os.path.normpath(os.path.expanduser(name.replace("\\", "/")))


def groups_of(path: object, images: ImageSet, image: np.ndarray, labels: pa.Array) -> np.ndarray:
    """Each image's group. An image without a label is a group of its own."""
    labels, label = distinct(gather(pc.utf8_normalize(labels[rows], "NFD") for rows in chunks_of(len(labels))))
    _warn_of_lookalikes(path, labels)
    given = label != labels.index("").as_py()
    group = len(labels) + np.arange(len(images))
    group[image[given]] = label[given]
    if (torn := given & (group[image] != label)).any():
        raise InputError(f"{path} puts {images.name(image[torn.argmax()])} in more than one group.")
    return group


def _warn_of_lookalikes(path: object, labels: pa.Array) -> None:
    """They are not merged: many ids differ only in letter case."""
    loosely = (pc.utf8_lower(pc.utf8_normalize(labels[rows], "NFKD")) for rows in chunks_of(len(labels)))
    _, loose = distinct(gather(pc.utf8_rtrim(each, ".") for each in loosely))
    if len(alike := np.flatnonzero(np.bincount(loose) > 1)):
        one, other = labels.take(np.flatnonzero(loose == alike[0])[:2]).to_pylist()
        log.warning("%s: %r and %r count as two groups. If they are one, spell them alike.", path, one, other)
