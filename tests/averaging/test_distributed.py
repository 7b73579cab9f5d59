"""One pair of processes serves all of these, since starting them takes seconds."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils.parametrizations import spectral_norm

from robustops.averaging import SWAD, WeightAverage, update_batch_norm
from robustops.ops.average import average_
from tests.support.averaged_models import assert_identical, mean_of, small_model, weights
from tests.support.problems import whole
from tests.support.processes import run_on_ranks

INPUT = torch.linspace(-1, 1, 12).view(4, 3)
BATCHES = list(torch.linspace(0, 3, 96).square().view(3, 4, 2, 2, 2))


def uneven_model():
    """Five rows split 3 and 2, and one row leaves a rank with nothing."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))


def sharded_model():
    model, mesh = uneven_model(), init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def gathered(model):
    return {name: tensor.full_tensor().clone() for name, tensor in model.state_dict().items()}


def error_of(call):
    try:
        call()
    except (ValueError, RuntimeError) as error:
        return str(error)
    return "no error"


def train_sharded(rank, folder):
    model = sharded_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    averagers = WeightAverage(model), SWAD(model, 2)
    seen = {"iterates": [], "outputs": []}
    for loss in (2.0, 1.0, 1.0, 1.0, 9.0):
        optimizer.zero_grad()
        model(INPUT).sub(1).square().mean().backward()
        optimizer.step()
        seen["iterates"].append(gathered(model))
        with torch.no_grad():
            # A pass with no backward leaves the root's parameters gathered.
            before = model(INPUT)
            for averager in averagers:
                averager.update()
            averagers[1].observe(loss + (0.4, -0.4)[rank] * loss)
            with averagers[0].applied():
                seen["outputs"].append(model(INPUT))
                state = model.state_dict()
            seen["state"] = {name: whole(tensor) for name, tensor in state.items()}
            assert_identical(model(INPUT), before)

    for averager in averagers:
        kind = type(averager)
        path = folder / f"{kind.__name__}{{}}.pt"
        torch.save(averager.state_dict(), str(path).format(rank))
        checkpoint.save({"averager": averager}, checkpoint_id=folder / kind.__name__)
        from_file, from_checkpoint = kind(sharded_model()), kind(sharded_model())
        from_file.load_state_dict(torch.load(str(path).format(rank), weights_only=True))
        checkpoint.load({"averager": from_checkpoint}, checkpoint_id=folder / kind.__name__)
        seen[kind.__name__] = []
        for loaded in (from_file, from_checkpoint):
            loaded.copy_to()
            seen[kind.__name__].append(gathered(loaded.model))
    first_format = {**averagers[0].state_dict(), "version": 1, "decay": 0.5}
    checkpoint.save({"averager": first_format}, checkpoint_id=folder / "first")
    upgraded = WeightAverage(sharded_model())
    checkpoint.load({"averager": upgraded}, checkpoint_id=folder / "first")
    upgraded.copy_to()
    seen["upgraded"] = (upgraded.decay, upgraded.warmup), gathered(upgraded.model)

    foreign = torch.load(str(path).format(1 - rank), weights_only=True)
    seen["foreign"] = error_of(lambda: averagers[1].load_state_dict(foreign))
    seen["unsharded"] = error_of(lambda: averagers[0].copy_to(uneven_model()))
    seen["opening"] = averagers[1].state_dict()["valley"]["opening"]

    other = sharded_model()
    start = gathered(other)
    average_(other.parameters(), model.parameters(), 0.5)
    seen["op"] = gathered(other), mean_of([start, seen["iterates"][-1]])
    return seen


def spoil_one_shard(rank):
    average = WeightAverage(sharded_model())
    if rank == 1:
        average.model[0].bias.detach().to_local().fill_(torch.nan)
    average.update()
    return error_of(average.copy_to)


def sharded_spectral_norm():
    model = fully_shard(
        nn.Sequential(spectral_norm(uneven_model()[0])), mesh=init_device_mesh("cpu", (2,))
    )
    average = WeightAverage(model.eval())
    for _ in range(2):
        for parameter in model.parameters():
            nn.init.normal_(parameter.detach().to_local())
        average.update()
    with average.applied(), torch.no_grad():
        weight = model(torch.eye(3)) - model(torch.zeros(3, 3))
    return torch.linalg.matrix_norm(weight, 2), torch.tensor(1.0)


def work(rank, folder):
    seen = train_sharded(rank, folder)
    seen["spoilt"], seen["spectral_norm"] = spoil_one_shard(rank), sharded_spectral_norm()
    torch.manual_seed(0)
    model = small_model()
    expected = copy.deepcopy(model)
    update_batch_norm(expected, BATCHES, synchronize=False)
    update_batch_norm(nn.parallel.DistributedDataParallel(model), BATCHES[rank::2])
    seen["batch_norm"] = weights(model), weights(expected)
    return seen


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return run_on_ranks(work, folder, folder)


def test_applied_runs_a_sharded_model_with_the_average(ranks):
    model = uneven_model()
    for seen in ranks:
        for count, output in enumerate(seen["outputs"], 1):
            model.load_state_dict(mean_of(seen["iterates"][:count]))
            torch.testing.assert_close(output, model(INPUT))
        torch.testing.assert_close(seen["state"], dict(model.state_dict()))


@pytest.mark.parametrize(("kind", "kept"), [("WeightAverage", slice(5)), ("SWAD", slice(1, 4))])
def test_shards_load_from_each_ranks_file_and_from_a_distributed_checkpoint(ranks, kind, kept):
    for seen in ranks:
        torch.testing.assert_close(seen[kind], [mean_of(seen["iterates"][kept])] * 2)


def test_a_distributed_checkpoint_of_the_first_format_loads(ranks):
    for seen in ranks:
        settings, loaded = seen["upgraded"]
        assert settings == (0.5, False)
        torch.testing.assert_close(loaded, mean_of(seen["iterates"]))


def test_all_ranks_refuse_an_average_that_is_not_finite_on_one(ranks):
    assert "another rank's shard is not finite" in ranks[0]["spoilt"]
    assert "'0.bias' is not finite" in ranks[1]["spoilt"]


def test_the_wrong_shard_is_refused(ranks):
    for rank, seen in enumerate(ranks):
        assert f"part ({1 - rank},)" in seen["foreign"]
        assert "'0.weight'" in seen["unsharded"]


def test_ranks_use_their_mean_loss(ranks):
    assert ranks[0]["opening"] == ranks[1]["opening"] == pytest.approx([1, 1])


@pytest.mark.parametrize("part", ["op", "batch_norm", "spectral_norm"])
def test_the_result_is_that_of_one_process(ranks, part):
    for seen in ranks:
        torch.testing.assert_close(*seen[part])
