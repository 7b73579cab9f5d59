"""How the lower layers know criteria and averagers, whose classes lie above them."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from torch import nn


@runtime_checkable
class KeepsState(Protocol):
    """One of our criteria. `_state` names the tensors that its calls move, which are no buffers."""

    @property
    def _state(self) -> tuple[str, ...]: ...

    @property
    def corrects_imbalance(self) -> str | None: ...

    def settings(self) -> dict[str, Any]: ...


@runtime_checkable
class FollowsModel(Protocol):
    """An averager. It loads a state into new tensors, on the devices where it keeps its means."""

    model: nn.Module

    def _prepare_undo(self) -> Callable[[], None]:
        """A function that takes back a later `load_state_dict`, with no copy of any tensor."""


def is_criterion(part: object) -> bool:
    """Whether it is a loss of ours or of torch's."""
    return isinstance(part, KeepsState) or type(part).__module__ == nn.modules.loss.__name__
