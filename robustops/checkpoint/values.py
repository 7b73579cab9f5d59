"""The parts of a checkpoint that have no state dict: how they are stored and compared."""

import dataclasses
import datetime
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from robustops.data.groups import Groups
from robustops.support.trees import map_leaves

_GROUPS, _MOMENT = "robustops_groups", "robustops_moment"
# A datetime is also a date, so it comes first.
_MOMENTS: dict[str, Any] = {
    "datetime": datetime.datetime,
    "date": datetime.date,
    "time": datetime.time,
}


def encoded(value: Any) -> Any:
    """`value` in the types that `torch.load(weights_only=True)` reads."""

    def plain(leaf: Any) -> Any:
        if isinstance(leaf, Groups):
            fields = {field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf)}
            return {_GROUPS: encoded(fields)}
        for name, kind in _MOMENTS.items():
            if isinstance(leaf, kind):
                return {_MOMENT: (name, leaf.isoformat())}
        return leaf

    return map_leaves(plain, value)


def decoded(value: Any) -> Any:
    def is_encoded(node: Any) -> bool:
        return isinstance(node, Mapping) and (_GROUPS in node or _MOMENT in node)

    def original(leaf: Any) -> Any:
        if not is_encoded(leaf):
            return leaf
        if _GROUPS in leaf:
            return Groups(**decoded(leaf[_GROUPS]))
        name, text = leaf[_MOMENT]
        return _MOMENTS[name].fromisoformat(text)

    return map_leaves(original, value, is_leaf=is_encoded)


def is_same(saved: Any, given: Any) -> bool:
    """Equality of encoded values, which may hold tensors."""
    if isinstance(saved, Tensor) and isinstance(given, Tensor):
        return torch.equal(saved, given.cpu())
    if isinstance(saved, Mapping) and isinstance(given, Mapping):
        return saved.keys() == given.keys() and all(is_same(saved[k], given[k]) for k in saved)
    if isinstance(saved, list | tuple) and isinstance(given, list | tuple):
        return len(saved) == len(given) and all(map(is_same, saved, given))
    return bool(torch.as_tensor(saved == given).all())
