"""What a model's own loss is made of: a standard loss, and the terms that it adds to that."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustops.integrations.transformers.batches import Alignment
from robustops.integrations.transformers.models import router_loss
from robustops.ops.cross_entropy import cross_entropy


class StandardLoss(NamedTuple):
    """The mean "softmax", "sigmoid" or "squared" loss, as Transformers' models compute it."""

    kind: str
    alignment: Alignment = Alignment()
    ignore_index: int = -100

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.kind == "softmax":
            return cross_entropy(*self.rows(logits, labels), ignore_index=self.ignore_index)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        function = F.mse_loss if self.kind == "squared" else F.binary_cross_entropy_with_logits
        return function(logits, labels.reshape(logits.shape).to(logits.dtype))

    def rows(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        target = self.alignment.apply(labels, self.ignore_index).long()
        if logits.ndim > 3:  # An image's classes come before its pixels.
            logits = logits.movedim(1, -1)
        return logits.flatten(0, -2), target.flatten()


class OwnLoss(NamedTuple):
    """What a model's own loss turned out to be.

    Attributes:
        alignment: How the criterion's labels line up with the logits.
        takes_labels: Whether the model must be given them. If not, it is spared its own loss.
        replaced: If the own loss has further terms, the standard loss that they are added to.
    """

    alignment: Alignment
    takes_labels: bool
    replaced: StandardLoss | None = None

    def further_terms(
        self, model: nn.Module, outputs: Mapping[str, Tensor], labels: Tensor | None
    ) -> Tensor | None:
        if self.replaced is None or labels is None:
            return router_loss(model, outputs)
        # DataParallel returns a loss for each chunk of the batch.
        own = outputs["loss"].flatten()
        chunks = zip(outputs["logits"].chunk(len(own)), labels.chunk(len(own)), strict=True)
        terms: Tensor = own - torch.stack([self.replaced(*chunk) for chunk in chunks])
        if self.replaced.kind == "softmax":
            # Without a counted label, both losses are 0 / 0.
            counted = self.replaced.alignment.apply(labels, self.replaced.ignore_index)
            terms = terms.where((counted != self.replaced.ignore_index).any(), 0)
        return terms.mean()
