"""Turns label and attribute columns into group ids, counts and names."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robustops.checkpoint.values import stored_as
from robustops.data.columns import as_array, category_order, columns_of, missing_value
from robustops.support.numbers import MAX_GROUPS

type Names = Sequence[Any] | Mapping[int, Any]


@stored_as("robustops_groups")
@dataclass(frozen=True, eq=False)
class Groups:
    """One group for each combination of the columns' values. Made by `make_groups`.

    Attributes:
        ids: `(N,)` int64, the group of each row.
        counts: `(G,)` int64, the rows in each group; 0 for a combination that never occurs.
        names: one per group, such as `"label=1, sex=female"`.
        values: the distinct values of each column, in the order of their ids.

    >>> make_groups(place=["water", "land", "water"]).counts.tolist()
    [1, 2]
    """

    ids: Tensor
    counts: Tensor
    names: list[str]
    values: dict[str, list[Any]] = field(repr=False)

    @property
    def num_groups(self) -> int:
        """G, the empty groups included."""
        return len(self.names)

    def encode(self, *columns: Any, **named_columns: Any) -> Tensor:
        """The `(N,)` ids of other rows, such as a validation set, in the same numbering.

        `columns` and `named_columns` are as in `make_groups`. They are matched by name, or by
        position where they have none.

        >>> make_groups(place=["water", "land"]).encode(["water"]).tolist()
        [1]
        """
        given = _by_name(columns, named_columns)
        if len(given) == len(self.values) and list(given) == _positions(len(given)):
            given = dict(zip(self.values, given.values(), strict=True))
        if given.keys() != self.values.keys():
            raise ValueError(f"expected the columns {list(self.values)}, got {list(given)}")
        codes = []
        for name, known in self.values.items():
            values, code = factorize(given[name], name)
            values = list(map(_storable, values))
            places = {_storable(value): place for place, value in enumerate(known)}
            for value in values:
                if value not in places:
                    raise ValueError(
                        f"{name} holds {value!r}, which was not there when the groups were made"
                    )
            codes.append(np.array([places[value] for value in values], dtype=np.int64)[code])
        return _combine(codes, self.values)


def make_groups(*columns: Any, **named_columns: Any) -> Groups:
    """Number every combination of the columns' values, the first column changing slowest.

    Values are sorted, but an ordered categorical keeps its order.

    Args:
        columns, named_columns: each holds one number, boolean, string or date per row: a list,
            array or tensor, or a column of pandas, polars, Arrow or `datasets`. A dict or a table
            of those libraries stands for all its columns. A keyword is the column's name.

    Returns:
        Each row's id, `(N,)`, and each group's count and name, `(G,)`.

    Raises:
        ValueError: a value is missing, or there would be over 2^24 groups, or 2^20 more than rows.

    >>> groups = make_groups(label=[0, 1, 1], place=["land", "water", "land"])
    >>> groups.ids.tolist(), groups.counts.tolist(), groups.names[3]
    ([0, 3, 2], [1, 0, 1, 1], 'label=1, place=water')
    >>> groups.encode(label=[0], place=["water"]).tolist()
    [1]
    """
    given = _by_name(columns, named_columns)
    factors = {name: _factorize_in_order(column, name) for name, column in given.items()}
    values = {name: list(map(_storable, distinct)) for name, (distinct, _) in factors.items()}
    num_groups = math.prod(map(len, values.values()))
    # Each group gets a name, so a few rows must not be able to ask for gigabytes of them.
    num_rows = max(len(code) for _, code in factors.values())
    limit = min(MAX_GROUPS, num_rows + MAX_GROUPS // 16)
    if not 0 < num_groups <= limit:
        sizes = {name: len(distinct) for name, distinct in values.items()}
        raise ValueError(
            f"the columns must make 1 to {limit:,} groups of their {num_rows:,} rows, "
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
    array = as_array(column, name)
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
    try:
        values = _checked(list(dict.fromkeys(array)), name)
    except TypeError as error:
        raise TypeError(f"{name} must hold one value per row ({error})") from None
    try:
        values.sort()
    except TypeError:
        kinds = sorted({type(value).__name__ for value in values})
        raise TypeError(f"{name} mixes values of the types {kinds}") from None
    places = {value: place for place, value in enumerate(values)}
    return values, np.fromiter(map(places.__getitem__, array), np.int64, len(array))


def _factorize_in_order(column: Any, name: str) -> tuple[list[Any], np.ndarray]:
    values, codes = factorize(column, name)
    if (order := category_order(column, name)) is None:
        return values, codes
    ranks = {value: rank for rank, value in enumerate(order)}
    places = np.argsort([ranks[value] for value in values])
    return [values[place] for place in places], places.argsort()[codes]


def _checked(values: list[Any], name: str) -> list[Any]:
    """Plain Python values, with whole floats as ints, as pandas often holds them."""
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    for value in values:
        # NaN and NaT differ from themselves, and pandas' NA does not say.
        if value is None or (value == value) is not True:
            raise missing_value(name, value)
    return [int(v) if isinstance(v, float) and v.is_integer() else v for v in values]


def _storable(value: Any) -> Any:
    """A bin of `pandas.cut` is kept as its text, which a checkpoint can hold."""
    return str(value) if type(value).__name__ == "Interval" else value


def _positions(count: int) -> list[str]:
    return [f"column {position}" for position in range(count)]


def _by_name(columns: tuple[Any, ...], named_columns: dict[str, Any]) -> dict[str, Any]:
    pairs: list[tuple[Any, Any]] = []
    for position, column in zip(_positions(len(columns)), columns, strict=True):
        table = columns_of(column)
        pairs += [(position, column)] if table is None else table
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
