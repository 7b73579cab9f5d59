import pytest

from tests.support.data_folders import TINY, write_image

# Split, label and attribute. One training group is rare.
ROWS = [(0, 0, 0)] * 6 + [(split, y, a) for split in range(3) for y in (0, 1) for a in (0, 1)]


def color(label, attribute):
    return 255 * label, 255 * (1 - label), 30 * attribute


def write_waterbirds(folder):
    lines = ["img_id,img_filename,y,split,place,place_filename"]
    for number, (split, label, place) in enumerate(ROWS):
        name = f"00{label}.Bird/{number}.jpg"
        write_image(folder / name, color(label, place))
        lines.append(f"{number + 1},{name},{label},{split},{place},/o/ocean/{number}.jpg")
    (folder / "metadata.csv").write_text("\n".join(lines))


def write_celeba(folder):
    marks, parts = [str(len(ROWS)), "Bald Blond_Hair Male Young "], []
    for number, (split, blond, male) in enumerate(ROWS):
        name = f"{number + 1:06}.jpg"
        write_image(folder / "img_align_celeba" / name, color(blond, male), (178, 218))
        marks.append(f"{name} -1 {2 * blond - 1:2} {2 * male - 1:2}  1")
        parts.append(f"{name} {split}")
    (folder / "list_attr_celeba.txt").write_text("\r\n".join(marks))
    (folder / "list_eval_partition.txt").write_text("\n".join(parts))


WRITERS = {"waterbirds": write_waterbirds, "celeba": write_celeba}


@pytest.mark.parametrize("dataset", WRITERS)
def test_reads_the_published_layout(example, tmp_path, dataset):
    WRITERS[dataset](tmp_path)
    _, splits = example("waterbirds_celeba").load(dataset, tmp_path)
    read = [
        (split, label, group)
        for split, (_, labels, groups) in enumerate(splits)
        for label, group in zip(labels.tolist(), groups.tolist(), strict=True)
    ]
    assert read == [(split, y, 2 * y + a) for split, y, a in ROWS]


@pytest.mark.parametrize(
    ("dataset", "setting"),
    [("waterbirds", ()), ("celeba", ("--paper", "--workers", 0, "--adjustments", 2))],
)
def test_every_method_learns(run, tmp_path, dataset, setting):
    WRITERS[dataset](tmp_path)
    grid = ("--learning-rates", 0.02, "--l2s", 0, "--steps", 60, "--validations", 1)
    table = run("waterbirds_celeba", tmp_path, "--dataset", dataset, *TINY, *setting, *grid)
    assert list(table) == ["ERM", "Balanced sampling", "Group DRO"]
    assert all(row["Worst group"] == 100 for row in table.values())
