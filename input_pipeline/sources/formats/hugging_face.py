"""The columns that Hugging Face's `datasets` writes, in Parquet, in Arrow files and in memory."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from input_pipeline.sources.options import Options


def holds_bytes(kind: pa.DataType) -> bool:
    """True for bytes, for the struct of bytes and path, and for lists of either."""
    if pa.types.is_struct(kind):
        return any(field.name == "bytes" and holds_bytes(field.type) for field in kind)
    if hasattr(kind, "value_type"):  # a list or a dictionary
        return holds_bytes(kind.value_type)
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def without_embeddings(schema: pa.Schema) -> list[str]:
    """Lists all columns but the lists of floats, which would take longer to read than the rest."""
    return [field.name for field in schema if not pa.types.is_floating(getattr(field.type, "value_type", pa.null()))]


def class_names(schema: pa.Schema, options: Options) -> dict[str, list[str]]:
    """Gives the names of each ClassLabel column's numbers. Groups and ids keep the numbers, since names may repeat."""
    found = {}
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        for column, feature in features.items():
            item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if item.get("_type") == "ClassLabel" and column not in (options.group_column, options.id_column):
                found[column] = [str(name) for name in item["names"]]
    except (LookupError, ValueError, TypeError, AttributeError, RecursionError):
        return {}
    return found


def with_class_names(rows: pa.RecordBatch, classes: Mapping[str, Sequence[str]]) -> pa.RecordBatch:
    """Replaces class numbers by their names."""
    for place, column in enumerate(rows.schema.names):
        if column in classes:
            names = [name_of_class(label, classes[column]) for label in rows[place].to_pylist()]
            rows = rows.set_column(place, column, pa.array(names))
    return rows


def name_of_class(label: Any, names: Sequence[str]) -> Any:
    """Names a class number, or each in a list. -1 stands for no label."""
    if isinstance(label, list):
        return [name_of_class(each, names) for each in label]
    if not isinstance(label, int):
        return label
    return names[label] if 0 <= label < len(names) else None
