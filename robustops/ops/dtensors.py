"""A step on DTensor logits: each rank works on its own rows, and the totals are added."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from robustops.kernels.interface import Head, Operands, Output, Rows
from robustops.ops import heads
from robustops.support.shards import is_sharded

_BY_ROW = ("input", "target", "group", "mask", "sample_weight", "bias_logits")


def run_sharded(
    batch: Any,
    head: Head,
    exchange: Callable[[Tensor], object] | None,
    check: Callable[[Operands], Operands],
    output_of: Callable[[Operands], Tensor],
) -> Any:
    """A plain tensor beside the logits stands for the whole, as if it were replicated."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    logits, mesh = batch.input, batch.input.device_mesh
    whole = [Replicate()] * mesh.ndim
    # An `Elements`' vectors follow the rows' places in the whole.
    can_split = logits.ndim > 1 if isinstance(batch, Rows) else not any(map(_is_given, batch[4:7]))
    split = [p if p == Shard(0) and can_split else Replicate() for p in logits.placements]
    partial = [Partial() if p.is_shard() else p for p in split]

    def local(name: str, value: Any) -> Any:
        if name == "bias_logits":
            return [local("input", each) for each in value]
        if not isinstance(value, Tensor):
            return value
        is_by_row = name in _BY_ROW or (
            name == "prior" and value.ndim == logits.ndim and len(value) > 1
        )
        sharded: Any = value if is_sharded(value) else DTensor.from_local(value, mesh, whole)
        sharded = sharded.redistribute(mesh, split if is_by_row else whole)
        return sharded.to_local(grad_placements=split if is_by_row else partial)

    own = check(batch._make(map(local, batch._fields, batch)))
    output = output_of(own)
    if head is Output.ROWS:
        shape = (
            logits.shape[:1] + output.shape[1:] if logits.ndim > 1 or can_split else output.shape
        )
        stride = output.new_empty(shape, device="meta").stride()
        return DTensor.from_local(output, mesh, split, shape=shape, stride=stride)
    totals = DTensor.from_local(output, mesh, partial).full_tensor()
    result = heads.finish(totals, head, logits.dtype, exchange)
    if head is Output.GROUPS:
        return tuple(DTensor.from_local(part, mesh, whole) for part in result)
    return DTensor.from_local(result, mesh, whole)


def _is_given(value: Any) -> bool:
    return value is not None
