"""Random labels, double descent, description length and degrees of freedom."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from robustops.diagnostics import (
    CapacitySweep,
    capacity_sweep,
    degrees_of_freedom,
    description_length,
    random_labels,
)
from tests.support.diagnostic_tasks import blobs, columns, least_squares, mlp, trainer


def test_a_wide_network_memorises_random_labels_and_tests_at_chance():
    seen, unseen = blobs(60, 30), blobs(900, 30)
    result = random_labels(mlp(64, 30), trainer(60), seen, unseen, shares=[1, 0])
    assert (result.shares, result.train) == ([0, 1], [1, 1])
    assert result.test[0] > 0.9
    assert result.test[1] == pytest.approx(1 / 3, abs=0.1)


def test_the_redrawn_share_is_uniform_and_spares_ignored_rows_groups_and_the_original():
    inputs, groups = torch.randn(3000, 6), torch.arange(3000)
    targets = torch.tensor([0] * 1990 + [1, 2] * 5 + [-100] * 1000)
    original, seen = targets.clone(), []

    def train(model, data):
        assert torch.equal(columns(data)[2], groups)
        seen.append(columns(data)[1])
        trainer(1)(model, data)

    data = inputs, targets, groups
    random_labels(mlp(), train, data, data, shares=[0, 0.3, 1], score=lambda *_: 0)
    changed = [(labels != original).sum().item() for labels in seen]
    assert changed == pytest.approx([0, 400, 1333], rel=0.1)
    assert seen[2][:2000].bincount().tolist() == pytest.approx([667] * 3, rel=0.1)
    assert (seen[2][2000:] == -100).all()
    assert torch.equal(targets, original)


def test_random_labels_refuses_percentages_dicts_and_regression():
    with pytest.raises(ValueError, match="from 0 to 1"):
        random_labels(mlp(), None, blobs(), blobs(), shares=[50])
    with pytest.raises(TypeError, match="not dict"):
        random_labels(mlp(), None, [{"input": 0.5, "target": 1}], blobs())
    with pytest.raises(TypeError, match="class indices"):
        random_labels(mlp(), None, (torch.ones(2, 6), [0.5, 0.1]), blobs())


def test_least_squares_peaks_where_features_equal_samples():
    inputs = torch.randn(540, 200)
    targets = inputs @ (1 / torch.arange(1, 201))[:, None] + 0.3 * torch.randn(540, 1)

    def train(model, data):
        features = data.tensors[0][:, : model.in_features]
        model.weight.data = (features.pinverse() @ data.tensors[1]).T

    def error(model, data):
        return F.mse_loss(model(data.tensors[0][:, : model.in_features]), data.tensors[1])

    result = capacity_sweep(
        lambda count: nn.Linear(count, 1, bias=False),
        train,
        (inputs[:40], targets[:40]),
        (inputs[40:], targets[40:]),
        capacities=torch.tensor([200, 1, 10, 30, 40, 50]),
        error=error,
    )
    assert result.peak == 40
    assert [error < 1e-6 for error in result.train] == [False] * 3 + [True] * 3


@pytest.mark.parametrize(
    ("errors", "peak"), [([9, 2, 5, 1], 3), ([4, 3, 2, 1], None), ([3, 1, 2, 4], None)]
)
def test_a_peak_needs_a_descent_on_each_side(errors, peak):
    assert CapacitySweep([1, 2, 3, 4], errors, errors).peak == peak


def count_labels(model, data):
    """Laplace's rule, which ignores the inputs."""
    model.weight.data.zero_()
    model.bias.data = (columns(data)[1].bincount(minlength=4) + 1).log()


def test_random_labels_cost_log2_c_each():
    data = torch.randn(2000, 6), torch.randint(4, (2000,))
    result = description_length(nn.Linear(6, 4), count_labels, data)
    assert result.ends == [64, 128, 256, 512, 1024, 2000]
    assert (result.uniform_bits, result.block_bits[0]) == (4000, 128)
    assert result.bits == pytest.approx(4000, rel=0.005)
    assert description_length(mlp(32, classes=4), trainer(), data).bits > 4000


def test_one_label_at_a_time_gives_the_length_of_the_laplace_code():
    counts = [12, 5, 3, 0]
    data = torch.ones(20, 1), torch.arange(4).repeat_interleave(torch.tensor(counts))
    result = description_length(nn.Linear(1, 4), count_labels, data, boundaries=range(1, 20))
    sequences = math.factorial(20) / math.prod(map(math.factorial, counts))
    assert result.bits == pytest.approx(math.log2(math.comb(23, 3) * sequences))


def test_learnable_labels_compress_even_when_sorted():
    inputs, targets = blobs(600)
    order = targets.argsort()
    result = description_length(mlp(), trainer(), (inputs[order], targets[order]))
    assert result.bits < result.uniform_bits / 4


def test_dense_targets_are_counted_by_label():
    data = torch.randn(10, 2, 5), torch.tensor([0, 1, 2, 3, -100]).repeat(10, 1)
    model = nn.Conv1d(2, 4, 1, bias=False)
    result = description_length(model, lambda model, _: nn.init.zeros_(model.weight), data)
    assert result.bits == pytest.approx(80)


@pytest.mark.parametrize("boundaries", [[], [0, 10], [20, 10], [10, 61], [60]])
def test_bad_boundaries_are_refused(boundaries):
    with pytest.raises(ValueError, match="boundaries"):
        description_length(mlp(), None, blobs(), boundaries=boundaries)


@pytest.mark.parametrize(("ridge", "scale"), [(0, 1), (50, 1), (50, 1e6)])
def test_a_linear_smoother_has_the_trace_of_its_hat_matrix(ridge, scale):
    inputs = torch.randn(60, 20)
    hat = inputs @ torch.linalg.solve(inputs.T @ inputs + ridge * torch.eye(20), inputs.T)
    train = functools.partial(least_squares, ridge=ridge)
    data = inputs, scale * torch.randn(60)
    result = degrees_of_freedom(nn.Linear(20, 1, bias=False), train, data, samples=200)
    assert abs(result.mean - hat.trace()) < 3 * result.standard_error
    assert result.standard_error == pytest.approx(hat.norm().item() / 10, rel=0.2)


def test_softmax_regression_has_its_number_of_free_parameters():
    def train(model, data):
        optimizer = torch.optim.LBFGS(model.parameters(), tolerance_change=1e-14)

        def closure():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(data.tensors[0]), data.tensors[1])
            loss.backward()
            return loss

        optimizer.step(closure)

    data = torch.randn(200, 19).double(), torch.randint(3, (200,))
    result = degrees_of_freedom(nn.Linear(19, 3).double(), train, data, samples=40)
    assert abs(result.mean - (19 + 1) * (3 - 1)) < 3 * result.standard_error < 6


@pytest.mark.parametrize(
    ("outputs", "targets", "options", "message"),
    [
        (1, [0.0, 1.0], {}, "activation="),
        (1, [0, 1], {"activation": "softmax"}, "one output"),
        (1, [0, 7], {}, "regression on integers"),
        (1, [0, -100], {"activation": "sigmoid"}, "no ignored rows"),
        (3, [0, -100], {}, "no ignored rows"),
        (3, [2.0, 5.0], {}, "do not match"),
        (3, [0, 1], {"activation": "tanh"}, "activation must"),
        (3, [0, 1], {"epsilon": 0}, "epsilon"),
    ],
)
def test_unclear_targets_are_refused_before_training(outputs, targets, options, message):
    with pytest.raises(ValueError, match=message):
        degrees_of_freedom(nn.Linear(6, outputs), None, (torch.ones(2, 6), targets), **options)


def test_random_labels_scores_without_the_rows_of_its_ignore_index():
    def always_one(model, _):
        model.weight.data, model.bias.data = torch.zeros(2, 1), torch.tensor([0.0, 1.0])

    data = torch.ones(4, 1), torch.tensor([0, 0, 0, 1])
    result = random_labels(nn.Linear(1, 2), always_one, data, data, shares=[1], ignore_index=0)
    assert result.train == result.test == [1]
