"""Model selection and early stopping."""

import math
from collections.abc import Callable
from typing import Any, Literal

from torch import nn

from robustops.evaluation.results import Evaluation
from robustops.support.trees import snapshot
from robustops.training.history import FIGURES

type SelectBy = (
    Literal[
        "worst_group_accuracy", "balanced_accuracy", "accuracy", "worst_group_loss", "loss", "last"
    ]
    | Callable[[Evaluation], float]
    | None
)


class Selection:
    """Tracks the best validation, and keeps the weights of `model` from it if there is one.

    Attributes:
        by_task: false in a run that 0.2 began, whose best score was of that release's figures.
    """

    checkpoint_kind = "Selection"

    def __init__(self, model: nn.Module | None, select_by: SelectBy, patience: int | None) -> None:
        names = (*FIGURES, "last")
        if not (select_by is None or callable(select_by) or select_by in names):
            raise ValueError(f"select_by must be a function or one of {names}, got {select_by!r}")
        if select_by == "last":  # the default figure still serves patience and the history
            model = select_by = None
        self._model, self._select_by, self._patience = model, select_by, patience
        self._best: tuple[float, float] | None = None
        self._since_best, self.by_task = 0, True
        self.weights: dict[str, Any] | None = None

    @property
    def should_stop(self) -> bool:
        return self._patience is not None and self._since_best >= self._patience

    def score(self, result: Evaluation) -> float:
        """Higher is better."""
        if callable(self._select_by):
            return float(self._select_by(result))
        was_by_loss = not self.by_task and self._best is not None and len(set(self._best)) == 1
        if self._select_by == "loss" or (self._select_by is None and was_by_loss):
            return -result.loss
        if self._select_by is None:
            figures = (
                result.worst_group_accuracy,
                result.balanced_accuracy,
                -result.worst_group_loss,
            )
            return next((figure for figure in figures if not math.isnan(figure)), -result.loss)
        figure: float = getattr(result, self._select_by)
        if math.isnan(figure) and not math.isnan(result.loss):
            raise ValueError(
                f"select_by={self._select_by!r} needs validation batches with class targets for "
                "an accuracy, and with groups for the worst group"
            )
        return -figure if self._select_by == "worst_group_loss" else figure

    def offer(self, result: Evaluation) -> bool:
        """Whether this is the best so far. Accuracies often tie; the loss then decides."""
        standing = (self.score(result), -result.loss)
        if any(map(math.isnan, standing)) or (self._best is not None and standing <= self._best):
            self._since_best += 1
            return False
        self._best, self._since_best = standing, 0
        if self._model is not None:
            self.weights = None  # free the old copy first
            self.weights = snapshot(self._model.state_dict())
        return True

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self._best,
            "since_best": self._since_best,
            "weights": self.weights,
            "by_task": self.by_task,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._since_best = state["best"], state["since_best"]
        self.weights, self.by_task = state["weights"], state.get("by_task", self._best is None)
