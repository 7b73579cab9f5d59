"""How a trained model is scored."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from robustops.data.batches import Unpack
from robustops.diagnostics.helpers.data import Data, batches
from robustops.diagnostics.helpers.seeds import seeded
from robustops.evaluation import Evaluation, evaluate
from robustops.evaluation.scoring import RowLoss, plain_loss
from robustops.support.modes import preserved_modes

type Score = Callable[[Any, Any], float]
"""`score(model, data)` returns one number."""


@dataclass
class Evaluator:
    """`evaluate` without the other ranks, since a diagnostic often runs on one rank only."""

    loss: RowLoss | None
    ignore_index: int | None = None
    unpack: Unpack | None = None

    def __call__(self, model: nn.Module, data: Data) -> Evaluation:
        result = evaluate(
            model,
            batches(data),
            loss=self.loss,
            unpack=self.unpack,
            ignore_index=self.ignore_index,
            synchronize=False,
        )
        if self.loss is None and result.num_labels:
            # These are logits, even if a damaged copy's are so small as to look like probabilities.
            self.loss = "softmax"
        return result


def choose_score(
    score: Score | None, loss: RowLoss | None, ignore_index: int | None = None
) -> Score:
    """The user's score, or else accuracy under `loss`, or R squared for `"squared"`."""
    if score is None:
        is_regression = plain_loss(loss) == "squared"
        return _r_squared if is_regression else partial(_accuracy, Evaluator(loss, ignore_index))
    if loss is not None:
        raise ValueError("loss only chooses the default score, so give one of the two")
    return score


def choose_error(error: Score | None, loss: RowLoss | None) -> Score:
    """The user's error, or else the share of wrong rows, or a regression's loss."""
    return choose_score(error, loss) if error is not None else partial(_error, Evaluator(loss))


@torch.no_grad()
def measure(score: Score, model: nn.Module, data: Data, seed: int) -> float:
    with seeded(seed, "score"), preserved_modes(model):
        model.eval()
        return float(score(model, data))


def _accuracy(evaluator: Evaluator, model: nn.Module, data: Data) -> float:
    accuracy = evaluator(model, data).accuracy
    if math.isnan(accuracy):
        raise ValueError(
            f'{evaluator.loss} has no accuracy; pass loss="squared" for R squared, or score='
        )
    return accuracy


def _r_squared(model: nn.Module, data: Data) -> float:
    targets = torch.cat([torch.as_tensor(batch[1]).cpu() for batch in batches(data)]).double()
    variance = float(targets.var(0, correction=0).mean())
    if variance == 0:
        raise ValueError("the targets are constant, so R squared does not exist; pass score=")
    return 1 - Evaluator("squared")(model, data).loss / variance


def _error(evaluator: Evaluator, model: nn.Module, data: Data) -> float:
    result = evaluator(model, data)
    return result.loss if math.isnan(result.accuracy) else 1 - result.accuracy
