from tests.support.data_folders import write_idx


def test_debiasing_beats_erm_on_unbiased_colors(run, tmp_path):
    write_idx(tmp_path / "MNIST/raw", training_copies=30, compress=False)
    options = ("--seeds", 0, "--rhos", 0.9, "--steps", 60, "--batch-size", 32)
    table = run("biased_mnist", tmp_path, *options, "--methods", "ERM", "gs-both")
    assert table["ERM"]["0.9, in distribution"] > table["ERM"]["0.9, unbiased"]
    assert table["gs-both"]["0.9, unbiased"] > table["ERM"]["0.9, unbiased"]


def test_the_papers_setting_with_the_default_methods(run, tmp_path):
    write_idx(tmp_path / "MNIST/raw", training_copies=2, compress=True)
    options = ("--seeds", 0, "--rhos", 0.99, "--steps", 1, "--batch-size", 2)
    table = run("biased_mnist", tmp_path, "--paper", *options, "--strides", 4, 2, 1, 1)
    assert list(table) == ["ERM", "gs-1x1", "cr-1x1", "cr-twin"]
