"""A loss benchmark's cell, and the tensors that it describes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SEQUENCES = {
    "tokens": lambda leaf: leaf.transpose(1, 2),
    "shifted tokens": lambda leaf: leaf[:, :-1].transpose(1, 2),
}


class Problem(NamedTuple):
    """`shape` is the logits' shape as the loss sees it, with the classes second."""

    method: str
    shape: tuple[int, ...]
    groups: int = 0
    # Comma-separated options, layouts and interfaces; `make_data` and `contenders` read them.
    variant: str = ""
    dtype: str = "float32"
    threads: int | None = None

    def has(self, feature: str) -> bool:
        return feature in self.variant.split(", ")

    def is_by_element(self) -> bool:
        """Whether it has no use for class ids."""
        return self.method.endswith(("group_reduce", "sigmoid", "squared"))

    def __str__(self) -> str:
        size = "x".join(map(str, self.shape)) + (f" ({self.groups})" if self.groups else "")
        dtype = "" if self.dtype == "float32" else self.dtype
        threads = {None: "", 1: "1 thread"}.get(self.threads, f"{self.threads} threads")
        return ", ".join(filter(None, (self.method, size, self.variant, dtype, threads)))


class Data(NamedTuple):
    # What a model would output, and the view of it that the loss is given.
    leaf: Tensor
    logits: Callable[[], Tensor]
    target: Tensor
    group: Tensor
    num_groups: int
    class_counts: Tensor
    # Those of `F.cross_entropy`.
    options: dict[str, Any]


def make_data(problem: Problem, device: torch.device) -> Data:
    torch.manual_seed(0)
    (rows, classes, *positions), dtype = problem.shape, getattr(torch, problem.dtype)
    layout = next((name for name in _SEQUENCES if problem.has(name)), None)
    stored = problem.shape
    if layout is not None:
        stored = (rows, positions[0] + (layout == "shifted tokens"), classes)
    with device:
        leaf = torch.randn(stored, dtype=dtype)
        if problem.has("channels last"):
            leaf = leaf.to(memory_format=torch.channels_last)
        target = torch.randint(classes, (rows, *positions))
        if problem.has("ignored rows"):
            target[torch.rand(target.shape) < 0.25] = -100
        if problem.has("soft targets"):
            target = torch.randn(problem.shape, dtype=dtype).softmax(1)
        if problem.has("sparse scores"):
            target = torch.rand_like(leaf) * (torch.rand_like(leaf) < 0.002)
        group = torch.randint(max(problem.groups, 1), (rows,))
        if problem.has("one dominant group"):
            group[torch.rand(rows) < 0.99] = 0
        options: dict[str, Any] = {}
        if problem.has("class weights"):
            options["weight"] = torch.rand(classes, dtype=dtype) + 0.5
        if problem.has("smoothing"):
            options["label_smoothing"] = 0.1
        if problem.has("no reduction"):
            options["reduction"] = "none"
        class_counts = torch.linspace(1000, 10, classes)
    view = _SEQUENCES.get(layout or "", lambda leaf: leaf)
    leaf.requires_grad_()
    return Data(leaf, lambda: view(leaf), target, group, problem.groups, class_counts, options)
