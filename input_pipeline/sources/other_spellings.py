"""Finds files whose paths were written on another machine, or in another letter case or Unicode form."""

import collections
import functools
import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple


class _Fit(NamedTuple):
    shared: int  # how many of their last parts a name and a file's path have in common
    agrees: bool  # no folder of the file, below the one that is searched, contradicts the name
    file: str


def is_rooted(path: str) -> bool:
    """True for /home/a.jpg, C:/a.jpg and file:/a.jpg, which may be another machine's."""
    return bool(re.match(r"/|([A-Za-z]|file):/", path))


def folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def respeller(base: str) -> Callable[[str], str | None]:
    """Makes a function that gives a path below `base` as the disk spells it, or None unless just one file fits."""

    @functools.cache
    def entries(folder: str) -> dict[str, list[str]]:
        found = collections.defaultdict(list)
        for name in os.listdir(folder) if os.access(folder, os.R_OK) and os.path.isdir(folder) else ():
            found[folded(name)].append(name)
        return found

    def respell(path: str) -> str | None:
        folder = "/" if path.startswith("/") else base
        for part in path.strip("/").split("/"):
            fitting = [part] if part == ".." else entries(folder).get(folded(part), [])
            if part not in fitting and len(fitting) != 1:
                return None
            folder = os.path.join(folder, part if part in fitting else fitting[0])
        return folder

    return respell


def match(names: Sequence[str], files: Iterable[tuple[str, str]], anywhere: bool) -> dict[str, list[str]]:
    """Lists the files that fit each name best. A relative name must fit whole, and a rooted one by its end.

    Args:
        names: Paths, as a table has them.
        files: Each is a folder that is searched, and a file's whole path.
        anywhere: If the folders of no rooted name are there, its last part is enough.
    """
    by_last_part = collections.defaultdict(list)
    for name in names:
        by_last_part[folded(posixpath.basename(name))].append(name)
    fits: dict[str, list[_Fit]] = collections.defaultdict(list)
    for root, file in files:
        for name in by_last_part.get(folded(posixpath.basename(file)), ()):
            fit = _fit(name, root, file)
            if fit.agrees or is_rooted(name):
                fits[name].append(fit)

    # Where the folders are there, cats/1.jpg is missing, and is not dogs/1.jpg.
    must_agree = not anywhere or any(fit.agrees for each in fits.values() for fit in each)
    best = {name: _best(each, must_agree) for name, each in fits.items()}
    return {name: found for name, found in best.items() if found}


def _best(fits: list[_Fit], must_agree: bool) -> list[str]:
    allowed = [fit for fit in fits if fit.agrees or not must_agree]
    most = max((fit.shared for fit in allowed), default=0)
    return [fit.file for fit in allowed if fit.shared == most]


def _fit(name: str, root: str, file: str) -> _Fit:
    parts = folded(name).strip("/").split("/")
    shared = len(os.path.commonprefix([parts[::-1], folded(file).split("/")[::-1]]))  # noqa: RUF071 (of lists)
    depth = file.removeprefix(root).strip("/").count("/") + 1
    return _Fit(shared, shared == len(parts) or (is_rooted(name) and shared >= min(depth, 2)), file)
