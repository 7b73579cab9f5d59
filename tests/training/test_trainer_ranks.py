"""What the trainer does with loaders and bad steps on two real gloo processes."""

import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    TensorDataset,
)

from tests.support.problems import make_data, make_model, split
from tests.support.processes import run_on_ranks
from tests.support.trainers import build, spoilt, state_of, stateful_trainer, weights_of

ROWS = 33  # the last batch of 8 would hold one row
INPUT, TARGET, _ = make_data(ROWS, dtype=torch.float64)
DATA = TensorDataset(INPUT, TARGET, torch.arange(ROWS))
LOADERS = {
    "shuffled": lambda rank: DataLoader(DATA, 8, shuffle=True),
    "workers": lambda rank: DataLoader(
        DATA, 8, True, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    ),
    "in order": lambda rank: DataLoader(DATA, 8),
    "whole batches": lambda rank: DataLoader(
        DATA, None, sampler=BatchSampler(RandomSampler(DATA), 8, False)
    ),
    "own subset": lambda rank: DataLoader(Subset(DATA, range(rank, 32, 2)), 8, shuffle=True),
    "own sampler": lambda rank: DataLoader(
        DATA, 8, sampler=DistributedSampler(DATA, drop_last=True)
    ),
}


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def error_of(trainer, batches):
    try:
        trainer.fit(batches, epochs=2)
    except (ValueError, FloatingPointError) as error:
        return str(error)


def rows_seen(loader, val_loader):
    seen = {True: [], False: []}

    def unpack(batch):
        seen[torch.is_grad_enabled()] += batch[2].tolist()
        return batch[:2]

    model = make_model(nn.BatchNorm1d(7), nn.Dropout(), dtype=torch.float64)
    build(model, unpack=unpack).fit(loader, val_loader, epochs=2)
    return seen[True], seen[False]


def train_plainly(stops=(3,), checkpoint=None):
    for stop in stops:
        trainer = build(make_model(dtype=torch.float64), checkpoint=checkpoint)
        data = TensorDataset(INPUT, TARGET)
        history = trainer.fit(DataLoader(data, 11, shuffle=True), DataLoader(data, 5), steps=stop)
    return weights_of(trainer), history.result.loss


def work(rank, folder):
    warnings.simplefilter("ignore")
    results = {name: rows_seen(make(rank), make(rank)) for name, make in LOADERS.items()}
    results["plain"] = train_plainly([8])
    results["resumed"] = train_plainly([4, 8], folder / "run.pt")
    own = split(make_data(64, seed=rank), 16)
    stream = functools.partial(DataLoader, batch_size=None)
    results["same list"] = error_of(build(), split(make_data(64), 16))
    results["same stream"] = error_of(build(), stream(Stream(split(make_data(64), 16))))
    results["tiny batch"] = error_of(build(), DataLoader(TensorDataset(*make_data(4)), 1))
    results["short stream"] = error_of(build(), stream(Stream(own[: 4 - rank])))
    results["even stream"] = error_of(build(accumulation_steps=2), stream(Stream(own[rank:])))
    hit = [*own[:2], spoilt(own[0]) if rank else own[0], *own[2:]]
    results["deferred"] = error_of(build(skip_non_finite=False), hit)
    for name, batches in {"clean": own, "hit": hit}.items():
        trainer = stateful_trainer()
        results[name] = trainer.fit(batches, epochs=1).skipped_steps, state_of(trainer)
    extra = iter([0, torch.inf if rank else 0])

    def infinite_on_one_rank(z, y):
        return F.cross_entropy(z, y) + next(extra, 0)

    infinite_on_one_rank.split_as_mean = True
    results["loss alone"] = build(criterion=infinite_on_one_rank).fit(own, epochs=1).skipped_steps
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return run_on_ranks(work, folder, folder)


@pytest.mark.parametrize("name", LOADERS)
def test_each_epoch_trains_on_each_row_once(ranks, name):
    first, second = (results[name][0] for results in ranks)
    for epoch in range(2):
        rows = [
            row for own in (first, second) for row in own[epoch * len(own) // 2 :][: len(own) // 2]
        ]
        assert len(rows) == len(set(rows)) == (32 if name.startswith("own") else ROWS)


@pytest.mark.parametrize("name", ["shuffled", "workers", "in order", "own subset"])
def test_each_validation_reads_each_row_once(ranks, name):
    rows = range(32 if name.startswith("own") else ROWS)
    assert sorted(ranks[0][name][1] + ranks[1][name][1]) == sorted([*rows, *rows])


def test_a_split_loader_gives_the_run_of_one_process_and_resumes(ranks):
    for results in ranks:
        assert_close(results["plain"], train_plainly([8]))
        assert_close(results["resumed"], results["plain"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("same list", "gives the same batches"),
        ("same stream", "gives the same batches"),
        ("tiny batch", "a batch of 1 cannot be split over 2 ranks"),
        ("short stream", "ended on rank 1 before it did on rank 0, after 3 steps"),
        ("deferred", "step 3 was not finite"),
    ],
)
def test_every_rank_gets_the_error(ranks, case, message):
    for results in ranks:
        assert message in results[case]


def test_streams_may_end_with_unequal_steps(ranks):
    assert [results["even stream"] for results in ranks] == [None, None]


def test_one_ranks_bad_step_is_skipped_on_all(ranks):
    for results in ranks:
        assert (results["hit"][0], results["loss alone"]) == ([3], [2])
    assert_close(ranks[0]["hit"][1], ranks[0]["clean"][1], rtol=0, atol=0)
    assert_close(ranks[1]["hit"][1][1:], ranks[1]["clean"][1][1:], rtol=0, atol=0)
