"""The forms that data may take, and the changes that the tools make to it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from robustops.data.columns import as_array, columns_of, is_arrow

type Data = Dataset[Any] | DataLoader[Any] | tuple[Any, ...]
"""A dataset of `(input, target[, group])` items, a tuple of such columns, or a loader."""

BATCH_SIZE = 256


def as_data(data: Data) -> Any:
    """Turn a tuple of columns into a `TensorDataset`; datasets and loaders stay as they are."""
    if isinstance(data, tuple):
        columns = [_as_tensor(column) for column in data]
        lengths = [len(column) for column in columns]
        if len(lengths) < 2 or len(set(lengths)) > 1 or not lengths[0]:
            raise ValueError(
                "data must be (inputs, targets[, groups]) with equal, non-zero lengths, "
                f"but the lengths are {lengths}"
            )
        return TensorDataset(*columns)
    if isinstance(data, Tensor | np.ndarray):
        raise TypeError("data needs its targets too: pass the tuple (inputs, targets)")
    if isinstance(data, Iterator):
        raise TypeError("data is read many times, but an iterator can be read only once")
    return data


def _as_tensor(column: Any) -> Tensor:
    if isinstance(column, Tensor):
        return column
    table = None if isinstance(column, Mapping) else columns_of(column)
    if table is None:
        name = "each column of data"
        array = _numbers(as_array(column, name) if is_arrow(column) else np.asarray(column), name)
    else:
        # As a whole, a frame of several types would become an array of objects.
        array = np.stack([_numbers(as_array(each, name), name) for name, each in table], 1)
    tensor = torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
    return tensor.to(torch.get_default_dtype()) if tensor.is_floating_point() else tensor.long()


def _numbers(array: np.ndarray, name: str) -> np.ndarray:
    if array.dtype == object:
        array = np.array(array.tolist())
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must hold numbers, with none missing, not {array.dtype}; "
            "make_groups turns strings into ids"
        )
    return array


def as_dataset(data: Data) -> Any:
    """As `as_data`, for the tools that pick or relabel rows."""
    if isinstance(data, DataLoader | IterableDataset):
        raise TypeError(
            "this tool picks or relabels rows, so it needs a dataset that can be indexed (such as "
            f"loader.dataset) or a tuple of arrays, not a {type(data).__name__}"
        )
    return as_data(data)


def batches(data: Data) -> Iterable[Any]:
    """Return a loader as it is, and a dataset's rows once each, in order."""
    source = as_data(data)
    if isinstance(source, DataLoader):
        return source
    if type(source) is TensorDataset:  # Slices are many times faster than collating rows.
        return zip(*(column.split(BATCH_SIZE) for column in source.tensors), strict=True)
    return DataLoader(source, BATCH_SIZE)


def select(dataset: Any, rows: Tensor) -> Any:
    if type(dataset) is TensorDataset:
        return TensorDataset(*dataset[rows])
    return Subset(dataset, rows.tolist())


def targets_of(dataset: Any) -> Tensor:
    if not isinstance(first := dataset[0], tuple | list):
        raise TypeError(f"items must be (input, target[, group]), not {type(first).__name__}")
    return torch.cat([batch[1] for batch in batches(dataset)])


def with_targets(dataset: Any, targets: Tensor) -> Any:
    if type(dataset) is TensorDataset:
        return TensorDataset(dataset.tensors[0], targets, *dataset.tensors[2:])
    return _Relabelled(dataset, targets)


class _Relabelled(Dataset[tuple[Any, ...]]):
    def __init__(self, dataset: Sequence[Any], targets: Tensor) -> None:
        self.dataset, self.targets = dataset, targets

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        input, _, *rest = self.dataset[index]
        return input, self.targets[index], *rest
