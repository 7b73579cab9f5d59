"""The call that the fused criteria share: from its arguments to the batch that the kernels read."""

from typing import Any, override

from torch import Tensor

from robustops.losses.accumulation import Ranks, SplitStep
from robustops.losses.criterion import Criterion, Loss
from robustops.losses.row_functions import ONE_OUTPUT_REMEDY
from robustops.ops import Elements, Operands, Rows
from robustops.ops.checks import check_numbers, check_tensor
from robustops.ops.debias import BiasLogits, is_sigmoid
from robustops.ops.elements import along, as_cycle, like_input, weighted
from robustops.ops.rows import as_chain, check_class_vector, refuse_one_class, split_curriculum
from robustops.support.torch_private import is_registered

# The options that are not a softmax's alone.
_LOSSES_WITH = {
    "pos_weight": ("sigmoid",),
    "logit_offset": ("softmax", "sigmoid"),
    "ignore_index": ("softmax", "sigmoid", "a function"),
    "mask": ("sigmoid", "squared", "a function"),
}


class FusedCriterion(Criterion):
    """A criterion whose rows' losses and their reduction are one pass of the kernels."""

    # Whether a softmax over one class gives 0, as in torch, where it is otherwise an error.
    _allows_one_class = False

    def __init__(
        self,
        loss: Loss,
        weight: Any,
        pos_weight: Any,
        ignore_index: int,
        label_smoothing: float,
        process_group: Ranks,
        synchronize: bool,
    ) -> None:
        if isinstance(loss, type):
            raise TypeError(f"loss is the class {loss.__name__}; pass {loss.__name__}()")
        if self._has_row_losses():
            loss = self.row_losses
        if not callable(loss) and loss not in ("softmax", "sigmoid", "squared"):
            raise ValueError(
                f'loss must be "softmax", "sigmoid", "squared" or a function, got {loss!r}'
            )
        super().__init__(
            weight if loss == "softmax" else None,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            process_group=process_group,
            synchronize=synchronize,
        )
        self.loss = loss
        if loss != "softmax":
            self.weight = self._keep_factors(weight)
        self.pos_weight = self._keep_factors(pos_weight)
        self._refuse_unused(
            pos_weight=pos_weight,
            label_smoothing=label_smoothing or None,
            ignore_index=None if ignore_index == -100 else ignore_index,
        )

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        group: Tensor | None = None,
        *,
        reduction: str | None = None,
        weight: Any = None,
        ignore_index: int | None = None,
        label_smoothing: float | None = None,
        sample_weight: Any = None,
        logit_offset: Any = None,
        target_margin: Any = None,
        overwrite_logits: bool = False,
        pos_weight: Any = None,
        mask: Tensor | None = None,
        bias_logits: BiasLogits = (),
        prior: Any = None,
        curriculum: float | Tensor | None = None,
        activation: str = "softmax",
    ) -> Tensor:
        """One step. An option that is None takes the value that the criterion was built with.

        Args:
            input: The model's output: logits (N, C, ...) under a softmax, and else any shape.
            target: Class ids or probabilities under a softmax, and else one value for each of the
                input's. (N,) fits an input of (N, 1).
            group: For a criterion that uses groups: an id for each row, position or sample. For
                the elements of (B, T, K), that is (B, T, K), (B, T, 1) or (B,).
            reduction: For a criterion that has one.
            weight, ignore_index, label_smoothing, sample_weight, logit_offset, target_margin,
                overwrite_logits: As in `cross_entropy`. The criterion's own offset and margin are
                added to these.
            pos_weight: Under a sigmoid, as in `torch.nn.BCEWithLogitsLoss`.
            mask: Under any loss but a softmax, rows where this is false are ignored.
            bias_logits, prior, curriculum, activation: Under a softmax, these de-bias the target
                as in `pseudo_labels`.

        Returns:
            A scalar, or with `reduction="none"` each row's loss.
        """
        self._follow(input)
        if (group is None) is self.uses_groups:
            self._refuse_group(group)
        split = self._split
        if split is not None:
            counted = weight if self._counts_weights() else None
            split = self._current_split(ignore_index=ignore_index, weight=counted)
        weight = self.weight if weight is None else weight
        batch: Operands
        loss = self.loss
        if loss == "softmax":
            if pos_weight is not None or mask is not None:
                self._refuse_unused(pos_weight=pos_weight, mask=mask)
            is_binary = activation != "softmax" and is_sigmoid(activation)
            if not (is_binary or self._allows_one_class):
                refuse_one_class(input, target, ONE_OUTPUT_REMEDY)
            offset, margin, scale = self._margins(input)
            chain = as_chain(bias_logits)
            on_device, on_host = split_curriculum(curriculum)
            batch = Rows(
                input,
                target,
                group,
                weight,
                sample_weight,
                offset if logit_offset is None else _added(offset, logit_offset, "logit_offset"),
                margin if target_margin is None else _added(margin, target_margin, "target_margin"),
                prior,
                on_device,
                chain,
                self.num_groups,
                self.ignore_index if ignore_index is None else ignore_index,
                self.label_smoothing if label_smoothing is None else label_smoothing,
                scale,
                is_binary,
                weight is not None and self._counts_weights(),
                on_host,
            )
            return self._reduce(batch, reduction, split, overwrite_logits)
        given = pos_weight, logit_offset, target_margin, ignore_index, prior
        if label_smoothing or as_chain(bias_logits) or any([x is not None for x in given]):  # noqa: C419
            self._refuse_unused(
                pos_weight=pos_weight,
                label_smoothing=label_smoothing or None,
                logit_offset=logit_offset,
                target_margin=target_margin,
                ignore_index=ignore_index,
                bias_logits=as_chain(bias_logits) or None,
                prior=prior,
            )
        if not (isinstance(input, Tensor) and isinstance(target, Tensor)):
            check_tensor(input, "input")
            check_tensor(target, "target")
        if loss == "sigmoid":
            batch = self._by_sigmoid(
                input, group, mask, target, ignore_index, pos_weight, logit_offset
            )
        elif loss == "squared":
            batch = Elements(
                input, group, mask, like_input(target, input), None, None, None, self.num_groups
            )
        else:
            batch = self._function_batch(loss, input, target, group, mask, ignore_index, split)
            batch = self._rescaled(batch, target, reduction, split)
        if weight is not None or sample_weight is not None:
            batch = weighted(batch, weight, sample_weight)
        return self._reduce(batch, reduction, split, False)

    def _reduce(
        self, batch: Operands, reduction: str | None, split: SplitStep | None, overwrite: bool
    ) -> Tensor:
        raise NotImplementedError

    def _margins(self, input: Tensor) -> tuple[Tensor | None, Tensor | None, float]:
        """The criterion's own logit offset, target margin and logit scale."""
        return None, None, 1.0

    def _counts_weights(self) -> bool:
        """Whether a mean divides by the sum of the rows' class weights."""
        return False

    @override
    def _counted_weight(self) -> Tensor | None:
        return self.weight if self._counts_weights() else None

    def _rescaled(
        self, batch: Elements, target: Tensor, reduction: str | None, split: SplitStep | None
    ) -> Elements:
        """A function's losses, for a mean that divides by something other than their number."""
        return batch

    def _by_sigmoid(
        self,
        input: Tensor,
        group: Tensor | None,
        mask: Tensor | None,
        target: Tensor,
        ignore_index: int | None,
        pos_weight: Any,
        offset: Any,
    ) -> Elements:
        shape, ignored = input.shape, self.ignore_index if ignore_index is None else ignore_index
        pos_weight = self.pos_weight if pos_weight is None else pos_weight
        weights, weight_repeat = None, 1
        if pos_weight is not None:
            pos_weight = check_numbers(pos_weight, "pos_weight", input)
            weights, weight_repeat = as_cycle(pos_weight, shape, "pos_weight")
        offsets, offset_repeat = self._margins(input)[0], 1
        if offsets is not None:
            offsets = along(offsets, 1, shape)
        if offset is not None:
            offset = check_numbers(offset, "logit_offset", input)
            offset = along(offset, 1, shape) if offset.ndim == 1 else offset
            offsets = offset if offsets is None else offsets + offset
        if offsets is not None:
            offsets, offset_repeat = as_cycle(offsets, shape, "logit_offset")
        settings = self.num_groups, True, ignored, 1, weight_repeat, offset_repeat
        target = like_input(target, input)
        return Elements(input, group, mask, target, None, weights, offsets, *settings)

    def _refuse_group(self, group: Tensor | None) -> None:
        if group is None:
            check_tensor(group, "group")
        raise TypeError(f"{type(self).__name__} takes no group; give its options by name")

    def _refuse_unused(self, **options: Any) -> None:
        kind = "a function" if callable(self.loss) else self.loss
        for name, value in options.items():
            if value is not None and kind not in _LOSSES_WITH.get(name, ("softmax",)):
                raise ValueError(f"{name} does not apply when the loss is {kind}")

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        earlier = {} if is_registered("pos_weight", state) else {"pos_weight": None}
        super().__setstate__({**earlier, **state})


def _added(own: Tensor | None, given: Any, name: str) -> Any:
    return given if own is None else own + check_class_vector(given, name, len(own), own)
