"""A thin trainer. `AdjustedModel` and `ImportanceWeightedLoss` are here since pickles say so."""

from robustops.training.adjusted import AdjustedModel
from robustops.training.history import History
from robustops.training.importance import ImportanceWeightedLoss
from robustops.training.trainer import Trainer

__all__ = ["AdjustedModel", "History", "ImportanceWeightedLoss", "Trainer"]
