"""What the loss kernels take and give. Each back end has a module `steps` that is a `Steps`.

A step reads a *batch*, adds its rows' losses up by group, and hands those totals to a *head*,
which makes the loss of them. The head also gives a *coefficient* for each group: the gradient of
a row's loss is `upstream[group] * coefficient[group]`, where `upstream` may be a scalar and a
missing coefficient is 1. Totals are of shape (1, 2, G): each group's sum, then its count. They,
the coefficients and all of a head's tensors are dense and of the device's `total_type`.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

# Up to here the backward pass recomputes a softmax faster than it would read one from memory.
_MOST_RECOMPUTED_CLASSES = 4


class Rows(NamedTuple):
    """A batch of logits, whose rows each have a loss over the classes.

    `input` is (N, C) or (N, C, D), and soft targets, `prior` and `bias_logits` have its shape, with
    any strides. Index targets and `sample_weight` are dense, and (N,) or (N, D). So is `group`,
    which may also be (N,) for (N, C, D) logits; without it every row is in group 0.
    """

    input: Tensor
    target: Tensor
    group: Tensor | None = None
    weight: Tensor | None = None
    sample_weight: Tensor | None = None
    logit_offset: Tensor | None = None
    target_margin: Tensor | None = None
    prior: Tensor | None = None
    curriculum: Tensor | None = None
    bias_logits: Sequence[Tensor] = ()
    # 0 with `Output.ROWS`.
    num_groups: int = 0
    ignore_index: int = -100
    label_smoothing: float = 0.0
    logit_scale: float = 1.0
    is_binary: bool = False
    # See `sums_class_weights`.
    counts_weights: bool = False
    # In place of `curriculum`. It changes at every step, so no plan depends on its value.
    host_curriculum: float | None = None

    def tensors(self) -> tuple[Any, ...]:
        return (*self[:9], *self.bias_logits) if self.bias_logits else self[:9]

    def settings(self) -> tuple[Any, ...]:
        return self[10:]

    def planned_settings(self) -> tuple[Any, ...]:
        return self[10:] if self[16] is None else (*self[10:16], float)

    @classmethod
    def assemble(cls, tensors: Sequence[Any], settings: Sequence[Any]) -> Self:
        return tuple.__new__(cls, (*tensors[:9], tensors[9:], *settings))

    def is_soft(self) -> bool:
        return self.target.is_floating_point()

    def is_debiased(self) -> bool:
        return self.prior is not None or len(self.bias_logits) > 0

    def sums_class_weights(self) -> bool:
        """Whether a row counts as its class weight and not as 1, as in torch's mean."""
        is_one_group = self.group is None and self.num_groups == 1
        is_weighted = self.weight is not None and not self.is_soft()
        return self.counts_weights and is_weighted and is_one_group

    def row_shape(self) -> tuple[int, ...]:
        shape = self.input.shape
        return (shape[0],) if len(shape) == 2 else (shape[0], shape[2])

    def statistics(self) -> int:
        """How many values per row the backward pass wants saved."""
        if self.is_binary or self.input.shape[1] <= _MOST_RECOMPUTED_CLASSES:
            return 0
        return 7 if self.is_soft() or self.is_debiased() or self.label_smoothing else 3


class Elements(NamedTuple):
    """A batch in which every element is a row. Without `target`, `input` holds the losses.

    `input`, `mask` and `target` are dense and of one shape, (N,) or (N, D), and `group` is as in
    `Rows`. `target` is of any real type. The last three tensors are dense vectors that repeat:
    row i reads `vector[i // repeat % len(vector)]`.
    """

    input: Tensor
    group: Tensor | None = None
    mask: Tensor | None = None
    target: Tensor | None = None
    sample_weight: Tensor | None = None
    pos_weight: Tensor | None = None
    logit_offset: Tensor | None = None
    num_groups: int = 0
    # Binary cross-entropy, whose targets lie in [0, 1] or are `ignore_index`; else squared error.
    is_sigmoid: bool = False
    ignore_index: int = -100
    sample_weight_repeat: int = 1
    pos_weight_repeat: int = 1
    logit_offset_repeat: int = 1

    def tensors(self) -> tuple[Any, ...]:
        return self[:7]

    def settings(self) -> tuple[Any, ...]:
        return self[7:]

    def planned_settings(self) -> tuple[Any, ...]:
        return self[7:]

    @classmethod
    def assemble(cls, tensors: Sequence[Any], settings: Sequence[Any]) -> Self:
        return tuple.__new__(cls, (*tensors, *settings))

    def row_shape(self) -> tuple[int, ...]:
        return self.input.shape

    def statistics(self) -> int:
        return 0


type Operands = Rows | Elements


class Output(enum.Enum):
    """The heads that make no single loss."""

    # A loss for each row, and no coefficient. `upstream` has one value for each row too.
    ROWS = enum.auto()
    # The totals themselves, and no coefficient.
    TOTALS = enum.auto()
    # A tuple of each group's sum, int64 count and mean, and the coefficient of the mean.
    GROUPS = enum.auto()


class Total(NamedTuple):
    """The sum over groups of weight x sum, divided by the count of all rows if `is_mean`.

    Without `group_weights`, (G,), there is one group. A row in a group of weight 0 is an error.
    """

    is_mean: bool
    group_weights: Tensor | None = None


class Share(NamedTuple):
    """A micro-batch's part of a step whose coefficients, (G,), are already known.

    The loss is the sum of coefficient x sum, plus `constant_per_row` for each counted row. The
    batch's totals are added to `totals`, if that is given.
    """

    coefficient: Tensor
    constant_per_row: Tensor
    totals: Tensor | None


class Dro(NamedTuple):
    """A step of Group DRO, which moves its state in place if `is_training`.

    `constants` is (3, G): each group's number of training examples, its adjustment term and its
    reference loss. `log_weights` is (G,) and `level` (2,). `absence`, (G,), is given only to
    compensate for it, and `scale`, (1,), only to score the groups relative to the loss's level.
    """

    constants: Tensor
    log_weights: Tensor
    level: Tensor
    absence: Tensor | None
    scale: Tensor | None
    is_training: bool
    lagged: bool
    gradient_scale: float
    step_size: float
    smoothing: float
    normalize: bool
    absent_at_level: bool


class Cvar(NamedTuple):
    """A step of group CVaR. `constants` is as in `Dro`, and both states are (G,)."""

    constants: Tensor
    running_loss: Tensor
    seen: Tensor
    is_training: bool
    lagged: bool
    gradient_scale: float
    alpha: float


type Head = Output | Total | Share | Dro | Cvar


class Keep(enum.Enum):
    """What a forward pass may leave for the backward pass."""

    NOTHING = enum.auto()
    STATISTICS = enum.auto()
    # Also the gradient itself, written for a guessed upstream gradient while the rows are at hand.
    GRADIENT = enum.auto()


class Plan(Protocol):
    """All that batches of one signature share. It holds no tensor.

    A signature is a batch's planned settings and its tensors' types, shapes, strides and devices.
    Addresses, storages and heads are no part of it, so a plan guards those at every call.
    """

    # Whether `backward` itself copes with tensors whose signature has changed since `forward`.
    reads_any_signature: bool

    def forward(
        self, batch: Any, head: Head, keep: Keep
    ) -> tuple[Any, Tensor | None, Tensor | None, Any]:
        """The head's result, the saved statistics, the coefficient, and any early gradient.

        Statistics are None or of shape (batch.statistics(), *rows), in a layout that is private
        to the back end. So is the early gradient, which is None unless `keep` allows it.
        """

    def claim(self, early: Any, upstream: float) -> Tensor | None:
        """The early gradient, if the host knows it to be the one for this upstream gradient."""

    def backward(
        self,
        batch: Any,
        saved: Tensor | None,
        upstream: Tensor,
        coefficient: Tensor | None,
        early: Any = None,
        spare: Tensor | None = None,
    ) -> Tensor:
        """The gradient of `batch.input`, which is the same with and without `early`.

        Only a step's first backward pass is given `early`. `spare` is the input's own memory, which
        the gradient may take.
        """


class Steps(Protocol):
    def plan(self, batch: Operands) -> Plan:
        """Plan for a checked batch. It must be cheap, since a length may change at every step."""

    def apply_head(
        self, totals: Tensor, head: Dro | Cvar, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """The loss and the coefficient, for totals that were added across ranks or calls."""

    def pseudo_labels(self, rows: Rows) -> Tensor:
        """The de-biased targets, in the compute type and laid out like `rows.input`."""


def rows_per_id(group: Tensor | None, row_shape: Sequence[int]) -> int:
    """How many consecutive rows share one entry of `group`."""
    return 1 if group is None or group.ndim == len(row_shape) else max(row_shape[1], 1)


def upstream_shape(batch: Operands) -> tuple[int, ...]:
    return (batch.num_groups,) if batch.num_groups else batch.row_shape()


def empty_like_rows(batch: Operands, dtype: torch.dtype, *leading: int) -> Tensor:
    return batch.input.new_empty((*leading, *batch.row_shape()), dtype=dtype)
