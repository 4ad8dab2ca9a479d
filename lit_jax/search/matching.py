"""Which rows are the same: within one table, and between an index and its update."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from input_pipeline.pairs import Indices


def numbered(table: pa.Table) -> Indices:
    """Numbers a table's distinct rows from 0, in the order of their first appearance, and returns each row's number."""
    numbers = np.zeros(len(table), np.int64)
    for column in table.columns:
        cells = column.cast(pa.large_string()).fill_null("").combine_chunks().dictionary_encode()
        combined = numbers * len(cells.dictionary) + cells.indices.to_numpy()
        numbers = pa.array(combined).dictionary_encode().indices.to_numpy().astype(np.int64)
    return numbers


def first_rows(numbers: Indices) -> Indices:
    """Returns the first row that has each of the numbers that `numbered` gave."""
    return np.unique(numbers, return_index=True)[1]


def match(old: pa.Table, new: pa.Table, keys: Sequence[Sequence[str]]) -> Indices:
    """Returns each new row's old row, or -1. No old row is matched twice.

    Rows match if they agree in all the columns of a key. Each key is tried on the rows that those before it left over.
    """
    old_row = np.full(len(new), -1)
    old_is_free = np.ones(len(old), bool)
    for key in keys:
        free_old = np.flatnonzero(old_is_free)
        free_new = np.flatnonzero(old_row < 0)
        if not len(free_old) or not len(free_new):
            break
        both = pa.concat_tables([_texts(old, key, free_old), _texts(new, key, free_new)])
        old_numbers, new_numbers = np.split(numbered(both), [len(free_old)])
        _, in_old, in_new = np.intersect1d(
            _with_turns(old_numbers, len(both)), _with_turns(new_numbers, len(both)), return_indices=True
        )
        old_row[free_new[in_new]] = free_old[in_old]
        old_is_free[free_old[in_old]] = False
    return old_row


def _texts(table: pa.Table, names: Sequence[str], rows: Indices) -> pa.Table:
    return pa.table({name: table[name].cast(pa.large_string()).take(rows) for name in names})


def _with_turns(numbers: Indices, limit: int) -> Indices:
    """Makes equal numbers distinct by their turn, so that the second of equal rows matches the second."""
    order = np.argsort(numbers, kind="stable")
    in_order = numbers[order]
    turns = np.empty_like(numbers)
    turns[order] = np.arange(len(numbers)) - np.searchsorted(in_order, in_order)
    return numbers * limit + turns
