"""What every criterion shares: its options, its state, and the `accumulate` context."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from robustops.kernels.dtypes import total_type
from robustops.losses.accumulation import Labels, SplitStep, count_rows
from robustops.losses.counts import as_vector
from robustops.ops.rows import check_label_smoothing

_HAS_DISTRIBUTED = dist.is_available()


class Criterion(nn.Module):
    """The base class of all the losses here.

    A criterion's tensors are plain attributes, not buffers, so that casting a parent module does
    not round them, DDP does not broadcast them and a weight average does not average them. They
    follow the input's device, and the state among them is in `state_dict()`.
    """

    uses_groups = False
    num_groups = 1
    # The attributes that are saved, and those that only follow the input's device.
    _state: tuple[str, ...] = ()
    _constants: tuple[str, ...] = ()

    def __init__(
        self,
        weight: Any = None,
        *,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        process_group: Any = None,
        synchronize: bool = True,
    ) -> None:
        super().__init__()
        check_label_smoothing(label_smoothing)
        self.weight = self._keep_vector(weight, "weight")
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.process_group = process_group
        self.synchronize = synchronize
        self._device: torch.device | None = torch.device("cpu")
        self._split: SplitStep | None = None

    @contextmanager
    def accumulate(
        self, targets: Labels | None, groups: Labels | None = None, *, masks: Labels | None = None
    ) -> Iterator[None]:
        """Make the calls inside one step, exactly as if the micro-batches and ranks were one batch.

        Each call returns its share of the step's loss: call `backward` on it undivided. State
        moves once, on a clean exit, so a group criterion acts as with `lagged=True`.

        Args:
            targets: The targets of each micro-batch. A floating-point target with more than one
                dimension is read as soft scores, with its classes in dimension 1.
            groups: The group ids of each micro-batch, for a group criterion.
            masks: For `reduce`, the mask of each micro-batch, in place of `targets`.
        """
        if self._split is not None:
            raise RuntimeError("accumulate() cannot be nested")
        if self.uses_groups and groups is None:
            raise ValueError(f"{type(self).__name__}.accumulate() needs the groups")
        split = self._split = self._begin_split(targets, groups, masks)
        try:
            yield
        finally:
            self._split = None
        self._end_split(split)

    def _begin_split(
        self, targets: Labels | None, groups: Labels | None, masks: Labels | None
    ) -> SplitStep:
        counts, sizes = count_rows(
            targets, groups, masks, self.num_groups, self.ignore_index, self._counted_weight()
        )
        self._follow(counts)
        is_training = self._is_training()
        return SplitStep(counts, sizes, is_training, self._ranks(is_training), self.process_group)

    def _end_split(self, split: SplitStep) -> None:
        raise NotImplementedError

    def _current_split(self) -> SplitStep | None:
        """A validation pass in the middle of a step is no part of it."""
        split = self._split
        return split if split is not None and split.is_training == self._is_training() else None

    def _counted_weight(self) -> Tensor | None:
        """The class weights, if a mean divides by their sum and not by the number of rows."""
        return None

    def _is_training(self) -> bool:
        return self.training and torch.is_grad_enabled()

    def _ranks(self, is_training: bool) -> int:
        if is_training and self.synchronize and _HAS_DISTRIBUTED and dist.is_initialized():
            return dist.get_world_size(self.process_group)
        return 1

    def _options(self, input: Tensor, overrides: dict[str, Any]) -> dict[str, Any]:
        self._follow(input)
        if self._split is not None:
            self._check_overrides(overrides)
        return {
            "weight": self.weight,
            "ignore_index": self.ignore_index,
            "label_smoothing": self.label_smoothing,
            **overrides,
        }

    def _check_overrides(self, overrides: dict[str, Any]) -> None:
        changed: list[str] = [
            name
            for name in ("ignore_index", "reduction")
            if name in overrides and overrides[name] != getattr(self, name, None)
        ]
        if overrides.get("counts_weights") and "weight" in overrides:
            changed.append("weight")
        if changed and self._current_split() is not None:
            raise ValueError(
                f"accumulate() has counted the rows already, so give {changed[0]} to the "
                "criterion's constructor and not to the call"
            )

    def _keep_vector(self, vector: Any, name: str) -> Tensor | None:
        """A tensor that is being learned stays itself, so that its gradient reaches it."""
        if (
            vector is None
            or isinstance(vector, nn.Parameter)
            or getattr(vector, "requires_grad", False)
        ):
            return vector
        exact = as_vector(vector, name)
        # On a GPU, a float64 vector costs each pass over float32 logits one more launch.
        return exact.float() if torch.equal(exact.float().double(), exact) else exact

    def _follow(self, input: Tensor) -> None:
        # A meta input only asks for shapes, and moving there would lose the state.
        if isinstance(input, Tensor) and input.device != self._device and not input.is_meta:
            self._move_to(input.device)

    def _move_to(self, device: torch.device) -> None:
        # Tensors made in inference mode could not be trained with afterwards.
        with torch.inference_mode(False):
            for name in ("weight", *self._state, *self._constants):
                tensor = getattr(self, name)
                if not (tensor is None or tensor.requires_grad or isinstance(tensor, nn.Parameter)):
                    dtype = total_type(device) if tensor.dtype == torch.float64 else tensor.dtype
                    setattr(self, name, tensor.to(device, dtype))
        self._device = device

    def __setstate__(self, state: dict[str, Any]) -> None:
        # torch.load may have put the tensors on another device. A copy is in no accumulate().
        super().__setstate__({**state, "_device": None, "_split": None})

    def _replicate_for_data_parallel(self) -> Any:
        if self._state:
            raise RuntimeError(
                f"nn.DataParallel would drop the state of {type(self).__name__} after each step; "
                "keep the criterion outside the model, or use DistributedDataParallel"
            )
        return super()._replicate_for_data_parallel()

    def _saved_tensors(self) -> dict[str, Tensor]:
        saved = {name: getattr(self, name) for name in self._state}
        if self.weight is not None and not isinstance(self.weight, nn.Parameter):
            saved["weight"] = self.weight
        return saved

    def _check_loaded(self, loaded: dict[str, Tensor]) -> None:
        """Raise ValueError if state of the right shapes still cannot belong to this criterion."""

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, tensor in self._saved_tensors().items():
            destination[prefix + name] = tensor.detach()

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *arguments: Any) -> None:
        # First, because it runs the pre-hooks, which may rename keys.
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        missing_keys, unexpected_keys, errors = arguments[2:5]
        own = self._saved_tensors()
        loaded = {name: state_dict[prefix + name] for name in own if prefix + name in state_dict}
        known = {prefix + name for name in own}
        unexpected_keys[:] = [key for key in unexpected_keys if key not in known]
        missing_keys.extend(prefix + name for name in own if name not in loaded)
        try:
            for name, tensor in loaded.items():
                if not isinstance(tensor, Tensor) or tensor.shape != own[name].shape:
                    raise ValueError(
                        f"size mismatch for {name}: expected shape {tuple(own[name].shape)}, "
                        f"got {tuple(getattr(tensor, 'shape', ()))}"
                    )
                if tensor.isnan().any():
                    raise ValueError(f"{name} holds NaN")
            self._check_loaded(loaded)
        except ValueError as error:
            errors.append(f"{prefix or type(self).__name__}: {error}")
            return
        # Half of a state is worse than none.
        if all(name in loaded for name in self._state):
            for name, tensor in loaded.items():
                own[name].detach().copy_(tensor.detach())
