"""Parallel sentences: a table with a column of source sentences, and a column for each language of translations."""

import dataclasses
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from input_pipeline.errors import InputError
from input_pipeline.io import columns
from input_pipeline.sources import demo, detect, header, mixture, splits, table
from input_pipeline.sources.formats import delimited, json_lines
from input_pipeline.sources.table import Options

log = logging.getLogger(__name__)

SOURCE = "source"  # what scores call the language of the source sentences, and so no other
SCHEMA = pa.schema(dict.fromkeys(("source", "translation", "language"), pa.large_string()))

# In order of preference: beside `en` and `de`, a column `source` names the corpus.
SOURCE_NAMES = (r"en([-_][a-z]{2})?|eng|english", r"(source|src|original)([-_ ]?(text|sentence))?")
TRANSLATION_NAMES = (
    r"(translation|translated|target|tgt|trg|non[-_ ]?english)([-_ ]?(text|sentence))?[-_ ]?\d*"
    r"|(?!id$|no$|nr$)[a-z]{2}([-_]([a-z]{2}|han[st]))?"
)


def read(source: str, options: Options, source_column: str | None, translation_columns: Sequence[str]) -> pa.Table:
    """Reads one table, or several joined by `::`.

    Args:
        source: CSV, TSV, JSON Lines or Parquet files, each with or without `@split`, or `demo:emoji-ko/train`.
        options: Its `split` and `evaluation` choose the rows of a table that has a split column.
        source_column: By default the English column, or else that called `source`.
        translation_columns: By default those called `translation`, `target` or by a language's code.

    Returns:
        A row of `SCHEMA` for each translation. Its language is its column's name.

    Raises:
        InputError: If a table is missing or damaged, or its columns are unclear.
    """
    parts = (_read_one(name, options, source_column, translation_columns) for name in mixture.split(source))
    return pa.concat_tables(part for each in parts for part in each)


def _read_one(source: str, options: Options, original: str | None, translated: Sequence[str]) -> Iterator[pa.Table]:
    if source.startswith(demo.PREFIX):
        yield _table(*demo.translations(source))
        return
    _, path, split = detect.resolve(source)
    if not path.exists():
        raise InputError(f"{source} does not exist.")
    if path.suffix.lower() not in header.SUFFIXES:
        raise InputError(f"{source} is not a .csv, .tsv, .jsonl or .parquet table of parallel sentences.")
    original, translated = header.choose(path, lambda names: _find_columns(path, names, original, translated))
    log.info("%s: the source column is %s, and the translations are in %s.", source, original, ", ".join(translated))
    for column in translated:
        rows = _rows(path, Options(only="caption", id_column=original, caption_column=column))
        names = rows["split"].unique().to_pylist()
        chosen = splits.choose(source, names, dataclasses.replace(options, split=split or options.split))
        rows = rows.filter(pc.is_in(rows["split"], columns.as_text(chosen)))
        whole = rows.filter((pc.field("id") != "") & (pc.field("caption") != ""))
        if not len(whole):
            raise InputError(f"{source} has no row with both {original} and {column}.")
        if lacking := len(rows) - len(whole):
            log.warning("%s: leaving out %d row(s) without %s or %s.", source, lacking, original, column)
        language = column.rpartition("/")[2]
        yield _table(whole["id"], whole["caption"], "translation" if language.lower() == SOURCE else language)


def _table(sources: pa.Array, translations: pa.Array, language: str) -> pa.Table:
    return pa.table([sources, translations, pa.repeat(language, len(sources))], schema=SCHEMA)


def _rows(path: Path, options: Options) -> pa.Table:
    if path.suffix.lower() in header.DELIMITED:
        chunks = delimited.chunks(path, options)
    else:
        chunks = table.in_chunks(json_lines.rows(path, header.objects(path), options, "row"))
    with header.reading(path):
        return pa.concat_tables([table.SCHEMA.empty_table(), *chunks])


def _find_columns(
    path: Path, names: list[str], original: str | None, translated: Sequence[str]
) -> tuple[str, list[str]]:
    """Nested fields, such as `translation/en` in the Hub's corpora, also go by their last part."""
    names = list(filter(None, names))

    def like(pattern: str, among: list[str]) -> list[str]:
        return [name for name in among if re.fullmatch(f"(?is)(.*/)?({pattern})", name)]

    def fault(what: str, advice: str) -> InputError:
        return InputError(f"{path} has {what}. Its columns are: {', '.join(names)[:500]}. {advice}")

    def named(name: str) -> str:
        if not (found := [name] if name in names else like(re.escape(name), names)):
            raise fault(f"no column {name!r}", "The first line must name them.")
        return found[0]

    targets = list(map(named, translated))
    others = [name for name in names if name not in targets]
    sources = [named(original)] if original else next(filter(None, (like(x, others) for x in SOURCE_NAMES)), [])
    if len(sources) != 1:
        raise fault(
            "several source columns" if sources else "no source column",
            "Name that of the language which the model knows with --config.data.source_column. If those are "
            "sentences, add a first line that names the columns, such as source and translation.",
        )
    others = [name for name in others if name != sources[0]]
    if not (targets := targets or like(TRANSLATION_NAMES, others) or others * (len(others) == 1)):
        raise fault("no translation column", "Name one or more with --config.data.translation_columns.")
    return sources[0], targets
