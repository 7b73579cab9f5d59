"""Makes gloo refuse what NCCL refuses.

The check sits on torch's own collective ops, so it also sees those that DDP, FSDP2 and DTensor
start from C++. tests/support/accelerator.py says which tensors are on the host.
"""

from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from tests.support.accelerator import is_on_host, pretend_accelerator

NO_PAYLOAD = ("c10d::barrier", "c10d::monitored_barrier_", "c10d::check_for_nan")
NOT_IN_NCCL = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
BEFORE_THE_BACKEND = torch._C.DispatchKey.BackendSelect


@contextmanager
def refusing_what_nccl_refuses():
    """Holds for every group but one that is made with `backend="gloo"`, as it could be on GPUs."""
    exempt = set()

    def new_group(*arguments, real=dist.new_group, **options):
        group = real(*arguments, **options)
        if options.get("backend") == "gloo" and isinstance(group, dist.ProcessGroup):
            exempt.add(group.group_name)
        return group

    with (
        torch.library._scoped_library("c10d", "IMPL") as library,
        mock.patch.object(dist, "new_group", new_group),
        pretend_accelerator(),
    ):
        for name in torch._C._dispatch_get_all_op_names():
            if name.startswith("c10d::") and name not in NO_PAYLOAD:
                op = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
                library.impl(op, _checked(op, exempt), BEFORE_THE_BACKEND.name, with_keyset=True)
        yield


def _checked(op, exempt):
    def call(keys, *arguments, **options):
        group = next(each for each in arguments if isinstance(each, torch.ScriptObject))
        is_exempt = dist.ProcessGroup.unbox(group).group_name in exempt
        with torch._C.DisableTorchFunction():
            for tensor in [] if is_exempt else tree_leaves(arguments):
                if isinstance(tensor, torch.Tensor) and (fault := _fault(tensor)):
                    raise RuntimeError(f"NCCL would refuse {op}: a tensor {fault}")
            return op.redispatch(keys.remove(BEFORE_THE_BACKEND), *arguments, **options)

    return call


def _fault(tensor):
    if is_on_host(tensor):
        return "is on the host"
    if tensor.layout != torch.strided or not tensor.is_contiguous():
        return "is not contiguous"
    return f"is of type {tensor.dtype}" if tensor.dtype in NOT_IN_NCCL else None
