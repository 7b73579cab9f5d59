"""The batch convention shared by `Trainer` and `evaluate`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from robustops.support.trees import map_leaves


class Batch(NamedTuple):
    """What an `unpack` function makes of a loader's batch.

    Attributes:
        input: given to the model; a tuple or list as arguments, a mapping as keywords.
        target: class indices, or floating-point scores or values.
        group: one id per sample, or per row of a dense target.
        bias_inputs: one input for each biased model, which otherwise get `input`.
        bias_logits: ready-made logits of biased models, ahead of those that are trained.
        prior: fixed probabilities for `GGDLoss`.

    >>> def unpack(row):
    ...     return Batch(row["image"], row["label"], group=row["place"])
    >>> unpack({"image": torch.ones(2, 3), "label": torch.arange(2), "place": None}).target
    tensor([0, 1])
    """

    input: Any
    target: Tensor
    group: Tensor | None = None
    bias_inputs: Sequence[Any] | None = None
    bias_logits: Tensor | Sequence[Tensor] = ()
    prior: Tensor | None = None


type Unpack = Callable[[Any], Batch | Sequence[Any]]


def read_batch(batch: Any, unpack: Unpack | None, device: torch.device) -> Batch:
    """A `Batch` with its labels on `device`. The inputs move when they are used."""
    if unpack is not None:
        batch = unpack(batch)
    is_sequence = isinstance(batch, tuple | list)
    if not (isinstance(batch, Batch) or (is_sequence and len(batch) in (2, 3))):
        size = f" of length {len(batch)}" if is_sequence else ""
        raise TypeError(
            "a batch must be (input, target), (input, target, group) or a Batch, "
            f"got a {type(batch).__name__}{size}; pass unpack= a function that makes one of these"
        )
    target = as_labels(batch[1], "target", device)
    group = None if len(batch) == 2 or batch[2] is None else as_labels(batch[2], "group", device)
    return Batch(batch[0], target, group, *batch[3:])


def as_labels(labels: Any, name: str, device: torch.device) -> Tensor:
    if not isinstance(labels, Tensor):
        try:
            labels = torch.tensor(labels.tolist() if hasattr(labels, "tolist") else labels)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"{name} must hold numbers ({error}); make_groups turns strings into ids"
            ) from None
    return cast(Tensor, to_device(labels, device))


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        if value.device == device:
            return value
        if device.type == "cuda" and _is_pageable(value):
            # A copy from pageable memory waits for the GPU, whatever non_blocking says.
            value = torch.empty_like(value, pin_memory=True).copy_(value)
        # A copy to the host must be waited for; one from it is ordered by the stream.
        return value.to(device, non_blocking=value.is_cpu)
    if hasattr(value, "to"):
        return value.to(device)
    return map_leaves(lambda leaf: to_device(leaf, device) if hasattr(leaf, "to") else leaf, value)


def _is_pageable(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return is_plain and tensor.is_cpu and not tensor.is_pinned()


def predict(model: nn.Module, input: Any, device: torch.device) -> Tensor:
    """The model's logits for a batch's input."""
    return logits_of(run_model(model, input, device))


def run_model(model: nn.Module, input: Any, device: torch.device) -> Any:
    # A tokenizer's mapping has a `to` of its own, which waits for the GPU and works in place.
    input = to_device(dict(input) if isinstance(input, Mapping) else input, device)
    if type(input) in (tuple, list):
        return model(*input)
    return model(**input) if isinstance(input, Mapping) else model(input)


def logits_of(output: Any) -> Tensor:
    """Transformers' models call them `logits`, and torchvision's segmentation models `out`."""
    if isinstance(output, Mapping):
        for key in ("logits", "out"):
            if key in output:
                return cast(Tensor, output[key])
    return cast(Tensor, getattr(output, "logits", output))
