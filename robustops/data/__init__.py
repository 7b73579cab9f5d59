"""Batches, groups, samplers and the stream of a run's steps."""

from robustops.data.batches import Batch
from robustops.data.groups import Groups, make_groups
from robustops.data.sampling import BalancedSampler

__all__ = ["BalancedSampler", "Batch", "Groups", "make_groups"]
