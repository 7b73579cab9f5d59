"""Runs on NCCL, with one GPU or two. The same code runs on gloo, so that it cannot go stale."""

import copy
import dataclasses
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import robustops
from tests.support.problems import GROUPS, make_data, make_model, split, whole
from tests.support.processes import needs_nccl, run_on_ranks

BATCHES = split(make_data(48, dtype=torch.float64), 12)
VALIDATION = make_data(21, seed=1, dtype=torch.float64)
AVERAGERS = {
    "ema": lambda model: robustops.WeightAverage(model, 0.9),
    "swad": lambda model: robustops.SWAD(model, n_converge=2, tolerance_ratio=10),
    "offloaded swad": lambda model: robustops.SWAD(model, 2, tolerance_ratio=10, offload=True),
    "none": lambda model: None,
}


class Interrupted(Exception):
    pass


def own(batches):
    rows = slice(dist.get_rank(), None, dist.get_world_size())
    return [tuple(tensor[rows] for tensor in batch) for batch in batches]


def with_batch_norm(seed=0):
    return make_model(nn.BatchNorm1d(7), seed=seed, dtype=torch.float64)


def sharded(model, device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    fully_shard(model.to(device)[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train_sharded(path, device, averager, interrupt_at=None):
    model = sharded(with_batch_norm(seed=int(path.exists())), device)
    optimizer, steps = torch.optim.Adam(model.parameters(), 0.05), itertools.count(1)

    def interrupt(*_):
        if next(steps) == interrupt_at:
            raise Interrupted

    optimizer.register_step_post_hook(interrupt)
    history = robustops.Trainer(
        model,
        optimizer,
        robustops.GroupDROLoss(GROUPS, step_size=0.5),
        averager=AVERAGERS[averager](model),
        val_every=2,
        checkpoint=path,
        checkpoint_every=2,
        device=device,
        progress=False,
    ).fit(own(BATCHES), own([VALIDATION]), epochs=2)
    return list(map(whole, model.parameters())), history.train_loss.values


def train_with_group_dro(model, batches, device):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    criterion = robustops.GroupDROLoss(GROUPS, step_size=0.5)
    for batch in batches:
        input, target, group = (tensor.to(device) for tensor in batch)
        optimizer.zero_grad()
        criterion(model(input), target, group).backward()
        optimizer.step()
    return list(map(whole, model.parameters())), criterion.group_weights


def figures(model, batches):
    fields = dataclasses.asdict(robustops.evaluate(model, batches))
    return {name: x for name, x in fields.items() if isinstance(x, float | torch.Tensor)}


def estimated_statistics(model, batches, device):
    robustops.update_batch_norm(model, [batch[0].to(device) for batch in batches])
    return [buffer for buffer in model.buffers() if buffer.is_floating_point()]


def work(rank, folder, device):
    results = {}
    for name in AVERAGERS:
        expected = train_sharded(folder / f"{name}, whole.pt", device, name)
        with pytest.raises(Interrupted):
            train_sharded(folder / f"{name}.pt", device, name, interrupt_at=6)
        results[name] = train_sharded(folder / f"{name}.pt", device, name), expected
    replica = DistributedDataParallel(make_model(dtype=torch.float64).to(device))
    results["dro"] = train_with_group_dro(replica, own(BATCHES), device)
    model = with_batch_norm().to(device)
    model.strided = nn.Buffer(torch.zeros(2, 3, device=device).t(), persistent=False)
    uneven = split(VALIDATION, 8)[rank :: dist.get_world_size()]
    results["ddp"] = figures(DistributedDataParallel(copy.deepcopy(model)), uneven)
    results["fsdp"] = figures(sharded(with_batch_norm(), device), uneven)
    batches = BATCHES[rank :: dist.get_world_size()]
    results["batch norm"] = estimated_statistics(with_batch_norm().to(device), batches, device)
    return results


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("nccl", "cuda", 2), id="nccl", marks=needs_nccl),
        pytest.param(("gloo", "cpu", 2), id="gloo"),
        pytest.param(("gloo", "cpu", 1), id="gloo alone"),
    ],
)
def run(request, tmp_path_factory):
    (backend, device, size), folder = request.param, tmp_path_factory.mktemp("ranks")
    return run_on_ranks(work, folder, folder, device, world_size=size, backend=backend), folder


@pytest.mark.parametrize("averager", AVERAGERS)
def test_a_sharded_run_resumes_and_one_process_reads_its_result(run, averager):
    (ranks, folder), model = run, with_batch_norm(seed=2)
    robustops.load_checkpoint(folder / f"{averager}.pt", model=model)
    for results in ranks:
        resumed, expected = results[averager]
        assert_close(resumed, expected)
        assert_close(list(model.parameters()), resumed[0], rtol=0, atol=0)


def test_group_dro_under_ddp_equals_one_process(run):
    expected = train_with_group_dro(make_model(dtype=torch.float64), BATCHES, "cpu")
    for results in run[0]:
        assert_close(results["dro"], expected)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_evaluation_equals_one_process(run, wrapper):
    for results in run[0]:
        assert_close(results[wrapper], figures(with_batch_norm(), [VALIDATION]), equal_nan=True)


def test_batch_norm_is_estimated_as_in_one_process(run):
    for results in run[0]:
        assert_close(results["batch norm"], estimated_statistics(with_batch_norm(), BATCHES, "cpu"))
