"""Where a criterion keeps its tensors, and how they follow the input, are saved and are loaded."""

from typing import Any, override

import torch
from torch import Tensor, nn

from robustops.support.counts import as_vector
from robustops.support.dtypes import total_type
from robustops.support.numbers import as_float_tensor
from robustops.support.torch_private import version_of

# The tensors that a user may still hold, and change in place.
_USERS_OWN = ("weight", "pos_weight", "logit_offset", "target_margin", "row_weight")


class StateModule(nn.Module):
    """A module whose tensors are plain attributes, not buffers.

    So casting a parent module does not round them, DDP does not broadcast them and a weight
    average does not average them. They follow the input's device, and the state among them is in
    `state_dict()`, as are the class weights.
    """

    weight: Any
    # The attributes that are saved; those that only some settings use, and that a file may so have
    # or lack; and those that only follow the input's device.
    _state: tuple[str, ...] = ()
    _optional_state: tuple[str, ...] = ()
    _constants: tuple[str, ...] = ()

    def __init__(self) -> None:
        super().__init__()
        # Where the tensors are, or None if the next call must look at them.
        self._device: torch.device | None = None
        if not torch.is_inference_mode_enabled():
            self._device = torch.device("cpu")
        # For each tensor that was moved or converted: the user's own, and its version then.
        self._sources: dict[str, tuple[Tensor, int]] = {}

    def _keep_vector(self, vector: Any, name: str) -> Tensor | None:
        """A tensor stays itself, so that a gradient reaches it and a change to it is followed."""
        if vector is None:
            return None
        if isinstance(vector, Tensor) and vector.ndim == 1 and vector.is_floating_point():
            self._note_placement(vector)
            return vector
        exact = as_vector(vector, name)
        if isinstance(vector, Tensor) and not vector.is_inference():
            self._sources[name] = vector, version_of(vector)
        return exact.float() if torch.equal(exact.float().double(), exact) else exact

    def _keep_factors(self, factors: Any) -> Tensor | None:
        """As `_keep_vector`, for what may have any shape that broadcasts."""
        if isinstance(factors, Tensor):
            self._note_placement(factors)
            return factors
        return None if factors is None else as_float_tensor(factors)

    def _let_file_lack(self, name: str) -> None:
        """`from_pretrained`, which builds on the meta device, lets a file lack only parameters.

        So until it is loaded or used, this state passes for one without being registered.
        """
        if torch.get_default_device().type == "meta":
            self.__dict__[name] = nn.Parameter(getattr(self, name), requires_grad=False)
            self._device = None

    def _note_placement(self, tensor: Tensor) -> None:
        if tensor.device != self._device or tensor.is_inference():
            self._device = None

    def _follow(self, input: Tensor) -> None:
        # A meta input only asks for shapes, and moving there would lose the state.
        if isinstance(input, Tensor) and input.device != self._device and not input.is_meta:
            self._move_to(input.device)
        if self._sources and not torch.compiler.is_compiling():
            for name, (source, version) in list(self._sources.items()):
                if version_of(source) != version:
                    getattr(self, name).copy_(source)
                    self._sources[name] = source, version_of(source)

    def _move_to(self, device: torch.device) -> None:
        is_eager = not torch.compiler.is_compiling()
        # Tensors made in inference mode could not be trained with afterwards.
        with torch.inference_mode(False):
            for name in ("weight", *self._state, *self._optional_state, *self._constants):
                tensor = getattr(self, name)
                if tensor is None or tensor.requires_grad or name not in self.__dict__:
                    continue
                if isinstance(tensor, nn.Parameter):
                    tensor = tensor.detach()
                if tensor.is_meta:
                    raise ValueError(f"{name} is on the meta device; load the criterion's state")
                dtype = total_type(device) if tensor.dtype == torch.float64 else tensor.dtype
                is_inference = is_eager and tensor.is_inference()
                moved = self.__dict__[name] = tensor.to(device, dtype, copy=is_inference)
                if is_eager and moved is not tensor and not is_inference and name in _USERS_OWN:
                    self._sources.setdefault(name, (tensor, version_of(tensor)))
        self._device = device

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        held = self.__dict__.get(name)
        if isinstance(held, Tensor) and isinstance(value, Tensor):
            # `from_pretrained` assigns whatever is in `state_dict()` as a parameter.
            if isinstance(value, nn.Parameter) and (name in self._state or held.is_meta):
                value = value.detach().to(held.dtype)
            elif isinstance(held, nn.Parameter):  # And what the file lacks as empty memory.
                value = torch.zeros_like(value)
            self._note_placement(value)
        if held is not None and name in self.__dict__.get("_sources", ()):
            del self._sources[name]
        super().__setattr__(name, value)
        if isinstance(held, Tensor) and name in self._state:
            self._after_loading()

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        # torch.load may have put the tensors on another device.
        super().__setstate__({**state, "_device": None, "_sources": {}})  # type: ignore[no-untyped-call]

    @override
    def _replicate_for_data_parallel(self) -> Any:
        if self._state:
            raise RuntimeError(
                f"nn.DataParallel would drop the state of {type(self).__name__} after each step; "
                "keep the criterion outside the model, or use DistributedDataParallel"
            )
        replica: Any = super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]
        replica._sources = {}
        return replica

    def _saved_tensors(self) -> dict[str, Tensor]:
        saved = {name: getattr(self, name) for name in self._state}
        if self.weight is not None and not isinstance(self.weight, nn.Parameter):
            saved["weight"] = self.weight
        return saved

    def _check_loaded(self, loaded: dict[str, Tensor]) -> None:
        """Raise ValueError if state of the right shapes still cannot belong to this criterion."""

    def _after_loading(self) -> None:
        """Bring whatever follows from the state into line with it."""

    @override
    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, tensor in self._saved_tensors().items():
            destination[prefix + name] = tensor.detach()

    @override
    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        # First, because it runs the pre-hooks, which may rename keys.
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        missing_keys, unexpected_keys, errors = arguments[2:5]
        own = self._saved_tensors()
        loaded = {name: state_dict[prefix + name] for name in own if prefix + name in state_dict}
        absent = [name for name in own if name not in (*loaded, *self._optional_state)]
        known = {prefix + name for name in (*own, *self._optional_state)}
        unexpected_keys[:] = [key for key in unexpected_keys if key not in known]
        missing_keys.extend(prefix + name for name in absent)
        try:
            _check_fits(loaded, own)
            self._check_loaded(loaded)
        except ValueError as error:
            errors.append(f"{prefix or type(self).__name__}: {error}")
            return
        # Half of a state is worse than none.
        if set(absent).isdisjoint(self._state):
            for name, tensor in own.items():
                if name in loaded or name in self._optional_state:
                    self._load(name, tensor, loaded.get(name))
            self._after_loading()

    def _load(self, name: str, own: Tensor, loaded: Tensor | None) -> None:
        with torch.inference_mode(own.is_inference()):
            if loaded is None:
                own.zero_()
            elif own.is_meta:
                setattr(self, name, loaded.detach().clone())
            else:
                own.detach().copy_(loaded.detach())


def _check_fits(loaded: dict[str, Any], own: dict[str, Tensor]) -> None:
    for name, tensor in loaded.items():
        if not isinstance(tensor, Tensor) or tensor.shape != own[name].shape:
            raise ValueError(
                f"size mismatch for {name}: expected shape {tuple(own[name].shape)}, "
                f"got {tuple(getattr(tensor, 'shape', ()))}"
            )
        if tensor.isnan().any():
            raise ValueError(f"{name} holds NaN")
