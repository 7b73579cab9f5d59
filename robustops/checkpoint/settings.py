"""Reads the settings of optimisers, schedulers and criteria as plain values, to compare them."""

import functools
import inspect
import zlib
from collections.abc import Collection, Iterator, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from robustops.support import torch_private
from robustops.support.roles import is_criterion

type Settings = dict[str, Any]

# What torch's schedulers keep in their state dicts and never move.
SCHEDULER_SETTINGS = (
    *("T_max", "T_0", "T_mult", "total_steps", "total_iters", "step_size", "power"),
    *("gamma", "factor", "start_factor", "end_factor", "eta_min", "milestones"),
    *("patience", "mode", "threshold", "threshold_mode", "cooldown", "min_lrs", "eps"),
    *("max_lrs", "total_size", "step_ratio", "scale_mode", "end_step"),
    *torch_private.SCHEDULER_SETTINGS,
)
# These choose how a step is computed, and may differ between machines.
_NO_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
_MOST_SHOWN = 12


def described(value: Any) -> Any:
    """`value` as plain data that is the same in every process."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if value == value else "nan"
    if isinstance(value, str):
        return str(value)
    if isinstance(value, np.ndarray | np.generic):
        return described(value.tolist())
    if isinstance(value, Tensor):
        # In float32, so that vectors of two types with the same numbers agree.
        numbers = value.detach().flatten().float().cpu().contiguous().numpy()
        if len(numbers) > _MOST_SHOWN:
            return _summarised(len(numbers), numbers.tobytes())
        shown = [float(str(number)) for number in numbers]
        return described(shown if value.ndim else shown[0])
    if isinstance(value, Mapping):
        return {str(key): described(each) for key, each in value.items()}
    if isinstance(value, list | tuple | range):
        values = list(map(described, value))
        is_short = len(values) <= _MOST_SHOWN
        return values if is_short else _summarised(len(values), repr(values).encode())
    if isinstance(value, functools.partial):
        return [described(value.func), described(value.args), described(value.keywords)]
    if inspect.isfunction(value):
        # Every lambda has the same name. Python's versions differ in the other constants.
        constants = [each for each in value.__code__.co_consts if isinstance(each, float)]
        return [value.__name__, *map(described, constants)] if constants else value.__name__
    return getattr(value, "__name__", type(value).__name__)


def first_difference(saved: Settings, given: Settings) -> str | None:
    """Names a setting that both have and that differs. A later release may then guard more."""
    for name, value in saved.items():
        if given.get(name, value) != value:
            return f"{name} {value}, not {given[name]}"
    return None


def undone_by_loading(part: Any) -> Settings:
    """The arguments of a part's constructor that its `load_state_dict` would overwrite."""
    if isinstance(part, Optimizer):
        # A scheduler changes a rate that is a tensor in place.
        defaults = getattr(part, "defaults", {})  # a wrapper may have none
        return options_of({k: v for k, v in defaults.items() if not isinstance(v, Tensor)})
    if type(part).__module__ == lr_scheduler.__name__:
        return dict(found_in(part.state_dict(), SCHEDULER_SETTINGS))
    if is_criterion(part):
        return {
            name: described(tensor)
            for name, tensor in fixed_tensors(part).items()
            if name.rpartition(".")[2] in ("weight", "pos_weight")
        }
    return {}


def fixed_tensors(criterion: nn.Module) -> dict[str, Tensor]:
    """The saved scalars and vectors of a criterion that no optimiser moves."""
    return {
        name: tensor
        for name, tensor in criterion.state_dict(keep_vars=True).items()
        if isinstance(tensor, Tensor)
        and not isinstance(tensor, nn.Parameter)
        and not getattr(_attribute(criterion, name), "requires_grad", False)
        and tensor.squeeze().ndim <= 1
    }


def options_of(group: Mapping[str, Any]) -> Settings:
    """The options in an optimiser's defaults, or in one of its groups."""
    return {name: described(value) for name, value in group.items() if name not in _NO_SETTINGS}


def found_in(state: Any, names: Collection[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values under these keys at any depth, since schedulers can hold others."""
    if isinstance(state, Mapping | list):
        for key, value in state.items() if isinstance(state, Mapping) else enumerate(state):
            if key in names:
                # MultiStepLR counts its milestones.
                is_counted = key == "milestones" and hasattr(value, "elements")
                yield f"{prefix}{key}", described(sorted(value.elements()) if is_counted else value)
            else:
                yield from found_in(value, names, f"{prefix}{key}.")


def _summarised(count: int, data: bytes) -> str:
    return f"of {count} values with checksum {zlib.crc32(data):08x}"


def _attribute(module: nn.Module, name: str) -> Any:
    owner: Any = module
    for key in name.split("."):
        owner = getattr(owner, key, None)
    return owner
