"""Checks a batch of logits and its options."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from robustops.kernels.interface import Rows
from robustops.ops import checks
from robustops.support.assertions import can_read
from robustops.support.dtypes import compute_type
from robustops.support.numbers import as_integer, in_id_order, refuse_gradient


def check_rows(rows: Rows) -> Rows:
    """Check a batch as a user gave it, and return it in the form that the kernels read."""
    input = checks.check_floats(rows.input, "input")
    shape, device = input.shape, input.device
    if not shape:
        raise ValueError("input must have a class dimension, got a scalar")
    classes, row_shape = (shape[1], (shape[0], *shape[2:])) if len(shape) > 1 else (shape[0], ())
    if not 1 <= classes <= checks.MAX_CLASSES:
        raise ValueError(f"input must have 1 to {checks.MAX_CLASSES} classes, got {classes}")
    check_label_smoothing(rows.label_smoothing)
    if rows.is_binary:
        _check_binary(rows)
    target = _check_target(rows, row_shape)
    group, sample_weight, prior = rows.group, rows.sample_weight, rows.prior
    if group is not None:
        group = checks.check_group(group, row_shape, device)
    if sample_weight is not None:
        sample_weight = checks.check_numbers(sample_weight, "sample_weight", input)
        sample_weight = checks.check_per_row(sample_weight, "sample_weight", row_shape)
    if prior is not None:
        prior = _check_prior(prior, classes, input, rows.is_binary)
    if rows.is_debiased() and target.requires_grad:
        target = target.detach()
    return Rows(
        _flatten_positions(input),
        target,
        group,
        _class_vector(rows.weight, "weight", classes, input),
        sample_weight,
        _class_vector(rows.logit_offset, "logit_offset", classes, input),
        _class_vector(rows.target_margin, "target_margin", classes, input),
        prior,
        None if rows.curriculum is None else _check_curriculum(rows.curriculum, input),
        tuple([_check_bias_logits(logits, input) for logits in rows.bias_logits]),
        checks.check_grouping(rows.num_groups, group),
        as_integer(rows.ignore_index, "ignore_index"),
        float(rows.label_smoothing),
        float(rows.logit_scale),
        rows.is_binary,
        rows.counts_weights,
        rows.host_curriculum,
    )


def _check_binary(rows: Rows) -> None:
    vectors = (rows.weight, rows.logit_offset, rows.target_margin)
    if rows.label_smoothing or rows.logit_scale != 1 or any(x is not None for x in vectors):
        raise ValueError(
            "the binary loss takes no weight, label_smoothing, logit_offset or target_margin"
        )
    if rows.input.ndim == 1:
        raise ValueError(
            "the binary loss needs logits of shape (N, C); for one per row pass (N, 1)"
        )


def _check_target(rows: Rows, row_shape: tuple[int, ...]) -> Tensor:
    target = checks.check_tensor(rows.target, "target", rows.input.device)
    shape, is_soft = rows.input.shape, target.is_floating_point()
    if not (is_soft or row_shape) and target.shape == (1,):
        target = target.squeeze(0)
    if target.shape != (shape if is_soft else row_shape):
        raise ValueError(
            f"target must be integer class ids of shape {row_shape} or floating-point scores of "
            f"shape {tuple(shape)}, got {target.dtype} of shape {tuple(target.shape)}"
        )
    if not is_soft:
        return checks.check_ids(checks.flatten_rows(target, "target", row_shape), "target")
    if rows.target_margin is not None:
        raise ValueError("target_margin needs class ids as the target, not soft scores")
    if as_integer(rows.ignore_index, "ignore_index") >= 0:
        raise ValueError(
            f"ignore_index={rows.ignore_index} names a class id, but the target holds scores"
        )
    return _flatten_positions(checks.check_floats(target, "target"))


def refuse_one_class(input: Any, target: Any, remedy: str) -> None:
    """A softmax over one class is constant, so the model would learn nothing."""
    shape = getattr(input, "shape", ())
    if shape[1:2] == (1,) or (len(shape) == 1 and getattr(target, "shape", None) == shape):
        raise ValueError(
            f"input of shape {tuple(shape)} has one value for each row, and a softmax over one "
            f"class is constant; {remedy}"
            + ("; or for one sample's logits, unsqueeze(0)" if len(shape) == 1 else "")
        )


def split_curriculum(curriculum: float | Tensor | None) -> tuple[Tensor | None, float | None]:
    """The values of `Rows.curriculum` and `Rows.host_curriculum`."""
    if curriculum is None or isinstance(curriculum, Tensor):
        return curriculum, None
    if not 0 <= curriculum <= 1:
        raise ValueError(f"curriculum must be in [0, 1], got {curriculum}")
    return None, curriculum if torch.compiler.is_compiling() else float(curriculum)


def with_curriculum_tensor(rows: Rows) -> Rows:
    if rows.host_curriculum is None:
        return rows
    # In a product the number stays symbolic; as a fill value it would compile once per value.
    share = rows.input.new_ones((), dtype=compute_type(rows.input.dtype)) * rows.host_curriculum
    return rows._replace(curriculum=share, host_curriculum=None)


def as_chain(bias_logits: Tensor | Sequence[Tensor] | None) -> tuple[Tensor, ...]:
    if bias_logits is None:
        return ()
    return (bias_logits,) if isinstance(bias_logits, Tensor) else tuple(bias_logits)


def check_label_smoothing(label_smoothing: float) -> None:
    refuse_gradient(label_smoothing, "label_smoothing")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be in [0, 1], got {label_smoothing}")


def _flatten_positions(matrix: Tensor) -> Tensor:
    if matrix.ndim in (2, 3):
        return matrix
    return matrix.unsqueeze(0) if matrix.ndim == 1 else matrix.flatten(2)


def _class_vector(vector: Any, name: str, classes: int, input: Tensor) -> Tensor | None:
    return None if vector is None else check_class_vector(vector, name, classes, input)


def check_class_vector(vector: object, name: str, classes: int, input: Tensor) -> Tensor:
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
    return _flatten_positions(_detached(logits))


def _check_prior(prior: Any, classes: int, input: Tensor, is_binary: bool) -> Tensor:
    if not isinstance(prior, Tensor):
        prior = in_id_order(prior, "prior", classes, omits_zeros=True)
    prior = _detached(checks.check_numbers(prior, "prior", input))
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
    return _flatten_positions(prior if given == input.shape else prior.expand_as(input))


def _check_curriculum(curriculum: object, input: Tensor) -> Tensor:
    curriculum = _detached(checks.check_tensor(curriculum, "curriculum").resolve_neg())
    if curriculum.numel() != 1:
        raise ValueError(f"curriculum must be one number, got shape {tuple(curriculum.shape)}")
    curriculum = curriculum.reshape(()) if curriculum.ndim else curriculum
    return curriculum.to(input.device, compute_type(input.dtype))


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor
