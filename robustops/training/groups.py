"""Turns label and attribute columns into group ids, counts and names."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

MAX_GROUPS = 1_000_000
Names = Sequence[Any] | Mapping[int, Any]


@dataclass(frozen=True, eq=False)
class Groups:
    """One group for each combination of the columns' values. Made by `make_groups`.

    Attributes:
        ids: `(N,)` int64, the group of each row.
        counts: `(G,)` int64, the rows in each group; 0 for a combination that never occurs.
        names: one per group, such as `"label=1, sex=female"`.
        values: the sorted distinct values of each column.
    """

    ids: Tensor
    counts: Tensor
    names: list[str]
    values: dict[str, list[Any]] = field(repr=False)

    @property
    def num_groups(self) -> int:
        return len(self.names)

    def encode(self, *columns: Any, **named_columns: Any) -> Tensor:
        """The ids of other rows, such as a validation set, in the same numbering.

        The columns are matched by name, or by position where they have none.
        """
        given = _by_name(columns, named_columns)
        if len(given) == len(self.values) and list(given) == _positions(len(given)):
            given = dict(zip(self.values, given.values(), strict=True))
        if given.keys() != self.values.keys():
            raise ValueError(f"expected the columns {list(self.values)}, got {list(given)}")
        codes = []
        for name, known in self.values.items():
            values, code = factorize(given[name], name)
            places = {value: place for place, value in enumerate(known)}
            for value in values:
                if value not in places:
                    raise ValueError(
                        f"{name} holds {value!r}, which was not there when the groups were made"
                    )
            codes.append(np.array([places[value] for value in values], dtype=np.int64)[code])
        return _combine(codes, self.values)


def make_groups(*columns: Any, **named_columns: Any) -> Groups:
    """Number every combination of the columns' values, the first column changing slowest.

    A column is a list, array, tensor or pandas Series of numbers, booleans or strings, one per
    row. A dict or DataFrame stands for all its columns. At most 1,000,000 groups are made.

    >>> groups = make_groups(label=[0, 1, 1], place=["land", "water", "land"])
    >>> groups.ids.tolist(), groups.counts.tolist(), groups.names[3]
    ([0, 3, 2], [1, 0, 1, 1], 'label=1, place=water')
    >>> groups.encode(label=[0], place=["water"]).tolist()
    [1]
    """
    given = _by_name(columns, named_columns)
    factors = {name: factorize(column, name) for name, column in given.items()}
    values = {name: distinct for name, (distinct, _) in factors.items()}
    num_groups = math.prod(map(len, values.values()))
    if not 0 < num_groups <= MAX_GROUPS:
        sizes = {name: len(distinct) for name, distinct in values.items()}
        raise ValueError(
            f"the columns must make 1 to {MAX_GROUPS:,} groups, "
            f"but their numbers of distinct values are {sizes}"
        )
    ids = _combine([code for _, code in factors.values()], values)
    unnamed = _positions(len(given))
    labels = [
        [str(value) if name in unnamed else f"{name}={value}" for value in distinct]
        for name, distinct in values.items()
    ]
    names = [", ".join(parts) for parts in itertools.product(*labels)]
    return Groups(ids, torch.bincount(ids, minlength=num_groups), names, values)


def as_names(names: Any) -> list[str]:
    """The text for each id, from a sequence or array, or from a mapping such as `id2label`."""
    if isinstance(names, Mapping):
        if set(names) != set(range(len(names))):
            raise ValueError(f"a mapping of names must have the ids 0 to {len(names) - 1} as keys")
        names = [names[number] for number in range(len(names))]
    return list(map(str, names.tolist() if isinstance(names, Tensor) else names))


def factorize(column: Any, name: str) -> tuple[list[Any], np.ndarray]:
    """A column's sorted distinct values, and each row's place among them."""
    array = _as_array(column, name)
    if array.dtype.kind in "biu" and len(array):
        lowest, highest = int(array.min()), int(array.max())
        if highest - lowest < len(array) and highest < 2**63:
            # Counting takes linear time, where np.unique sorts.
            offsets = np.subtract(array, lowest, dtype=np.int64, casting="unsafe")
            occurs = np.bincount(offsets) > 0
            distinct = (np.flatnonzero(occurs) + lowest).astype(array.dtype)
            return distinct.tolist(), offsets if occurs.all() else (occurs.cumsum() - 1)[offsets]
    if array.dtype != object:
        distinct, codes = np.unique(array, return_inverse=True)
        return _checked(distinct.tolist(), name), codes
    values = _checked(list(dict.fromkeys(array)), name)
    try:
        values.sort()
    except TypeError:
        kinds = sorted({type(value).__name__ for value in values})
        raise TypeError(f"{name} mixes values of the types {kinds}") from None
    places = {value: place for place, value in enumerate(values)}
    return values, np.fromiter(map(places.__getitem__, array), np.int64, len(array))


def _as_array(column: Any, name: str) -> np.ndarray:
    if isinstance(column, Tensor):
        # numpy has no bfloat16.
        column = (column.double() if column.is_floating_point() else column).numpy(force=True)
    if np.ma.is_masked(column):
        raise ValueError(f"{name} has a missing value (masked); fill or drop those rows")
    if isinstance(column, list | tuple) and any(map(_is_altered_by_numpy, column)):
        array = np.array(column, dtype=object)
    else:
        array = np.asarray(column)
    if array.dtype == "datetime64[ns]" and not (array.astype(np.int64) % 1000).any():
        array = array.astype("datetime64[us]")  # in nanoseconds, a date would be named by an int
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} must hold one value per row, but has the shape {array.shape}")
    return array.reshape(-1)


def _is_altered_by_numpy(value: Any) -> bool:
    """Beside a string, a NaN or a number would become one; a long integer could become a float."""
    return isinstance(value, str) or (isinstance(value, int) and abs(value) > 2**53)


def _checked(values: list[Any], name: str) -> list[Any]:
    """Plain Python values, with whole floats as ints, as pandas often holds them."""
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    for value in values:
        # NaN and NaT differ from themselves, and pandas' NA does not say.
        if value is None or (value == value) is not True:
            raise ValueError(f"{name} has a missing value ({value}); fill or drop those rows")
    return [int(v) if isinstance(v, float) and v.is_integer() else v for v in values]


def _positions(count: int) -> list[str]:
    return [f"column {position}" for position in range(count)]


def _by_name(columns: tuple[Any, ...], named_columns: dict[str, Any]) -> dict[str, Any]:
    pairs: list[tuple[Any, Any]] = []
    for position, column in zip(_positions(len(columns)), columns, strict=True):
        is_table = isinstance(column, Mapping) or hasattr(column, "columns")
        pairs += column.items() if is_table else [(position, column)]
    pairs += named_columns.items()
    given = {str(name): column for name, column in pairs}
    if not given or len(given) != len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"expected one or more columns with distinct names, got {names}")
    return given


def _combine(codes: list[np.ndarray], values: dict[str, list[Any]]) -> Tensor:
    lengths = dict(zip(values, map(len, codes), strict=True))
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the columns differ in length: {lengths}")
    ids = torch.tensor(0, device="cpu")
    for code, distinct in zip(codes, values.values(), strict=True):
        ids = torch.from_numpy(code).add(ids, alpha=len(distinct))
    return ids
