"""Lets pickles that name a module of version 0.2.0 open, now that the module has moved."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from robustops.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from robustops.data import BalancedSampler, Batch, Groups, make_groups
from robustops.evaluation import Evaluation, GroupMetrics, evaluate
from robustops.losses import accumulate
from robustops.ops.group_reduce import GroupLoss
from robustops.support.parallel import sync_gradients

_MOVED: dict[str, tuple[Any, ...]] = {
    "robustops.ops.reductions": (GroupLoss,),
    "robustops.training.accumulation": (accumulate,),
    "robustops.training.batches": (Batch,),
    "robustops.training.checkpoint": (CheckpointError, load_checkpoint, save_checkpoint),
    "robustops.training.evaluation": (evaluate,),
    "robustops.training.groups": (Groups, make_groups),
    "robustops.training.metrics": (GroupMetrics,),
    "robustops.training.parallel": (sync_gradients,),
    "robustops.training.results": (Evaluation,),
    "robustops.training.sampling": (BalancedSampler,),
}
# The diagnostics and the adapters load only when they are asked for.
_RENAMED = {
    f"robustops.diagnostics.{old}": f"robustops.diagnostics.{new}"
    for old, new in {
        "capacity": "capacity_sweep",
        "data": "helpers.data",
        "dimension": "intrinsic_dimension",
        "flat_minima": "flatness",
        "freedom": "degrees_of_freedom",
        "gap": "group_gap",
        "history": "plot_history",
        "layers": "layer_robustness",
        "lottery": "lottery_tickets",
        "memorization": "random_labels",
        "plane": "loss_plane",
        "prequential": "description_length",
        "subspace": "random_subspace",
    }.items()
} | {"robustops.integrations.transformers_batches": "robustops.integrations.transformers.batches"}


class _Importer(Loader):
    """Python asks it last, for a module that is not on disk."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED or name in _RENAMED else None

    def exec_module(self, module: ModuleType) -> None:
        if (name := module.__name__) in _RENAMED:
            renamed = importlib.import_module(_RENAMED[name])
            vars(module)["__getattr__"] = lambda attribute: getattr(renamed, attribute)
        else:
            vars(module).update({each.__name__: each for each in _MOVED[name]})


sys.meta_path.append(_Importer())
# `weights_only=True` imports nothing, and a user's `safe_globals` allow a class by today's name
# alone. So the old names of the records, which hold data and run no code, are allowed here.
torch.serialization.add_safe_globals(
    [
        (each, f"{module}.{each.__name__}")
        for module, moved in _MOVED.items()
        for each in moved
        if each in (Batch, Evaluation, GroupLoss, Groups)
    ]
)
