import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from robustops.diagnostics import Fastfood, RandomSubspace, intrinsic_dimension
from tests.support.diagnostic_tasks import Attention, Recurrent, blobs, mlp, tokens, trainer


def dense_matrix(fastfood, columns):
    size = len(fastfood.signs)
    hadamard = torch.ones(1, 1).double()
    while len(hadamard) < size:
        hadamard = torch.cat([hadamard.repeat(1, 2), torch.cat([hadamard, -hadamard], 1)])
    blocks = [
        (hadamard * gains) @ (hadamard * signs)[fastfood.permutation, :columns]
        for signs, gains in zip(fastfood.signs.T, fastfood.gains.T, strict=True)
    ]
    return torch.stack(blocks, 1).flatten(0, 1)[: fastfood.rows]


@pytest.mark.parametrize(("rows", "columns"), [(5, 1), (7, 7), (100, 32), (300, 33), (1500, 1025)])
def test_fastfood_equals_its_dense_matrix(rows, columns):
    fastfood = Fastfood(rows, columns).double()
    matrix = dense_matrix(fastfood, columns)
    vector, upstream = torch.randn(columns).double().requires_grad_(), torch.randn(rows).double()
    product = fastfood(vector)
    torch.testing.assert_close(product, matrix @ vector)
    torch.testing.assert_close(torch.autograd.grad(product, vector, upstream)[0], upstream @ matrix)


def test_fastfood_refuses_a_vector_of_another_size():
    with pytest.raises(ValueError, match=r"shape \(10,\)"):
        Fastfood(100, 10)(torch.ones(12))


@pytest.mark.parametrize("projection", ["fastfood", "dense"])
def test_columns_are_nearly_orthogonal_with_entries_of_variance_one_over_d(projection):
    subspace = RandomSubspace(nn.Linear(99, 100), 20, projection=projection)
    matrix = torch.stack([subspace.projection(column) for column in torch.eye(20)], 1)
    torch.testing.assert_close(matrix.T @ matrix * 20 / 10_000, torch.eye(20), atol=0.05, rtol=0)


@pytest.mark.parametrize("make", [Attention, Recurrent])
def test_the_gradient_is_the_full_gradient_projected(make):
    model, (inputs, targets) = make().double(), tokens()
    subspace = RandomSubspace(model, 9)
    assert torch.equal(subspace(inputs), model(inputs))
    nn.init.normal_(subspace.coordinates, std=0.1)
    merged = subspace.merged()
    for network in (subspace, merged):
        F.cross_entropy(network(inputs), targets).backward()
    full = torch.cat([parameter.grad.flatten() for parameter in merged.parameters()])
    expected = full @ dense_matrix(subspace.projection, 9)
    torch.testing.assert_close(subspace.coordinates.grad, expected)
    assert [name for name, p in subspace.named_parameters() if p.requires_grad] == ["coordinates"]


class Checkpointed(nn.Sequential):
    reentrant = False

    def forward(self, input):
        return checkpoint(self[1], self[0](input), use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_is_refused_since_it_would_recompute_with_w0(reentrant):
    model = Checkpointed(nn.Linear(3, 3), nn.Linear(3, 3))
    model.reentrant = reentrant
    loss = RandomSubspace(model, 4)(torch.ones(2, 3)).sum()
    with pytest.raises(RuntimeError, match="activation checkpointing"):
        loss.backward()


def test_frozen_weights_stay_buffers_move_and_the_state_reloads():
    model = nn.Sequential(nn.Linear(6, 6).requires_grad_(False), nn.BatchNorm1d(6), mlp())
    subspace, data = RandomSubspace(model, 10), blobs()
    trainer(3)(subspace, torch.utils.data.TensorDataset(*data))
    merged = subspace.merged()
    assert torch.equal(merged[0].weight, model[0].weight)
    assert not merged[0].weight.requires_grad
    assert (merged[1].num_batches_tracked, model[1].num_batches_tracked) == (3, 0)
    other = RandomSubspace(model, 10, seed=1)
    other.load_state_dict(subspace.state_dict())
    assert torch.equal(other.eval()(data[0]), merged.eval()(data[0]))


def test_the_projection_stays_in_float32_under_half_precision():
    subspace = RandomSubspace(mlp(), 10)
    nn.init.normal_(subspace.coordinates)
    with torch.autocast("cpu"):
        weights = subspace.weights()
    torch.testing.assert_close(weights, subspace.weights(), rtol=0, atol=0)
    half = RandomSubspace(mlp().bfloat16(), 10)
    assert half(torch.ones(6).bfloat16()).dtype == torch.bfloat16
    assert half.coordinates.dtype == torch.float32


@pytest.mark.parametrize("options", [{"dimension": 0}, {"dimension": 84}, {"projection": "sparse"}])
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        RandomSubspace(mlp(), **{"dimension": 5, **options})


def search(**options):
    """The toy problem of Li et al.: ten sums of weights to set, so ten dimensions are needed."""

    def sums(weight):
        return weight.view(10, -1).sum(1)

    def solve(model, _):
        if not isinstance(model, RandomSubspace):
            model.weight.data.fill_(0.1)
            return
        units = torch.eye(len(model.coordinates))
        matrix = torch.stack([sums(model.projection(unit)) for unit in units], 1)
        model.coordinates.data = matrix.pinverse() @ (1 - sums(model.model.weight))

    def solved(model, _):
        return (sums(model.weight) - 1).abs().max() < 1e-3

    model = nn.Linear(10, 10, bias=False)
    options = {"score": solved, "projection": "dense", **options}
    return intrinsic_dimension(model, solve, blobs(), blobs(), **options)


@pytest.mark.parametrize("start", [1, 7, 10, 1000])
def test_search_finds_the_number_of_constraints(start):
    result = search(start=start, tolerance=0)
    assert (result.dimension, result.baseline, result.threshold) == (10, 1, 0.9)
    assert result.scores[9] == 0
    assert len(result.scores) <= 9


def test_search_stops_at_the_tolerance_and_at_the_limit():
    assert list(search(start=4, tolerance=0.34).scores) == [4, 8, 12, 16]
    result = search(start=2, limit=7)
    assert (result.dimension, list(result.scores)) == (None, [2, 4, 7])
    assert "above 7" in str(result)


def test_search_refuses_a_score_of_which_a_fraction_is_no_easier():
    with pytest.raises(ValueError, match="positive"):
        search(score=lambda model, data: -1.0)


@pytest.mark.large
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's figure for peak memory")
def test_resnet18_trains_in_10000_dimensions_within_2_gb():
    pytest.importorskip("torchvision")
    program = """
import pathlib, torch, torchvision
from robustops.diagnostics import RandomSubspace
model = RandomSubspace(torchvision.models.resnet18(), 10_000)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 3, 224, 224)).logsumexp(1).mean().backward()
    optimizer.step()
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
    peak = 1024 * int(subprocess.check_output([sys.executable, "-c", program]))
    print(f"peak resident memory: {peak / 1e9:.2f} GB")
    assert peak < 2e9


def test_fastfood_holds_about_two_numbers_a_row():
    assert sum(buffer.numel() for buffer in Fastfood(10**6, 10_000).buffers()) < 2.1e6


def test_unfreezing_the_wrapper_does_not_train_outside_the_subspace():
    model = mlp()
    subspace = RandomSubspace(model, 4).requires_grad_()
    trainer(2)(subspace, torch.utils.data.TensorDataset(*blobs()))
    assert subspace.coordinates.any()
    torch.testing.assert_close(subspace.model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_layer_that_is_used_twice_keeps_its_initial_weights():
    layer = nn.Linear(6, 6)
    subspace, inputs = RandomSubspace(nn.Sequential(layer, layer), 4), torch.randn(2, 6)
    nn.init.normal_(subspace.coordinates)
    torch.testing.assert_close(subspace(inputs), subspace.merged()(inputs))
    assert torch.equal(subspace.model[0].weight, layer.weight)
