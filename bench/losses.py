"""The contenders of a loss benchmark, and one forward and backward step of each."""

import functools
from collections.abc import Callable
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.methods import METHODS
from bench.problems import Problem, make_data
from bench.tables import Contenders, Role, Step

Loss = Callable[[Tensor], Tensor]


class _Empty(torch.autograd.Function):
    """The least that a Python autograd op can cost."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, logits: Tensor) -> Tensor:
        ctx.save_for_backward(logits)
        return logits.new_empty(())

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, upstream: Tensor) -> Tensor:
        return torch.empty_like(ctx.saved_tensors[0])


class Cell:
    """One problem's tensors, and the steps that are timed on them."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.problem, self.data = problem, make_data(problem, device)
        self.pair = METHODS[problem.method](self.data)
        self.upstream = None
        if problem.has("no reduction"):
            self.upstream = torch.rand(self.data.target.shape, device=device)

    def step(self, loss: Loss, is_compiled: bool = False) -> Step:
        leaves, logits, upstream = (
            (self.data.leaf, *self.pair.biases),
            self.data.logits,
            self.upstream,
        )

        def forward() -> Tensor:
            return loss(logits())

        if is_compiled:
            forward = torch.compile(forward, fullgraph=True, dynamic=False)
        if self.problem.has("no_grad"):
            return torch.no_grad()(forward)

        def forward_and_backward() -> None:
            forward().backward(upstream)
            for leaf in leaves:
                leaf.grad = None

        return forward_and_backward

    def ours(self) -> Step:
        loss = self.pair.ours
        if self.problem.has("overwrite_logits"):
            loss = functools.partial(loss, overwrite_logits=True)
        return self.step(loss, self.problem.has("compiled"))

    def contenders(self) -> Contenders:
        def plain(logits: Tensor) -> Tensor:
            return self.pair.plain(logits, F.cross_entropy)

        torch.compiler.reset()
        ours, eager, compiled = self.ours(), self.step(plain), self.step(plain, is_compiled=True)
        result: Contenders = [
            ("robustops", "ours", ours),
            # Inside a compiled function, eager PyTorch is not to be had.
            ("eager", "context" if self.problem.has("compiled") else "peer", eager),
            ("compiled", "peer", compiled),
        ]
        if self.data.leaf.is_cuda:
            result += [
                ("eager, graphed", "peer", _graphed(eager)),
                ("compiled, graphed", "peer", _graphed(compiled)),
                ("robustops, graphed", "context", _graphed(ours)),
                *self._liger(),
            ]
        return [*result, ("memory floor", "floor", self._memory_floor()), self._dispatch_floor()]

    def _liger(self) -> Contenders:
        target = self.data.target
        if target.ndim > 1 or self.problem.is_by_element() or not find_spec("liger_kernel"):
            return []
        from liger_kernel.transformers.functional import liger_cross_entropy

        # Liger overwrites the logits with their gradient, which changes no contender's time.
        return [("Liger", "peer", self.step(lambda z: self.pair.plain(z, liger_cross_entropy)))]

    def _dispatch_floor(self) -> tuple[str, Role, Step]:
        """On one element, so that it holds no allocation."""
        tiny = Cell(Problem("cross_entropy", (1, 1)), self.data.leaf.device)
        tiny.problem = self.problem
        if self.problem.has("compiled"):
            return "empty Function", "floor", tiny.step(torch.sum, is_compiled=True)
        return "empty Function", "floor", tiny.step(_Empty.apply)

    def _memory_floor(self) -> Step:
        """Each pass reads every input once, and a gradient is written to memory already mapped."""
        leaf, target, group = self.data.leaf, self.data.target, self.data.group
        inputs = [leaf, *self.pair.biases, *[group] * bool(self.problem.groups)]
        if not self.problem.is_by_element():
            inputs.append(target)
        words = [_as_words(tensor) for tensor in inputs]
        if self.problem.has("no_grad"):
            return lambda: [tensor.sum() for tensor in words]
        gradients = [
            torch.empty_like(copy) if tensor.requires_grad else None
            for tensor, copy in zip(inputs, words, strict=True)
        ]

        def step() -> None:
            for tensor in words:
                tensor.sum()
            for tensor, gradient in zip(words, gradients, strict=True):
                tensor.sum() if gradient is None else gradient.copy_(tensor)

        return step


def _as_words(tensor: Tensor) -> Tensor:
    """Ones in as many bytes, so that neither conversions nor subnormals count as memory time."""
    return torch.ones(tensor.nbytes // 4, device=tensor.device)


def _graphed(step: Step) -> Step:
    """Replay a step from a CUDA graph. It must first run on a side stream."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay
