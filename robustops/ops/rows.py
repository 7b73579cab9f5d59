"""Checks a batch of logits and its options, and registers the row kernel."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from robustops.kernels.batches import Rows
from robustops.kernels.dtypes import compute_type
from robustops.kernels.reference import cross_entropy as reference
from robustops.kernels.reference.ids import can_read
from robustops.ops import checks
from robustops.ops.family import Family
from robustops.ops.numbers import as_integer, in_id_order, refuse_gradient
from robustops.ops.overwrite import DisposableRows, can_overwrite

SCHEMA = (
    "Tensor input, Tensor target, Tensor? group, Tensor? weight, Tensor? sample_weight, "
    "Tensor? logit_offset, Tensor? target_margin, Tensor? prior, Tensor? curriculum, "
    "Tensor[] bias_logits, SymInt num_groups, SymInt ignore_index, float label_smoothing, "
    "float logit_scale, bool is_binary, bool counts_weights"
)


def make_rows(
    input: Tensor,
    target: Tensor,
    group: Tensor | None = None,
    num_groups: int = 0,
    *,
    weight: Any = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    sample_weight: Any = None,
    logit_offset: Any = None,
    target_margin: Any = None,
    bias_logits: Tensor | Sequence[Tensor] = (),
    prior: Any = None,
    curriculum: float | Tensor | None = None,
    logit_scale: float = 1.0,
    is_binary: bool = False,
    counts_weights: bool = False,
    overwrite_logits: bool = False,
) -> Rows:
    """Check every argument, and return them in the form that the kernels read."""
    input = checks.check_floats(input, "input")
    shape, device = input.shape, input.device
    if not shape:
        raise ValueError("input must have a class dimension, got a scalar")
    classes, row_shape = (shape[1], (shape[0], *shape[2:])) if len(shape) > 1 else (shape[0], ())
    if not 1 <= classes <= checks.MAX_CLASSES:
        raise ValueError(f"input must have 1 to {checks.MAX_CLASSES} classes, got {classes}")
    if type(label_smoothing) is not float or label_smoothing:
        check_label_smoothing(label_smoothing)
    if is_binary and (
        label_smoothing
        or logit_scale != 1
        or any(vector is not None for vector in (weight, logit_offset, target_margin))
    ):
        raise ValueError(
            "the binary loss takes no weight, label_smoothing, logit_offset or target_margin"
        )

    if is_binary and len(shape) == 1:
        raise ValueError(
            "the binary loss needs logits of shape (N, C); for one per row pass (N, 1)"
        )

    target = checks.check_tensor(target, "target", device)
    is_soft = target.is_floating_point()
    if target.shape != (shape if is_soft else row_shape):
        raise ValueError(
            f"target must be integer class ids of shape {row_shape} or floating-point scores of "
            f"shape {tuple(shape)}, got {target.dtype} of shape {tuple(target.shape)}"
        )
    if not is_soft:
        target = target if len(shape) == 2 else checks.flatten_rows(target, "target", row_shape)
        target = checks.check_ids(target, "target")
    elif target_margin is not None:
        raise ValueError("target_margin needs class ids as the target, not soft scores")
    else:
        target = _flatten_positions(checks.check_floats(target, "target"))

    if group is not None:
        group = checks.check_group(group, row_shape, device)
    if weight is not None:
        weight = check_class_vector(weight, "weight", classes, input)
    if logit_offset is not None:
        logit_offset = check_class_vector(logit_offset, "logit_offset", classes, input)
    if target_margin is not None:
        target_margin = check_class_vector(target_margin, "target_margin", classes, input)
    if sample_weight is not None:
        sample_weight = checks.check_numbers(sample_weight, "sample_weight", input)
        sample_weight = checks.check_per_row(sample_weight, "sample_weight", row_shape)
    if prior is not None:
        prior = _check_prior(prior, classes, input, is_binary)
    if curriculum is not None:
        curriculum = _check_curriculum(curriculum, input)
    biases = []
    if type(bias_logits) is not tuple or bias_logits:
        biases = [_check_bias_logits(logits, input) for logits in as_chain(bias_logits)]
    if is_soft and target.requires_grad and (biases or prior is not None):
        target = target.detach()
    overwrites = overwrite_logits and not torch.compiler.is_compiling() and can_overwrite(input)
    kind = DisposableRows if overwrites else Rows
    return kind(
        input if len(shape) == 2 else _flatten_positions(input),
        target,
        group,
        weight,
        sample_weight,
        logit_offset,
        target_margin,
        prior,
        curriculum,
        biases,
        num_groups,
        ignore_index if type(ignore_index) is int else as_integer(ignore_index, "ignore_index"),
        float(label_smoothing),
        float(logit_scale),
        is_binary,
        counts_weights and weight is not None and not is_soft and num_groups == 1 and group is None,
    )


def as_chain(bias_logits: Tensor | Sequence[Tensor] | None) -> list[Tensor]:
    if bias_logits is None:
        return []
    return [bias_logits] if isinstance(bias_logits, Tensor) else list(bias_logits)


def check_label_smoothing(label_smoothing: float) -> None:
    refuse_gradient(label_smoothing, "label_smoothing")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be in [0, 1], got {label_smoothing}")


def _flatten_positions(matrix: Tensor) -> Tensor:
    if matrix.ndim == 2:
        return matrix
    return matrix.unsqueeze(0) if matrix.ndim == 1 else matrix.flatten(2)


def check_class_vector(vector: Any, name: str, classes: int, input: Tensor) -> Tensor:
    if not isinstance(vector, Tensor):
        vector = in_id_order(vector, name, classes, omits_zeros=False)
    vector = checks.check_numbers(vector, name, input)
    if vector.shape != (classes,):
        raise ValueError(
            f"{name} must have one value for each of the {classes} classes of input, "
            f"got shape {tuple(vector.shape)}"
        )
    return vector.contiguous()


def _check_bias_logits(logits: Any, input: Tensor) -> Tensor:
    logits = checks.check_floats(logits, "bias_logits", input.device)
    if logits.shape != input.shape:
        raise ValueError(
            f"bias_logits must have the shape of the logits, {tuple(input.shape)}, "
            f"got {tuple(logits.shape)}"
        )
    return _flatten_positions(logits.detach() if logits.requires_grad else logits)


def _check_prior(prior: Any, classes: int, input: Tensor, is_binary: bool) -> Tensor:
    if not isinstance(prior, Tensor):
        prior = in_id_order(prior, "prior", classes, omits_zeros=True)
    prior = checks.check_numbers(prior, "prior", input).detach()
    given = tuple(prior.shape)
    if prior.ndim == 1 and input.ndim > 2:
        # A vector runs along the classes, not along the last dimension.
        prior = prior.reshape(-1, *[1] * (input.ndim - 2))
    sizes = zip(reversed(prior.shape), reversed(input.shape), strict=False)
    if prior.ndim > input.ndim or any(size != 1 and size != full for size, full in sizes):
        raise ValueError(
            f"prior must have shape ({classes},) or broadcast to {tuple(input.shape)}, got {given}"
        )
    # Checking a prior per row would cost another pass; a negative one gives a NaN loss.
    if given == (classes,) and can_read(prior):
        lowest, highest = map(float, torch.func.debug_unwrap(prior).aminmax())
        if not 0 <= lowest <= highest <= (1 if is_binary else math.inf):
            raise ValueError(
                f"prior must hold probabilities, got values from {lowest} to {highest}"
            )
    return _flatten_positions(prior.expand_as(input))


def _check_curriculum(curriculum: Any, input: Tensor) -> Tensor:
    dtype = compute_type(input.dtype)
    if isinstance(curriculum, Tensor):
        curriculum = checks.check_tensor(curriculum, "curriculum").resolve_neg()
        if curriculum.numel() != 1:
            raise ValueError(f"curriculum must be one number, got shape {tuple(curriculum.shape)}")
        return curriculum.detach().reshape(()).to(input.device, dtype)
    if not 0 <= curriculum <= 1:
        raise ValueError(f"curriculum must be in [0, 1], got {curriculum}")
    if torch.compiler.is_compiling():
        # In a product the number stays symbolic; as a fill value it would compile once per value.
        return input.new_ones((), dtype=dtype) * curriculum
    return input.new_full((), curriculum, dtype=dtype)


def _check_op_arguments(rows: Rows) -> Rows:
    if rows.num_groups != 0 or rows.group is not None:
        checks.check_num_groups(rows.num_groups)
    if rows.num_groups > 1 and rows.group is None:
        raise ValueError("more than one group needs the group ids")
    return make_rows(**rows._asdict())


CROSS_ENTROPY = Family("cross_entropy", SCHEMA, Rows, _check_op_arguments, reference)
