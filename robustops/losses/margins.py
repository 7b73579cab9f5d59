"""Losses for long-tailed classes (Menon et al., ICLR 2021, arXiv 2007.07314)."""

import inspect
import math
from collections.abc import Callable
from typing import Any, Literal, Self, TypedDict, Unpack, override

from torch import Tensor

from robustops.losses.accumulation import Ranks, SplitStep
from robustops.losses.criterion import Loss
from robustops.losses.cross_entropy import ReducedLoss
from robustops.ops import Operands, Rows
from robustops.ops.checks import check_ids, check_tensor
from robustops.ops.elements import times_sample_weight
from robustops.ops.rows import refuse_one_class
from robustops.support.assertions import require
from robustops.support.counts import as_vector, class_prior, log_odds
from robustops.support.numbers import refuse_gradient


class Options(TypedDict, total=False):
    """The options of `CrossEntropyLoss`, which the named constructors pass on."""

    weight: Any
    ignore_index: int
    reduction: str
    label_smoothing: float
    process_group: Ranks
    synchronize: bool


def _showing_options[Class: type](cls: Class) -> Class:
    """In `help()`, spell out the `Options` of the named constructors, with their defaults."""
    own = inspect.signature(cls).parameters
    for member in vars(cls).values():
        if isinstance(member, classmethod):
            signature = inspect.signature(member.__func__)
            *named, _ = signature.parameters.values()
            named += [own[name] for name in Options.__annotations__]
            vars(member.__func__)["__signature__"] = signature.replace(parameters=named)
    return cls


@_showing_options
class PairwiseMarginLoss(ReducedLoss):
    """a_y log(1 + sum over k != y of exp(u_y + v_k + z_k - z_y)), with z the logits times `scale`.

    The named constructors take `class_counts`, the training set's (C,) counts, whose frequencies
    are pi, and the options that are listed last here.

    Args:
        logit_offset: v, of shape (C,).
        target_margin: u + v, of shape (C,).
        row_weight: a, of shape (C,). It leaves the divisor of "mean" alone.
        scale: A factor on the logits, applied before the offset and the margin.
        reduction, weight, ignore_index, label_smoothing, process_group, synchronize: As in
            `CrossEntropyLoss`.

    Example:
        >>> criterion = PairwiseMarginLoss.balanced([3, 1])
        >>> criterion(torch.zeros(1, 2), torch.tensor([1]))
        tensor(2.7726)
    """

    _constants = ("logit_offset", "target_margin", "row_weight")
    _settings = ("reduction", "scale", *_constants)

    def __init__(
        self,
        logit_offset: Any = None,
        target_margin: Any = None,
        row_weight: Any = None,
        *,
        scale: float = 1.0,
        reduction: str = "mean",
        weight: Any = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        process_group: Ranks = None,
        synchronize: bool = True,
    ) -> None:
        options = ignore_index, label_smoothing, process_group, synchronize
        super().__init__("softmax", reduction, weight, None, *options)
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
    def balanced(cls, class_counts: Any, **options: Unpack[Options]) -> Self:
        """a_y = 1 / pi_y, and no margin."""
        return cls(row_weight=1 / class_prior(class_counts), **options)

    @classmethod
    def adaptive(cls, class_counts: Any, **options: Unpack[Options]) -> Self:
        """The margin pi_y^(-1/4)."""
        return cls(target_margin=class_prior(class_counts) ** -0.25, **options)

    @classmethod
    def ldam(
        cls,
        class_counts: Any,
        *,
        max_margin: float = 0.5,
        scale: float = 30.0,
        **options: Unpack[Options],
    ) -> Self:
        """LDAM as released, for cosine logits: the margin max_margin (n_min / n_y)^(1/4)."""
        prior = class_prior(class_counts)
        margin = max_margin * (prior.min() / prior) ** 0.25
        return cls(target_margin=scale * margin, scale=scale, **options)

    @classmethod
    def equalized(
        cls,
        class_counts: Any,
        transform: Callable[[Tensor], Tensor] | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """The margin log F(pi_k), where F is `transform` or else the identity."""
        prior = class_prior(class_counts)
        values = as_vector(
            transform(prior) if transform else prior, "transform's result", len(prior)
        )
        require(values.isfinite() & (values > 0), "transform must give positive, finite values")
        return cls(values.log(), values.log(), **options)

    @classmethod
    def logit_adjusted(
        cls, class_counts: Any, tau: float = 1.0, **options: Unpack[Options]
    ) -> Self:
        """The margin tau log(pi_k / pi_y)."""
        return cls(prior_offset(class_counts, tau), **options)

    @classmethod
    def consistent(cls, class_counts: Any, delta: Any, **options: Unpack[Options]) -> Self:
        """a_y = delta_y / pi_y and the margin log(delta_k / delta_y), for any positive delta."""
        prior = class_prior(class_counts)
        delta = as_vector(delta, "delta", len(prior))
        require(delta.isfinite() & (delta > 0), "delta must be positive and finite")
        return cls(delta.log(), row_weight=delta / prior, **options)

    @classmethod
    def combined(cls, class_counts: Any, **options: Unpack[Options]) -> Self:
        """The margin log(pi_k / pi_y) + pi_y^(-1/4)."""
        prior = class_prior(class_counts)
        return cls(prior.log(), prior**-0.25, **options)

    @property
    @override
    def corrects_imbalance(self) -> Literal["classes"] | None:
        # A margin alone, as in LDAM, is meant to be used with resampling too.
        return None if self.logit_offset is None and self.row_weight is None else "classes"

    @override
    def _margins(self, input: Tensor) -> tuple[Tensor | None, Tensor | None, float]:
        if self.num_classes is not None:
            check_classes(input, self.num_classes, "class_counts or a margin vector")
        return self.logit_offset, self.target_margin, self.scale

    @override
    def _reduce(
        self, batch: Operands, reduction: str | None, split: SplitStep | None, overwrite: bool
    ) -> Tensor:
        if self.row_weight is not None and isinstance(batch, Rows):
            batch = _with_row_weights(batch, self.row_weight)
        return super()._reduce(batch, reduction, split, overwrite)


def _with_row_weights(rows: Rows, by_class: Tensor) -> Rows:
    if rows.weight is None and not rows.label_smoothing:
        # Here a class weight is the same thing, and the kernel looks it up by itself.
        return rows._replace(weight=by_class)
    labels = check_ids(check_tensor(rows.target, "target"), "target").long()
    # The kernel refuses or ignores the labels that are clamped here.
    factors = by_class[labels.clamp(0, len(by_class) - 1)]
    if rows.sample_weight is not None:
        factors = times_sample_weight(factors, rows.sample_weight, rows.input, factors.shape)
    return rows._replace(sample_weight=factors)


class LogitAdjustedLoss(ReducedLoss):
    """Cross-entropy on z + tau log(pi), with pi the class frequencies. Predict with the raw z.

    Args:
        class_counts: The training set's count or frequency of each class. Under a sigmoid they are
            (negatives, positives), of shape (2,) or (labels, 2).
        loss: "softmax", or "sigmoid" for binary cross-entropy on z + tau log(positives /
            negatives), in which each element is a row and the labels are dimension 1.
        tau: 1 aims at the lowest balanced error, and 0 is the plain loss.
        pos_weight: Under a sigmoid, as in `torch.nn.BCEWithLogitsLoss`.
        reduction, weight, ignore_index, label_smoothing, process_group, synchronize: As in
            `CrossEntropyLoss`.

    Example:
        >>> LogitAdjustedLoss([3, 1])(torch.zeros(1, 2), torch.tensor([1]))
        tensor(1.3863)
    """

    _constants = ("_log_prior", "pos_weight")
    _settings = (*ReducedLoss._settings, "tau", "_log_prior")

    def __init__(
        self,
        class_counts: Any,
        *,
        loss: Literal["softmax", "sigmoid"] = "softmax",
        tau: float = 1.0,
        reduction: str = "mean",
        pos_weight: Any = None,
        weight: Any = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        process_group: Ranks = None,
        synchronize: bool = True,
    ) -> None:
        options = ignore_index, label_smoothing, process_group, synchronize
        log_prior = prior_offset(class_counts, loss=loss)
        super().__init__(loss, reduction, weight, pos_weight, *options)
        self.tau, self._log_prior = _check_tau(tau), log_prior

    @property
    @override
    def corrects_imbalance(self) -> Literal["classes"] | None:
        return "classes" if self.tau else None

    @override
    def extra_repr(self) -> str:
        size = "num_classes" if self.loss == "softmax" else "num_labels"
        return f"{size}={len(self._log_prior)}, tau={self.tau}"

    @override
    def _margins(self, input: Tensor) -> tuple[Tensor, None, float]:
        offset = self._log_prior
        check_offset(input, offset, self.loss)
        if isinstance(self.tau, Tensor) or self.tau != 1:
            offset = self.tau * offset
        return offset, None, 1.0


def prior_offset(
    class_counts: Any, tau: float = 1.0, *, loss: Literal["softmax", "sigmoid"] = "softmax"
) -> Tensor:
    """The `logit_offset` that adds logit adjustment to any loss here.

    That is tau log(pi), or under a sigmoid each label's tau log(positives / negatives). It is a
    float64 vector.

    Args:
        class_counts, tau, loss: As in `LogitAdjustedLoss`.

    Example:
        >>> prior_offset([3, 1]).exp()
        tensor([0.7500, 0.2500], dtype=torch.float64)
    """
    if loss not in ("softmax", "sigmoid"):
        raise ValueError(f'logit adjustment needs loss="softmax" or "sigmoid", got {loss!r}')
    offset = log_odds(class_counts) if loss == "sigmoid" else class_prior(class_counts).log()
    return _check_tau(tau) * offset


def check_offset(logits: Tensor, offset: Tensor, loss: Loss) -> None:
    """One label's counts serve for any shape, as for a mask of pixels."""
    size = offset.shape[0]
    if loss == "softmax":
        refuse_one_class(logits, None, 'pass loss="sigmoid" for one logit')
    if loss == "softmax" or size > 1:
        check_classes(logits, size)


def check_classes(logits: Tensor, classes: int, name: str = "class_counts") -> None:
    shape = logits.shape if isinstance(logits, Tensor) else check_tensor(logits, "input").shape
    if not shape or shape[min(1, len(shape) - 1)] != classes:
        raise ValueError(
            f"{name} has length {classes}, which is not the number of classes in logits of shape "
            f'{tuple(shape)}; classes are dimension 1, and one logit per row needs loss="sigmoid"'
        )


def _check_tau(tau: float) -> float:
    if not -math.inf < tau < math.inf:
        raise ValueError(f"tau must be finite, got {tau}")
    return tau
