"""Every private name of torch's that the package reads, each under a name of our own.

None is needed to import the package: one that torch has dropped raises an error when it is used.
tests/test_private_api.py ties each to the test of its behaviour.
"""

import pkgutil
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.graph import Node


def _function(path: str) -> Callable[..., Any]:
    """The function itself, and no wrapper, since several run at every step."""
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(path)
    except (AttributeError, ImportError):

        def function(*arguments: Any, **keywords: Any) -> NoReturn:
            raise RuntimeError(
                f"robustops needs {path}, which torch {torch.__version__} lacks; upgrade robustops"
            )

    return function


has_storage: Callable[[Tensor], bool] = _function("torch._C:_has_storage")
is_zero_tensor: Callable[[Tensor], bool] = _function("torch:Tensor._is_zerotensor")
assert_on_device: Callable[[Tensor, str], None] = _function("torch:_assert_async")
norms: Callable[[list[Tensor]], list[Tensor]] = _function("torch:_foreach_norm")
# torch.compile's own check of tensors' class, dtype, device, shape, strides and flags.
tensor_guards = _function("torch._C._dynamo.guards:TensorGuards")
_are_transforms_active = _function("torch._C:_are_functorch_transforms_active")
_count_dispatch_modes = _function("torch._C:_len_torch_dispatch_stack")
_is_in_dispatch_mode = _function("torch.utils._python_dispatch:is_in_torch_dispatch_mode")
_top_saving_hooks = _function("torch._C._autograd:_top_saved_tensors_default_hooks")

# The base of every BatchNorm layer, lazy and synchronised ones included.
BatchNorm: Any = nn.BatchNorm1d.__base__
# A module's own live tables, which its public methods would walk and filter.
children_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
parameters_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
unsaved_buffers_of: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")
version_of: Callable[[Tensor], int] = attrgetter("_version")

# Where torch.compile keeps the module that it wraps, and where checkpointing and FSDP do too.
COMPILED_NAME = "_orig_mod"
WRAPPED_NAMES = (COMPILED_NAME, "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# The buffers of the parametrization of spectral norm.
SPECTRAL_VECTORS = ("_u", "_v")
# Settings in the state dicts of schedulers.
SCHEDULER_SETTINGS = ("_milestones", "_anneal_func_type")
# The attributes of a DataLoader that has started no workers.
IDLE_LOADER = {"_iterator": None}


def is_transformed() -> bool:
    """Whether a torch.func transform or forward-mode AD is active."""
    return bool(_are_transforms_active() or forward_ad._current_level >= 0)


def has_dispatch_mode() -> bool:
    # A pre-dispatch mode is not on the stack.
    return bool(_count_dispatch_modes() > 0 or _is_in_dispatch_mode())


def has_saving_hooks() -> bool:
    """Whether saved tensors go through hooks now, as in checkpointing and offloading."""
    return _top_saving_hooks(False) is not None


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def saved_by(node: Node) -> Iterator[Any]:
    """A node's saved tensors, still packed."""
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            saved = getattr(node, name)
            yield from saved if isinstance(saved, tuple) else [saved]


def pre_hooks_of(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def pruned_name(method: Any) -> str:
    """The tensor that a pruning hook computes."""
    return str(method._tensor_name)


def spectral_vectors(parametrization: Any) -> list[Tensor]:
    """None unless it is spectral norm. A weight of one dimension is normalised without any."""
    is_spectral = isinstance(parametrization, nn.utils.parametrizations._SpectralNorm)
    names = SPECTRAL_VECTORS if is_spectral else ()
    return [getattr(parametrization, name) for name in names if hasattr(parametrization, name)]


def process_groups() -> list[Any]:
    """Every group that this process has made."""
    return list(torch.distributed.distributed_c10d._world.pg_group_ranks)


def is_registered(name: str, state: dict[str, Any]) -> bool:
    """Whether a module's pickled state has a submodule or a parameter of this name."""
    return name in state["_modules"] or name in state["_parameters"]
