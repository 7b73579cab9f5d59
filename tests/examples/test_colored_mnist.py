from matplotlib.image import imread

from tests.support.data_folders import write_idx


def test_table_and_plot(run, tmp_path):
    write_idx(tmp_path / "MNIST/raw", training_copies=300, compress=False)
    plot = tmp_path / "gaps.png"
    table = run("colored_mnist", tmp_path, "--seeds", 0, "--steps", 10, "--plot", plot)
    assert len(table) == 6
    dro, erm = (table[f"{name}, weak L2"]["Mean of groups, test"] for name in ("Group DRO", "ERM"))
    assert dro > erm
    assert imread(plot).std() > 0
