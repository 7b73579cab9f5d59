import pytest
import torch
from torch import nn

from robustops.averaging import SWAD, WeightAverage, Window
from tests.support.averaged_models import (
    assert_identical,
    averaged,
    holding,
    reloaded,
    small_model,
    step,
    weights,
)

# Users' checkpoints hold these. They must load in every release: add to them, never edit them.
VERSION_1_AVERAGE = {
    "kind": "WeightAverage",
    "version": 1,
    "num_updates": 2,
    "decay": 0.75,
    "names": {"weight": "weight"},
    "means": [{"updates": 2, "segments": 0, "tensors": {"weight": torch.tensor([4.0])}}],
}
VERSION_1_SWAD = {
    "kind": "SWAD",
    "version": 1,
    "num_updates": 7,
    "first_update": 2,
    "valley": {
        "n_converge": 2,
        "n_tolerance": 3,
        "tolerance_ratio": 0.3,
        "restart": True,
        "observed": 4,
        "start": 1,
        "opening": [1.0, 1.1],
        "kept": 2,
        "above": 1,
    },
    "names": {"weight": "weight"},
    "means": [
        {"updates": 1, "segments": 0, "tensors": {"weight": torch.tensor([8.0])}},
        {"updates": 3, "segments": 2, "tensors": {"weight": torch.tensor([1.0])}},
        {"updates": 1, "segments": 1, "tensors": {"weight": torch.tensor([4.0])}},
    ],
}


def test_version_1_of_the_format():
    average, swad = WeightAverage(holding(torch.zeros(1))), SWAD(holding(torch.zeros(1)))
    for averager, state in ((average, VERSION_1_AVERAGE), (swad, VERSION_1_SWAD)):
        averager.load_state_dict(state)
        upgraded = {"decay": (0.75, False)} if averager is average else {}
        assert averager.state_dict() == {**state, "version": 2, **upgraded}
    average.update()
    assert averaged(average)["weight"].item() == 3
    swad.observe(1.0)
    assert swad.window == Window(1, 4, 2, 6, converged=True)
    assert averaged(swad)["weight"].item() == pytest.approx(3)


@pytest.mark.parametrize("decay", [None, 0.999])
def test_a_resumed_run_has_the_same_bits(device, decay, tmp_path):
    model = small_model(torch.bfloat16, device)
    average, resumed = WeightAverage(model, decay), WeightAverage(model)
    resumed.load_state_dict(reloaded(average.state_dict(), tmp_path))
    for _ in range(3):
        step(model, average)
        resumed.update()
        state, resumed = reloaded(resumed.state_dict(), tmp_path), WeightAverage(model)
        resumed.load_state_dict(state)
    assert_identical(resumed.state_dict()["means"], average.state_dict()["means"])


def test_a_state_shares_no_memory_with_an_averager():
    model = small_model()
    average, other = WeightAverage(model), WeightAverage(model)
    first = step(model, average)
    state = average.state_dict()
    other.load_state_dict(state)
    step(model, average)
    other.update()
    assert_identical(state["means"][0]["tensors"], first)


def test_a_state_with_frozen_layers_loads_before_they_are_frozen_again():
    model = small_model()
    model[0].requires_grad_(False)
    average = WeightAverage(model)
    expected = step(model, average)
    resumed = WeightAverage(model.requires_grad_())
    resumed.load_state_dict(average.state_dict())
    assert_identical(averaged(resumed), expected)


def state_of(model, kind=WeightAverage):
    averager = kind(model)
    averager.update()
    return averager.state_dict()


def without_a_tensor():
    state = state_of(small_model())
    del state["means"][0]["tensors"]["3.bias"]
    return state


MISFITS = {
    "the model has '3.weight', '3.bias'": lambda: state_of(small_model()[:3]),
    "holds '4.weight', '4.bias'": lambda: state_of(small_model().append(nn.Linear(1, 1))),
    "'3.weight' has shape": lambda: state_of(small_model()[:3].append(nn.Linear(3, 6))),
    "the state of a SWAD": lambda: state_of(small_model(), SWAD),
    "no averager's state": lambda: small_model().state_dict(),
    "format version 3": lambda: {**state_of(small_model()), "version": 3},
    "decay must be": lambda: {**state_of(small_model()), "decay": (7, True)},
    "does not agree": lambda: {**state_of(small_model()), "num_updates": 5},
    "lacks '3.bias'": without_a_tensor,
}


@pytest.mark.parametrize("message", MISFITS)
def test_a_state_that_does_not_fit_is_named_and_changes_nothing(message):
    model = small_model()
    average = WeightAverage(model, 0.5)
    expected = step(model, average)
    with pytest.raises(ValueError, match=message):
        average.load_state_dict(MISFITS[message]())
    assert (average.decay, average.num_updates) == (0.5, 1)
    assert_identical(weights(model), expected)
    assert_identical(averaged(average), expected)
