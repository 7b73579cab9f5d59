"""Scores rows, tallies them by group and class, and summarises the tallies."""

from robustops.evaluation.metrics import GroupMetrics
from robustops.evaluation.results import Evaluation
from robustops.evaluation.running import evaluate

__all__ = ["Evaluation", "GroupMetrics", "evaluate"]
