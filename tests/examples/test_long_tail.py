from tests.support.data_folders import write_idx


def test_r52(run, tmp_path):
    for split, sizes in (("train", (100, 10, 1)), ("test", (5, 5, 5))):
        topics = zip(("earn", "crude", "tea"), sizes, strict=True)
        text = "".join(f"{topic}\tthe {topic} report \n" * size for topic, size in topics)
        (tmp_path / f"r52-{split}-all-terms.txt").write_text(text)
    table = run("long_tail", tmp_path, "--dataset", "r52", "--seeds", 0, "--steps", 10)
    assert len(table) == 10
    assert (table["ERM"]["Error, common"], table["ERM"]["Error, rare"]) == (0, 100)
    assert table["Balanced loss"]["Balanced accuracy"] > table["ERM"]["Balanced accuracy"]


def test_fashion(run, example, tmp_path):
    write_idx(tmp_path, training_copies=100, compress=True)
    train, validation, _ = example("long_tail").load_fashion(tmp_path, seed=0)
    counts = train[1].bincount() + validation[1].bincount(minlength=10)
    assert (counts[0], counts[9]) == (100, 1)
    table = run("long_tail", tmp_path, "--dataset", "fashion", "--seeds", 0, "--steps", 20)
    assert table["Logit-adjusted loss"]["Balanced accuracy"] == 100
