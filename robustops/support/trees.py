"""Walks nested containers, such as batches and state dicts."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from robustops.support.shards import is_sharded


def map_leaves(
    function: Callable[[Any], Any], tree: Any, *, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """A copy of the mappings, lists and tuples in `tree`, with `function` applied to the rest."""
    if is_leaf is not None and is_leaf(tree):
        return function(tree)
    if isinstance(tree, Mapping):
        # Copying keeps the type, and the version numbers that ride on a module's state dict.
        mapped = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key, value in tree.items():
            mapped[key] = map_leaves(function, value, is_leaf=is_leaf)
        return mapped
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(function, value, is_leaf=is_leaf) for value in tree)
    if hasattr(tree, "_fields") and not hasattr(tree, "to"):
        return type(tree)(*(map_leaves(function, value, is_leaf=is_leaf) for value in tree))
    return function(tree)


def named_leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf of a state dict, with the keys that lead to it joined by dots."""
    if not isinstance(tree, Mapping | list | tuple):
        yield name, tree
        return
    for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        yield from named_leaves(value, f"{name}.{key}" if name else str(key))


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def snapshot(state: Any) -> Any:
    """A copy of a state dict that training cannot change, in host memory unless it is sharded."""

    def copied(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return leaf.detach().clone() if is_sharded(leaf) else leaf.detach().to("cpu", copy=True)

    return map_leaves(copied, state)


def on_host(state: Any) -> Any:
    """As `snapshot`, with the shards in host memory too."""
    return map_leaves(
        lambda leaf: leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf, state
    )
