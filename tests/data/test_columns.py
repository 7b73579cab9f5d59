"""Groups from data as other libraries hold it."""

import datetime

import datasets
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import DistributedSampler

from robustops.checkpoint import load_checkpoint, save_checkpoint
from robustops.data import BalancedSampler, make_groups

COLUMNS = {"label": [1, 0, 1, 1, 0], "place": ["water", "land", "land", "water", "land"]}
TABLES = {
    "polars": pl.DataFrame,
    "polars categorical": lambda data: pl.DataFrame(data).cast({"place": pl.Categorical}),
    "arrow": pa.table,
    "arrow batch": pa.record_batch,
    "arrow chunks": lambda data: pa.Table.from_batches(pa.table(data).to_batches(2)),
    "arrow dictionary": lambda data: pa.table(
        {name: pa.array(column).dictionary_encode() for name, column in data.items()}
    ),
    "pandas on arrow": lambda data: TABLES["arrow dictionary"](data).to_pandas(
        types_mapper=pd.ArrowDtype
    ),
    "pandas nullable": lambda data: pd.DataFrame(data).convert_dtypes(),
    "datasets": datasets.Dataset.from_dict,
    "datasets reordered": lambda data: datasets.Dataset.from_dict(
        {name: column[::-1] for name, column in data.items()}
    ).select([4, 3, 2, 1, 0]),
    "datasets as torch": lambda data: datasets.Dataset.from_dict(data).with_format("torch"),
}
every_table = pytest.mark.parametrize("make", TABLES.values(), ids=TABLES)


@every_table
def test_tables_and_their_columns_equal_lists(make):
    table, expected = make(COLUMNS), make_groups(COLUMNS)
    for groups in (make_groups(table), make_groups(label=table["label"], place=table["place"])):
        assert (groups.ids.tolist(), groups.names) == (expected.ids.tolist(), expected.names)
    assert expected.encode(table).tolist() == expected.ids.tolist()
    assert list(BalancedSampler(table["place"])) == list(BalancedSampler(COLUMNS["place"]))


@every_table
@pytest.mark.parametrize("name", COLUMNS)
def test_a_null_is_missing(make, name):
    table = make(COLUMNS | {name: [*COLUMNS[name][:4], None]})
    with pytest.raises(ValueError, match=f"{name} has a missing value"):
        make_groups(table)
    with pytest.raises(ValueError, match="ids has a missing value"):
        BalancedSampler(table[name])


@pytest.mark.parametrize("null_encoding", ["mask", "encode"])
def test_the_nulls_of_a_dictionary_join_no_group(tmp_path, null_encoding):
    column = pa.array(["F", "M", None, None, "M"])
    pq.write_table(pa.table({"sex": column}), tmp_path / "rows.parquet")
    stored = pq.read_table(tmp_path / "rows.parquet", read_dictionary=["sex"])["sex"]
    for sex in (stored, column.dictionary_encode(null_encoding)):
        with pytest.raises(ValueError, match="sex has a missing value"):
            make_groups(sex=sex)


@pytest.mark.parametrize(
    "convert",
    [
        lambda column: column,
        lambda column: column.array,
        pa.array,
        lambda column: pa.chunked_array([pa.array(column[:1]), pa.array(column[1:])]),
        lambda column: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(column))),
        lambda column: pl.Series(list(column), dtype=pl.Enum(list(column.cat.categories))),
    ],
)
def test_an_ordered_categorical_keeps_its_order(convert):
    values = ["high", "low", "mid", "low"]
    order = pd.CategoricalDtype(["low", "unused", "mid", "high"], ordered=True)
    column = convert(pd.Series(values, dtype=order))
    groups = make_groups(column)
    assert (groups.ids.tolist(), groups.names) == ([2, 0, 1, 0], ["low", "mid", "high"])
    assert groups.encode(values).tolist() == groups.encode(column).tolist() == [2, 0, 1, 0]
    # A stored sampler's checksum rests on the sorted order.
    assert BalancedSampler(column).state_dict() == BalancedSampler(values).state_dict()


def test_binned_numbers_and_ordered_dates(tmp_path):
    ages = pd.cut([70, 5, 30], [0, 9, 50, 100])
    save_checkpoint(tmp_path / "groups.pt", groups=make_groups(ages))
    groups = load_checkpoint(tmp_path / "groups.pt")["groups"]
    assert groups.ids.tolist() == groups.encode(ages).tolist() == [2, 0, 1]
    days = pd.to_datetime(["2021-05-01", "2020-01-01"])
    assert make_groups(pd.Categorical(days, days, ordered=True)).ids.tolist() == [0, 1]


@pytest.mark.parametrize("make", [pl.Series, pa.array])
def test_dates_and_booleans(make):
    for values in ([datetime.date(2021, 5, 1), datetime.date(2020, 1, 1)], [True, False]):
        assert make_groups(make(values)).names == [str(value) for value in values[::-1]]


def test_what_is_no_column_is_named():
    with pytest.raises(TypeError, match="collect"):
        make_groups(pl.DataFrame(COLUMNS).lazy())
    with pytest.raises(TypeError, match="tags must hold one value per row"):
        make_groups(tags=pa.array([[1], [1, 2]]))


def test_a_sampler_says_that_it_shards_itself_and_can_stop_doing_so():
    sampler = BalancedSampler(COLUMNS["place"], 20, rank=1, world_size=2)
    assert isinstance(sampler, DistributedSampler)
    whole = list(sampler.unsharded())
    assert whole == list(BalancedSampler(COLUMNS["place"], 20))
    assert whole[1::2] == list(sampler)
