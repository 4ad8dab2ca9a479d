"""Images that are URLs are not fetched. The message gives the img2dataset command whose output can be read."""

import json
import re
import shlex
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from input_pipeline.errors import InputError
from input_pipeline.sources import columns
from input_pipeline.sources.columns import Header, Roles
from input_pipeline.sources.options import Options

_INPUT_FORMATS = {".csv": "csv", ".tsv": "tsv", ".json": "json", ".jsonl": "jsonl", ".parquet": "parquet"}
# img2dataset refuses to save columns of these names, since it writes its own.
_RESERVED = (
    *("key", "caption", "url", "width", "height", "original_width", "original_height"),
    *("status", "error_message", "exif", "md5", "sha256", "sha512"),
)
_OUTPUT = "--output_format webdataset --resize_mode no --output_folder"  # by default it would add a border


def start(names: pa.Array, options: Options) -> bool:
    """True if the first image is at an address from which nothing is read, and images are needed."""
    first = next((name for name in names[:100].to_pylist() if name), "")
    return bool(re.match(r"(https?|s3):/", first)) and options.only != "caption"


def error(where: object) -> InputError:
    """Makes the error for rows that are not in a file with a header."""
    return InputError(
        f"{where} gives its images as URLs. Save the rows as urls.csv, with the header url,caption, and download them:"
        f"\n  img2dataset --url_list urls.csv --input_format csv --caption_col caption {_OUTPUT} downloaded\n"
        "Then give the folder downloaded as the source."
    )


def error_of_table(path: Path, headers: list[Header], options: Options) -> InputError:
    header, roles = columns.in_any(headers, lambda each: (each, columns.find_roles(path, each, options)))
    url = header[roles.images[0]]
    caption, saved = _columns_to_save(header, roles, options)
    steps = [f"{path} gives its images as URLs, in the column {url}."]

    input_format = _INPUT_FORMATS.get(path.suffix.lower())
    table = path
    if input_format is None or (input_format in ("csv", "tsv") and not _is_plain(path, input_format, url)):
        table, input_format = path.with_name(f"{path.stem}_urls.csv"), "csv"
        steps.append(f"Save it as {table}, with commas between the cells and the header in the first line.")
    in_the_way = [name for name in saved if name in _RESERVED]
    in_the_way += [name for name, taken_by in (("url", url), ("caption", caption)) if taken_by not in (name, None)]
    if renamed := [name for name in dict.fromkeys(in_the_way) if name in header]:
        steps.append(f"img2dataset has its own {', '.join(renamed)}, so rename yours to my_{', my_'.join(renamed)}.")
        saved = [f"my_{name}" if name in renamed else name for name in saved]

    folder = str(path.with_name(f"{path.stem}_images"))
    flags = ["--url_list", str(table), "--input_format", input_format, "--url_col", url]
    if caption:
        flags += ["--caption_col", caption]
    if saved:
        flags += ["--save_additional_columns", json.dumps(saved, ensure_ascii=False)]
    return InputError(
        f"{' '.join(steps)} Download them:\n  img2dataset {shlex.join(flags)} {_OUTPUT} {shlex.quote(folder)}\n"
        f"Then give {folder} as the source, and name no image column. img2dataset takes each row as it stands, so each "
        "needs one URL and its own cells. If another column has the paths of files, name that one instead."
    )


def _columns_to_save(header: Header, roles: Roles, options: Options) -> tuple[str | None, list[str]]:
    """Returns the column for --caption_col, and the others. The former loses its name, and so none that is named."""
    saved = list(dict.fromkeys(header[place] for place in roles.of_item()))
    caption = None
    if "caption" in saved:
        caption = "caption"
    elif len(roles.captions) == 1:
        name = header[roles.captions[0]]
        if columns.plain(name) not in map(columns.plain, options.named_columns()):
            caption = name
    return caption, [name for name in saved if name != caption]


def _is_plain(path: Path, input_format: str, column: str) -> bool:
    """True if Arrow, with which img2dataset reads tables, finds the column."""
    parsing = pyarrow.csv.ParseOptions(delimiter="\t" if input_format == "tsv" else ",")
    try:
        with path.open("rb") as file:
            start = b"".join(file.readlines(1 << 16))
        return column in pyarrow.csv.read_csv(pa.py_buffer(start), parse_options=parsing).column_names
    except pa.ArrowInvalid:
        return False
