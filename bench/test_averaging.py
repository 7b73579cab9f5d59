"""The public `update()` of the weight averages, against the wrappers and one flat pass."""

import functools
from collections.abc import Callable

import pytest
import timm.utils
import torch
import torchvision
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from bench.tables import Compare, Contenders, Role, Step
from robustops import SWAD, WeightAverage, average_

DECAY = 0.999


def gpt2_sized() -> nn.Module:
    blocks = (nn.TransformerEncoderLayer(768, 12, 3072) for _ in range(12))
    return nn.Sequential(nn.Embedding(50257, 768), nn.Embedding(1024, 768), *blocks)


MODELS = {
    "MobileNetV3-small": torchvision.models.mobilenet_v3_small,
    "DenseNet-121": torchvision.models.densenet121,
    "ResNet-50": torchvision.models.resnet50,
    "GPT-2-sized": gpt2_sized,
}


def elements(model: nn.Module) -> int:
    return sum(tensor.numel() for tensor in model.state_dict().values())


def ours(model: nn.Module) -> Step:
    return WeightAverage(model, DECAY).update


def swad(model: nn.Module) -> Step:
    averager = SWAD(model)
    for _ in range(3):
        averager.update()
        averager.observe(1.0)
    return averager.update


def averaged_model(model: nn.Module, **options: object) -> Step:
    return functools.partial(AveragedModel(model, **options).update_parameters, model)


def timm_ema(model: nn.Module) -> Step:
    return functools.partial(timm.utils.ModelEmaV3(model, DECAY).update, model)


def flat_lerp(model: nn.Module) -> Step:
    """Float32 for both types, since ours keeps float32 averages and `lerp_` takes one type."""
    average, value = torch.rand(2, elements(model), device=next(model.parameters()).device)
    return functools.partial(average.lerp_, value, 1 - DECAY)


def flat_copy(model: nn.Module) -> Step:
    """Moves as many bytes as an update, so the ratio of times is the share of copy bandwidth."""
    weight = next(model.parameters())
    size = elements(model) * (8 + weight.itemsize) // 8
    target, source = (torch.rand(size, device=weight.device) for _ in range(2))
    return functools.partial(target.copy_, source)


def float32_lerp(model: nn.Module) -> Step:
    values = list(model.state_dict().values())
    values = [value for value in values if value.is_floating_point()]
    averages = [value.float() for value in values]

    def step() -> None:
        for average, value in zip(averages, values, strict=True):
            average.lerp_(value.float(), 1 - DECAY)

    return step


CONTENDERS: dict[str, tuple[Role, Callable[[nn.Module], Step]]] = {
    "WeightAverage": ("ours", ours),
    "SWAD": ("context", swad),
    "AveragedModel": ("context", averaged_model),
    "AveragedModel, foreach": (
        "peer",
        functools.partial(averaged_model, multi_avg_fn=get_ema_multi_avg_fn(DECAY)),
    ),
    "ModelEmaV3": ("peer", timm_ema),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_update(compare: Compare, device: torch.device, dtype: str, name: str) -> None:
    with device:
        model = MODELS[name]().to(getattr(torch, dtype))
    contenders = [(label, role, build(model)) for label, (role, build) in CONTENDERS.items()]
    if dtype == "bfloat16":
        # An average in bfloat16 drops most steps, so the peer is one that keeps float32.
        contenders[2:] = [(label, "context", step) for label, _, step in contenders[2:]]
        contenders.append(("float32 average, lerp_", "peer", float32_lerp(model)))
    if device.type == "cuda":
        contenders.append(("copy of as many bytes", "floor", flat_copy(model)))
    else:
        contenders.append(("flat float32 lerp_", "floor", flat_lerp(model)))
    compare("Weight averaging", f"{name}, {len(model.state_dict())} tensors, {dtype}", contenders)


@pytest.mark.parametrize("interface", ["eager", "compiled"])
@pytest.mark.parametrize("name", ["MobileNetV3-small", "ResNet-50"])
def test_function(compare: Compare, device: torch.device, name: str, interface: str) -> None:
    with device:
        values = [parameter.detach() for parameter in MODELS[name]().parameters()]
    averages = [value.clone() for value in values]
    flat = torch.rand(2, sum(value.numel() for value in values), device=device)

    def fused() -> None:
        average_(averages, values, 1 - DECAY)

    def foreach() -> None:
        torch._foreach_lerp_(averages, values, 1 - DECAY)

    torch.compiler.reset()
    wrap = functools.partial(torch.compile, fullgraph=True, disable=interface == "eager")
    contenders: Contenders = [
        ("average_", "ours", wrap(fused)),
        ("foreach lerp", "peer", wrap(foreach)),
        ("flat lerp_", "floor", lambda: flat[0].lerp_(flat[1], 1 - DECAY)),
    ]
    compare("The averaging function", f"{name}, {interface}", contenders)


def test_growth(compare: Compare, device: torch.device) -> None:
    small, large = (
        ours(nn.Sequential(*(nn.Linear(1000, 1000, device=device) for _ in range(layers))))
        for layers in (25, 250)
    )
    contenders: Contenders = [("ten times", "ours", large), ("base", "base", small)]
    compare("Growth", "parameters: from WeightAverage, 25 million", contenders)
