"""Fused losses and weight averages for rare groups, rare classes, shortcuts and new domains."""

from robustops import stored_names  # noqa: F401
from robustops.averaging import (
    SWAD,
    Averager,
    WeightAverage,
    Window,
    freeze_batch_norm,
    update_batch_norm,
)
from robustops.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from robustops.data import BalancedSampler, Batch, Groups, make_groups
from robustops.evaluation import Evaluation, GroupMetrics, evaluate
from robustops.kernels import backend_name, use_backend
from robustops.losses import (
    Criterion,
    CrossEntropyLoss,
    GGDLoss,
    GroupCVaRLoss,
    GroupDROLoss,
    LogitAdjustedLoss,
    PairwiseMarginLoss,
    TauSearch,
    accumulate,
    adjust_logits,
    choose_tau,
    normalize_logits,
    prior_offset,
    self_ensemble_twin,
)
from robustops.ops.average import average_
from robustops.ops.cross_entropy import cross_entropy, group_cross_entropy
from robustops.ops.debias import (
    debiased_binary_cross_entropy,
    debiased_cross_entropy,
    pseudo_labels,
)
from robustops.ops.group_reduce import GroupLoss, group_reduce
from robustops.support.parallel import sync_gradients
from robustops.training import AdjustedModel, History, ImportanceWeightedLoss, Trainer

__version__ = "0.2.0"

__all__ = [
    "SWAD",
    "AdjustedModel",
    "Averager",
    "BalancedSampler",
    "Batch",
    "CheckpointError",
    "Criterion",
    "CrossEntropyLoss",
    "Evaluation",
    "GGDLoss",
    "GroupCVaRLoss",
    "GroupDROLoss",
    "GroupLoss",
    "GroupMetrics",
    "Groups",
    "History",
    "ImportanceWeightedLoss",
    "LogitAdjustedLoss",
    "PairwiseMarginLoss",
    "TauSearch",
    "Trainer",
    "WeightAverage",
    "Window",
    "accumulate",
    "adjust_logits",
    "average_",
    "backend_name",
    "choose_tau",
    "cross_entropy",
    "debiased_binary_cross_entropy",
    "debiased_cross_entropy",
    "evaluate",
    "freeze_batch_norm",
    "group_cross_entropy",
    "group_reduce",
    "load_checkpoint",
    "make_groups",
    "normalize_logits",
    "prior_offset",
    "pseudo_labels",
    "save_checkpoint",
    "self_ensemble_twin",
    "sync_gradients",
    "update_batch_norm",
    "use_backend",
]
