"""Calls a model as a loss needs it called, and reads its logits and its routers' losses."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any

from accelerate.utils.operations import ConvertOutputsToFp32
from torch import Tensor, nn

# How the routers' outputs end, and the names under which models keep their weights.
_ROUTER_WEIGHTS = {
    "aux_loss": ("router_aux_loss_coef", "aux_loss_coef"),
    "z_loss": ("router_z_loss_coef",),
}


def logits_of(outputs: object) -> Tensor:
    if not isinstance(outputs, Mapping) or outputs.get("logits") is None:
        raise TypeError("the model must return a ModelOutput or a dict with 'logits'")
    logits: Tensor = outputs["logits"]
    return logits


@contextmanager
def without_float32_copy(model: nn.Module) -> Iterator[None]:
    """Keeps Accelerate's autocast around `forward`, but not its float32 copy of the outputs."""
    prepared = vars(model).get("forward")
    outer = inner = getattr(prepared, "__func__", prepared)
    # A model that is prepared again, as by evaluating and then training, is wrapped again.
    while isinstance(converter := getattr(outer, "__wrapped__", None), ConvertOutputsToFp32):
        inner = converter.model_forward
        outer = getattr(inner.__wrapped__, "__func__", inner.__wrapped__)
    if prepared is None or inner is None:
        yield
        return
    is_method = isinstance(prepared, MethodType)
    vars(model)["forward"] = MethodType(inner, prepared.__self__) if is_method else inner
    try:
        yield
    finally:
        vars(model)["forward"] = prepared


def router_loss(model: nn.Module, outputs: Mapping[str, Any]) -> Tensor | None:
    """The terms that a mixture of experts adds to its own loss, if this model is one."""
    terms = [
        _router_weight(model, key, names) * value.mean()
        for ending, names in _ROUTER_WEIGHTS.items()
        for key in (ending, f"encoder_{ending}", f"decoder_{ending}")
        if isinstance(value := outputs.get(key), Tensor)
    ]
    return sum(terms[1:], terms[0]) if terms else None


class UnknownRouterWeightError(ValueError):
    """The model returns a router's loss, and does not say how much of it to add."""


def _router_weight(model: Any, key: str, names: tuple[str, ...]) -> float:
    owners = [model, model.config.get_text_config()] if hasattr(model, "config") else [model]
    for owner in owners:
        for name in names:
            if hasattr(owner, name):
                weight: float = getattr(owner, name)
                return weight
    raise UnknownRouterWeightError(
        f"{type(model).__name__} returns {key}, but has no {names[0]} to weigh it by"
    )
