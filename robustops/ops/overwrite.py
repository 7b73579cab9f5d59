"""`overwrite_logits=True`: when a gradient may go where its logits were."""

import torch
from torch import Tensor
from torch.autograd.graph import Node

from robustops.kernels.interface import Operands
from robustops.kernels.memory import may_overlap, may_overlap_itself
from robustops.support.torch_private import base_of, has_saving_hooks, saved_by


def can_overwrite(logits: Tensor) -> bool:
    """Whether autograd would notice another use of the logits, and they are no model's weights."""
    base = base_of(logits)
    return not (
        isinstance(base, torch.nn.Parameter)
        # Under hooks, autograd checks no versions.
        or has_saving_hooks()
        or _was_made_under_hooks(base.grad_fn)
        # A compiled graph may save an alias of its output that has a version of its own.
        or isinstance(base.grad_fn, torch.autograd.function.BackwardCFunction)
    )


def spare_memory(batch: Operands) -> Tensor | None:
    """The input's memory, unless the backward pass reads another tensor there."""
    logits, others = batch.input, batch.tensors()[1:]
    if may_overlap_itself(logits) or any(
        other is not None and may_overlap(logits, other) for other in others
    ):
        return None
    # Any other backward pass that needs the logits then raises, rather than read a gradient.
    torch.autograd.graph.increment_version(logits)
    return logits.detach()


def _was_made_under_hooks(node: Node | None) -> bool:
    """Whether the last op before the logits that saved anything did so through hooks."""
    while node is not None:
        if saved := list(saved_by(node)):
            return any(tensor.unpack_hook is not None for tensor in saved)
        node = next((parent for parent, _ in node.next_functions if parent is not None), None)
    return False
