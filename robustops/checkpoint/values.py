"""The names under which classes are stored, and the parts that have no state dict."""

import dataclasses
import datetime
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from robustops.support.trees import map_leaves

_MOMENT = "robustops_moment"
# A datetime is also a date, so it comes first.
_MOMENTS: dict[str, Any] = {
    "datetime": datetime.datetime,
    "date": datetime.date,
    "time": datetime.time,
}
_RECORDS: dict[str, type[Any]] = {}


def kind_of(part: object) -> str:
    """The `checkpoint_kind` in the body of the part's own class, or else that class's name."""
    # FSDP renames the class of the module that it shards.
    return str(vars(type(part)).get("checkpoint_kind", type(part).__name__.removeprefix("FSDP")))


def stored_as[T](key: str) -> Callable[[type[T]], type[T]]:
    """Lets a checkpoint hold a dataclass, as its fields under this key."""

    def register(record: type[T]) -> type[T]:
        _RECORDS[key] = record
        return record

    return register


def encoded(value: Any) -> Any:
    """`value` in the types that `torch.load(weights_only=True)` reads."""

    def plain(leaf: Any) -> Any:
        for key, record in _RECORDS.items():
            if isinstance(leaf, record):
                names = (field.name for field in dataclasses.fields(record))
                return {key: encoded({name: getattr(leaf, name) for name in names})}
        for name, kind in _MOMENTS.items():
            if isinstance(leaf, kind):
                return {_MOMENT: (name, leaf.isoformat())}
        return leaf

    return map_leaves(plain, value)


def decoded(value: Any) -> Any:
    def is_encoded(node: Any) -> bool:
        return isinstance(node, Mapping) and any(key in node for key in (_MOMENT, *_RECORDS))

    def original(leaf: Any) -> Any:
        if not is_encoded(leaf):
            return leaf
        for key in _RECORDS.keys() & leaf.keys():
            return _RECORDS[key](**decoded(leaf[key]))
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
