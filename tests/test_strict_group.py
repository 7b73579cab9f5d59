"""The gloo group of the multi-process tests catches what would crash under NCCL."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.support.processes import run_on_ranks

# Each runs as the package's own code would, with a parameter `weight` and its shard `sharded`.
ACCEPTED = [
    "dist.all_reduce(weight.sum())",
    "dist.all_reduce(torch.zeros(2, device=weight.device))",
    "dist.all_reduce(torch.zeros(2).to(weight))",
    "dist.all_reduce(weight.cpu().to(weight.device))",
    "weight.cpu(), dist.all_reduce(weight)",
    "dist.broadcast(weight.t().contiguous(), 0)",
    "dist.all_gather_object([None, None], weight.cpu())",
    "dist.all_reduce(weight.cpu(), group=dist.new_group(backend='gloo'))",
    "sharded.cpu().to(sharded.device_mesh.device_type).full_tensor()",
]
REFUSED = {
    # As version 0.2.0 saved an averager's shards, and as it shared DDP's buffers.
    "sharded.to(HOST, copy=True).detach().full_tensor()": "on the host",
    "dist.broadcast(weight.t(), 0)": "not contiguous",
    "dist.all_reduce(torch.tensor([1.0]))": "on the host",
    "dist.all_reduce(weight.cpu().double().sum())": "on the host",
    "dist.all_reduce(weight.to('cpu')[0])": "on the host",
    "dist.all_reduce(weight.to(torch.device('cpu')))": "on the host",
    "dist.all_reduce(torch.ones(2, device=weight.cpu().device))": "on the host",
    "dist.all_gather([torch.empty(2, 3), torch.empty(2, 3)], weight)": "on the host",
    "dist.all_reduce(weight.cpu(), group=dist.new_group([0, 1]))": "on the host",
    "dist.all_reduce(weight[:, 0])": "not contiguous",
    "dist.all_reduce(weight.short())": "torch.int16",
}


def outcome(call):
    try:
        call()
    except RuntimeError as error:
        return str(error)
    return None


def work(rank):
    sharded = fully_shard(nn.Linear(3, 5), mesh=init_device_mesh("cpu", (2,))).weight
    names = {"__name__": "robustops.example", "torch": torch, "dist": dist}
    names |= {"HOST": torch.device("cpu"), "weight": torch.ones(2, 3), "sharded": sharded.detach()}
    return {code: outcome(functools.partial(exec, code, names)) for code in [*ACCEPTED, *REFUSED]}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_on_ranks(work, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("code", ACCEPTED)
def test_what_nccl_takes_is_taken(ranks, code):
    assert [outcomes[code] for outcomes in ranks] == [None, None]


@pytest.mark.parametrize("code", REFUSED)
def test_what_nccl_refuses_is_refused(ranks, code):
    for outcomes in ranks:
        assert "NCCL would refuse" in outcomes[code]
        assert REFUSED[code] in outcomes[code]
