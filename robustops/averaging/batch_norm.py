"""Re-estimates or freezes the running statistics of BatchNorm layers."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from robustops.support.dtypes import total_type
from robustops.support.modes import modes_of, preserved_modes, set_modes
from robustops.support.modules import check_is_module, without_parallel_wrapper
from robustops.support.ranks import is_distributed, summed
from robustops.support.torch_private import BatchNorm, children_of


def freeze_batch_norm(model: nn.Module, frozen: bool = True) -> None:
    """Keep BatchNorm layers on their running statistics, whatever `model.train()` says later.

    SWAD's authors fine-tune this way. The layers' scale and shift still train. The model stays
    frozen in copies and pickles, and through `convert_sync_batchnorm`.

    Args:
        model: A model or one layer, which is changed in place.
        frozen: False undoes it.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        >>> freeze_batch_norm(model)
        >>> model.train()[1].training
        False
    """
    for layer in _layers(model):
        if frozen:
            _freeze(layer)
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

    The statistics are those of `torch.optim.swa_utils.update_bn`, but dropout is off, frozen
    layers and layers that no batch reaches keep their statistics, ranks are pooled, a batch's
    statistics are left out if they are not finite, and an error leaves the model as it was. A
    layer that is in eval mode while the model trains counts as frozen.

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
    check_is_module(model)
    # DDP's forward pass would overwrite the statistics with rank 0's, and wait for it.
    model = without_parallel_wrapper(model)
    layers = _trained_layers(model)
    if not layers:
        return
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
            set_modes([(module, module in momenta) for module, _ in modes_of(model)])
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
        estimates = {}
        for layer, total in zip(layers, totals.split(list(map(len, sums))), strict=True):
            count, offered = total[-2:]
            if count:
                estimates[layer] = [*(total[:-2] / count).chunk(2), count]
            elif offered:
                raise ValueError(f"no batch gave finite statistics to {layer}")
        results.update(estimates)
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
        if isinstance(module, BatchNorm) and module.track_running_stats
    ]


def _trained_layers(model: nn.Module) -> list[Any]:
    """Those whose statistics training moves. A model in eval mode says so once it is switched."""
    layers = _layers(model)
    if layers and not model.training:
        with preserved_modes(model):
            model.train()
            return [layer for layer in layers if layer.training]
    return [layer for layer in layers if layer.training]


def _freeze(layer: nn.Module) -> None:
    vars(layer)["train"] = functools.partial(_stay_in_eval, layer)
    layer.eval()


def _freeze_successor(parent: nn.Module, name: str, layer: nn.Module | None) -> None:
    """`convert_sync_batchnorm` builds a new layer around the old one's tensors, in its place."""
    if isinstance(layer, BatchNorm):
        old = children_of(parent).get(name)
        if (
            isinstance(old, BatchNorm)
            and _is_frozen(old)
            and old.running_mean is layer.running_mean
        ):
            _freeze(layer)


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
    """Reset a layer, and return its summed means and variances, finite batches and batches."""
    mean, variance, count = _statistics(layer)
    sums = torch.cat([mean, variance, mean.new_ones(1)]).to(total_type(mean.device)) * count
    sums = torch.cat([sums.where(sums.isfinite().all(), 0), sums[-1:]])
    layer.reset_running_stats()
    return sums


# On import, since a frozen model may come from a pickle, which imports this module.
register_module_module_registration_hook(_freeze_successor)
