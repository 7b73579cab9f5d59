"""A model's state dict, copy or pickle that is made inside `applied()` holds the average."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from robustops import WeightAverage


@pytest.fixture
def average():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    average = WeightAverage(model)
    for value in (2, 6):
        for tensor in model.state_dict().values():
            tensor.fill_(value)
        average.update()
    return average


def test_a_state_dict_keeps_the_average_after_the_block(average):
    model, before = average.model, copy.deepcopy(average.model.state_dict())
    with average.applied():
        expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        whole, layer = model.state_dict(), model[0].state_dict()
        on_host = {name: tensor.detach().cpu() for name, tensor in model.state_dict().items()}
    assert expected["0.weight"][0, 0] == expected["1.running_mean"][0] == 4
    assert_close([dict(whole), on_host], [expected, expected])
    assert_close(layer["bias"], expected["0.bias"])
    assert_close(model.state_dict(), before)


def test_only_what_the_block_changes_is_copied_and_ties_stay(average):
    model = average.model
    with average.applied():
        first, second = model.state_dict(), model.state_dict()
        assert model.state_dict(keep_vars=True)["0.weight"] is model[0].weight
    assert second["0.weight"].is_set_to(second["2.weight"])
    assert not first["0.weight"].is_set_to(second["0.weight"])
    assert first["2.bias"].is_set_to(model[2].bias)
    assert model.state_dict()["0.weight"].is_set_to(model[0].weight)


def add_a_note(module, state, prefix, metadata):
    state["note"] = torch.ones(())


def test_a_model_saved_whole_in_the_block_takes_only_its_own_hooks(average):
    model, file = average.model, io.BytesIO()
    model[0].register_state_dict_post_hook(add_a_note)
    with average.applied(), average.applied():
        torch.save(model, file)
        copied, pickled = copy.deepcopy(model), pickle.dumps(model)
    for content in (file.getvalue(), pickled, pickle.dumps(copied), pickle.dumps(model)):
        assert b"robustops" not in content
    for other in (copied, pickle.loads(pickled)):
        state = other.state_dict()
        assert state["0.weight"].is_set_to(other[0].weight)
        assert (state["0.weight"][0, 0], state["note"]) == (4, 1)
