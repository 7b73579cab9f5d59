"""What a Transformers model's own loss does besides cross-entropy: its shift and its routers."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

# Decoders that can generate, but whose own loss compares position t with label t.
_ALIGNED_DECODERS = frozenset(
    {"bart", "bigbird_pegasus", "blenderbot", "blenderbot-small", "cpmant", "flaubert", "marian"}
    | {"mbart", "mvp", "pegasus", "plbart", "prophetnet", "trocr", "whisper", "xlm", "xlnet"}
)
# How the routers' outputs end, and the names under which models keep their weights.
_ROUTER_WEIGHTS = {
    "aux_loss": ("router_aux_loss_coef", "aux_loss_coef"),
    "z_loss": ("router_z_loss_coef",),
}


def predicts_next_token(model: Any) -> bool:
    """Whether the model's own loss compares position t with label t + 1."""
    if not hasattr(model, "can_generate"):
        raise ValueError(
            f"{type(model).__name__} is no Transformers model, so pass shift_labels=True if it "
            "predicts the next token's label, and False otherwise"
        )
    is_aligned = model.config.is_encoder_decoder or model.config.model_type in _ALIGNED_DECODERS
    return model.can_generate() and not is_aligned


def router_loss(model: Any, outputs: Mapping[str, Any]) -> Tensor | None:
    """The terms that a mixture of experts adds to its own loss, if this model is one."""
    terms = [
        _router_weight(model, key, names) * value.mean()
        for ending, names in _ROUTER_WEIGHTS.items()
        for key in (ending, f"encoder_{ending}", f"decoder_{ending}")
        if isinstance(value := outputs.get(key), Tensor)
    ]
    return sum(terms[1:], terms[0]) if terms else None


def _router_weight(model: Any, key: str, names: tuple[str, ...]) -> float:
    owners = [model, model.config.get_text_config()] if hasattr(model, "config") else [model]
    for owner in owners:
        for name in names:
            if hasattr(owner, name):
                return getattr(owner, name)
    raise ValueError(f"{type(model).__name__} returns {key}, but has no {names[0]} to weigh it by")
