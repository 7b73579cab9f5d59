"""`overwrite_logits=True`: a batch whose gradient goes where its logits were."""

import torch
from torch import Tensor

from robustops.kernels.batches import Rows
from robustops.kernels.memory import may_overlap, may_overlap_itself


class DisposableRows(Rows):
    """Only the direct eager route sees this class: a registered op rebuilds a plain `Rows`."""

    __slots__ = ()

    def new_gradient(self, saved: Tensor | None) -> Tensor:
        logits, *others = self.tensors()
        # Without saved statistics, a softmax is measured again while its row is being written.
        is_reread = saved is None and not self.is_binary
        if (
            is_reread
            or may_overlap_itself(logits)
            or any(other is not None and may_overlap(logits, other) for other in others)
        ):
            return super().new_gradient(saved)
        # Any other backward pass that needs the logits then raises, rather than read a gradient.
        torch.autograd.graph.increment_version(logits)
        return logits.detach()
