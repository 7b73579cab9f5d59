"""Keeps a diverged run from replacing its last good checkpoint."""

import math
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from robustops.checkpoint.file import CheckpointError, read
from robustops.support.roles import FollowsModel, is_criterion
from robustops.support.trees import named_leaves

# An OrderedDict is a module's state dict, given as a plain value.
_WEIGHTS = (nn.Module, torch.optim.Optimizer, FollowsModel, OrderedDict)


def check_no_worse(path: Path, parts: dict[str, Any], states: list[dict[str, Any]]) -> None:
    """Refuse weights that are not finite in the ranks' `states` but are so in the file.

    What the file also holds is a sentinel, such as an observer's infinite minimum.
    """
    if not path.exists():
        return
    seen: set[int] = set()
    suspects = []
    for name, part in parts.items():
        if not isinstance(part, _WEIGHTS):
            continue
        is_model = isinstance(part, nn.Module) and not is_criterion(part)
        parameters = dict(part.named_parameters()) if isinstance(part, nn.Module) else {}
        for rank, state in enumerate(states):
            for key, tensor in named_leaves(state[name]):
                if id(tensor) in seen or _is_finite(tensor):
                    continue
                seen.add(id(tensor))
                # Elsewhere -inf is a mask, or the logarithm of a weight of 0.
                is_infinite = tensor.isinf() if key in parameters else tensor == math.inf
                if tensor.isnan().any() or ((is_model or key in parameters) and is_infinite.any()):
                    suspects.append((rank, name, key))
    if not suspects:
        return
    try:
        stored = read(path)["ranks"]
    except CheckpointError:
        return  # nothing good would be lost
    for rank, name, key in suspects:
        before = dict(named_leaves(stored[rank % len(stored)].get(name))).get(key)
        if isinstance(before, Tensor) and _is_finite(before):
            raise CheckpointError(
                f"{path} was not replaced: {key} of the {name} is no longer finite. "
                "Resume from that file, or save under another name"
            )


def _is_finite(leaf: Any) -> bool:
    if not isinstance(leaf, Tensor) or leaf.layout != torch.strided or leaf.element_size() == 1:
        return True
    if not (leaf.is_floating_point() or leaf.is_complex()):
        return True
    return bool(leaf.sum().isfinite() or leaf.isfinite().all())  # the sum makes no copy
