"""The per-step path: joins a model's tensors to one mean for as long as neither moves."""

from collections.abc import Collection
from operator import attrgetter, is_

import torch
from torch import Tensor, nn

from robustops.averaging.matching import Owners
from robustops.averaging.mean import Mean
from robustops.averaging.model_tensors import ModelTensors, Reader
from robustops.ops.average_plan import NO_DITHER, Fingerprint, Plan
from robustops.support.modes import merge_targets
from robustops.support.shards import is_sharded, local_shard


class Binding:
    """Holds none of the model's tensors, so a model that is moved frees its old memory."""

    def __init__(
        self, model: ModelTensors, names: Owners, mean: Mean, never_merged: Collection[nn.Module]
    ) -> None:
        slots = model.slots
        blended = [name for name in mean.tensors if not slots[name].is_copied]
        copied = [name for name in mean.tensors if slots[name].is_copied]
        ties = {name: stored for name, stored in names.items() if stored and stored != name}
        self._model = model
        self._averaged = Reader(slots[name] for name in blended + copied)
        self._aliases = Reader(slots[name] for name in ties)
        self._originals = Reader(slots[name] for name in ties.values())
        self._frozen = Reader(
            slots[name] for name, stored in names.items() if not stored and slots[name].is_parameter
        )
        self._is_sharded = any(map(is_sharded, self._averaged.tensors()))
        averaged = set(map(id, self._averaged.tensors()))
        self._merging = [
            module
            for module in model.root.modules()
            if module not in never_merged and averaged.intersection(map(id, merge_targets(module)))
        ]
        self._averages = [mean.tensors[name] for name in blended]
        self._copies = [mean.tensors[name] for name in copied]
        values = self.values()
        self._plan = Plan(self._averages, values[: len(blended)])
        self._copy_plan = Plan(self._copies, values[len(blended) :])
        self._fingerprint = Fingerprint(values)
        self.is_on_gpu = any(value.is_cuda for value in values)

    def values(self) -> list[Tensor]:
        tensors = self._averaged.tensors()
        if not self._is_sharded:
            return tensors
        with torch.no_grad():
            return list(map(local_shard, tensors))

    def current_values(self) -> list[Tensor] | None:
        """The tensors to average, or None if anything has changed or may be merged into them."""
        if self._merging and not all(map(attrgetter("training"), self._merging)):
            return None
        try:
            if not self._model.is_current():
                return None
            values = self.values()
            is_current = (
                self._fingerprint.matches(values)
                and all(map(is_, self._aliases.tensors(), self._originals.tensors()))
                and not any(map(attrgetter("requires_grad"), self._frozen.tensors()))
                and self._plan.is_on_current_backend()
            )
        except (KeyError, TypeError, AttributeError):
            # A slot has been deleted, or set to None.
            return None
        return values if is_current else None

    def run(self, values: list[Tensor], weight: float, dither: float) -> None:
        # No version counter moves, since these averages are never handed out.
        if self._copies:
            count = len(self._averages)
            self._copy_plan.run(self._copies, values[count:], 1.0, NO_DITHER)
            values = values[:count]
        self._plan.run(self._averages, values, weight, dither)
