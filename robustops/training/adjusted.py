"""A trained model together with its post-hoc correction."""

from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor, nn

from robustops.data.batches import logits_of
from robustops.losses import adjust_logits
from robustops.losses.post_hoc import bound_to


class AdjustedModel(nn.Module):
    """Returns `adjust(logits, class_counts, tau)` of a model's logits, to evaluate or to serve.

    By default that is z - tau log(pi), with classes on dimension 1 (Menon et al., ICLR 2021,
    arXiv 2007.07314). The model is shared, not copied.

    Args:
        model: Gives logits, (N, C, ...), or an output that holds them. It gets a call's arguments.
        class_counts, tau, loss: As in `LogitAdjustedLoss`.
        adjust: `adjust_logits`, or `normalize_logits` with whatever that takes as `class_counts`.

    >>> AdjustedModel(nn.Identity(), [99, 1])(torch.tensor([[1.0, 0.0]])).argmax(1)
    tensor([1])
    """

    def __init__(
        self,
        model: nn.Module,
        class_counts: Any,
        tau: float = 1.0,
        *,
        loss: Literal["softmax", "sigmoid"] = "softmax",
        adjust: Callable[[Tensor, Any, float], Tensor] = adjust_logits,
    ) -> None:
        super().__init__()
        self.model, self.class_counts, self.tau = model, class_counts, tau
        self.adjust = bound_to(adjust, loss)
        self.training = model.training

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.adjust(logits_of(self.model(*args, **kwargs)), self.class_counts, self.tau)
