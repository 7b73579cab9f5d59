"""Lets an adapter try a model on a batch without changing the run."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from robustops.support.randomness import RandomState


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Takes back what a forward pass does to random numbers, buffers, caches and the config."""
    owners = [*model.modules(), getattr(model, "config", None)]
    tables = [vars(owner) for owner in owners if hasattr(owner, "__dict__")]
    # A module keeps its buffers and hooks in dicts of their own.
    tables += [value for table in tables for value in table.values() if isinstance(value, dict)]
    contents = [dict(table) for table in tables]
    try:
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                # Integer matrices are quantised weights or masks: large, and never written.
                if buffer.is_floating_point() or buffer.ndim < 2:
                    setattr(module, name, buffer.clone())
        with RandomState().preserved():
            yield
    finally:
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)
