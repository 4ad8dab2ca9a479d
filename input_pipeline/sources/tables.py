"""Sources whose images are files of their own: tables that name them, and folders that hold them."""

import contextlib
import csv
import dataclasses
import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from input_pipeline.errors import InputError, StorageError
from input_pipeline.images.decoding import SUFFIXES
from input_pipeline.io.columns import as_text
from input_pipeline.pairs import ImageSet, Pairs, image_names, strings
from input_pipeline.sources import dividing, image_folder, rows, splits, urls
from input_pipeline.sources.batch import Batch, DamagedError
from input_pipeline.sources.columns import Header
from input_pipeline.sources.image_files import clean_paths, image_files
from input_pipeline.sources.left_out import NO_CAPTION, LeftOut
from input_pipeline.sources.options import Options
from input_pipeline.sources.other_spellings import folded
from input_pipeline.sources.source import Places, Source

METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")


class Table(NamedTuple):
    """A file of rows, as its format reads it.

    Attributes:
        path: The file.
        batches: Reads it.
        unit: What its rows' numbers count. Lanes can divide a single file only by "line".
        possible_headers: Lists them, in a format where it is not certain which line is the header.
        keeps_spelling: Its images go by their paths as written, `./a.jpg` and not `a.jpg`. Runs and encoded files
            store these names, so this is fixed for each format. Either spelling leads to the same image.
        image_folders: Where the format puts its images, if it has a rule for that.
    """

    path: Path
    batches: Callable[[Options], Iterator[Batch]]
    unit: str
    possible_headers: Callable[[], list[Header]] | None = None
    keeps_spelling: bool = False
    image_folders: Sequence[Path] = ()

    def headers(self, options: Options) -> list[Header]:
        with reading(self.path):
            if self.possible_headers:
                return self.possible_headers()
            for batch in self.batches(options):
                return [batch.cells.column_names]
        raise InputError(f"{self.path} is empty.")

    def rows(self, options: Options) -> Iterator[pa.Table]:
        with reading(self.path):
            for each in rows.of_batches(self.path, self.batches(options), options):
                yield each.select(rows.SCHEMA.names)


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    """Turns a fault in reading a file into an `InputError`."""
    try:
        yield
    except StorageError:
        raise
    except UnicodeError:
        raise InputError(f'{path} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in a spreadsheet).') from None
    except DamagedError as error:
        raise InputError(f"{path} {error}.") from None
    except csv.Error as error:
        raise InputError(f"{path} cannot be read: {error}.") from None
    except OSError as error:
        raise InputError(f"{error.filename or path} cannot be read: {error.strerror or error}.") from None


@dataclasses.dataclass(kw_only=True)
class TableSource(Source):
    """Tables that name image files.

    Attributes:
        tables: One table, or several of one format. All paths are taken to start from the first one's folder.
        files_beside: The files in that folder, where the user named the folder and so means all of its images.
    """

    tables: Sequence[Table]
    files_beside: Sequence[str] = ()

    @classmethod
    def of(cls, table: Table, options: Options) -> "TableSource":
        return cls(name=str(table.path), options=options, unit=table.unit, tables=[table])

    def headers(self) -> list[Header]:
        return self.tables[0].headers(self.options)

    def is_large(self) -> bool:
        if self.unit == "line":
            return dividing.is_long(self.tables[0].path)
        return len(self.tables) >= dividing.MANY_SHARDS

    def rows(self) -> Iterator[pa.Table]:
        first = self.tables[0]
        if self.unit == "line":
            yield from dividing.rows_of(first.path, self._rows_of(first), self.options)
        else:
            for table in dividing.shards_of(self.name, self.tables, self.options.lane):
                yield from self._rows_of(table)

    def _rows_of(self, table: Table) -> Iterator[pa.Table]:
        folder = os.path.relpath(str(table.path.parent), str(self.tables[0].path.parent))
        for each in table.rows(self.options):
            if urls.start(each["image"], self.options):
                raise urls.error_of_table(table.path, table.headers(self.options), self.options)
            if folder != ".":
                each = rows.replace(each, "image", as_text(_below(folder, name) for name in each["image"].to_pylist()))
            yield each

    def image_keys(self, names: pa.Array, places: Places) -> pa.Array:
        return clean_paths(names)

    def images(self, names: pa.Array, places: Places) -> ImageSet:
        first, paths = self.tables[0], clean_paths(names)
        shown = names if first.keeps_spelling else paths
        return image_files(self.name, first.path.parent, shown, self.options.max_unreadable, paths)

    def splits_of_images(self, names: pa.Array) -> pa.Array | None:
        path = self.tables[0].path
        found = splits.of_listed_paths(self.name, names, self.options, splits.role_of(path.name))
        if found is None and path.name.lower() in METADATA:  # in Hugging Face's image folders, longer names count too
            return splits.of_paths(names, self.options.split, within=not splits.is_training(path.parent))
        return found

    def locate(self, pairs: Pairs) -> Pairs:
        first = self.tables[0]
        pairs = image_folder.find(first.path, pairs, self.options, first.image_folders)
        if self.files_beside and pairs.splits is None and not self.options.lane:
            self._report_unlisted(pairs)
        return pairs

    def _report_unlisted(self, pairs: Pairs) -> None:
        """Names the images of the folder that the table leaves without a caption."""
        folder = self.tables[0].path.parent
        prefix = f"{folder.absolute()}/"
        listed = {folded(name.removeprefix(prefix)) for name in strings(clean_paths(image_names(pairs.pictures)))}
        if listed.isdisjoint(map(folded, self.files_beside)):  # they were found under other names
            return
        left_out = LeftOut(str(folder))
        for name in self.files_beside:
            if name.lower().endswith(SUFFIXES) and folded(name) not in listed:
                left_out.add(name, NO_CAPTION)
        left_out.report()


def _below(folder: str, name: str) -> str:
    if not name or "://" in name:
        return name
    return posixpath.normpath(posixpath.join(folder, name))


@dataclasses.dataclass(kw_only=True)
class FolderSource(Source):
    """A folder of images with a text file each. The `table` is its listing, and so has the folder for its path."""

    table: Table

    def headers(self) -> list[Header]:
        return self.table.headers(self.options)

    def rows(self) -> Iterator[pa.Table]:
        return self.table.rows(self.options)

    def image_keys(self, names: pa.Array, places: Places) -> pa.Array:
        return names

    def images(self, names: pa.Array, places: Places) -> ImageSet:
        return image_files(self.name, self.table.path, names, self.options.max_unreadable)

    def splits_of_images(self, names: pa.Array) -> pa.Array | None:
        if splits.is_training(self.table.path):
            return splits.of_paths(names, self.options.split, within=False)
        found = splits.of_paths(names, self.options.split)
        splits.refuse_unclear(self.name, {posixpath.dirname(name) for name in strings(names)}, found, self.options)
        return found
