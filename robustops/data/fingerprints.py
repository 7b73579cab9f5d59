"""Tells whether a loader holds the rows that it held before, without asking it for any.

Reading a row could draw random numbers, use up a stream or open a file before the workers fork.
So this looks at what a data set keeps in memory, for the columns with one entry for each row.
"""

import math
import os
import zlib
from collections import UserDict
from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset

from robustops.checkpoint.settings import described
from robustops.data.loaders import length_of, sampler_of

# For each column, by the name of its table and its own.
type Fingerprint = dict[str, dict[str, dict[str, Any]]]
# One number for each row: a uint64 hash, or a float64 sum where rounding may differ.
type Columns = Iterator[tuple[str, np.ndarray]]

_MOST_ELEMENTS = 1 << 21  # of a larger array, a few elements of each row are read
_MOST_ROWS = 1 << 22
_MOST_OBJECTS = 1 << 21
_MOST_ARRAYS = 1 << 16
_MOST_FIELDS = 32  # at each end of a wide table
_MOST_ARROW_BYTES = 1 << 24
_MOST_CHARACTERS = 256
_MOST_DEPTH = 6
# Features computed again on another machine differ by rounding, in half precision too.
_TOLERANCE = 5e-3


def fingerprint(loader: Any) -> Fingerprint:
    if not isinstance(loader, DataLoader):
        return dict(_tables(loader, "loader"))
    tables = dict(_tables(loader.dataset, "dataset"))
    if not hasattr(loader.dataset, "data_version"):
        sampler = sampler_of(loader)
        for name in ("indices", "weights"):  # of SubsetRandomSampler and WeightedRandomSampler
            tables |= _tables(getattr(sampler, name, None), f"sampler.{name}")
        tables |= _tables(sampler, "sampler") if _is_sequence(sampler) else {}
    return tables


def differences(saved: Fingerprint, given: Fingerprint) -> list[tuple[str, str]]:
    """The table and name of each column that both have, and that holds other values."""
    found = []
    for table, columns in saved.items():
        pairs = {
            name: (column, given[table][name])
            for name, column in columns.items()
            if name in given.get(table, {})
        }
        # A shuffle is no change, unless it leaves a column behind or rows are picked by number.
        is_ordered = any(
            before.get("fixes_order") and (before["is_indexed"] or before["order"] == now["order"])
            for before, now in pairs.values()
        )
        found += [(table, name) for name, pair in pairs.items() if _differs(*pair, is_ordered)]
    return found


def _differs(before: dict[str, Any], now: dict[str, Any], is_ordered: bool) -> bool:
    if before.keys() != now.keys():
        return True
    if "sums" not in before:
        return any(before[key] != now[key] for key in ("content", "order")[: 1 + is_ordered])
    sums = zip(before["sums"], now["sums"][: 2 + is_ordered], strict=False)
    return any(abs(old - new) > before["tolerance"] for old, new in sums)


def _tables(
    source: Any, name: str, *, is_indexed: bool = False, depth: int = 0
) -> Iterator[tuple[str, dict[str, Any]]]:
    if hasattr(source, "data_version"):
        yield name, {".data_version": {"content": described(source.data_version), "order": 0}}
        return
    if depth > _MOST_DEPTH or not (rows := _length(source)):
        return
    if _is_table(source):
        columns = dict(_columns(source, "", rows, are_batches=name == "loader"))
        yield name, {key: _summary(values, is_indexed) for key, values in columns.items()}
        return
    columns = {}
    for key, value in getattr(source, "__dict__", {}).items():
        inner = f"{name}.{key}"
        if isinstance(source, Subset) and key == "dataset":
            yield from _tables(value, inner, is_indexed=True, depth=depth + 1)
        elif _is_dataset(value):
            yield from _tables(value, inner, depth=depth + 1)
        elif isinstance(value, list | tuple) and value and _is_dataset(value[0]):
            for number, each in enumerate(value):
                yield from _tables(each, f"{inner}[{number}]", depth=depth + 1)
        elif hasattr(source, "set_epoch"):
            continue  # what it holds may change with the epoch
        elif _is_table(value) and not isinstance(value, tuple) and (_length(value) or 0) > rows:
            yield from _tables(value, inner, depth=depth + 1)  # the rows are picked from it
        else:
            columns.update(_columns(value, f".{key}", rows))
    yield name, {key: _summary(values, is_indexed) for key, values in columns.items()}


def _columns(
    value: Any, name: str, rows: int, depth: int = 0, *, are_batches: bool = False
) -> Columns:
    if depth > _MOST_DEPTH:
        return
    if isinstance(value, dict | UserDict):  # another mapping may read a file
        if len(value) <= 2 * _MOST_FIELDS:  # a larger one is a vocabulary or a cache
            for key in value:
                if isinstance(key, str):
                    yield from _columns(value[key], f"{name}[{key!r}]", rows, depth + 1)
    elif isinstance(value, list | tuple) and value and _are_columns(value, rows, name):
        for number in _ends(range(len(value))):
            yield from _columns(value[number], f"{name}[{number}]", rows, depth + 1)
    elif _is_arrow_dataset(value) and len(value) == rows <= _MOST_OBJECTS:
        raw = value.with_format("arrow")  # free of any transform
        for key in _ends(value.column_names):
            if value.data[key].nbytes <= _MOST_ARROW_BYTES:
                column = raw.select_columns(key)[:][key]
                yield from _objects(column.to_pylist(), f"{name}[{key!r}]", depth, False)
    elif _is_frame(value) and len(value) == rows:
        if not hasattr(type(value), "columns"):
            yield from _columns(value.to_numpy(), name, rows, depth + 1)
            return
        for key in _ends(list(value.columns)):
            yield from _columns(value[key], f"{name}[{key!r}]", rows, depth + 1)
    elif _is_sequence(value) and _length(value) == rows:
        if isinstance(value, Tensor | np.ndarray) and _is_numeric(value):
            # To read a part of each row of a file is to read most of the file.
            if _is_held(value) or math.prod(value.shape) <= _MOST_ELEMENTS:
                some = value[:: -(-rows // _MOST_ROWS)]
                yield name, _numbers(_sampled(some, _MOST_ELEMENTS // rows))
        elif not isinstance(value, Tensor) and rows <= _MOST_OBJECTS:
            yield from _objects(_listed(value), name, depth, are_batches)


def _objects(values: list[Any], name: str, depth: int, are_batches: bool) -> Columns:
    """The columns of a list of numbers, texts, arrays, or records of those."""
    kinds = set(map(type, values))

    def are(wanted: Any) -> bool:
        return all(issubclass(kind, wanted) for kind in kinds)

    if depth > _MOST_DEPTH:
        return
    if are(Real | np.bool_):
        yield name, _numbers(np.array(values, np.float64)[:, None])
    elif are(str | os.PathLike):
        yield name, _mixed(np.fromiter(map(_text_hash, values), np.uint64, len(values)))
    elif are(dict | UserDict):
        for key in _ends([key for key in values[0] if isinstance(key, str)]):
            field = [each.get(key) for each in values]
            yield from _objects(field, f"{name}[:][{key!r}]", depth + 1, are_batches)
    elif are(list | tuple):
        most = min(_MOST_FIELDS, max(4, _MOST_OBJECTS // len(values)))
        for number in range(min(most, min(map(len, values)))):
            field = [each[number] for each in values]
            yield from _objects(field, f"{name}[:][{number}]", depth + 1, are_batches)
    elif are(Tensor | np.ndarray) and len(values) <= _MOST_ARRAYS and all(map(_is_held, values)):
        # Taken row by row, the same rows in other batches are the same data.
        arrays = [each if are_batches and each.ndim else each[None] for each in values]
        most = _MOST_ELEMENTS // max(1, sum(map(len, arrays)))
        blocks = [_sampled(each, most) for each in arrays]
        width = max(block.shape[1] for block in blocks)
        table = np.zeros((sum(map(len, blocks)), width))
        for start, block in zip(np.cumsum([0, *map(len, blocks)]), blocks, strict=False):
            table[start : start + len(block), : block.shape[1]] = block
        yield name, _numbers(table)


def _sampled(array: Any, most: int) -> np.ndarray:
    """A row of float64 for each row of `array`: its elements, or `most` at fixed places."""
    shape, most = tuple(array.shape[1:]), max(most, 1)
    if (size := math.prod(shape)) > most:
        # The stride shares no factor with a usual size, so that it meets every channel.
        places = np.unravel_index(np.sort(np.arange(most) * 2654435761 % size), shape)
        array = array[(slice(None), *places)]
    if isinstance(array, Tensor):
        array = array.detach().cpu().double().numpy()
    return np.asarray(array, np.float64).reshape(len(array), min(size, most))


def _numbers(table: np.ndarray) -> np.ndarray:
    table = np.nan_to_num(table, nan=-1, posinf=-2, neginf=-3).clip(-(2.0**62), 2.0**62)
    keys = _mixed(np.arange(table.shape[1], dtype=np.uint64))
    if (table != table.round()).any():
        return np.asarray((table * _signed(keys)).sum(1))
    if table.shape[1] == 1 and np.array_equal(np.sort(table[:, 0]), np.arange(len(table))):
        return np.zeros(len(table), np.uint64)  # every row's number: a mere order
    return _mixed((table.astype(np.int64).view(np.uint64) * (keys | 1)).sum(1))


def _summary(values: np.ndarray, is_indexed: bool) -> dict[str, Any]:
    sample = values[:: max(1, len(values) // 1000)]
    summary = {
        "order": zlib.crc32(values.data),
        "is_indexed": is_indexed,
        # Labels could keep their order by chance, or by a shuffle within each class.
        "fixes_order": is_indexed or len(np.unique(sample)) > max(2, len(sample) // 2),
    }
    if values.dtype == np.uint64:
        return summary | {"content": f"{int(values.sum()):016x}"}
    by_place = values * _signed(_mixed(np.arange(len(values), dtype=np.uint64)))
    sums = [float(each.sum()) for each in (values, np.abs(values), by_place)]
    return summary | {"sums": sums, "tolerance": _TOLERANCE * float(np.sqrt((values**2).sum()))}


def _mixed(numbers: np.ndarray) -> np.ndarray:
    """Hashes of uint64 numbers, by the steps of SplitMix64."""
    numbers = numbers + np.uint64(0x9E3779B97F4A7C15)
    numbers = (numbers ^ (numbers >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(numbers ^ (numbers >> 31))


def _signed(hashes: np.ndarray) -> np.ndarray:
    """Numbers from 0.5 to 1, of either sign."""
    uniform = hashes.view(np.int64) / 2.0**64
    return uniform + np.copysign(0.5, uniform)


def _text_hash(value: Any) -> int:
    text = str(value)
    if not isinstance(value, str) or text.startswith("/") or " " not in text:
        text = text.rpartition("/")[2]  # a data set's folder may move
    return zlib.crc32(text[-_MOST_CHARACTERS:].encode(errors="replace"))


def _are_columns(values: Any, rows: int, name: str) -> bool:
    """Whether a list holds columns, as `TensorDataset.tensors` does, and not rows."""
    is_of_rows = len(values) == rows and name != ".tensors"
    return not is_of_rows and _is_sequence(values[0]) and _length(values[0]) == rows


def _ends(keys: Any) -> list[Any]:
    return list(dict.fromkeys([*keys[:_MOST_FIELDS], *keys[-_MOST_FIELDS:]]))


def _length(value: Any) -> int | None:
    if isinstance(value, Tensor) and value.is_nested:
        return None
    try:
        return length_of(value)
    except NotImplementedError:  # as some streams say that they have none
        return None


def _listed(values: Any) -> list[Any]:
    return np.asarray(values).tolist() if isinstance(values, np.ndarray) else list(values)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range | Tensor | np.ndarray)


def _is_frame(value: Any) -> bool:
    """A frame or a series of pandas or polars."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    return hasattr(type(value), "to_numpy") and bool(libraries & {"pandas", "polars"})


def _is_table(value: Any) -> bool:
    return _is_sequence(value) or _is_frame(value) or _is_arrow_dataset(value)


def _is_held(array: Any) -> bool:
    return _is_numeric(array) and not isinstance(array, np.memmap)


def _is_numeric(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return array.dtype.kind in "biuf"
    is_special = array.is_meta or array.is_nested or array.is_quantized or array.is_complex()
    return array.layout == torch.strided and not is_special


def _is_dataset(value: Any) -> bool:
    return isinstance(value, Dataset) or _is_arrow_dataset(value)


def _is_arrow_dataset(value: Any) -> bool:
    """One of Hugging Face's `datasets`."""
    return all(hasattr(type(value), name) for name in ("with_format", "select_columns", "num_rows"))
