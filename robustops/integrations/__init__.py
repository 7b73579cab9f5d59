"""Adapters for Lightning and Transformers. Import each from its own package, with its extra."""

import sys
from importlib import import_module
from types import ModuleType


class _PickledCollators(ModuleType):
    """Where a pickle from 0.2.0 looks for its collator's class."""

    def __getattr__(self, name: str) -> object:
        if name != "GroupCollator":
            raise AttributeError(name)
        return import_module("robustops.integrations.transformers.batches").GroupCollator


_OLD_NAME = "robustops.integrations.transformers_batches"
sys.modules[_OLD_NAME] = _PickledCollators(_OLD_NAME)
