"""The methods as drop-in criteria: their state and formulas, with no device code."""

from robustops.losses.any_loss import accumulate
from robustops.losses.criterion import Criterion
from robustops.losses.cross_entropy import CrossEntropyLoss
from robustops.losses.ggd import GGDLoss, self_ensemble_twin
from robustops.losses.group_dro import GroupCVaRLoss, GroupDROLoss
from robustops.losses.margins import LogitAdjustedLoss, PairwiseMarginLoss, prior_offset
from robustops.losses.post_hoc import TauSearch, adjust_logits, choose_tau, normalize_logits

__all__ = [
    "Criterion",
    "CrossEntropyLoss",
    "GGDLoss",
    "GroupCVaRLoss",
    "GroupDROLoss",
    "LogitAdjustedLoss",
    "PairwiseMarginLoss",
    "TauSearch",
    "accumulate",
    "adjust_logits",
    "choose_tau",
    "normalize_logits",
    "prior_offset",
    "self_ensemble_twin",
]
