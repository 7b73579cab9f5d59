"""Keeps a state dict that is taken inside `applied()` from changing when the block ends."""

import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn


@contextmanager
def copied_into_state_dicts(model: nn.Module, tensors: Iterable[Tensor]) -> Iterator[None]:
    """In the block, the `state_dict()` of the model or of any layer holds copies of `tensors`."""
    copier = _Copier(tensors)
    with ExitStack() as stack:
        for module in model.modules():
            if copier.held_by(module):
                handle = nn.Module.register_state_dict_post_hook(module, copier)
                hooks = stack.enter_context(handle).hooks_dict_ref()
                # A copy or a pickle of the model gets no hook, so that it opens without robustops.
                if "__reduce__" not in vars(hooks):
                    vars(hooks)["__reduce__"] = partial(_without_copiers, hooks)
                    stack.callback(vars(hooks).pop, "__reduce__")
        yield


class _Copier:
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = set(tensors)
        self._latest: dict[Tensor, tuple[str, weakref.ref[Tensor]]] = {}

    def held_by(self, module: nn.Module) -> list[tuple[str, Tensor]]:
        own = (
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        )
        return [(name, tensor) for name, tensor in own if tensor in self._tensors]

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
        for name, tensor in self.held_by(module):
            value = state.get(key := prefix + name)
            # With `keep_vars` the caller has asked for the live tensor.
            if isinstance(value, Tensor) and value is not tensor:
                state[key] = self._tied_copy(tensor, state)
                if state[key] is None:
                    state[key] = value.clone()
                    self._latest[tensor] = key, weakref.ref(state[key])

    def _tied_copy(self, tensor: Tensor, state: dict[str, Any]) -> Tensor | None:
        """The copy that this state dict already has under another name."""
        key, copy = self._latest.get(tensor, ("", lambda: None))
        return copy() if state.get(key) is copy() else None


def _without_copiers(hooks: dict[int, object]) -> tuple[Any, ...]:
    kept = [(key, hook) for key, hook in hooks.items() if not isinstance(hook, _Copier)]
    return OrderedDict, (), None, None, iter(kept)
