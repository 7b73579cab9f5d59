import pytest

from tests.support.data_folders import write_adult


@pytest.fixture
def folder(tmp_path):
    write_adult(tmp_path)
    return tmp_path


def test_splits(example, folder):
    train, validation, test = example("adult").load(folder, ["sex"], seed=0)
    for (inputs, labels, groups), size in zip((train, validation, test), (16, 4, 6), strict=True):
        assert groups.bincount().tolist() == [size] * 4
        assert labels.equal(groups // 2)
        assert inputs.shape[1] == train[0].shape[1]


def test_every_method_learns(run, folder):
    table = run("adult", folder, "--seeds", 0, "--steps", 41)
    assert [row["Worst group"] for row in table.values()] == [100] * 4
