"""Which buffers are averaged, and what is derived from the averaged weights."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from robustops import SWAD, WeightAverage
from tests.support.averaged_models import (
    assert_identical,
    averaged,
    each_averager,
    holding,
    mean_of,
    step,
    weights,
)

SPECTRAL_NORMS = [parametrizations.spectral_norm, nn.utils.spectral_norm]
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated:FutureWarning")


@each_averager
def test_running_statistics_are_averaged_and_other_buffers_copied(device, kind):
    model = nn.InstanceNorm1d(2, affine=True, track_running_stats=True)
    model.register_buffer("codebook", torch.zeros(3, 2, dtype=torch.bfloat16))
    model.register_buffer("min_val", torch.tensor(torch.inf))
    average = kind(model.to(device))
    iterates = [step(model, average)]
    model.min_val.zero_()
    for _ in range(4):
        iterates.append(step(model, average))
        copied = {name: iterates[-1][name] for name in ("codebook", "min_val")}
        result = averaged(average)
        torch.testing.assert_close(result, mean_of(iterates) | copied)
        assert_identical({name: result[name] for name in copied}, copied)


def test_swad_takes_buffers_from_the_last_update_of_its_window():
    model = holding(torch.zeros(1), buffer=True)
    swad = SWAD(model, 2, 2)
    for value, loss in enumerate([1, 1, 9, 1, 9, 9]):
        model.weight.fill_(value)
        swad.update()
        swad.observe(loss)
    assert averaged(swad)["weight"] == swad.window.last_update == 3


def test_timms_norm_layers_are_averaged():
    layers = pytest.importorskip("timm.layers")
    model = nn.Sequential(layers.EvoNorm2dB0(2), layers.BatchNormAct2d(2))
    average = WeightAverage(model)
    iterates = [step(model, average) for _ in range(2)]
    torch.testing.assert_close(averaged(average), mean_of(iterates))


def norms(model):
    return torch.stack([torch.linalg.matrix_norm(layer.weight, 2) for layer in model])


@each_averager
@pytest.mark.parametrize("spectral_norm", SPECTRAL_NORMS)
def test_averaged_spectral_norm_layers_have_a_norm_of_one(kind, spectral_norm):
    model, other = (
        nn.Sequential(*(spectral_norm(nn.Linear(6, 6)) for _ in range(8))) for _ in range(2)
    )
    average, input = kind(model), torch.randn(4, 6)
    for _ in range(5):
        for parameter in model.parameters():
            nn.init.normal_(parameter)
        model(input)
        average.update()
    before, output = weights(model), model.eval()(input)
    with average.applied():
        torch.testing.assert_close(norms(model), torch.ones(8), rtol=0.01, atol=0)
        expected = model(input)
    assert_identical((weights(model), model(input)), (before, output))
    average.copy_to(other.eval())
    assert_identical(other(input), expected)


def test_spectral_norm_after_another_parametrization_along_another_dimension():
    model = nn.ConvTranspose1d(2, 3, 2)
    parametrize.register_parametrization(model, "weight", nn.Tanh())
    parametrizations.spectral_norm(parametrizations.spectral_norm(model), "bias", dim=0)
    average = WeightAverage(model.eval())
    for _ in range(2):
        step(model, average)
    average.copy_to()
    matrix = model.weight.transpose(0, 1).flatten(1)
    assert torch.linalg.matrix_norm(matrix, 2).item() == pytest.approx(1)


@each_averager
def test_a_mask_that_shrinks_stays_a_mask(kind):
    model = prune.identity(nn.Linear(4, 4), "weight")
    average = kind(model)
    for _ in range(4):
        prune.random_unstructured(model, "weight", 2)
        average.update()
    assert_identical(averaged(average)["weight_mask"], model.weight_mask)


@pytest.mark.parametrize(
    "hook", [nn.utils.weight_norm, lambda layer: prune.identity(layer, "weight")]
)
def test_a_hooks_cached_weight_follows_the_average_and_comes_back(hook):
    model = hook(nn.Linear(2, 2, bias=False))
    average = WeightAverage(model)
    for _ in range(2):
        step(model, average)
    cached = model.weight
    with average.applied():
        weight = model.weight
        torch.testing.assert_close(weight, model(torch.eye(2)).T)
    assert model.weight is cached


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight

    def right_inverse(self, weight):
        return weight / 2


ADDITIONS = {
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "spectral norm": parametrizations.spectral_norm,
    "spectral norm's hook": nn.utils.spectral_norm,
    "weight norm": parametrizations.weight_norm,
    "weight norm's hook": nn.utils.weight_norm,
    "no inverse": lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
    "an inverse": lambda layer: parametrize.register_parametrization(layer, "weight", Doubled()),
}


@each_averager
@pytest.mark.parametrize("addition", ADDITIONS)
@pytest.mark.parametrize("then", ["read", "update", "save"])
def test_a_reparametrised_weight_keeps_its_history(kind, addition, then):
    model, expected = nn.Linear(3, 2), nn.Linear(3, 2)
    average = kind(model)
    iterates = []
    for _ in range(4):
        # SWAD converts each segment, and only parallel weights have the mean of their norms.
        change = model.weight.detach() if "weight norm" in addition else torch.rand(2, 3)
        model.weight.detach().add_(change)
        average.update()
        iterates.append(weights(model))
    expected.load_state_dict(mean_of(iterates))
    ADDITIONS[addition](model)
    if addition == "pruning":
        prune.custom_from_mask(expected, "weight", model.weight_mask)
    else:
        ADDITIONS[addition](expected)
    if then == "update":
        # The mean is then of the old mean and itself.
        model.load_state_dict(expected.state_dict())
        average.update()
    if then == "save":
        state, average = average.state_dict(), kind(model)
        average.load_state_dict(state)
    average.copy_to()
    for _ in range(30):
        output = expected(torch.eye(3))
    torch.testing.assert_close(model.eval()(torch.eye(3)), output)


def test_a_weight_made_orthogonal_joins_as_a_new_one():
    model = nn.Linear(3, 3)
    average = WeightAverage(model)
    iterates = [step(model, average) for _ in range(2)]
    weight = parametrizations.orthogonal(model).weight
    average.copy_to()
    torch.testing.assert_close((model.weight, model.bias), (weight, mean_of(iterates)["bias"]))


@each_averager
def test_pruning_one_of_two_tied_weights_and_making_it_permanent(kind):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    average = kind(model)
    mean = mean_of([step(model, average) for _ in range(3)])["0.weight"]
    prune.custom_from_mask(model[0], "weight", torch.eye(2))
    result = averaged(average)
    torch.testing.assert_close([result["0.weight_orig"], result["1.weight"]], [mean, mean])
    prune.remove(model[0], "weight")
    average.copy_to()
    torch.testing.assert_close([layer.weight for layer in model], [mean * torch.eye(2)] * 2)


def test_a_parameter_that_is_switched_off_at_each_update_is_averaged():
    model = nn.Linear(1, 1)
    average = WeightAverage(model)
    model(torch.ones(1)).backward()
    model.weight.requires_grad_(False)
    iterates = [step(model, average) for _ in range(2)]
    torch.testing.assert_close(averaged(average), mean_of(iterates))


@pytest.mark.parametrize("kind", ["WeightAverage", "SWAD"])
@pytest.mark.parametrize("form", ["pickle", "state"])
def test_masks_and_vectors_that_format_1_averaged_are_repaired(kind, form):
    """Version 0.2.0 wrote the file: a layer pruned at each step, and one under spectral norm."""
    stored = torch.load(Path(__file__).with_name("blended_buffers.pt"), weights_only=False)[kind]
    average = stored["pickle"]
    model, means = average.model.eval(), stored["state"]["means"]
    blended = next(mean["tensors"] for mean in means if mean["updates"])
    assert len(blended["0.weight_mask"].unique()) > 2
    if form == "state":
        average = type(average)(model)
        average.load_state_dict(copy.deepcopy(stored["state"]))
    assert not getattr(average, "warmup", False)
    mask = model[0].weight_mask.clone()
    average.copy_to()
    assert_identical(
        (model[0].weight_mask, model[0].weight_orig.data), (mask, blended["0.weight_orig"])
    )
    assert norms(model[1:]).item() == pytest.approx(1, rel=1e-3)
