"""Greedy de-biasing: losses against what a biased ensemble leaves of the target."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from robustops import kernels
from robustops.kernels.interface import Rows, Steps
from robustops.kernels.reference import steps as reference
from robustops.ops.checks import check_floats, check_tensor
from robustops.ops.cross_entropy import reduce_rows
from robustops.ops.elements import shapes_match
from robustops.ops.family import CROSS_ENTROPY, conform
from robustops.ops.route import Route, register, route
from robustops.ops.rows import as_chain, check_rows, refuse_one_class, split_curriculum
from robustops.support.assertions import can_read, require
from robustops.support.dtypes import compute_type
from robustops.support.numbers import as_float_tensor, in_id_order

type BiasLogits = Tensor | Sequence[Tensor]

ONE_LOGIT_REMEDY = 'for one logit use activation="sigmoid", the loss="sigmoid" of other criteria'

# A pass over all of a large target would cost a tenth of the step.
_MOST_CHECKED_SCORES = 2**14


def pseudo_labels(
    target: Tensor,
    bias_logits: BiasLogits = (),
    *,
    prior: Tensor | None = None,
    activation: str = "softmax",
    curriculum: float | Tensor | None = None,
    ignore_index: int = -100,
) -> Tensor:
    """The clipped negative-gradient pseudo-labels t, of shape (N, C, ...), without gradient.

    The biased ensemble predicts b = softmax(log prior + sum of bias_logits), or with the sigmoid
    activation b = min(1, prior + sum of sigmoid(bias_logits)). Then t = clip(y - b, 0, 1), or with
    a curriculum t = y (1 - curriculum * b). Han et al., arXiv 2107.12651 and 2112.10572.

    Args:
        target: Class ids, or soft scores in [0, 1] that need not sum to 1.
        bias_logits: The logits of one biased model, or a sequence of them.
        prior: Fixed probabilities: (C,), or any shape that broadcasts to the logits.
        activation: "softmax" or "sigmoid".
        curriculum: lambda in [0, 1], or None for gradient supervision.
        ignore_index: Rows with this class id get zeros.

    Example:
        >>> pseudo_labels(torch.tensor([0]), torch.zeros(1, 4))
        tensor([[0.7500, 0.0000, 0.0000, 0.0000]])
    """
    biases = as_chain(bias_logits)
    like = _logits_like(check_tensor(target, "target").detach(), biases, prior)
    is_binary = is_sigmoid(activation)
    if not is_binary:
        refuse_one_class(like, None, ONE_LOGIT_REMEDY)
    on_device, on_host = split_curriculum(curriculum)
    rows = check_rows(
        Rows(
            like,
            as_scores(target.detach(), like, is_binary),
            prior=prior,
            curriculum=on_device,
            bias_logits=biases,
            ignore_index=ignore_index,
            is_binary=is_binary,
            host_curriculum=on_host,
        )
    )
    way = route(rows.tensors())
    if way is Route.REGISTERED:
        labels: Tensor = _PSEUDO_LABELS(*CROSS_ENTROPY.arguments(rows))
    else:
        steps: Steps = reference if way is Route.REFERENCE else kernels.load("steps", like)
        labels = steps.pseudo_labels(rows)
    return labels if like.ndim == 2 else labels.reshape(like.shape)


def debiased_cross_entropy(
    input: Tensor,
    target: Tensor,
    bias_logits: BiasLogits = (),
    *,
    prior: Tensor | None = None,
    curriculum: float | Tensor | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    sample_weight: Tensor | None = None,
    logit_offset: Tensor | None = None,
    target_margin: Tensor | None = None,
    overwrite_logits: bool = False,
) -> Tensor:
    """-sum of t log softmax(input), for the `pseudo_labels` t, which are never written to memory.

    With class ids this is cross-entropy weighted by 1 - curriculum * b[y]. "mean" divides by the
    number of rows not ignored, and "none" gives one loss per row.

    Args:
        input: The base model's logits, (N, C, ...).
        target, bias_logits, prior, curriculum: As in `pseudo_labels`.
        reduction, weight, ignore_index, label_smoothing, sample_weight, logit_offset,
            target_margin, overwrite_logits: As in `cross_entropy`.

    Example:
        >>> debiased_cross_entropy(torch.zeros(1, 2), torch.tensor([0]), torch.zeros(1, 2))
        tensor(0.3466)
    """
    refuse_one_class(input, None, "for one logit use debiased_binary_cross_entropy")
    on_device, on_host = split_curriculum(curriculum)
    vectors = weight, sample_weight, logit_offset, target_margin
    debias = prior, on_device, as_chain(bias_logits)
    settings = int(reduction != "none"), ignore_index, label_smoothing, 1.0, False, False
    options = *vectors, *debias, *settings, on_host
    rows = Rows(input, as_scores(target, input, False), None, *options)
    return reduce_rows(rows, reduction, overwrite_logits)


def debiased_binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    bias_logits: BiasLogits = (),
    *,
    prior: Tensor | None = None,
    curriculum: float | Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    sample_weight: Tensor | None = None,
    overwrite_logits: bool = False,
) -> Tensor:
    """Binary cross-entropy with logits against the sigmoid `pseudo_labels`, summed over classes.

    "mean" divides by the number of rows not ignored, and "none" gives one loss per row.

    Args:
        input: The base model's logits, (N, C, ...).
        target, bias_logits, prior, curriculum: As in `pseudo_labels`. No score can be ignored.
        reduction, ignore_index, sample_weight, overwrite_logits: As in `cross_entropy`.

    Example:
        >>> debiased_binary_cross_entropy(torch.zeros(1, 2), torch.ones(1, 2), torch.zeros(1, 2))
        tensor(1.3863)
    """
    on_device, on_host = split_curriculum(curriculum)
    vectors = None, sample_weight, None, None
    debias = prior, on_device, as_chain(bias_logits)
    settings = int(reduction != "none"), ignore_index, 0.0, 1.0, True, False
    target = as_scores(target, input, True)
    if isinstance(target, Tensor) and can_read(target) and target.ndim > 1 and target.numel():
        check_scores(target[: 1 + _MOST_CHECKED_SCORES * len(target) // target.numel()])
    options = *vectors, *debias, *settings, on_host
    return reduce_rows(Rows(input, target, None, *options), reduction, overwrite_logits)


def is_sigmoid(activation: str) -> bool:
    if activation not in ("softmax", "sigmoid"):
        raise ValueError(f'activation must be "softmax" or "sigmoid", got {activation!r}')
    return activation == "sigmoid"


def as_scores(target: Tensor, input: Tensor, is_binary: bool) -> Tensor:
    """Take one-hot or multi-hot integers, and a lone logit's yes or no, for soft scores."""
    if not (isinstance(target, Tensor) and isinstance(input, Tensor)):
        return target
    if target.shape != input.shape:
        if not (is_binary and input.shape[1:2] == (1,) and shapes_match(target.shape, input.shape)):
            return target
        target = target.reshape(input.shape)
    elif input.ndim == 1 and not is_binary:
        refuse_one_class(input, target, ONE_LOGIT_REMEDY)
    if target.is_floating_point():
        return target
    require(
        (target >= 0) & (target <= 1),
        "integer targets in the shape of the logits must be 0 or 1, and none can be ignored; "
        "give such a row a sample_weight of 0",
    )
    return target.to(input.dtype)


def check_scores(target: Tensor) -> None:
    """The binary loss has a row for all of a position's labels, so it cannot ignore one."""
    if not (isinstance(target, Tensor) and target.is_floating_point() and target.numel()):
        return
    lowest, highest = target.detach().aminmax()
    if can_read(target) and lowest.item() >= 0 and highest.item() <= 1:
        return
    require(
        ~((lowest < 0) | (highest > 1)),
        "target must hold scores in [0, 1]. To ignore missing labels, give GGDLoss a base whose "
        'loss is "sigmoid", and that base their ignore_index',
    )


def _logits_like(target: Tensor, biases: Sequence[Tensor], prior: Any) -> Tensor:
    """A tensor with the shape and layout of the labels. No kernel reads its values."""
    if biases:
        like = check_floats(biases[0], "bias_logits").detach()
        return like.double() if target.dtype == torch.float64 else like
    if target.is_floating_point():
        return target
    if prior is None:
        raise ValueError("with class ids, bias_logits or a prior must give the number of classes")
    if not isinstance(prior, Tensor):
        prior = as_float_tensor(in_id_order(prior, "prior", None, omits_zeros=True)).float()
    if prior.ndim == 0:
        raise ValueError("with class ids, the prior must have one value per class")
    classes = prior.shape[1 if prior.ndim > target.ndim > 0 else 0]
    shape = (*target.shape[:1], classes, *target.shape[1:])
    return target.new_zeros((), dtype=compute_type(prior.dtype)).expand(shape)


def _run(*fields: Any) -> Tensor:
    rows = CROSS_ENTROPY.checked(fields)
    labels = kernels.load("steps", rows.input).pseudo_labels(rows)
    return conform(labels, fields[0])


def _fake(*fields: Any) -> Tensor:
    input = CROSS_ENTROPY.checked(fields).input
    return torch.empty_like(input, dtype=compute_type(input.dtype))


_PSEUDO_LABELS = register(f"pseudo_labels({CROSS_ENTROPY.schema}) -> Tensor", _run, _fake)
