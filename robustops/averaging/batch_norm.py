"""Re-estimates or freezes the running statistics of BatchNorm layers."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from robustops.averaging.modules import check_is_module, preserved_modes, without_parallel_wrapper
from robustops.averaging.ranks import is_distributed, summed
from robustops.kernels.dtypes import total_type


def freeze_batch_norm(model: nn.Module, frozen: bool = True) -> None:
    """Keep BatchNorm layers on their running statistics, whatever `model.train()` says later.

    SWAD's authors fine-tune this way. The layers' scale and shift still train. Copies and pickles
    of the model stay frozen; `frozen=False` undoes it.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        >>> freeze_batch_norm(model)
        >>> model.train()[1].training
        False
    """
    for layer in _layers(model):
        if frozen:
            vars(layer)["train"] = functools.partial(_stay_in_eval, layer)
            layer.eval()
        elif _is_frozen(layer):
            del vars(layer)["train"]
            layer.train(model.training)


@torch.no_grad()
def update_batch_norm(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    forward: Callable[[nn.Module, Any], object] | None = None,
    process_group: "dist.ProcessGroup | None" = None,
    synchronize: bool = True,
) -> None:
    """Set BatchNorm's running statistics to their mean over the batches of `loader`.

    The statistics are those of `torch.optim.swa_utils.update_bn`, but dropout is off, each module
    keeps its mode, frozen layers and layers that no batch reaches keep their statistics, ranks
    are pooled, and an error leaves the model as it was.

    Args:
        model: The model, with the averaged weights in it.
        loader: Training batches. Each is the input, a sequence that begins with it, or a mapping
            of keyword arguments. Tensors are moved to the model's device.
        forward: Called as `forward(model, batch)` to run any other kind of batch.
        process_group: The ranks to pool, each of which must make this call; by default all.
        synchronize: False lets a rank of a distributed run use its own batches alone.

    Example:
        >>> model = nn.BatchNorm1d(1)
        >>> update_batch_norm(model, [torch.tensor([[1.0], [3.0]]), torch.tensor([[5.0], [7.0]])])
        >>> model.running_mean
        tensor([4.])
    """
    layers = [layer for layer in _layers(model) if not _is_frozen(layer)]
    if not layers:
        return
    # DDP's forward pass would overwrite the statistics with rank 0's, and wait for it.
    model = without_parallel_wrapper(model)
    device = next(model.parameters(), layers[0].running_mean).device
    momenta = {layer: layer.momentum for layer in layers}
    results = {layer: [tensor.clone() for tensor in _statistics(layer)] for layer in layers}
    try:
        for layer in layers:
            layer.momentum = None
            layer.reset_running_stats()
        # A layer's own cumulative mean would soon stop moving in half precision.
        sums = [_take_sums(layer) for layer in layers]
        with preserved_modes(model):
            for module in model.modules():
                module.training = module in momenta
            for batch in loader:
                if forward:
                    forward(model, batch)
                else:
                    _run_batch(model, batch, device)
                for total, layer in zip(sums, layers, strict=True):
                    total += _take_sums(layer)
        totals = torch.cat([total.cpu() for total in sums])
        if synchronize and is_distributed():
            totals = summed(totals, model, process_group)
        if not totals.any():
            raise ValueError("the loader gave no batch that reached a BatchNorm layer")
        for layer, total in zip(layers, totals.split(list(map(len, sums))), strict=True):
            if count := total[-1]:
                results[layer] = [*(total[:-1] / count).chunk(2), count]
    finally:
        for layer in layers:
            layer.momentum = momenta[layer]
            for tensor, result in zip(_statistics(layer), results[layer], strict=True):
                tensor.copy_(result)


def _layers(model: nn.Module) -> list[Any]:
    check_is_module(model)
    return [
        module
        for module in model.modules()
        if isinstance(module, _BatchNorm) and module.track_running_stats
    ]


def _stay_in_eval(layer: nn.Module, mode: bool = True) -> nn.Module:
    # Pickles of frozen models refer to this function by name.
    return type(layer).train(layer, False)


def _is_frozen(layer: nn.Module) -> bool:
    return getattr(layer.train, "func", None) is _stay_in_eval


def _statistics(layer: Any) -> tuple[Tensor, Tensor, Tensor]:
    return layer.running_mean, layer.running_var, layer.num_batches_tracked


def _run_batch(model: nn.Module, batch: Any, device: torch.device) -> None:
    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    if isinstance(batch, Mapping):
        model(**{key: moved(value) for key, value in batch.items()})
    else:
        model(moved(batch[0] if isinstance(batch, list | tuple) else batch))


def _take_sums(layer: Any) -> Tensor:
    """Reset a layer, and return its summed means, summed variances and count, end to end."""
    mean, variance, count = _statistics(layer)
    sums = torch.cat([mean, variance, mean.new_ones(1)]).to(total_type(mean.device)) * count
    layer.reset_running_stats()
    return sums
