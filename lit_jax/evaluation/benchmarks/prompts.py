"""Files of templates and of class names: the user's own, and those that come with a data set."""

import csv
import io
import json
import re
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

from input_pipeline.errors import InputError
from input_pipeline.io import files

_PLACEHOLDER = re.compile(r"\{c?\}")  # ours, and CLIP_benchmark's
_LIMIT = 16 << 20


def plain(name: str) -> str:
    """A class name without case, underscores or extra spaces, for comparing spellings."""
    return " ".join(name.replace("_", " ").casefold().split())


def alike(names: list[str], keys: Iterable[Hashable]) -> list[list[str]]:
    """The groups of two or more names that share a key."""
    groups: dict[Hashable, list[str]] = {}
    for name, key in zip(names, keys, strict=True):
        groups.setdefault(key, []).append(name)
    return [group for group in groups.values() if len(group) > 1]


def read_lines(path: Path) -> list[str]:
    return [line.strip() for line in _text(path).splitlines() if line.strip()]


def read_templates(path: Path) -> list[str]:
    """Reads templates, one a line or as a JSON list."""
    if _suffix(path) == "json":
        return as_templates(_strings(_json(path), path), path)
    return as_templates(read_lines(path), path)


def as_templates(lines: list[str], origin: object) -> list[str]:
    if not lines:
        raise InputError(f"{origin} holds no template.")
    if bare := [line for line in lines if not _PLACEHOLDER.search(line)]:
        raise InputError(f"{origin}: the template {bare[0]!r} needs a {{}} for the class's name.")
    return [_PLACEHOLDER.sub("{}", line) for line in lines]


def read_class_names(path: Path, classes: list[str]) -> list[str]:
    """A name for each of `classes`, from a list in their order or from a table of class and name."""
    if _suffix(path) == "json":
        found = _json(path)
        if isinstance(found, dict):
            names = _strings(list(found.values()), path)
            return _from_table([[key, name] for key, name in zip(found, names, strict=True)], classes, path)
        return _from_list(_strings(found, path), classes, path)
    lines = read_lines(path)
    is_table = _suffix(path) in ("csv", "tsv")
    separators = ",;\t" if is_table else "\t"  # in a plain list, names hold commas
    rows = _likeliest_rows(lines, separators, classes, path)
    if any(len(row) > 1 for row in rows):
        return _from_table(rows, classes, path)
    if is_table:
        return _from_list([row[0] for row in rows], classes, path)
    return _from_list(lines, classes, path)


def _likeliest_rows(lines: list[str], separators: str, classes: list[str], path: Path) -> list[list[str]]:
    """Splits the lines by the separator, and in the order of columns, that puts a class first in the most rows."""
    known = set(map(plain, classes))

    def fit(rows: list[list[str]]) -> tuple[int, int]:
        named = sum(len(row) > 1 and plain(row[0]) in known for row in rows)
        cells = sum(len(row) for row in rows)
        return named, cells

    class_first = [_rows(lines, separator, path) for separator in separators]
    class_last = [[row[::-1] for row in rows] for rows in class_first]
    return max(class_first + class_last, key=fit)


def _rows(lines: list[str], separator: str, path: Path) -> list[list[str]]:
    try:
        rows = list(csv.reader(io.StringIO("\n".join(lines)), delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as a table: {error}.") from None
    filled = [[cell.strip() for cell in row if cell.strip()] for row in rows]
    return [row for row in filled if row]


def _from_list(names: list[str], classes: list[str], path: Path) -> list[str]:
    advice = f"Give one name a line, in the order {', '.join(classes[:3])}, ..., or a table of class and name."
    if len(names) != len(classes):
        raise InputError(f"{path} has {len(names)} names for {len(classes)} classes. {advice}")
    listed, own = list(map(plain, names)), list(map(plain, classes))
    if listed != own and sorted(listed) == sorted(own):
        raise InputError(f"{path} lists the classes' own names in another order. {advice}")
    return names


def _from_table(rows: list[list[str]], classes: list[str], path: Path) -> list[str]:
    """Names from rows of class and name. Other rows, such as a header, are skipped."""
    listed: dict[str, set[str]] = {}
    for first, *rest in rows:
        listed.setdefault(plain(first), set()).update(rest)
    names = []
    for name in classes:
        found = sorted(listed.get(plain(name), ()))
        if not found:
            raise InputError(f"{path} has no name for the class {name!r}. A row is a class's folder, then its name.")
        if len(found) > 1:
            raise InputError(
                f"{path} names the class {name!r} both {found[0]!r} and {found[1]!r}. Keep one name for each class."
            )
        names += found
    return names


def _json(path: Path) -> Any:
    """A JSON file's content. CLIP_benchmark's files put it under a data set's name, which is dropped."""
    try:
        found = json.loads(_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}.") from None
    if isinstance(found, dict) and len(found) == 1:
        (found,) = found.values()
    return found


def _strings(found: Any, path: Path) -> list[str]:
    if not (isinstance(found, list) and all(isinstance(text, str) and text.strip() for text in found)):
        raise InputError(f"{path} must hold texts in quotes, none of them empty, and for one data set only.")
    return [text.strip() for text in found]


def _suffix(path: Path) -> str:
    return path.name.rpartition(".")[2].lower()


def _text(path: Path) -> str:
    try:
        if files.stamp(path).size > _LIMIT:
            raise InputError(f"{path} is over {_LIMIT >> 20} MB, which is too large for a list of names or templates.")
        return files.read_bytes(path).decode("utf-8-sig").replace("\N{NO-BREAK SPACE}", " ")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
