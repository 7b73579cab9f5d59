"""What every weight averager does: update, swap in, copy out, save and load."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from robustops.averaging import matching
from robustops.averaging.aliases import copied_into_state_dicts
from robustops.averaging.binding import Binding
from robustops.averaging.derived import preserved_caches, rederive
from robustops.averaging.finite import check_finite
from robustops.averaging.mean import Mean, combined, dither, laid_out_like
from robustops.averaging.model_tensors import ModelTensors
from robustops.averaging.reparametrization import carry_over, sharpen_masks
from robustops.averaging.state import FORMAT_VERSION, check_header, load_means, save_means
from robustops.support.backups import Backup, write
from robustops.support.modes import merge_targets, preserved_merges, unmerged
from robustops.support.modules import check_is_module
from robustops.support.shards import local_shard


class Averager(ABC):
    """The base of `WeightAverage` and `SWAD`.

    Attributes:
        model: The model whose weights are averaged. It is not copied.
        num_updates: How many updates have been taken.

    >>> from robustops import SWAD
    >>> isinstance(SWAD(nn.Linear(1, 1)), Averager)
    True
    """

    _KIND: ClassVar[str]

    def __init__(self, model: nn.Module) -> None:
        check_is_module(model)
        self.model = model
        self.num_updates = 0
        self._names: matching.Owners = {}
        self._open = Mean()
        self._closed: list[Mean] = []
        self._closed_device: torch.device | None = None
        self._binding: Binding | None = None
        self._is_applied = False
        self._format = FORMAT_VERSION

    def update(self) -> None:
        """Add the model's present weights to the average. Call it after each optimiser step.

        >>> from robustops import WeightAverage
        >>> average = WeightAverage(nn.Linear(1, 1))
        >>> average.update()
        >>> average.num_updates
        1
        """
        if torch.compiler.is_compiling():
            torch.compiler.disable(self._update)()
        else:
            self._update()

    def copy_to(self, model: nn.Module | None = None) -> None:
        """Write the average into a model, which is unchanged if that is refused.

        Args:
            model: By default the one being averaged. Another must have tensors of the same names
                and shapes, and also gets this one's frozen parameters.

        >>> from robustops import WeightAverage
        >>> average = WeightAverage(nn.Linear(1, 1))
        >>> average.update()
        >>> average.copy_to(other := nn.Linear(1, 1))
        >>> torch.equal(other.weight, average.model.weight)
        True
        """
        source = self._model_tensors()
        target = source if model is None or model is self.model else ModelTensors(model)
        means = self._checked_result(source, target)
        frozen = [] if target is source else self._checked_frozen(source, target)
        with unmerged(target.root):
            with preserved_merges(self.model), unmerged(self.model):
                # Read only now, since unmerging may have rebound them.
                for name in frozen:
                    write(target.slots[name].tensor, source.slots[name].tensor)
            self._write(means, target)

    @contextmanager
    def applied(self) -> Iterator[nn.Module]:
        """Put the average in the model for the length of a block, then restore it exactly.

        The block is given the model. A `state_dict()` taken in it keeps the average afterwards.

        >>> from robustops import WeightAverage
        >>> average = WeightAverage(nn.Linear(1, 1))
        >>> average.update()
        >>> with average.applied() as model:
        ...     list(model.state_dict())
        ['weight', 'bias']
        """
        model = self._model_tensors()
        means = self._checked_result(model, model)
        targets = {id(each) for module in self.model.modules() for each in merge_targets(module)}
        slots = [
            slot
            for name, slot in model.slots.items()
            if self._names.get(name) or id(slot.tensor) in targets
        ]
        with preserved_caches(self.model), preserved_merges(self.model), ExitStack() as on_exit:
            with unmerged(self.model):
                on_exit.callback(self._restore, model, Backup(places=slots), self._is_applied)
                self._is_applied = True
                self._write(means, model)
            with copied_into_state_dicts(self.model, (slot.tensor for slot in slots)):
                yield self.model

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state in host memory, which later updates do not change.

        It holds only tensors and plain Python values; docs/averaging.md gives the format.

        >>> from robustops import WeightAverage
        >>> average = WeightAverage(nn.Linear(1, 1))
        >>> average.state_dict()["kind"]
        'WeightAverage'
        """
        model = self._model_tensors()
        return {
            "kind": self._KIND,
            "version": FORMAT_VERSION,
            "num_updates": self.num_updates,
            **self._get_progress(),
            **save_means(model, self._names, [self._open, *self._closed], self._most_means),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict()`, with its settings, or raise and change nothing.

        Args:
            state: From an averager of this class, whose model had the same names and shapes.

        >>> from robustops import WeightAverage
        >>> average = WeightAverage(nn.Linear(1, 1))
        >>> average.load_state_dict(WeightAverage(average.model, decay=0.9).state_dict())
        >>> average.decay
        0.9
        """
        check_header(state, self._KIND)
        try:
            num_updates = int(state["num_updates"])
            names, means = load_means(ModelTensors(self.model), state, self._closed_device)
            self._set_progress(state, means)
        except KeyError as error:
            raise ValueError(f"the {self._KIND} state is incomplete: it lacks {error}") from None
        self.num_updates, self._names, self._binding = num_updates, names, None
        self._open, *self._closed = means
        self._format = state["version"]

    def __getstate__(self) -> dict[str, Any]:
        # A binding holds addresses. A copy has others, and so has this averager once
        # multiprocessing's pickler has moved its tensors into shared memory.
        self._binding = None
        return {**self.__dict__, "_is_applied": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_format": 1, **state})

    def _prepare_undo(self) -> Callable[[], None]:
        return partial(vars(self).update, {**vars(self), "_binding": None})

    @abstractmethod
    def _weight(self) -> float:
        """The share of the open mean that the next update takes."""

    @abstractmethod
    def _result(self) -> list[Mean]:
        """The means that make up the average, oldest first."""

    @property
    @abstractmethod
    def _most_means(self) -> int:
        """The most copies of the weights that are ever held."""

    @abstractmethod
    def _get_progress(self) -> dict[str, Any]:
        """The subclass's part of the state."""

    @abstractmethod
    def _set_progress(self, state: Mapping[str, Any], means: list[Mean]) -> None:
        """Take the subclass's part of the state, or raise and take none of it."""

    def _update(self) -> None:
        if self._is_applied:
            raise RuntimeError("update() inside applied() would average the average")
        binding = self._binding
        values = binding.current_values() if binding else None
        if binding is not None and values is not None:
            self._add(binding, values)
            return
        self._binding = None
        model = self._model_tensors()
        with preserved_merges(self.model), unmerged(self.model) as never_merged:
            self._follow(model)
            binding = self._binding = Binding(model, self._names, self._open, never_merged)
            self._add(binding, binding.values())

    def _add(self, binding: Binding, values: list[Tensor]) -> None:
        if binding.is_on_gpu and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a CUDA graph would not replay the count that update() keeps on the host; call it "
                "after each replay, or capture robustops.average_ with a tensor as its weight"
            )
        weight = self._weight()
        binding.run(values, weight, dither(weight, self._open.updates))
        self._open.updates += 1
        self.num_updates += 1

    def _model_tensors(self) -> ModelTensors:
        """The model as it is now, with the average in its terms if it has been reparametrised."""
        model, means = ModelTensors(self.model), [self._open, *self._closed]
        if self._format == 1:
            sharpen_masks(model, means)
            self._format = FORMAT_VERSION
        if (names := carry_over(model, self._names, means)) is not None:
            self._names, self._binding = names, None
            self._follow(model)
        return model

    @torch.no_grad()
    def _follow(self, model: ModelTensors) -> None:
        """Follow the model to wherever its tensors are now."""
        names = matching.extended_names(model, self._names)
        values = {
            name: local_shard(model.slots[name].tensor) for name in names if names[name] == name
        }
        if not values:
            raise ValueError("the model has nothing to average: no parameter requires grad")
        known = (self._closed or [self._open])[0].tensors
        for name, value in values.items():
            matching.check_fits(name, value, known.get(self._names.get(name) or name, value))
        for mean in (self._open, *self._closed):
            device = None if mean is self._open else self._closed_device
            for name, value in values.items():
                is_new = name not in mean.tensors
                # What was tied starts from the average that it shared. What was frozen or absent
                # counts as having had its present value all along.
                average = mean.tensors.get(name if not is_new else self._names.get(name) or name)
                start = value if average is None else average
                mean.tensors[name] = laid_out_like(value, start, device, copy=is_new)
        self._names = names

    def _checked_result(self, source: ModelTensors, target: ModelTensors) -> list[Mean]:
        if self.num_updates == 0:
            raise RuntimeError("there is no average yet: call update() after an optimiser step")
        means = self._result()
        matching.check_names(target, self._names)
        for name, stored in self._names.items():
            if stored:
                matching.check_fits(name, target.slots[name].tensor, means[0].tensors[stored])
        check_finite(means, source, target)
        return means

    def _checked_frozen(self, source: ModelTensors, target: ModelTensors) -> list[str]:
        """The tensors that have no average, and that `target` must get from the model itself."""
        matching.check_covers(target, source.slots, with_frozen=True)
        frozen = []
        for name, slot in source.slots.items():
            if not slot.is_persistent:
                continue
            target.require([name])
            tensor = target.slots[name].tensor
            matching.check_sharding(name, tensor, slot.tensor)
            if not self._names.get(name) and tensor is not slot.tensor:
                matching.check_alike(name, tensor, slot.tensor)
                if tensor.is_meta or slot.tensor.is_meta:
                    raise ValueError(f"{name!r} is on the meta device and holds no values")
                frozen.append(name)
        return frozen

    def _write(self, means: list[Mean], model: ModelTensors) -> None:
        written = []
        for name, stored in self._names.items():
            if stored:
                slot = model.slots[name]
                write(slot.tensor, combined(means[-1:] if slot.is_copied else means, stored))
                written.append(slot.tensor)
        rederive(model.root, written)

    def _restore(self, model: ModelTensors, backup: Backup, was_applied: bool) -> None:
        self._is_applied = was_applied
        model.reshard()
        with unmerged(self.model):
            backup.restore()
