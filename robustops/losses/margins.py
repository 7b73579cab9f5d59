"""Losses for long-tailed classes (Menon et al., ICLR 2021, arXiv 2007.07314)."""

import math
from collections.abc import Callable
from typing import Any, Self

from torch import Tensor

from robustops.kernels.reference.ids import require
from robustops.losses.counts import as_vector, class_prior
from robustops.losses.cross_entropy import CrossEntropyLoss, add_class_vector, scale_rows
from robustops.ops.checks import check_ids, check_tensor
from robustops.ops.numbers import refuse_gradient


class PairwiseMarginLoss(CrossEntropyLoss):
    """a_y log(1 + sum over k != y of exp(u_y + v_k + z_k - z_y)), with z the logits times `scale`.

    The named constructors take the training set's class counts, whose frequencies are pi, and the
    options of `CrossEntropyLoss`.

    Args:
        logit_offset: v, of shape (C,).
        target_margin: u + v, of shape (C,).
        row_weight: a, of shape (C,). It leaves the divisor of "mean" alone.
        scale: A factor on the logits, applied before the offset and the margin.

    Example:
        >>> criterion = PairwiseMarginLoss.balanced([3, 1])
        >>> criterion(torch.zeros(1, 2), torch.tensor([1]))
        tensor(2.7726)
    """

    _constants = ("logit_offset", "target_margin", "row_weight")

    def __init__(
        self,
        logit_offset: Any = None,
        target_margin: Any = None,
        row_weight: Any = None,
        *,
        scale: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        refuse_gradient(scale, "scale")
        if not 0 < scale < math.inf:
            raise ValueError(f"scale must be positive and finite, got {scale}")
        self.scale = float(scale)
        self.logit_offset = self._keep_vector(logit_offset, "logit_offset")
        self.target_margin = self._keep_vector(target_margin, "target_margin")
        self.row_weight = self._keep_vector(row_weight, "row_weight")
        vectors = {name: getattr(self, name) for name in self._constants}
        lengths = {name: len(vector) for name, vector in vectors.items() if vector is not None}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"the vectors must have one value per class each, got {lengths}")
        self.num_classes = max(lengths.values(), default=None)

    @classmethod
    def balanced(cls, class_counts: Any, **options: Any) -> Self:
        """a_y = 1 / pi_y, and no margin."""
        return cls(row_weight=1 / class_prior(class_counts), **options)

    @classmethod
    def adaptive(cls, class_counts: Any, **options: Any) -> Self:
        """The margin pi_y^(-1/4)."""
        return cls(target_margin=class_prior(class_counts) ** -0.25, **options)

    @classmethod
    def ldam(
        cls, class_counts: Any, *, max_margin: float = 0.5, scale: float = 30.0, **options: Any
    ) -> Self:
        """LDAM as released, for cosine logits: the margin max_margin (n_min / n_y)^(1/4)."""
        prior = class_prior(class_counts)
        margin = max_margin * (prior.min() / prior) ** 0.25
        return cls(target_margin=scale * margin, scale=scale, **options)

    @classmethod
    def equalized(
        cls, class_counts: Any, transform: Callable[[Tensor], Tensor] | None = None, **options: Any
    ) -> Self:
        """The margin log F(pi_k), where F is `transform` or else the identity."""
        prior = class_prior(class_counts)
        values = as_vector(
            transform(prior) if transform else prior, "transform's result", len(prior)
        )
        require(values.isfinite() & (values > 0), "transform must give positive, finite values")
        return cls(values.log(), values.log(), **options)

    @classmethod
    def logit_adjusted(cls, class_counts: Any, tau: float = 1.0, **options: Any) -> Self:
        """The margin tau log(pi_k / pi_y)."""
        return cls(prior_offset(class_counts, tau), **options)

    @classmethod
    def consistent(cls, class_counts: Any, delta: Any, **options: Any) -> Self:
        """a_y = delta_y / pi_y and the margin log(delta_k / delta_y), for any positive delta."""
        prior = class_prior(class_counts)
        delta = as_vector(delta, "delta", len(prior))
        require(delta.isfinite() & (delta > 0), "delta must be positive and finite")
        return cls(delta.log(), row_weight=delta / prior, **options)

    @classmethod
    def combined(cls, class_counts: Any, **options: Any) -> Self:
        """The margin log(pi_k / pi_y) + pi_y^(-1/4)."""
        prior = class_prior(class_counts)
        return cls(prior.log(), prior**-0.25, **options)

    def _adjust(self, input: Tensor, target: Tensor, options: dict[str, Any]) -> dict[str, Any]:
        if self.num_classes is not None:
            check_classes(input, self.num_classes, "class_counts or a margin vector")
        add_class_vector(options, "logit_offset", self.logit_offset)
        add_class_vector(options, "target_margin", self.target_margin)
        options["logit_scale"] = self.scale
        if self.row_weight is None:
            return options
        if options["weight"] is None and not options["label_smoothing"]:
            # Here a class weight is the same thing, and the kernel looks it up by itself.
            return {**options, "weight": self.row_weight, "counts_weights": False}
        labels = check_ids(check_tensor(target, "target"), "target").long()
        # The kernel refuses or ignores the labels that are clamped here.
        scale_rows(options, self.row_weight[labels.clamp(0, len(self.row_weight) - 1)], input)
        return options


class LogitAdjustedLoss(CrossEntropyLoss):
    """Cross-entropy on z + tau log(pi), with pi the class frequencies. Predict with the raw z.

    Args:
        class_counts: The training set's count or frequency of each class.
        tau: 1 aims at the lowest balanced error, and 0 is plain cross-entropy.
        **options: Those of `CrossEntropyLoss`.

    Example:
        >>> LogitAdjustedLoss([3, 1])(torch.zeros(1, 2), torch.tensor([1]))
        tensor(1.3863)
    """

    _constants = ("_log_prior",)

    def __init__(
        self, class_counts: Any, *, tau: float = 1.0, reduction: str = "mean", **options: Any
    ) -> None:
        super().__init__(reduction=reduction, **options)
        self.tau = _check_tau(tau)
        self._log_prior = class_prior(class_counts).log()

    def extra_repr(self) -> str:
        return f"num_classes={len(self._log_prior)}, tau={self.tau}"

    def _adjust(self, input: Tensor, target: Tensor, options: dict[str, Any]) -> dict[str, Any]:
        check_classes(input, self._log_prior.shape[0])
        offset = self._log_prior
        if isinstance(self.tau, Tensor) or self.tau != 1:
            offset = self.tau * offset
        add_class_vector(options, "logit_offset", offset)
        return options


def prior_offset(class_counts: Any, tau: float = 1.0) -> Tensor:
    """tau log(pi): the `logit_offset` that adds logit adjustment to any softmax loss here.

    Example:
        >>> prior_offset([3, 1]).exp()
        tensor([0.7500, 0.2500], dtype=torch.float64)
    """
    return _check_tau(tau) * class_prior(class_counts).log()


def check_classes(logits: Tensor, classes: int, name: str = "class_counts") -> None:
    shape = logits.shape if isinstance(logits, Tensor) else check_tensor(logits, "input").shape
    if not shape or shape[min(1, len(shape) - 1)] != classes:
        raise ValueError(
            f"{name} has length {classes}, which is not the number of classes in logits of shape "
            f"{tuple(shape)}; classes are dimension 1"
        )


def _check_tau(tau: float) -> float:
    if not -math.inf < tau < math.inf:
        raise ValueError(f"tau must be finite, got {tau}")
    return tau
