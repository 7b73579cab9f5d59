"""Lottery tickets by iterative magnitude pruning."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils import prune
lazy from matplotlib.axes import Axes

from robustops.diagnostics.helpers.data import Data, as_data
from robustops.diagnostics.helpers.display import axes, progress_bar, table
from robustops.diagnostics.helpers.runs import Train, borrowed, fit, start_training
from robustops.diagnostics.helpers.scores import Score, choose_score, measure
from robustops.diagnostics.helpers.weights import (
    Initialize,
    assign,
    flatten,
    redrawn,
    slots,
    unflatten,
)
from robustops.evaluation.scoring import RowLoss


@dataclass(frozen=True, eq=False, repr=False)
class LotteryTickets:
    """By round, from the dense model on: the share of weights `remaining`, and both scores.

    `lifetimes` holds, by parameter name, the last round in which each weight was kept.
    """

    remaining: list[float]
    ticket: list[float]
    control: list[float]
    lifetimes: dict[str, Tensor]

    def masks(self, round: int = -1) -> dict[str, Tensor]:
        """Return the masks of `round` by parameter name, as `prune.custom_from_mask` takes them."""
        round = range(len(self.remaining))[round]
        return {name: lifetime >= round for name, lifetime in self.lifetimes.items()}

    def __repr__(self) -> str:
        rows = enumerate(zip(self.remaining, self.ticket, self.control, strict=True))
        return table(
            "Lottery tickets",
            ("round", "weights left", "ticket", "control"),
            (
                (str(round), f"{share:.1%}", f"{ticket:.4f}", f"{control:.4f}")
                for round, (share, ticket, control) in rows
            ),
        )

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw both scores against the share of weights left, on `ax` or a new figure."""
        ax = axes(ax, "Lottery tickets", "weights left", "test score")
        ax.plot(self.remaining, self.ticket, "o-", label="ticket")
        ax.plot(self.remaining, self.control, "s-", label="random control")
        ax.axhline(self.ticket[0], color="grey", linestyle="--", label="dense")
        ax.set_xscale("log", base=2)
        ax.xaxis.set_inverted(True)
        ax.xaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
        ax.legend()
        return ax


def lottery_tickets(
    model: nn.Module,
    train: Train,
    train_data: Data,
    test_data: Data,
    *,
    rounds: int = 10,
    rate: float = 0.2,
    parameters: Iterable[str] | None = None,
    initialize: Initialize | None = None,
    loss: RowLoss | None = None,
    score: Score | None = None,
    seed: int = 0,
    progress: bool = True,
) -> LotteryTickets:
    """Train, prune the smallest share `rate` of the weights left, rewind, and do so `rounds` times.

    A ticket is a mask with the weights that `model` holds now. Its control is the same mask on a
    fresh draw of all but the frozen parameters. It takes 2 (`rounds` + 1) calls of `train`.

    Args:
        model: holds the initial weights. Only copies of it are trained.
        train: `train(model, data)` builds its own optimiser and trains the model that it is given.
        train_data, test_data: datasets of `(input, target[, group])`, tuples of columns or loaders.
        rounds: how often to prune.
        rate: the share of the remaining weights that a round prunes.
        parameters: the names of those to prune, which are ranked together; by default all trainable
            ones with two or more axes.
        initialize: `initialize(copy)` makes a fresh draw. By default the initial values are
            shuffled.
        loss: the task, as in `evaluate`. The default score is its accuracy, or R squared for
            `"squared"`.
        score: `score(model, data)` judges a trained copy, in place of that default.
        seed: decides every random draw.
        progress: whether to show a bar.

    Returns:
        Each round's scores and masks.

    >>> def train(model, data):
    ...     torch.nn.functional.cross_entropy(model(data[:][0]), data[:][1]).backward()
    ...     torch.optim.SGD(model.parameters(), 10.0).step()
    >>> data = torch.eye(4), torch.arange(4)
    >>> lottery_tickets(torch.nn.Linear(4, 4), train, data, data, rounds=2, rate=0.5).remaining
    [1.0, 0.5, 0.25]

    Frankle and Carbin, "The Lottery Ticket Hypothesis", 2019, arXiv 1803.03635.
    """
    if rounds < 1 or not 0 < rate < 1:
        raise ValueError(f"need rounds >= 1 and 0 < rate < 1, not {rounds} and {rate}")
    if parameters is None:
        parameters = [n for n, w in model.named_parameters() if w.requires_grad and w.ndim > 1]
    elif isinstance(parameters, str):
        parameters = [parameters]
    frozen = {n: w for n, w in model.named_parameters() if not w.requires_grad}
    # Keyed by tensor, so that two names of a tied weight count once.
    prunable: dict[Tensor, str] = {model.get_parameter(name): name for name in parameters}
    names = list(prunable.values())
    lifetimes = torch.zeros_like(flatten(prunable), dtype=torch.int32)
    remaining: list[float] = []
    tickets: list[float] = []
    controls: list[float] = []

    def by_name(vector: Tensor) -> dict[str, Tensor]:
        return dict(zip(names, unflatten(vector, list(prunable)), strict=True))

    score = choose_score(score, loss)
    train_data, test_data = as_data(train_data), as_data(test_data)
    with borrowed(model, seed):
        start_training(model)  # Unmerges any adapter before the weights are masked or redrawn.
        for round in progress_bar("lottery tickets", progress, range(rounds + 1)):
            alive = lifetimes == round
            remaining.append(int(alive.sum()) / len(alive))
            ticket = copy.deepcopy(model)
            control = redrawn(model, initialize, seed, f"control {round}")
            assign(map(control.get_parameter, frozen), frozen.values())
            for candidate, scores in ((ticket, tickets), (control, controls)):
                with _pruned(candidate, by_name(alive)):
                    fit(candidate, train, train_data, seed)
                scores.append(measure(score, candidate, test_data, seed))
            if round < rounds:
                weights = flatten(map(ticket.get_parameter, names)).to(alive.device)[alive]
                kept = prune.L1Unstructured(rate).compute_mask(weights, torch.ones_like(weights))
                lifetimes[alive] += kept.int()
    return LotteryTickets(remaining, tickets, controls, by_name(lifetimes))


@contextmanager
def _pruned(model: nn.Module, masks: Mapping[str, Tensor]) -> Iterator[None]:
    """Mask parameters, in every module that shares them; on exit the masked entries are zeros."""
    by_tensor = {model.get_parameter(name): mask for name, mask in masks.items()}
    masked = [(path, name, by_tensor[w]) for path, name, w in slots(model) if w in by_tensor]
    methods = [
        (path, prune.CustomFromMask.apply(model.get_submodule(path), name, mask))
        for path, name, mask in masked
    ]

    # A parent may read a weight without calling its owner, as attention does with out_proj.
    def refresh(root: nn.Module, inputs: object) -> None:
        for path, method in methods:
            method(root.get_submodule(path), inputs)

    with model.register_forward_pre_hook(refresh):
        yield
    for path, name, _ in masked:
        prune.remove(model.get_submodule(path), name)
