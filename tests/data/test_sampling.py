import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from robustops.data import BalancedSampler

IDS = torch.tensor([7] * 90 + [0] * 9 + [3])[torch.randperm(100, generator=torch.manual_seed(0))]


def test_each_row_is_drawn_in_inverse_proportion_to_its_groups_size():
    draws = 200_000
    seen = torch.bincount(torch.tensor(list(BalancedSampler(IDS, draws))), minlength=100)
    expected = draws / (3 * torch.bincount(IDS)[IDS])
    assert seen.sum() == draws
    assert ((seen - expected).abs() < 4 * expected.sqrt()).all()


def test_draws_depend_on_seed_and_epoch_alone():
    sampler = BalancedSampler(IDS)
    first, second = list(sampler), list(sampler)
    assert first != second
    assert list(BalancedSampler([f"class {i}" for i in IDS.tolist()])) == first
    assert list(BalancedSampler(IDS, seed=1)) not in (first, second)
    sampler.set_epoch(1)
    assert list(sampler) == second


def test_loader_workers_do_not_skip_an_epoch():
    loader = DataLoader(range(100), 100, sampler=BalancedSampler(IDS), num_workers=1)
    sampler = BalancedSampler(IDS)
    for _ in range(2):
        assert torch.cat(list(loader)).tolist() == list(sampler)


def test_ranks_take_the_draws_of_one_process_in_turn():
    shards = [list(BalancedSampler(IDS, 140_000, rank=rank, world_size=3)) for rank in range(3)]
    together = list(itertools.chain(*zip(*shards, strict=True)))
    assert together == list(BalancedSampler(IDS, 140_001))


@pytest.mark.parametrize("taken", [0, 1, 40_000, 50_000])
def test_resumes_at_the_next_draw(taken):
    def build():
        return BalancedSampler(IDS, 100_000, rank=1, world_size=2)

    whole, interrupted, resumed = build(), build(), build()
    expected = [*whole, *whole, *whole]
    drawn = [*interrupted, *itertools.islice(interrupted, taken)]
    resumed.load_state_dict(interrupted.state_dict())
    for epoch in range(resumed.epoch, 3):
        resumed.set_epoch(epoch)
        drawn += resumed
    assert drawn == expected


@pytest.mark.parametrize(
    ("other", "message"),
    [({"seed": 1}, "seed"), ({"ids": IDS.flip(0)}, "ids"), ({"rank": 0, "world_size": 2}, "world")],
)
def test_refuses_the_state_of_another_sampler(other, message):
    with pytest.raises(ValueError, match=message):
        BalancedSampler(IDS).load_state_dict(BalancedSampler(**{"ids": IDS} | other).state_dict())


def test_more_rows_than_float32_can_count():
    ids = np.zeros(2**24 + 4, dtype=np.uint8)
    ids[-3:] = 1
    drawn = np.array(list(BalancedSampler(ids, 2000)))
    assert set(drawn[drawn > 2**24]) == {2**24 + 1, 2**24 + 2, 2**24 + 3}
    assert 900 < (drawn > 2**24).sum() < 1100


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": []}, "empty"),
        ({"num_samples": 0}, "num_samples"),
        ({"seed": -1}, "seed"),
        ({"rank": 2, "world_size": 2}, "rank < world_size"),
        ({"rank": 0}, "rank < world_size"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        BalancedSampler(**{"ids": IDS} | arguments)


def test_has_this_ranks_length_under_torchrun_before_the_process_group_exists(monkeypatch):
    ids = [0, 1, 1] * 4
    draws = list(BalancedSampler(ids))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert (len(BalancedSampler(ids)), list(BalancedSampler(ids))) == (3, draws[1::4])
