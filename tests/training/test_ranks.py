"""Real gloo processes. Starting them is slow, so one pair does the work of many tests."""

import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

from robustops.averaging import SWAD
from robustops.checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from robustops.data import BalancedSampler
from robustops.evaluation import evaluate
from robustops.losses import accumulate
from robustops.support.parallel import sync_gradients
from robustops.training import Trainer
from tests.support.problems import (
    CRITERIA,
    make_data,
    make_model,
    split,
    train_by_hand,
    train_uneven,
    uneven_data,
    whole,
)
from tests.support.processes import run_on_ranks
from tests.support.resumed_runs import Interrupted, assert_identical, saved_model, train
from tests.support.wrappers import WRAPPERS, error_of, shard

# In the second, rank 0 holds only an ignored row. Group 3 is always on rank 1 alone.
SPLITS = {"ranks": [5, 11], "no row on a rank": [1, 15], "micro-batches too": [1, 3, 9, 3]}
STEP_CASES = [
    (name, cut, wrapper)
    for name in CRITERIA
    for cut in SPLITS
    for wrapper in (WRAPPERS if name in ("torch", "dro", "biased ggd") else ["plain"])
]
RESUME_CASES = [("plain", SWAD, "balanced"), ("fsdp", SWAD, "shuffled"), ("fsdp", None, "balanced")]
VALIDATION = make_data(21, dtype=torch.float64)


def loop_by_hand(rank):
    model = DistributedDataParallel(make_model(dtype=torch.float64))
    reductions = []

    def counted_reduction(_, bucket):
        reductions.append(bucket.index())
        return dist.all_reduce(bucket.buffer().div_(2), async_op=True).get_future().then(first)

    def first(future):
        return future.value()[0]

    model.register_comm_hook(None, counted_reduction)
    batches = split(uneven_data(), [1, 3, 9, 3])[slice(3, 4) if rank else slice(3)]
    with accumulate(CRITERIA["torch"](False), [y for _, y, _ in batches]) as share:
        for batch in batches:
            with sync_gradients(batch is batches[-1], model):
                share(model(batch[0]), batch[1]).backward()
    return [parameter.grad for parameter in model.parameters()], reductions


def evaluations(rank, wrap):
    model = wrap(make_model(nn.BatchNorm1d(7), dtype=torch.float64))
    dataset, batches = TensorDataset(*VALIDATION), split(VALIDATION, 4)
    loaders = [
        DataLoader(dataset, 5, sampler=DistributedSampler(dataset)),  # a last batch of padding
        DataLoader(dataset, 4, sampler=DistributedSampler(dataset, shuffle=False)),
        DataLoader(dataset, None, sampler=BatchSampler(DistributedSampler(dataset), 4, False)),
        batches[:1] if rank else batches[1:],
        batches if rank else [],
    ]
    return [vars(evaluate(model, loader)) for loader in loaders]


def interrupted_and_whole(folder, **options):
    expected = train(folder / "whole.pt", **options)
    assert isinstance(error_of(train, folder / "cut.pt", 5, **options), Interrupted)
    train(folder / "cut.pt", **options | {"epochs": 2})
    return train(folder / "cut.pt", **options), expected


def work(rank, folder):
    warnings.simplefilter("ignore")
    results = {"hand": loop_by_hand(rank), "draws": list(BalancedSampler([0, 1, 1, 1], 6))}
    for name, cut, wrapper in STEP_CASES:
        count = len(SPLITS[cut]) // 2
        own = slice(rank * count, (rank + 1) * count)
        results[name, cut, wrapper] = train_uneven(name, SPLITS[cut], own, WRAPPERS[wrapper])
    for name, wrap in WRAPPERS.items():
        results["evaluate", name] = evaluations(rank, wrap)
    replica = DistributedDataParallel(make_model(nn.BatchNorm1d(7), dtype=torch.float64))
    if rank == 0:
        results["alone"] = vars(evaluate(replica, [VALIDATION], synchronize=False))
    for number, (wrapper, averager, loader) in enumerate(RESUME_CASES):
        results["resume", number] = interrupted_and_whole(
            folder / str(number), wrap=WRAPPERS[wrapper], averager=averager, loader=loader
        )

    def fit(model, batches, **options):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        trainer = Trainer(model, optimizer, nn.CrossEntropyLoss(), progress=False, **options)
        history = trainer.fit(batches, epochs=1)
        return history.skipped_steps, list(map(whole, model.parameters()))

    batches = split(make_data(24), 8)
    results["uneven"] = error_of(fit, make_model(), batches[rank:], device="cpu")
    saved_by_one = None if rank else folder / "alone.pt"
    results["one saves"] = error_of(
        fit, make_model(), batches, device="cpu", checkpoint=saved_by_one
    )
    for name, wrap in WRAPPERS.items():
        overflowing = [(batches[0][0] * 1e9**rank, batches[0][1]), *batches[1:]]
        results["overflow", name] = fit(
            wrap(make_model()), overflowing, precision=torch.float16, device="cpu"
        )
    model = make_model()
    optimizer = torch.optim.SGD([*model.parameters(), nn.Parameter(torch.ones(1))])
    results["stray"] = error_of(Trainer, model, optimizer, nn.CrossEntropyLoss(), device="cpu")
    model = shard(model)
    save_checkpoint(folder / "sharded.pt", model=model, rank=rank)
    results["own value"] = load_checkpoint(folder / "sharded.pt", model=model)
    results["unwritable"] = error_of(save_checkpoint, folder / "sharded.pt" / "inside.pt")
    results["one rank's mismatch"] = error_of(load_checkpoint, folder / "sharded.pt", rank=0)
    results["world size"] = error_of(
        load_checkpoint, folder / "single.pt", restore_random_state=True
    )
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    save_checkpoint(folder / "single.pt")
    return run_on_ranks(work, folder, folder)


@pytest.mark.parametrize(("name", "cut", "wrapper"), STEP_CASES)
def test_a_split_step_equals_the_unsplit_one(ranks, name, cut, wrapper):
    expected = train_by_hand(name, lagged=len(SPLITS[cut]) > 2)
    for results in ranks:
        assert_close(results[name, cut, wrapper], expected)


def test_a_hand_written_loop_reduces_once_and_exactly(ranks):
    model, (x, y, _) = make_model(dtype=torch.float64), uneven_data()
    expected = torch.autograd.grad(CRITERIA["torch"](False)(model(x), y), list(model.parameters()))
    for results in ranks:
        assert_close(results["hand"], (expected, [0]))


def assert_same_figures(figures):
    model = make_model(nn.BatchNorm1d(7), dtype=torch.float64)
    expected = vars(evaluate(model, [VALIDATION]))
    for name in expected.keys() - {"group_names", "class_names"}:
        assert_close(figures[name], expected[name])


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_evaluation_counts_each_row_once(ranks, wrapper):
    for results in ranks:
        for figures in results["evaluate", wrapper]:
            assert_same_figures(figures)


def test_one_rank_can_evaluate_alone(ranks):
    assert_same_figures(ranks[0]["alone"])


def test_the_sampler_finds_its_rank(ranks):
    draws = list(BalancedSampler([0, 1, 1, 1], 6))
    assert [results["draws"] for results in ranks] == [draws[::2], draws[1::2]]


@pytest.mark.parametrize("number", range(len(RESUME_CASES)))
def test_resumes_to_the_same_bits(ranks, number):
    for results in ranks:
        assert_identical(*results["resume", number])


@pytest.mark.parametrize("number", range(len(RESUME_CASES)))
def test_one_process_reads_the_result(ranks, folder, number):
    saved, (tensors, _) = (
        saved_model(folder / str(number) / "cut.pt"),
        ranks[0]["resume", number][0],
    )
    assert_close(saved, tensors[: len(saved)], rtol=0, atol=0)


def test_ddp_ranks_end_with_one_model(ranks):
    assert_identical(*(results["resume", 0][0] for results in ranks))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_one_ranks_overflow_skips_the_step_on_all(ranks, wrapper):
    assert ranks[0]["overflow", wrapper][0] == [1]
    assert_close(*(results["overflow", wrapper] for results in ranks), rtol=0, atol=0)


def test_one_process_reads_a_sharded_model(ranks, folder):
    model = make_model(seed=1)
    load_checkpoint(folder / "sharded.pt", model=model)
    assert_close(model.state_dict(), make_model().state_dict(), rtol=0, atol=0)
    assert [results["own value"] for results in ranks] == [{"rank": 0}, {"rank": 1}]


def test_replicated_tensors_are_stored_once(ranks, folder):
    first, second = torch.load(folder / "0" / "whole.pt", weights_only=True)["ranks"]
    assert first["model"]["0.weight"] is second["model"]["0.weight"]
    assert not torch.equal(first["random state"]["torch"][0], second["random state"]["torch"][0])


@pytest.mark.parametrize(
    ("case", "kind", "message"),
    [
        ("uneven", ValueError, "same number of training batches, but they have [3, 2]"),
        ("one saves", ValueError, "agree on a checkpoint, but they have [True, False]"),
        ("stray", ValueError, "parameters outside the models"),
        ("unwritable", OSError, "sharded.pt"),
        ("one rank's mismatch", CheckpointError, "rank 1, not 0"),
        ("world size", CheckpointError, "world size 1, not 2"),
    ],
)
def test_every_rank_gets_the_error(ranks, case, kind, message):
    for results in ranks:
        assert isinstance(results[case], kind)
        assert message in str(results[case])


TORCHRUN_SCRIPT = """
import os, pathlib, sys, torch, warnings
from tests.support.strict_group import refusing_what_nccl_refuses
from tests.training.test_ranks import interrupted_and_whole

warnings.simplefilter("ignore")
folder = pathlib.Path(sys.argv[1])
with refusing_what_nccl_refuses():
    runs = interrupted_and_whole(folder, loader="balanced", batch_size=2, epochs=2)
torch.save(runs, folder / f"rank{os.environ['RANK']}.pt")
"""


def test_three_ranks_under_torchrun_need_no_set_up_and_resume_exactly(tmp_path, pytestconfig):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*launch, *loopback, "--no-python", sys.executable, "-c", TORCHRUN_SCRIPT, tmp_path],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        check=True,
    )
    runs = [run for rank in range(3) for run in torch.load(tmp_path / f"rank{rank}.pt")]
    for run in runs[1:]:
        assert_identical(run, runs[0])
