"""Layer robustness and lottery tickets: the tools that go back to the initial weights."""

import pytest
import torch
from torch import nn

from robustops.diagnostics import layer_robustness, lottery_tickets
from tests.support.diagnostic_tasks import Attention, Recurrent, blobs, mlp, tokens, trainer


def fill(model, value):
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    return model


def total(model, _):
    return sum(parameter.sum() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("layers", "sizes"), [(None, {"0": 2, "1.0": 4, "1.1": 3}), (["1"], {"1": 7})]
)
def test_exactly_one_layer_is_replaced_at_a_time(layers, sizes):
    model = nn.Sequential(nn.Linear(1, 1), nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 1)))
    values = iter([2, 4])
    result = layer_robustness(
        fill(model, 1),
        lambda model, _: fill(model, 10),
        blobs(),
        blobs(),
        layers=layers,
        draws=2,
        initialize=lambda model: fill(model, next(values)),
        score=total,
    )
    assert result.trained == 90
    assert result.reinitialized == {name: 90 - 9 * size for name, size in sizes.items()}
    assert result.rerandomized == {name: 90 - 7 * size for name, size in sizes.items()}


def test_a_fresh_draw_is_new_and_keeps_the_scale_of_a_custom_initialiser():
    torch.manual_seed(0)  # The tool's default seed too.
    model, seen = nn.Linear(30, 30, bias=False), []
    nn.init.normal_(model.weight, std=5)

    def record(model, _):
        seen.append(model.weight.flatten().clone())
        return 0

    layer_robustness(model, lambda m, _: fill(m, 0), blobs(), blobs(), draws=2, score=record)
    _, initial, *draws = seen
    assert torch.equal(initial, model.weight.flatten())
    assert [draw.std().item() for draw in draws] == pytest.approx([5, 5], rel=0.1)
    assert (torch.stack([initial, *draws]).corrcoef() - torch.eye(3)).abs().max() < 0.1


def test_layers_without_parameters_are_refused_before_training():
    with pytest.raises(ValueError, match="with parameters"):
        layer_robustness(mlp(), None, blobs(), blobs(), layers=["1"])
    with pytest.raises(AttributeError, match="missing"):
        layer_robustness(mlp(), None, blobs(), blobs(), layers=["missing"])


def test_tickets_rewind_and_lose_their_smallest_trained_weights():
    model, starts, ends = mlp(), [], []

    def weights(model):
        return torch.cat([model[0].weight.flatten(), model[2].weight.flatten()]).detach()

    def train(model, data):
        starts.append(weights(model))
        trainer(5)(model, data)

    def record(model, _):
        ends.append(weights(model))
        return len(ends)

    result = lottery_tickets(model, train, blobs(), blobs(), rounds=3, rate=0.5, score=record)
    assert result.remaining == [1, 0.5, 0.25, 0.125]
    assert (result.ticket, result.control) == ([1, 3, 5, 7], [2, 4, 6, 8])
    expected = torch.ones(72, dtype=torch.bool)
    for round in range(4):
        mask = torch.cat([mask.flatten() for mask in result.masks(round).values()])
        assert torch.equal(mask, expected)
        assert torch.equal(starts[2 * round], weights(model) * mask)
        assert not torch.equal(starts[2 * round + 1], starts[2 * round])
        assert torch.equal(ends[2 * round] != 0, mask)
        assert torch.equal(ends[2 * round + 1] != 0, mask)
        magnitudes = ends[2 * round].abs()
        expected = magnitudes > magnitudes[mask].median()


@pytest.mark.parametrize("make", [Attention, Recurrent])
def test_tied_borrowed_and_recurrent_weights_are_pruned_and_trained(make):
    model, data, trained, outputs = make(), tokens(), [], []

    def train(model, dataset):
        trainer(3)(model, dataset)
        outputs.append(model(data[0]))

    def record(model, _):
        trained.append(model)
        return 0

    result = lottery_tickets(model, train, data, data, rounds=1, rate=0.3, score=record)
    assert len(result.masks()) == 3
    torch.testing.assert_close(trained[2](data[0]), outputs[2])
    for name, mask in result.masks().items():
        weight = trained[2].get_parameter(name)
        assert torch.equal(weight != 0, mask)
        assert not torch.equal(weight, model.get_parameter(name) * mask)


def test_only_the_named_parameters_are_pruned():
    result = lottery_tickets(mlp(), trainer(2), blobs(), blobs(), rounds=1, parameters=["0.weight"])
    assert {name: int(mask.sum()) for name, mask in result.masks().items()} == {"0.weight": 38}


@pytest.mark.parametrize("options", [{"rounds": 0}, {"rate": 20}, {"parameters": []}])
def test_bad_pruning_settings_are_refused_before_training(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        lottery_tickets(mlp(), None, blobs(), blobs(), **options)


@pytest.mark.parametrize("initialize", [None, lambda model: fill(model, 0.5)])
def test_the_control_keeps_a_frozen_backbone(initialize):
    def record(given, data):
        backbones.append(given[0].weight.clone())
        heads.append(given[2].weight.detach().clone())
        trainer(1)(given, data)

    model, data, backbones, heads = mlp(), blobs(), [], []
    model[0].requires_grad_(False)
    lottery_tickets(model, record, data, data, rounds=1, initialize=initialize)
    torch.testing.assert_close(backbones, [model[0].weight] * 4)
    assert not torch.equal(heads[0], heads[1])


def test_one_parameter_may_be_named_without_a_list():
    result = lottery_tickets(mlp(), trainer(1), blobs(), blobs(), rounds=1, parameters="2.weight")
    assert list(result.masks()) == ["2.weight"]


def test_a_fresh_draw_keeps_the_padding_row_which_training_cannot_repair():
    def padding(model, _):
        return model.weight[2].abs().sum()

    def double(model, _):
        model.weight.data *= 2

    model = nn.Embedding(5, 4, padding_idx=2)
    result = layer_robustness(model, double, tokens(), tokens(), score=padding)
    assert list(result.rerandomized.values()) == [0]
