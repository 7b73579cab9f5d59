"""Reads the tables and columns of numpy, pandas, polars, Arrow and `datasets`.

Each is recognised by its attributes, so none but numpy is imported.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor


def columns_of(table: Any) -> list[tuple[Any, Any]] | None:
    """The names and columns of a mapping or a table; None for anything else."""
    if hasattr(type(table), "collect_schema") and not hasattr(type(table), "__len__"):
        raise TypeError("a lazy frame holds no rows yet; call its collect()")
    if isinstance(table, Mapping) or (hasattr(table, "columns") and hasattr(type(table), "items")):
        return list(table.items())
    for attribute in ("column_names", "columns"):
        if hasattr(type(table), attribute):
            return [(name, table[name]) for name in getattr(table, attribute)]
    return None


def as_array(column: Any, name: str) -> np.ndarray:
    """The column as `(N,)`. A missing value is an error, or is left as None, NaN or NaT."""
    column = _unwrapped(column)
    if isinstance(column, Tensor):
        # numpy has no bfloat16.
        column = (column.double() if column.is_floating_point() else column).numpy(force=True)
    elif is_arrow(column):
        # Converted as it is, a dictionary's nulls would take one of its values.
        column = column.cast(column.type.value_type) if _is_dictionary(column) else column
        if column.null_count:
            raise missing_value(name, "null")
        column = column.to_numpy(zero_copy_only=False)
    if np.ma.is_masked(column):
        raise missing_value(name, "masked")
    if isinstance(column, list | tuple) and any(map(_is_altered_by_numpy, column)):
        array = np.array(column, dtype=object)
    else:
        array = np.asarray(column)
    if array.dtype == "datetime64[ns]" and not (array.astype(np.int64) % 1000).any():
        array = array.astype("datetime64[us]")  # in nanoseconds, a date would be named by an int
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} must hold one value per row, but has the shape {array.shape}")
    return array.reshape(-1)


def category_order(column: Any, name: str) -> list[Any] | None:
    """The categories of an ordered categorical, from the lowest; None for any other column."""
    if is_arrow(column := _arrow_inside(column)):
        if not (_is_dictionary(column) and column.type.ordered):
            return None
        parts = [chunk.dictionary.drop_null() for chunk in getattr(column, "chunks", [column])]
        # A file's row groups may each list only some of the categories.
        parts.sort(key=len, reverse=True)
        return list(dict.fromkeys(v for part in parts for v in as_array(part, name).tolist()))
    dtype: Any = getattr(column, "dtype", None)
    if getattr(dtype, "ordered", False) or type(dtype).__name__ == "Enum":
        return list(as_array(dtype.categories, name).tolist())
    return None


def missing_value(name: str, value: object) -> ValueError:
    return ValueError(f"{name} has a missing value ({value}); fill or drop those rows")


def _unwrapped(column: Any) -> Any:
    if "column_name" in getattr(column, "__dict__", ()):
        column = column[:]  # `datasets` would otherwise read its file a row at a time
    return _arrow_inside(column)


def _arrow_inside(column: Any) -> Any:
    """The dictionary array that a pandas column may hold."""
    kind = getattr(getattr(column, "dtype", None), "pyarrow_dtype", None)
    if not hasattr(kind, "index_type"):
        return column
    return getattr(column, "array", column).__arrow_array__()


def is_arrow(column: Any) -> bool:
    return hasattr(type(column), "to_pylist") and hasattr(type(column), "null_count")


def _is_dictionary(column: Any) -> bool:
    return hasattr(column.type, "index_type")


def _is_altered_by_numpy(value: Any) -> bool:
    """Beside a string, a NaN or a number would become one; a long integer could become a float."""
    return isinstance(value, str) or (isinstance(value, int) and abs(value) > 2**53)
