"""A file is refused for other data, and never for the same."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

from robustops.checkpoint import CheckpointError
from robustops.data.fingerprints import differences, fingerprint
from robustops.support.randomness import RandomState
from tests.support.problems import make_data, split
from tests.support.resumed_runs import plain_trainer

X, Y, _ = make_data(3000)


class Holding(Dataset):
    """A user's data set, whose rows the fingerprint must never ask for."""

    def __init__(self, rows, **attributes):
        self.rows = rows
        vars(self).update(attributes)

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        raise AssertionError


def names_of(x, folder="/data"):
    return [f"{folder}/{value:.6f}.png" for value in x[:, 0].tolist()]


def arrow(x, y):
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"text": names_of(x), "label": y.tolist()})


def polars_frame(x, y):
    return pytest.importorskip("polars").DataFrame({"file": names_of(x), "y": y.numpy()})


HOLDERS = {
    "tensors": TensorDataset,
    "float labels": lambda x, y: TensorDataset(x.bfloat16(), y.float()),
    "joined": lambda x, y: ConcatDataset([TensorDataset(x[:0], y[:0]), TensorDataset(x, y)]),
    "samples": lambda x, y: list(zip(x, y, strict=True)),
    "records": lambda x, y: [{"x": a.tolist(), "y": int(b)} for a, b in zip(x, y, strict=True)],
    "arrays": lambda x, y: Holding(len(x), x=x.numpy(), y=y.tolist()),
    "files": lambda x, y: Holding(len(x), samples=list(zip(names_of(x), y.tolist(), strict=True))),
    "encodings": lambda x, y: Holding(len(x), encodings={"ids": (x * 99).long()}, labels=y),
    "pandas": lambda x, y: Holding(len(x), frame=pd.DataFrame({"file": names_of(x), "y": y})),
    "polars": lambda x, y: Holding(len(x), frame=polars_frame(x, y)),
    "windows": lambda x, y: Holding(len(x) - 8, x=x, y=y),
    "wrapped": lambda x, y: Holding(len(x), base=TensorDataset(x, y)),
    "arrow": arrow,
}


def is_refused(saved, given):
    loaders = [
        each if isinstance(each, DataLoader) else DataLoader(each) for each in (saved, given)
    ]
    return bool(differences(*map(fingerprint, loaders)))


@pytest.mark.parametrize("holder", HOLDERS)
def test_other_rows_and_labels_are_told_from_a_copy_and_a_shuffle(holder):
    hold, x, y = HOLDERS[holder], X[:1500], Y[:1500]
    corrected, order = y.clone(), torch.randperm(1500)
    corrected[777] = (y[777] + 1) % 3
    saved = hold(x, y)
    assert not is_refused(saved, hold(x.clone(), y.clone()))
    assert not is_refused(saved, hold(x[order], y[order]))
    assert is_refused(saved, hold(X[1500:], y))
    assert is_refused(saved, hold(x, corrected))
    assert is_refused(saved, hold(x, y[order])) or holder == "windows"


@pytest.mark.parametrize(
    "fold",
    [
        lambda data, rows: Subset(data, rows),
        lambda data, rows: Subset(data, np.array(rows)),
        lambda data, rows: DataLoader(data, 8, sampler=SubsetRandomSampler(list(rows))),
        lambda data, rows: DataLoader(data, 8, sampler=rows),
        lambda data, rows: arrow(X[:100], Y[:100] * 0).select(rows),
    ],
)
def test_folds_are_told_apart(fold):
    data = Holding(100)
    assert is_refused(fold(data, range(50)), fold(data, range(50, 100)))
    assert not is_refused(fold(data, range(50)), fold(data, range(49, -1, -1)))


def test_the_same_numbers_pick_other_rows_of_shuffled_data():
    subsets = [Subset(TensorDataset(x), range(50)) for x in (X, X.flip(0))]
    assert is_refused(*subsets)


def test_one_corrected_regression_target_is_noticed():
    corrected = X[:, 0].clone()
    corrected[5] += 1
    assert is_refused(TensorDataset(X, X[:, 0]), TensorDataset(X, corrected))


@pytest.mark.parametrize(
    "pair",
    [
        lambda: [TensorDataset(X * (1 + noise * torch.randn(X.shape)), Y) for noise in (0, 1e-3)],
        lambda: [Holding(3000, files=names_of(X, folder)) for folder in ("/a", "/local disk/7")],
        lambda: [Holding(3000, files=list(map(Path, names_of(X, folder)))) for folder in "ab"],
        lambda: [Holding(3000, x=X, y=Y, order=torch.randperm(3000)) for _ in range(2)],
        lambda: [Holding(3000, x=X, random=np.random.default_rng()) for _ in range(2)],
        lambda: [Holding(3000, cache=cache) for cache in ([None] * 3000, list(X))],
        lambda: [Holding(9, pairs=torch.rand(9), set_epoch=print) for _ in range(2)],
        lambda: [Holding(9, noise=torch.rand(9), data_version=1) for _ in range(2)],
        lambda: [Holding(3000, x=X), Holding(3000, x=X + 1, data_version=1)],
        lambda: [Holding(3000, x=X.to_sparse(), z=X.cfloat(), e=X[:, :0], o=[object()] * 3000)] * 2,
    ],
)
def test_the_same_data_are_never_refused(pair):
    assert not is_refused(*pair())


def test_a_list_of_batches_may_be_grouped_anew():
    order = torch.randperm(3000)
    saved = fingerprint(split((X, Y), 64))
    assert not differences(saved, fingerprint(split((X[order], Y[order]), 64)))
    assert differences(saved, fingerprint(split((X, Y[order]), 64)))


class Stream(IterableDataset):
    def __init__(self, version):
        self.data_version = version

    def __iter__(self):
        raise AssertionError


def test_nothing_is_read_or_drawn():
    random, batches = RandomState(), iter([1, 2])
    before = copy.deepcopy(random.state_dict())
    assert fingerprint(batches) == {}
    assert list(batches) == [1, 2]
    assert is_refused(Stream("2020"), Stream("2021"))
    fingerprint(DataLoader(TensorDataset(X, Y), shuffle=True))
    after = random.state_dict()
    assert torch.equal(after.pop("torch")[0], before.pop("torch")[0])
    assert (after["python"], after["numpy"]) == (before["python"], before["numpy"])


def test_a_huge_array_is_sampled():
    images = torch.arange(1000.0).view(-1, 1, 1, 1).expand(-1, 3, 10_000, 10_000)
    assert is_refused(TensorDataset(images[:500]), TensorDataset(images[500:]))


def test_another_process_gets_the_same_fingerprint(pytestconfig):
    code = "fingerprint(DataLoader(HOLDERS['files'](X, Y))), fingerprint([(X, Y)])"
    script = f"from {__name__} import *; print(({code}))"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath)
    loaders = DataLoader(HOLDERS["files"](X, Y)), [(X, Y)]
    assert printed.decode().strip() == str(tuple(map(fingerprint, loaders)))


@pytest.mark.parametrize("use", ["training", "validation"])
def test_the_trainer_names_what_changed_and_keeps_the_file(tmp_path, use):
    path = tmp_path / "run.pt"
    sets = {name: TensorDataset(X[:8], Y[:8].clone()) for name in ("training", "validation")}
    loaders = [DataLoader(each, 4) for each in sets.values()]
    plain_trainer(path).fit(*loaders, epochs=1)
    before = path.read_bytes()
    sets[use].tensors[1][3] = (Y[3] + 1) % 3
    with pytest.raises(CheckpointError, match=rf"other {use} data, in dataset.tensors\[1\]"):
        plain_trainer(path).fit(*loaders, epochs=1)
    assert path.read_bytes() == before


def test_a_cache_that_training_fills_is_no_change(tmp_path):
    class Cached(Holding):
        def __getitem__(self, row):
            self.cache[row] = X[row]
            return self.cache[row], Y[row]

    warm = Cached(8, cache=torch.rand(8, 5))
    for epochs, data in enumerate([warm, warm, Cached(8, cache=torch.rand(8, 5))], 1):
        history = plain_trainer(tmp_path / "run.pt").fit(DataLoader(data, 4), epochs=epochs)
        assert history.epochs == epochs
