"""`overwrite_logits=True`: a batch whose gradient goes where its logits were."""

import torch
from torch import Tensor

from robustops.kernels.batches import Rows
from robustops.kernels.memory import may_overlap, may_overlap_itself


def can_overwrite(logits: Tensor) -> bool:
    """Whether autograd would notice another use of the logits, and they are no model's weights."""
    base = logits if logits._base is None else logits._base
    return not (
        isinstance(base, torch.nn.Parameter)
        # Under hooks, as in checkpointing and offloading, autograd checks no versions.
        or torch._C._autograd._top_saved_tensors_default_hooks(False)
        # A compiled graph may save an alias of its output that has a version of its own.
        or isinstance(base.grad_fn, torch.autograd.function.BackwardCFunction)
    )


class DisposableRows(Rows):
    """Only the direct eager route sees this class: a registered op rebuilds a plain `Rows`."""

    __slots__ = ()

    def new_gradient(self) -> Tensor:
        logits, *others = self.tensors()
        if may_overlap_itself(logits) or any(
            other is not None and may_overlap(logits, other) for other in others
        ):
            return super().new_gradient()
        # Any other backward pass that needs the logits then raises, rather than read a gradient.
        torch.autograd.graph.increment_version(logits)
        return logits.detach()
