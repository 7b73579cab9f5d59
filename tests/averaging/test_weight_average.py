import copy
import math
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from robustops.averaging import SWAD, WeightAverage
from tests.support.averaged_models import (
    assert_identical,
    averaged,
    each_averager,
    holding,
    mean_of,
    perturb,
    small_model,
    step,
    weights,
)


def stored(averager):
    return next(mean["tensors"] for mean in averager.state_dict()["means"] if mean["updates"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@each_averager
def test_the_uniform_mean_of_parameters_and_buffers(device, dtype, kind):
    model = small_model(dtype, device).to(memory_format=torch.channels_last)
    model.register_buffer("empty", torch.ones(0, 2, device=device))
    model.scale = nn.Parameter(torch.tensor(1 + 2j, device=device))
    model.mask = nn.Parameter(torch.tensor([-math.inf, 0], device=device))
    average = kind(model)
    iterates = [step(model, average) for _ in range(3)]
    torch.testing.assert_close(averaged(average), mean_of(iterates))
    assert_identical(weights(model), iterates[-1])
    assert stored(average)["0.weight"].dtype == torch.promote_types(dtype, torch.float32)


def test_a_slow_exponential_average_of_bfloat16_weights_moves(device):
    model = holding(torch.ones(3, dtype=torch.bfloat16, device=device))
    average = WeightAverage(model, decay=0.999, warmup=False)
    average.update()
    nn.init.constant_(model.weight, 2)
    for _ in range(10):
        average.update()
    expected = torch.full((3,), 2 - 0.999**10)
    torch.testing.assert_close(stored(average)["weight"], expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("segment", [None, 50, 34_000])
def test_100_000_slowly_drifting_weights(segment):
    start, slope = torch.randn(2, 256, dtype=torch.float64).numpy()
    model = holding(torch.zeros(256))
    weight, total = model.weight.detach().numpy(), 0 * start
    average = SWAD(model) if segment else WeightAverage(model)
    for update in range(1, 100_001):
        weight[:] = start + slope * (update * 1e-7)
        total += weight
        average.update()
        if segment and (update % segment == 0 or update == 100_000):
            average.observe(1.0)
    exact = torch.from_numpy(total / 100_000)
    assert (averaged(average)["weight"] - exact).norm() < 1e-6 * exact.norm()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("buffer", [True, False])
def test_unchanging_values_keep_their_bits_through_segments(device, buffer):
    mask = torch.tensor([-math.inf, 0.1, -0.0], device=device)
    swad = SWAD(holding(mask.clone(), buffer=buffer))
    for _ in range(4):
        swad.update()
        swad.observe(1.0)
    swad.update()
    assert_identical(averaged(swad)["weight"].view(torch.int32), mask.view(torch.int32))


def tied_model(device="cpu"):
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4, bias=False)).to(device)
    model[1].weight = model[0].weight
    return model


@each_averager
def test_tied_weights_are_stored_once_and_reach_an_untied_copy(device, kind):
    model = tied_model(device)
    average = kind(model)
    iterates = [step(model, average) for _ in range(3)]
    assert list(stored(average)) == ["0.weight"]
    untied = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4, bias=False))
    average.copy_to(untied.to(device))
    torch.testing.assert_close(weights(untied), mean_of(iterates))


@each_averager
def test_weights_untied_midway_keep_their_history(kind):
    model = tied_model()
    average = kind(model)
    iterates = [step(model, average) for _ in range(2)]
    model[1].weight = nn.Parameter(torch.zeros(4, 3))
    iterates += [step(model, average) for _ in range(2)]
    torch.testing.assert_close(averaged(average), mean_of(iterates))
    with pytest.raises(ValueError, match=r"ties '1\.weight' to '0\.weight'"):
        average.copy_to(tied_model())


def test_frozen_parameters_cost_nothing_but_reach_another_model():
    model = small_model()
    model[0].requires_grad_(False)
    average = WeightAverage(model)
    average.update()
    assert not any(name.startswith("0.") for name in stored(average))
    other = small_model()
    average.copy_to(other)
    assert_identical(weights(other), weights(model))


def test_a_layer_unfrozen_midway_joins_every_segment():
    model = small_model()
    model[0].requires_grad_(False)
    swad = SWAD(model, 2)
    iterates = []
    for segment in range(4):
        model[0].requires_grad_(segment in (1, 2))
        iterates.append(step(model, swad) if segment > 1 else weights(model))
        if segment <= 1:
            swad.update()
        swad.observe(1.0)
    torch.testing.assert_close(averaged(swad), mean_of(iterates))


CHANGES = {
    "cast": lambda model: model.double(),
    "channels last": lambda model: model.to(memory_format=torch.channels_last),
    "shared memory": lambda model: model.share_memory(),
    "buffer rebound": lambda model: setattr(model[1], "running_mean", model[1].running_mean + 1),
    "assigned": lambda model: model.load_state_dict(weights(model), assign=True),
    "layer replaced": lambda model: model.add_module("3", copy.deepcopy(model[3])),
    "gaps": lambda model: setattr(model[3].bias, "data", model[3].bias.data.repeat(2)[::2]),
}


@pytest.mark.parametrize("change", CHANGES)
@each_averager
def test_a_changed_model_is_followed(device, change, kind):
    model = small_model(device=device)
    average = kind(model)
    iterates = [step(model, average)]
    CHANGES[change](model)
    iterates += [step(model, average), step(model, average)]
    torch.testing.assert_close(averaged(average), mean_of(iterates), rtol=1e-6, atol=1e-6)


@each_averager
def test_a_transpose_in_place_is_followed(kind):
    model = holding(torch.rand(3, 3))
    average = kind(model)
    iterates = [step(model, average)]
    model.weight.requires_grad_(False).t_().requires_grad_()
    iterates.append(step(model, average))
    torch.testing.assert_close(averaged(average), mean_of(iterates))


def test_the_models_old_memory_is_not_kept_alive():
    model = small_model()
    average = WeightAverage(model)
    average.update()
    old = weakref.ref(model[1].running_mean)
    model.half()
    assert old() is None


def partition(parameter):
    """What DeepSpeed's ZeRO stage 3 leaves of a parameter between its uses."""
    parameter.ds_numel, parameter.data = parameter.numel(), torch.empty(0)


@each_averager
def test_partitioned_parameters_are_refused_until_gathered(kind):
    model = holding(torch.ones(2))
    partition(model.weight)
    average = kind(model)
    with pytest.raises(ValueError, match="'weight' is partitioned by DeepSpeed"):
        average.update()
    model.weight.data = torch.ones(2)
    average.update()
    assert averaged(average)["weight"].tolist() == [1, 1]
    partition(model.weight)
    for call in (average.update, average.copy_to):
        with pytest.raises(ValueError, match="ZeRO stage 3"):
            call()


BREAKS = {
    "'3.bias' has been freed": lambda model: model[3].bias.untyped_storage().resize_(0),
    "'3.weight' has dtype torch.float8": lambda model: model[3].to(torch.float8_e5m2),
    "meta device": lambda model: model.to("meta"),
    r"'3.bias' has shape \(2,\)": lambda model: setattr(model[3].bias, "data", torch.ones(2)),
    "'3.bias', which the model lacks": lambda model: setattr(model[3], "bias", None),
    "'3.weight', '3.bias', which the model lacks": lambda model: model.pop(3),
    "sparse": lambda model: setattr(model[1], "running_mean", torch.ones(3).to_sparse()),
}


@pytest.mark.parametrize("message", BREAKS)
@each_averager
def test_a_model_that_no_longer_fits_is_named_and_the_average_survives(message, kind):
    model, other = small_model(), small_model()
    average = kind(model)
    expected = step(model, average)
    perturb(model)
    BREAKS[message](model)
    with pytest.raises((ValueError, TypeError), match=message):
        average.update()
    kind(other).load_state_dict(average.state_dict())
    assert_identical(stored(average), expected)
    assert average.num_updates == 1


@pytest.mark.parametrize(
    "wrap", [lambda model: torch.compile(model, backend="eager"), nn.DataParallel]
)
@each_averager
def test_a_wrapped_model_has_the_plain_models_names(wrap, kind):
    model = small_model()
    average = kind(wrap(model))
    iterates = [step(model, average) for _ in range(2)]
    other = small_model().to(model[0].weight.device)
    average.copy_to(other)
    torch.testing.assert_close(weights(other), mean_of(iterates))


def test_parametrised_and_lazy_layers():
    model = nn.Sequential(parametrizations.weight_norm(nn.Linear(2, 3)), nn.LazyLinear(2))
    average = WeightAverage(model)
    model(torch.ones(1, 2))
    iterates = [step(model, average) for _ in range(2)]
    torch.testing.assert_close(averaged(average), mean_of(iterates))


def test_update_inside_a_compiled_step():
    model = holding(torch.zeros(2))
    average = WeightAverage(model)

    @torch.compile(backend="eager")
    def train_step():
        with torch.no_grad():
            model.weight.add_(1)
        average.update()

    for _ in range(3):
        train_step()
    assert averaged(average)["weight"].tolist() == [2, 2]


def test_caches_and_sparse_buffers_are_left_alone_and_expanded_ones_work():
    model = holding(torch.zeros(2))
    model.register_buffer("cache", torch.ones(1), persistent=False)
    model.register_buffer("graph", torch.eye(2).to_sparse())
    model.register_buffer("positions", torch.arange(2.0).expand(3, 2))
    average = WeightAverage(model)
    average.update()
    model.cache = torch.ones(9)
    average.update()
    average.copy_to()
    assert list(stored(average)) == ["weight", "positions"]
    assert model.positions.tolist() == [[0, 1]] * 3


@each_averager
def test_applied_restores_after_training_rebinding_and_an_error(kind):
    model = small_model(torch.bfloat16)
    average = kind(model)
    iterates = [step(model, average) for _ in range(2)]

    def misuse():
        with average.applied():
            perturb(model)
            model[1].running_var = torch.ones(7, dtype=torch.bfloat16)
            average.update()

    with pytest.raises(RuntimeError, match=r"inside applied\(\)"):
        misuse()
    assert_identical(weights(model), iterates[-1])
    iterates.append(step(model, average))
    torch.testing.assert_close(averaged(average), mean_of(iterates))


@pytest.mark.parametrize("size", [0, 3])
def test_applied_restores_a_buffer_that_was_resized(size):
    model = small_model()
    model.register_buffer("scale", torch.ones(1))
    average = WeightAverage(model)
    iterates = [step(model, average) for _ in range(2)]
    with torch.inference_mode(), average.applied():
        model.scale.resize_(size)
    assert_identical(weights(model), iterates[-1])
    assert not model.scale.is_inference()


def test_autocast_does_not_reuse_its_casts_of_the_other_weights():
    model, input = nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    average = WeightAverage(model)
    for value in (1, 3):
        nn.init.constant_(model.weight, value)
        average.update()
    with torch.autocast("cpu"):
        assert model(input) == 3
        with average.applied():
            assert model(input) == 2
        assert model(input) == 3
        average.copy_to()
        assert model(input) == 2


@pytest.mark.parametrize("place", ["empty slot", "new slot", "leaf", "parent"])
def test_a_tensor_added_midway_is_averaged_from_then_on(place):
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    average = WeightAverage(model)
    average.update()
    added = holding(torch.zeros(1))
    owner, name, value = {
        "empty slot": (model[0], "bias", added.weight),
        "new slot": (model[0], "scale", added.weight),
        "leaf": (model[0], "adapter", added),
        "parent": (model, "head", added),
    }[place]
    setattr(owner, name, value)
    average.update()
    nn.init.constant_(added.weight, 3)
    average.update()
    average.copy_to()
    assert added.weight.item() == pytest.approx(1)


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_target_that_does_not_fit_is_unchanged(is_trained):
    average = WeightAverage(small_model())
    with pytest.raises(RuntimeError, match="no average yet"):
        average.copy_to()
    average.update()
    wider, longer = small_model(), small_model().append(nn.Linear(1, 1))
    wider[3] = nn.Linear(3, 6)
    for target, message in ((wider, "'3.weight' has shape"), (longer, "has '4.weight'")):
        before = weights(target.requires_grad_(is_trained))
        with pytest.raises(ValueError, match=message):
            average.copy_to(target)
        assert_identical(weights(target), before)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="decay"):
        WeightAverage(small_model(), decay=1.5)
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        WeightAverage(small_model().parameters())
    with pytest.raises(ValueError, match="no parameter requires grad"):
        WeightAverage(nn.Linear(1, 1).requires_grad_(False)).update()
