"""Makes the package believe, on a CPU, that it trains on an accelerator.

Every tensor is on the CPU, so a collective cannot see which ones a GPU run would have left on
the host. This keeps that record. A tensor is on the accelerator, unless the package

- moved it to the CPU, or made it there or with no device, or
- computed it from such tensors alone.

To the package the accelerator is `cpu:0`, which keeps it on its CPU kernels yet differs from the
host's `cpu`. A mesh and a process group tell it "cuda", and that leads to the accelerator too.
Other code sees only the CPU, and any device that it names is the accelerator.

Not seen: what runs inside a backward pass, a registered op or compiled code, and tensors from
numpy or a file. They count as on the accelerator.
"""

import functools
import sys
import weakref
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

ACCELERATOR, HOST = torch.device("cpu", 0), torch.device("cpu")
_storages_on_host = weakref.WeakSet()


def is_on_host(tensor):
    storage = _storage(tensor)
    return storage is not None and storage in _storages_on_host


@contextmanager
def pretend_accelerator():
    from_local, backend_config = DTensor.from_local, dist.get_backend_config
    device_type = DeviceMesh.device_type.fget

    def moving_from_local(local, *arguments, **options):  # as torch's does, to the mesh's device
        return from_local(local.to(ACCELERATOR), *arguments, **options)

    def for_the_package(answer, real):
        return lambda *a, **k: answer if _is_package(sys._getframe(1)) else real(*a, **k)

    with ExitStack() as stack:
        for patch in (
            (DTensor, "from_local", staticmethod(moving_from_local)),
            (DeviceMesh, "device_type", property(for_the_package("cuda", device_type))),
            (dist, "get_backend", for_the_package("nccl", dist.get_backend)),
            (dist, "get_backend_config", for_the_package("cuda:nccl", backend_config)),
        ):
            stack.enter_context(mock.patch.object(*patch))
        stack.enter_context(_Placing())
        yield


class _Placing(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        caller = sys._getframe(1)
        if func is torch.device:
            return _made_device(func(*args, **kwargs), args, caller)
        if getattr(func, "__self__", None) is Tensor.device:
            device = func(*args)
            if device.type != "cpu" or not _is_package(caller):
                return device
            return HOST if is_on_host(args[0]) else ACCELERATOR

        named = kwargs.get("device")
        if func is Tensor.cpu:
            named = HOST
        elif func is Tensor.to and len(args) > 1 and not isinstance(args[1], torch.dtype):
            named = args[1]
            args = (args[0], _real(named), *args[2:])
        if "device" in kwargs:
            kwargs["device"] = _real(kwargs["device"])
        result = func(*args, **kwargs)
        outputs = _tensors(result)
        if not outputs:
            return result

        inputs = _tensors((args, kwargs))
        if named is not None:
            to_host = _names_the_host(named, caller)
            if inputs and _storage(result) is _storage(inputs[0]) and is_on_host(result) != to_host:
                outputs = [result := result.clone()]  # a move between devices is a copy
        else:
            to_host = all(map(is_on_host, inputs)) if inputs else _is_package(caller)
        if to_host:
            _storages_on_host.update(filter(_exists, map(_storage, outputs)))
        return result


def _made_device(device, arguments, caller):
    # The trainer is told device="cpu" where a GPU's user would say "cuda".
    if device == HOST and _is_package(caller) and caller.f_code.co_name != "choose_device":
        return HOST if _names_the_host(arguments[0], caller) else device
    return device


def _names_the_host(named, caller):
    if isinstance(named, Tensor):
        return is_on_host(named)
    if not _is_package(caller):
        return False
    if isinstance(named, str):
        return named == "cpu"
    # Any other `cpu` came from the user or a framework, as the device to train on.
    return named is HOST or (named == HOST and any(named is c for c in caller.f_globals.values()))


def _real(named):
    return HOST if isinstance(named, str) and named == "cuda" else named


def _is_package(frame):
    return _is_package_module(frame.f_globals.get("__name__", ""))


@functools.cache
def _is_package_module(name):
    # The CPU kernels stand in for the GPU's, so what they allocate is on the accelerator.
    return name.startswith("robustops.") and not name.startswith("robustops.kernels.cpu")


def _tensors(tree):
    return [tree] if isinstance(tree, Tensor) else [x for x in tree_leaves(tree) if _is_tensor(x)]


def _is_tensor(value):
    return isinstance(value, Tensor)


def _exists(storage):
    return storage is not None


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        tensor = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
        if type(tensor) in (Tensor, nn.Parameter) and torch._C._has_storage(tensor):
            return tensor.untyped_storage()
    return None
