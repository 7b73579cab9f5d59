import copy
import pickle

import pytest
import torch.distributed as dist
from torch import nn

from robustops import SWAD
from tests.support.processes import run_on_ranks


def observed(swad, loss):
    swad.update()
    swad.observe(loss)
    return swad.state_dict()["valley"]["opening"]


def copy_and_pickle(rank):
    alone = [dist.new_group([each]) for each in range(2)][rank]
    both = dist.new_group([0, 1])
    for group, mean in ((alone, rank), (both, 0.5), (None, 0.5)):
        swad = SWAD(nn.Linear(1, 1), process_group=group)
        for twin in (copy.deepcopy(swad), pickle.loads(pickle.dumps(swad))):
            assert twin.process_group is group
            assert observed(twin, rank) == [mean]

    pickles = [pickle.dumps(SWAD(nn.Linear(1, 1), process_group=alone))]
    dist.broadcast_object_list(pickles)
    swad = pickle.loads(pickle.dumps(copy.deepcopy(pickle.loads(pickles[0]))))
    if rank == 1:
        with pytest.raises(RuntimeError, match=r"pickled with a process_group of ranks \[0\]"):
            observed(swad, rank)
        swad.process_group = alone
    assert observed(swad, rank) == [rank]

    stored = pickle.dumps(SWAD(nn.Linear(1, 1), process_group=alone))
    dist.destroy_process_group(alone)
    remade = [dist.new_group([each]) for each in range(2)][rank]
    assert pickle.loads(stored).process_group is remade


def test_a_copy_or_pickle_finds_its_process_group(tmp_path):
    run_on_ranks(copy_and_pickle, tmp_path)
