"""Reads the files in which version 0.2.0 kept `DataParallel`'s name and prefixes."""

import copy
import re
from collections import OrderedDict
from typing import Any

from torch import nn

from robustops.checkpoint.values import kind_of
from robustops.support.torch_private import COMPILED_NAME

_WRAPPERS = rf"module(\.|$)({COMPILED_NAME}(\.|$))?"


def without_data_parallel(
    state: dict[str, Any], kinds: dict[str, str], parts: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, str]]:
    """One rank's state and the parts' kinds, as they are saved today for these bare `parts`."""
    state, kinds = dict(state), dict(kinds)
    for name, part in parts.items():
        if kinds.get(name) == "DataParallel" and isinstance(part, nn.Module):
            # The file does not name the class inside, so only the keys and shapes can be checked.
            kinds[name] = kind_of(part)
            state[name] = _renamed(state[name], "")
            if name == "model" and kinds.get("selection") == "Selection":
                state["last_weights"] = _renamed(state["last_weights"], "")
                best = _renamed(state["selection"]["weights"], "")
                state["selection"] = state["selection"] | {"weights": best}
        elif name == "biased_models" and kinds.get(name) == kind_of(part) == "ModuleList":
            for number, model in enumerate(part):
                if not hasattr(model, "module"):
                    state[name] = _renamed(state[name], f"{number}.")
    return state, kinds


def _renamed(state: Any, prefix: str) -> Any:
    if state is None:
        return None

    def bare(key: str) -> str:
        return re.sub(f"^{re.escape(prefix)}{_WRAPPERS}", prefix, key).removesuffix(".")

    renamed = copy.copy(state)
    renamed.clear()
    renamed.update((bare(key), value) for key, value in state.items())
    # Each layer's version number rides on a state dict, under the layer's name.
    for attribute, by_layer in getattr(state, "__dict__", {}).items():
        setattr(renamed, attribute, OrderedDict((bare(key), by_layer[key]) for key in by_layer))
    return renamed
