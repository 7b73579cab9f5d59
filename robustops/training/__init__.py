"""A thin trainer, and its parts for hand-written loops."""

from robustops.training.accumulation import accumulate
from robustops.training.adjusted import AdjustedModel
from robustops.training.batches import Batch
from robustops.training.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from robustops.training.evaluation import evaluate
from robustops.training.groups import Groups, make_groups
from robustops.training.history import History
from robustops.training.importance import ImportanceWeightedLoss
from robustops.training.metrics import GroupMetrics
from robustops.training.parallel import sync_gradients
from robustops.training.results import Evaluation
from robustops.training.sampling import BalancedSampler
from robustops.training.trainer import Trainer

__all__ = [
    "AdjustedModel",
    "BalancedSampler",
    "Batch",
    "CheckpointError",
    "Evaluation",
    "GroupMetrics",
    "Groups",
    "History",
    "ImportanceWeightedLoss",
    "Trainer",
    "accumulate",
    "evaluate",
    "load_checkpoint",
    "make_groups",
    "save_checkpoint",
    "sync_gradients",
]
