"""Arrow tables as Hugging Face's `datasets` writes them, in Parquet, in Arrow files and in memory."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from input_pipeline.sources.table import Options


def holds_bytes(kind: pa.DataType) -> bool:
    """True for bytes, for Hugging Face's struct of bytes and path, and for lists of either."""
    if pa.types.is_struct(kind):
        return any(field.name == "bytes" and holds_bytes(field.type) for field in kind)
    if hasattr(kind, "value_type"):  # a list or a dictionary
        return holds_bytes(kind.value_type)
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def text_columns(schema: pa.Schema) -> list[str]:
    """All columns but embeddings, which would take longer to read than the rest."""
    return [field.name for field in schema if not pa.types.is_floating(getattr(field.type, "value_type", pa.null()))]


def class_names(schema: pa.Schema, options: Options) -> dict[str, list[str]]:
    """The names of each ClassLabel column's numbers. Groups and ids keep the numbers, since names may repeat."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        inner = {
            name: each[0] if isinstance(each, list) else each.get("feature", each) for name, each in features.items()
        }
        found = {name: list(each["names"]) for name, each in inner.items() if each.get("_type") == "ClassLabel"}
    except (LookupError, ValueError, TypeError, AttributeError, RecursionError):
        return {}
    return {name: names for name, names in found.items() if name not in (options.group_column, options.id_column)}


def rows(batch: pa.RecordBatch | pa.Table, classes: dict[str, list[str]]) -> Iterator[dict[str, Any]]:
    """The rows as dicts, with class numbers replaced by their names."""

    def named(label: Any, names: list[str]) -> Any:
        if isinstance(label, list):
            return [named(each, names) for each in label]
        return (names[label] if 0 <= label < len(names) else None) if isinstance(label, int) else label  # -1: no label

    for row in batch.to_pylist():
        yield row | {column: named(row[column], names) for column, names in classes.items() if column in row}
