"""Frames, tasks other than classification, and layers that act in `train()`."""

import copy

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import mean_squared_error, r2_score
from torch import nn

from robustops import diagnostics, evaluate
from robustops.diagnostics.helpers.data import as_data
from tests.support.diagnostic_tasks import blobs, least_squares, trainer

COLUMNS = {"age": [30, 40], "weight": [0.5, 1.5], "smokes": [True, False]}


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(COLUMNS),
        pd.DataFrame(COLUMNS).convert_dtypes(),
        pd.DataFrame(COLUMNS).convert_dtypes(dtype_backend="pyarrow"),
        pd.DataFrame(COLUMNS).to_numpy(),
        pd.DataFrame({name: np.array(column, ">f8") for name, column in COLUMNS.items()}),
        np.array(list(COLUMNS.values()), ">f4").T,
        pl.DataFrame(COLUMNS),
        pa.table(COLUMNS),
    ],
)
def test_frames_of_any_types(frame):
    for labels in (pd.Series([True, False], dtype="boolean"), np.array([1, 0], ">i2")):
        inputs, targets = as_data((frame, labels)).tensors
        assert (inputs.dtype, targets.dtype) == (torch.float32, torch.int64)
        assert (inputs.tolist(), targets.tolist()) == ([[30, 0.5, 1], [40, 1.5, 0]], [1, 0])


def test_a_missing_label_is_named():
    for labels in (
        pd.Series([True, None], dtype="boolean"),
        pa.array([1, None]).dictionary_encode(),
    ):
        with pytest.raises((TypeError, ValueError), match="missing"):
            as_data((torch.ones(2, 1), labels))


def always_the_first_label(model, data):
    model.weight.data.zero_()
    model.bias.data = torch.tensor([5.0, -5, -5])[: len(model.bias)]


def test_labels_are_scored_one_by_one_or_refused():
    data = torch.randn(4, 2), torch.tensor([[1, 1, 0], [1, 0, 1], [1, 1, 1], [1, 0, 0]])
    arguments = nn.Linear(2, 3), always_the_first_label, data, data
    with pytest.raises(ValueError, match='loss="sigmoid"'):
        diagnostics.layer_robustness(*arguments)
    assert diagnostics.layer_robustness(*arguments, loss="sigmoid").trained == 8 / 12
    assert diagnostics.lottery_tickets(*arguments, rounds=1, loss="sigmoid").ticket[0] == 8 / 12
    assert diagnostics.random_labels(*arguments, shares=[0], loss="sigmoid").train == [8 / 12]
    length = diagnostics.description_length(*arguments[:3], loss="sigmoid")
    assert (length.uniform_bits, length.block_bits[0]) == (12, 6)


def test_one_logit_needs_no_option():
    data = torch.randn(4, 2), torch.tensor([1.0, 1, 1, 0])
    arguments = nn.Linear(2, 1), always_the_first_label, data, data
    assert diagnostics.layer_robustness(*arguments).trained == 0.75
    assert diagnostics.random_labels(*arguments, shares=[0, 1]).test == [0.75, 0.75]


def test_a_regression_is_scored_by_r_squared_or_refused():
    inputs = torch.rand(40, 3)
    data = inputs, (inputs[:, 0] + torch.rand(40) / 4) / 2
    model = nn.Linear(3, 1, bias=False)
    arguments = least_squares, data, data
    with pytest.raises(ValueError, match='loss="squared"'):
        diagnostics.layer_robustness(model, *arguments)
    predicted = inputs @ torch.linalg.lstsq(inputs, data[1][:, None]).solution
    expected = pytest.approx(r2_score(data[1], predicted), rel=1e-4)
    assert diagnostics.layer_robustness(model, *arguments, loss="squared").trained == expected
    shuffled = diagnostics.random_labels(model, *arguments, shares=[0, 1], loss="squared")
    assert shuffled.train[0] == expected
    assert shuffled.train[1] < 0.2
    sweep = diagnostics.capacity_sweep(lambda _: model, *arguments, capacities=[1], loss="squared")
    assert sweep.test == [pytest.approx(mean_squared_error(data[1], predicted), rel=1e-4)]


@pytest.mark.parametrize("labels", [1, 3])
def test_degrees_of_freedom_reads_zeros_and_ones_as_labels(labels):
    data = torch.randn(20, 2), torch.randint(2, (20, labels))
    arguments = nn.Linear(2, labels, bias=False), least_squares, data
    found = diagnostics.degrees_of_freedom(*arguments, samples=2)
    assert (
        found.mean
        == diagnostics.degrees_of_freedom(*arguments, samples=2, activation="sigmoid").mean
    )


def test_a_backbone_stays_frozen_when_only_the_head_is_in_train_mode():
    def record(given, data):
        modes.append([layer.training for layer in given])
        trainer(1)(given, data)

    model, modes, data = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3)).eval(), [], blobs()
    model[1].train()
    diagnostics.layer_robustness(model, record, data, data, draws=1)
    assert modes == [[False, True]]


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 6), requires_grad=False)
        self.adapter = nn.Parameter(torch.randn(3, 6))

    def forward(self, input):
        return F.linear(input, self.weight + self.adapter)


class Merging(Adapted):
    """As loralib's layers, whose `train` also returns nothing."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
        super().train(mode)

    def forward(self, input):
        return super().forward(input) if self.training else F.linear(input, self.weight)


class Caching(Adapted):
    """As LeViT's attention."""

    def train(self, mode=True):
        self.cache = None if mode else (self.weight + self.adapter).detach()
        return super().train(mode)

    def forward(self, input):
        return super().forward(input) if self.training else F.linear(input, self.cache)


def loss_of(model, data):
    return F.cross_entropy(model(data[:][0]), data[:][1])


def plane(model, data):
    others = [copy.deepcopy(model) for _ in range(2)]
    for other in others:
        other.train()
        other.adapter.data += torch.randn(3, 6)
        other.train(model.training)
    checkpoints = [model, others[0], others[1].state_dict()]
    return diagnostics.loss_plane(model, lambda m: loss_of(m, data), checkpoints, resolution=2).loss


def layers(model, data):
    result = diagnostics.layer_robustness(model, trainer(3), data, data, score=loss_of)
    return [result.trained, *result.reinitialized.values(), *result.rerandomized.values()]


def lottery(model, data):
    result = diagnostics.lottery_tickets(model, trainer(3), data, data, rounds=1, score=loss_of)
    return result.ticket + result.control


def subspace(model, data):
    wrapped = diagnostics.RandomSubspace(model, 4)
    wrapped.coordinates.data += 1
    wrapped.eval()
    return [evaluate(each, [data]).loss for each in (wrapped, wrapped.merged())]


def flatness(model, data):
    result = diagnostics.flatness(model, lambda m: loss_of(m, data), [1], samples=4)
    return [result.loss, *result.mean.tolist()]


@pytest.mark.parametrize("tool", [flatness, plane, layers, lottery, subspace])
@pytest.mark.parametrize("kind", [Merging, Caching])
@pytest.mark.parametrize("training", [True, False])
def test_a_layer_that_acts_in_train_gives_what_a_plain_one_does(tool, kind, training):
    def run(kind):
        torch.manual_seed(0)
        model, data = kind().double(), blobs()
        data = data[0].double(), data[1]
        model.train(training)
        weights, output = copy.deepcopy(model.state_dict()), model(data[0])
        result = tool(model, data)
        torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
        assert torch.equal(model(data[0]), output)
        return result

    torch.testing.assert_close(run(kind), run(Adapted))


def test_small_logits_of_an_untrained_or_reset_layer_are_not_taken_for_probabilities():
    def load(model, data):
        model[0].load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})

    inputs, model = torch.linspace(-3, 3, 200).unsqueeze(1), nn.Sequential(nn.Linear(1, 1))
    model[0].load_state_dict({"weight": torch.zeros(1, 1), "bias": torch.tensor([0.3])})
    data = inputs, (inputs > 0).long()
    result = diagnostics.layer_robustness(model, load, data, data)
    assert (result.trained, result.reinitialized) == (1, {"0": 0.5})
    assert diagnostics.description_length(model, load, data).bits < 200
    with pytest.raises(ValueError, match="as a probability"):
        diagnostics.layer_robustness(model.append(nn.Sigmoid()), load, data, data)
