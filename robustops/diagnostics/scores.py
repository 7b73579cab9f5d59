"""How a trained model is scored."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from robustops.diagnostics.data import Data, batches
from robustops.diagnostics.seeds import seeded
from robustops.training import Evaluation, evaluate

Score = Callable[[Any, Any], float]
"""`score(model, data)` returns one number."""


def evaluate_alone(model: nn.Module, data: Data, **options: Any) -> Evaluation:
    """Evaluate without the other ranks: a diagnostic often runs on one rank only."""
    return evaluate(model, batches(data), **{"synchronize": False, **options})


def accuracy(model: nn.Module, data: Data, **options: Any) -> float:
    """Return the share of rows that the model gets right: the default `score`."""
    return evaluate_alone(model, data, **options).accuracy


def error_rate(model: nn.Module, data: Data) -> float:
    return 1 - accuracy(model, data)


@torch.no_grad()
def measure(score: Score, model: nn.Module, data: Data, seed: int) -> float:
    with seeded(seed, "score"):
        return float(score(model.eval(), data))
