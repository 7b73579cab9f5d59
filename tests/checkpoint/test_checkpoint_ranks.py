"""Weights on another number of ranks, DDP's buffers, and the memory that resuming takes."""

import itertools
import logging
import math
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from robustops.averaging import WeightAverage
from robustops.checkpoint import CheckpointError, load_checkpoint, meeting, save_checkpoint
from robustops.checkpoint.file import claimed
from robustops.evaluation import evaluate
from robustops.training import Trainer
from robustops.training.resuming import RunFile
from tests.support.problems import make_data, make_model, whole
from tests.support.processes import run_on_ranks
from tests.support.wrappers import WRAPPERS, error_of, shard

RANKS, LAYERS, WIDTH = 3, 24, 96


def weights_of(model):
    return [whole(parameter).clone() for parameter in model.parameters()]


def shared_buffers(rank):
    model = make_model()
    model.transposed = nn.Buffer(torch.zeros(2, 3).t())
    model.own = nn.Buffer(torch.zeros(2))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["own"])
    replica = DistributedDataParallel(model)
    model.transposed += torch.arange(6.0).view(3, 2) + rank
    model.own += rank
    evaluate(replica, [make_data(4, seed=rank)])
    return model.transposed, model.own


def copies_while_resuming(rank, path):
    """The most memory in tensors at any moment, host and device together, in model shards."""

    def fit(steps):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
        mesh = init_device_mesh("cpu", (RANKS,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        optimizer, loss = torch.optim.Adam(model.parameters()), nn.CrossEntropyLoss()
        options = {"checkpoint": path, "device": "cpu", "progress": False, "select_by": "last"}
        batches = [(torch.randn(2, WIDTH) + rank, torch.tensor([0, rank]))]
        averager = WeightAverage(model)
        Trainer(model, optimizer, loss, averager=averager, **options).fit(batches, steps=steps)

    profile = torch.profiler.profile(profile_memory=True)

    def measured(*arguments, resume=RunFile.resume):
        with profile:
            return resume(*arguments)

    fit(1)
    with mock.patch.object(RunFile, "resume", measured):
        fit(2)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    model_bytes = 4 * LAYERS * WIDTH * WIDTH
    changes = [change for change in changes if abs(change) < model_bytes]  # not the file's mapping
    return 1 + max(itertools.accumulate(changes)) / (model_bytes / RANKS)


def saved_without_the_others(rank, folder, name, others_do):
    """Rank 0 saves, and the others act only once it has logged that it waits."""
    log = folder / f"{name}.log"
    if rank > 0:
        while not (log.exists() and log.read_text()):
            time.sleep(0.01)
        return others_do()
    handler = logging.FileHandler(log)
    logging.getLogger("robustops").addHandler(handler)
    with mock.patch.object(meeting, "PATIENCE_SECONDS", 0.05):
        error = error_of(save_checkpoint, folder / name, step=1)
    logging.getLogger("robustops").removeHandler(handler)
    handler.close()
    return log.read_text(), error, (folder / name).exists()


def late_and_absent(rank, folder):
    late = saved_without_the_others(
        rank, folder, "late", lambda: save_checkpoint(folder / "late", step=1)
    )
    absent = saved_without_the_others(rank, folder, "absent", lambda: None)
    dist.destroy_process_group()
    dist.init_process_group("gloo", (folder / "again").as_uri(), rank=rank, world_size=2)
    return {"late": late, "absent": absent}


def work(rank, folder):
    results = {"buffers": shared_buffers(rank)}
    for name, wrap in WRAPPERS.items():
        model = wrap(make_model(seed=1))
        state = torch.manual_seed(rank).get_state()
        values = load_checkpoint(folder / "single.pt", model=model)
        results[name] = weights_of(model), values, torch.equal(state, torch.get_rng_state())
    optimizer = torch.optim.SGD(model.parameters())
    results["run"] = error_of(load_checkpoint, folder / "single.pt", optimizer=optimizer)

    model, path = shard(make_model()), folder / "sharded.pt"
    save_checkpoint(path, model=model, head=nn.Linear(1, 1))
    other = shard(make_model(seed=1))
    head = nn.Linear(1, 1 + (rank == 1))
    results["one rank's head"] = error_of(load_checkpoint, path, model=other, head=head)
    results["undone"] = weights_of(other)
    with claimed(path):
        results["in use"] = error_of(save_checkpoint, path, model=model)
    if rank == 2:
        model.state_dict()["0.bias"].to_local().fill_(math.nan)
    results["diverged"] = error_of(save_checkpoint, path, model=model)
    results["copies"] = copies_while_resuming(rank, folder / "large.pt")
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("ranks"), make_model()
    optimizer = torch.optim.SGD(model.parameters())
    save_checkpoint(folder / "single.pt", model=model, optimizer=optimizer, step=7)
    return run_on_ranks(work, folder, folder, world_size=RANKS)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return run_on_ranks(late_and_absent, folder, folder)[0]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_weights_of_one_process_load_on_several(ranks, wrapper):
    for results in ranks:
        expected = weights_of(make_model()), {"step": 7}, True
        assert_close(results[wrapper], expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("run", "world size 1, not 3"),
        ("one rank's head", "the head in"),
        ("in use", "in use by another run"),
        ("diverged", "0.bias of the model is no longer finite"),
    ],
)
def test_every_rank_gets_the_error(ranks, case, message):
    for results in ranks:
        assert isinstance(results[case], CheckpointError)
        assert message in str(results[case])


def test_one_ranks_refusal_undoes_the_loading_on_all(ranks):
    for results in ranks:
        assert_close(results["undone"], weights_of(make_model(seed=1)), rtol=0, atol=0)


def test_a_rank_that_saves_alone_says_why_it_waits(alone):
    log, error, was_written = alone["absent"]
    assert "Every rank must call save_checkpoint" in log
    assert isinstance(error, CheckpointError)
    assert "Every rank must call save_checkpoint" in str(error)
    assert not was_written


def test_a_rank_that_is_only_late_still_saves(alone):
    assert alone["late"][1:] == (None, True)


def test_evaluation_shares_strided_buffers_and_leaves_those_that_ddp_ignores(ranks):
    for rank, results in enumerate(ranks):
        expected = torch.arange(6.0).view(3, 2), torch.full((2,), float(rank))
        assert_close(results["buffers"], expected)


def test_resuming_holds_no_more_copies_than_training(ranks):
    # Training holds five: the weights, their gradient, Adam's two and the average. The rest is
    # the one layer that is being split.
    for results in ranks:
        assert 4 <= results["copies"] < 6, results["copies"]
