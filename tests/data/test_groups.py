import numpy as np
import pytest
import torch

from robustops.data import make_groups

LABEL = [1, 0, 1, 1, 0]
PLACE = ["water", "land", "land", "water", "land"]
NAMES = [f"label={label}, place={place}" for label in (0, 1) for place in ("land", "water")]


@pytest.mark.parametrize(
    ("label", "place"),
    [
        (LABEL, PLACE),
        (np.array(LABEL, dtype=np.uint8), np.array(PLACE)),
        (np.array(LABEL, dtype=object), np.array(PLACE, dtype=object)),
        (np.array(LABEL, dtype=float), tuple(PLACE)),
        (torch.tensor(LABEL, dtype=torch.bfloat16)[:, None], [np.str_(p) for p in PLACE]),
    ],
)
def test_every_combination_is_a_group_however_the_columns_are_held(label, place):
    groups = make_groups(label=label, place=place)
    assert groups.ids.tolist() == [3, 0, 2, 3, 0]
    assert groups.counts.tolist() == [2, 0, 1, 2]
    assert groups.names == NAMES
    assert groups.num_groups == 4


def test_pandas():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"label": LABEL, "place": PLACE}, index=[9, 3, 5, 1, 7])
    for types in ({}, {"label": "Int64", "place": "category"}, {"place": "string"}):
        groups = make_groups(frame.astype(types))
        assert (groups.ids.tolist(), groups.names) == ([3, 0, 2, 3, 0], NAMES)
        assert torch.equal(groups.encode(frame[["place", "label"]]), groups.ids)
    for types in ("string", "category", object):
        with pytest.raises(ValueError, match="place has a missing value"):
            make_groups(place=pandas.Series(["a", None], dtype=types))


def test_unnamed_columns_are_named_by_their_values():
    assert make_groups([True, False], ["b", "a"]).names == [
        "False, a",
        "False, b",
        "True, a",
        "True, b",
    ]


def test_other_rows_get_the_same_numbering_though_they_lack_values():
    groups = make_groups(label=LABEL, place=PLACE)
    assert groups.encode(place=["water"], label=[1.0]).tolist() == [3]
    assert groups.encode([0, 1], ["water", "water"]).tolist() == [1, 3]
    with pytest.raises(ValueError, match="place holds 'air'"):
        groups.encode(label=[0], place=["air"])
    with pytest.raises(ValueError, match="expected the columns"):
        groups.encode(label=[0])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "one or more columns"),
        ({"a": []}, "1 to 1,048,576 groups"),
        ({"a": range(2000), "b": range(2000)}, "1 to 1,050,576 groups"),
        (dict.fromkeys("abcdefgh", range(2000)), "1 to 1,050,576 groups"),
        ({"a": [0, 1], "b": [0]}, "differ in length"),
        ({"a": [0.0, float("nan")]}, "a has a missing value"),
        ({"a": ["x", float("nan")]}, "a has a missing value"),
        ({"a": ["x", None]}, "a has a missing value"),
        ({"a": ["1", 1]}, "a mixes values"),
        ({"a": np.zeros((2, 2))}, "one value per row"),
        ({"a": "text"}, "one value per row"),
    ],
)
def test_bad_columns(columns, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_groups(**columns)


def test_dates_keep_their_names_in_any_unit():
    days = np.array(["2021-05-01", "2020-01-01"], dtype="datetime64[ns]")
    groups = make_groups(day=days)
    assert groups.names == ["day=2020-01-01 00:00:00", "day=2021-05-01 00:00:00"]
    assert groups.encode(day=days.astype("datetime64[s]")).tolist() == [1, 0]


@pytest.mark.parametrize(
    "column",
    [
        [2**63, 2**63 + 1, -1],
        np.array([2**64 - 2, 2**64 - 1, 0], dtype=np.uint64),
        np.array([126, 127, -128] * 100, dtype=np.int8),
        np.array([5, 7, 4] * 3),
    ],
)
def test_integers_keep_their_values_and_order(column):
    groups = make_groups(column)
    assert groups.ids[:3].tolist() == [1, 2, 0]
    assert groups.names == [str(value) for value in sorted(column[:3])]


def test_a_masked_value_is_missing():
    with pytest.raises(ValueError, match="missing value"):
        make_groups(np.ma.array([1, 2], mask=[False, True]))
