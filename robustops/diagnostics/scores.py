"""How a trained model is scored."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from robustops.diagnostics.data import Data, batches
from robustops.diagnostics.seeds import seeded
from robustops.evaluation import Evaluation, evaluate
from robustops.evaluation.scoring import RowLoss
from robustops.support.modes import preserved_modes

type Score = Callable[[Any, Any], float]
"""`score(model, data)` returns one number."""


def choose_score(
    score: Score | None, loss: RowLoss | None, ignore_index: int | None = None
) -> Score:
    """The user's score, or else accuracy under `loss`, or R squared for `"squared"`."""
    if score is None:
        return _r_squared if loss == "squared" else partial(_accuracy, loss, ignore_index)
    if loss is not None:
        raise ValueError("loss only chooses the default score, so give one of the two")
    return score


def choose_error(error: Score | None, loss: RowLoss | None) -> Score:
    """The user's error, or else the share of wrong rows, or a regression's loss."""
    return choose_score(error, loss) if error is not None else partial(_error, loss)


@torch.no_grad()
def measure(score: Score, model: nn.Module, data: Data, seed: int) -> float:
    with seeded(seed, "score"), preserved_modes(model):
        model.eval()
        return float(score(model, data))


def _evaluate_alone(
    model: nn.Module, data: Data, loss: RowLoss | None, ignore_index: int | None = None
) -> Evaluation:
    """Evaluate without the other ranks: a diagnostic often runs on one rank only."""
    return evaluate(model, batches(data), loss=loss, ignore_index=ignore_index, synchronize=False)


def _accuracy(
    loss: RowLoss | None, ignore_index: int | None, model: nn.Module, data: Data
) -> float:
    accuracy = _evaluate_alone(model, data, loss, ignore_index).accuracy
    if math.isnan(accuracy):
        raise ValueError(f'{loss} has no accuracy; pass loss="squared" for R squared, or score=')
    return accuracy


def _r_squared(model: nn.Module, data: Data) -> float:
    targets = torch.cat([torch.as_tensor(batch[1]).cpu() for batch in batches(data)]).double()
    variance = float(targets.var(0, correction=0).mean())
    if variance == 0:
        raise ValueError("the targets are constant, so R squared does not exist; pass score=")
    return 1 - _evaluate_alone(model, data, "squared").loss / variance


def _error(loss: RowLoss | None, model: nn.Module, data: Data) -> float:
    result = _evaluate_alone(model, data, loss)
    return result.loss if math.isnan(result.accuracy) else 1 - result.accuracy
