"""CSV datasets, compared with ``pd.read_csv`` and with the user's Arrow options."""

import gzip
from contextlib import closing
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from pyarrow.csv import ISO8601, ConvertOptions, ParseOptions, ReadOptions

from skctr._data.schema_inference import infer_schema
from skctr._data.sources.csv_reader import make_reader
from skctr._data.sources.shuffle import ShuffledChunks
from skctr._data.table import Table

CLEAN = "ad,count,price,is_new,y\né1,1,0.5,True,0\nb2,2,,False,1\n,3,2.5,True,1\n"
NAMES = ["ad", "count", "price", "is_new", "y"]
# A column of the property test draws from one pool at first, and from two later.
CELL_POOLS = [
    ["1", "20", "007"],
    ["-3", "+4", " 5 "],
    ["0.5", "1e3", "-.25", "inf", "2."],
    ["True", "FALSE", "true", "fAlse"],
    ["10:30", "23:59:01"],
    ["a", "é", "0x1F", "1_0", "-"],
    ['"two\nlines, ""quoted"""', '"12"'],
    ["", "NA", "None", "#N/A", "<NA>", "null", '""'],
    ["2026-01-01T10:30:00+02:00", "2026-07-01T10:30:00-05:00"],
]


@pytest.fixture
def open_csv(tmp_path):
    def write_and_open(*contents, schema=None, **format_options):
        paths = [tmp_path / f"{index}.csv" for index in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return ds.dataset(paths, schema, format=ds.CsvFileFormat(**format_options))

    return write_and_open


def read_table(dataset, label=None):
    """Return the columns that ``fit_dataset`` reads, after its shuffle."""
    reader = make_reader(dataset)
    reader.validate_columns([label] if label else [])
    names = [name for name in reader.column_names if name not in reader.find_auxiliary_columns()]
    with closing(ShuffledChunks(1)) as chunks:
        chunks.partition(reader, names, 1000)
        table, _ = next(chunks.read_chunks())
    assert reader.count_rows(names[0]) == len(table)
    return table


def assert_equals_pandas(table, frame):
    expected = pa.Table.from_pandas(frame)
    assert table.to_pydict() == expected.to_pydict()
    for name in frame.columns[frame.notna().all()]:  # pandas has no missing integers
        assert table[name].to_pandas().dtype == frame[name].dtype


@pytest.mark.parametrize("seed", range(12))
def test_random_files_match_pandas_on_their_concatenation(open_csv, tmp_path, seed):
    rng, row_count = np.random.default_rng(seed), 60
    columns = [np.arange(row_count).astype(str)]
    for _ in range(12):
        first, second = (CELL_POOLS[index] for index in rng.integers(len(CELL_POOLS), size=2))
        start = rng.integers(row_count)
        columns.append([*rng.choice(first, start), *rng.choice(first + second, row_count - start)])
    newline = ["\n", "\r\n"][seed % 2]
    header = "".join(f",c{index}" for index in range(12)) + newline
    lines = [",".join(cells) + newline for cells in zip(*columns, strict=True)]
    files = [header + "".join(part) for part in np.array_split(lines, 1 + seed % 3)]
    (tmp_path / "all.csv").write_bytes((header + "".join(lines)).encode())
    table = read_table(open_csv(*files, read_options=ReadOptions(block_size=1024)))
    assert_equals_pandas(table, pd.read_csv(tmp_path / "all.csv", low_memory=False))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "", str(2**53 + 1)], [1, None, 2**53 + 1]),
        (["1", "", str(2**64 - 1)], [1, None, 2**64 - 1]),
        (["-1", str(2**64 - 1)], ["-1", str(2**64 - 1)]),
        (["1", "9" * 20], ["1", "9" * 20]),
        (["9" * 20, "0.5"], [1e20, 0.5]),
    ],
)
def test_long_integers_keep_their_digits_in_any_file_order(open_csv, cells, expected):
    files = [f"id,y\n{cell},1\n" for cell in cells]
    assert read_table(open_csv(*files))["id"].to_pylist() == expected
    assert read_table(open_csv(*files[::-1]))["id"].to_pylist() == expected[::-1]


@pytest.mark.parametrize(
    ("options", "cells", "expected"),
    [
        ({"null_values": ["-999"]}, ["1", "-999", ""], [1, None, None]),
        ({"null_values": ["?"]}, ["NA", "?", "None"], ["NA", None, "None"]),
        ({"null_values": [], "strings_can_be_null": True}, ["NA", "FR"], ["NA", "FR"]),
        (
            {"strings_can_be_null": True, "quoted_strings_can_be_null": False},
            ['"NA"', "NA", "FR"],
            ["NA", None, "FR"],
        ),
        (
            {"true_values": ["ja"], "false_values": ["nein"]},
            ["", "ja", "nein"],
            [None, True, False],
        ),
        ({"true_values": ["ja"], "false_values": ["nein"]}, ["ja", "True"], ["ja", "True"]),
        ({"decimal_point": ","}, ["1", "2,5", "None"], [1.0, 2.5, None]),
        ({"decimal_point": ","}, ["2,5", "1.200"], ["2,5", "1.200"]),
        ({"column_types": {"x": pa.string()}}, ["007", "NA"], ["007", "NA"]),
        ({"column_types": {"x": pa.float32()}}, ["1", "0.1"], [1.0, np.float32(0.1).item()]),
        ({"default_column_type": pa.string()}, ["007", "8"], ["007", "8"]),
        ({"column_types": {"x": pa.string()}}, [" a", "b "], [" a", "b "]),
        ({}, ["free text ", "a "], ["free text ", "a "]),
        ({"auto_dict_encode": True}, ["a", "7"], ["a", "7"]),
        (
            {"timestamp_parsers": [ISO8601, "%d/%m/%Y", "%m/%d/%Y"]},
            ["", "01/02/2026", "01/13/2026", "2026-03-04 05:06"],
            [None, datetime(2026, 2, 1), datetime(2026, 1, 13), datetime(2026, 3, 4, 5, 6)],
        ),
    ],
)
def test_convert_options_apply_to_every_file(open_csv, options, cells, expected):
    dataset = open_csv(
        *(f"x;y\n{cell};1\n" for cell in cells),
        parse_options=ParseOptions(delimiter=";"),
        convert_options=ConvertOptions(**options),
    )
    assert read_table(dataset)["x"].to_pylist() == expected


def test_explicit_schema_types_a_column(open_csv):
    dataset = open_csv("x,y\n007,1\n", schema=pa.schema({"x": pa.string(), "y": pa.int8()}))
    assert read_table(dataset).equals(pa.table({"x": ["007"], "y": pa.array([1], pa.int8())}))


GERMAN = CLEAN.replace(",", ";").replace(".", ",")
GERMAN_OPTIONS = {
    "parse_options": ParseOptions(delimiter=";"),
    "convert_options": ConvertOptions(decimal_point=","),
}
FILE_VARIANTS = {
    "BOM and CRLF": ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
    "blank lines": ("\n" + CLEAN.replace("\n", "\n\n"), {}),
    "rows of separators": (CLEAN.replace("\n", "\n,,,,\n") + " , , , , \n", {}),
    "trailing separator": (CLEAN.replace("\n", ",\n"), {}),
    "padded numbers": (CLEAN.replace(",1", ", 1").replace(".5", ".5 "), {}),
    "TRUE and FALSE": (CLEAN.replace("True", "TRUE").replace("False", "FALSE"), {}),
    "#N/A": (CLEAN.replace(",,", ",#N/A,").replace("\n,", "\n#N/A,"), {}),
    "decimal commas": (GERMAN, GERMAN_OPTIONS),
    "sep=;": (
        "sep=;\n" + GERMAN,
        GERMAN_OPTIONS | {"read_options": ReadOptions(column_names=NAMES, skip_rows=2)},
    ),
    "cp1252": (CLEAN.encode("cp1252"), {"read_options": ReadOptions(encoding="cp1252")}),
    "UTF-16": (CLEAN.encode("utf-16"), {"read_options": ReadOptions(encoding="utf-16")}),
    "duplicate names": (
        CLEAN.replace("count", "ad"),
        {"read_options": ReadOptions(column_names=NAMES, skip_rows=1)},
    ),
    "row of units": (
        CLEAN.replace("y\n", "y\nid,n,EUR,flag,flag\n"),
        {"read_options": ReadOptions(skip_rows_after_names=1)},
    ),
    "invalid row": (
        CLEAN + "total,6\n",
        {"parse_options": ParseOptions(invalid_row_handler=lambda row: "skip")},
    ),
    "short row": (CLEAN + "  \n", {"parse_options": ParseOptions(pad_short_rows=True)}),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variants_give_the_clean_table(open_csv, variant):
    expected = read_table(open_csv(CLEAN))
    assert list(map(str, expected.schema.types)) == ["string", "int64", "double", "bool", "int64"]
    content, options = FILE_VARIANTS[variant]
    assert read_table(open_csv(content, content, **options)).equals(
        pa.concat_tables([expected] * 2)
    )


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ([CLEAN.encode("cp1252")], r"0\.csv.*not UTF-8.*encoding="),
        ([CLEAN.replace("ad", "año").encode("cp1252")], "not UTF-8.*encoding="),
        ([CLEAN.strip().encode("utf-16")], "not UTF-8.*encoding="),
        ([CLEAN, CLEAN.encode("utf-16")], r"(?s)1\.csv.*not UTF-8.*encoding="),
        ([CLEAN.replace(",", ";")], "named 'y'.*delimiter="),
        (["sep=;\n" + CLEAN.replace(",", ";")], "delimiter=.*skip_rows=2"),
        ([CLEAN.replace(",", ", ")], "named 'y'.*spaces around the names"),
        (["y,ad\n0, a\n1,b \n"], "'ad' has spaces around its values.*' a'.*column_types="),
        ([CLEAN, CLEAN.replace(",", ";")], r"1\.csv.*same delimiter"),
        ([CLEAN, CLEAN.replace("price", "price ")], r"1\.csv.*spaces around"),
        ([CLEAN, CLEAN.replace("\n", ",,\n")], r"1\.csv.*multiple columns.*column_names="),
        ([CLEAN, CLEAN + "total,6\n"], r"1\.csv.*total,6.*pad_short_rows"),
    ],
)
def test_unreadable_file_raises_with_the_cause(open_csv, contents, message):
    dataset = open_csv(*contents)
    with pytest.raises(ValueError, match=message):
        read_table(dataset, "y")


def test_include_columns_raises_with_an_alternative(open_csv):
    with pytest.raises(ValueError, match=r"include_columns=\['y'\].*replace_schema"):
        read_table(open_csv(CLEAN, convert_options=ConvertOptions(include_columns=["y"])))
    selected = open_csv(CLEAN).replace_schema(pa.schema({"y": pa.int64()}))
    assert read_table(selected).to_pydict() == {"y": [0, 1, 1]}


@pytest.mark.parametrize("names", [["Unnamed: 0"], ["Unnamed: 0.1", "Unnamed: 0"], [".a", "a.b"]])
def test_columns_are_named_as_by_pandas(open_csv, names):
    dataset = open_csv(pd.DataFrame(1, range(3), names).to_csv())
    assert_equals_pandas(read_table(dataset), pd.read_csv(dataset.files[0]))


@pytest.mark.parametrize(
    ("zone", "date_format"),
    [
        (None, "%Y-%m-%d"),
        (None, "%Y-%m-%d %H:%M:%S.%f"),
        ("UTC", "%Y-%m-%dT%H:%M:%SZ"),
        ("UTC", None),
        ("Asia/Kolkata", None),
        ("America/New_York", "%Y-%m-%dT%H:%M%z"),
    ],
)
def test_timestamps_give_the_same_fields_as_strings_in_memory(open_csv, zone, date_format):
    times = pd.date_range("2026-02-01", periods=100, freq="31h", tz=zone)
    content = pd.DataFrame({"shown": times}).to_csv(index=False, date_format=date_format)
    dataset = open_csv(content)
    table, expected = Table(read_table(dataset)), Table(pd.read_csv(dataset.files[0]))
    fields = infer_schema(table, "auto").fields
    assert fields == infer_schema(expected, "auto").fields
    assert fields[0].get_values(table).cast(pa.int64()).to_pylist() == (
        fields[0].get_values(expected).cast(pa.int64()).to_pylist()
    )
    if date_format != "%Y-%m-%d":
        assert fields[1].read(table).ids.to_pylist() == times.hour.tolist()


def test_filtered_partitions_are_parsed_like_whole_files(tmp_path):
    for day, price in enumerate(["1", "2.5", "3"]):
        (tmp_path / f"day={day}").mkdir()
        content = f",slot,price,y\n0,10:30,{price},1\n1,None,4,0\n2,11:30,5,\n"
        (tmp_path / f"day={day}" / "0.csv.gz").write_bytes(gzip.compress(content.encode()))
    dataset = ds.dataset(tmp_path, format="csv", partitioning="hive")
    condition = ds.field("y").is_valid() & (ds.field("day") < 2)
    table = read_table(dataset.filter(condition))
    assert table.equals(read_table(dataset).filter(condition))
    assert table["slot"].to_pylist() == ["10:30", None] * 2
    assert table["price"].to_pylist() == [1, 4, 2.5, 4]


def test_union_of_csv_and_parquet_files_is_read(open_csv, tmp_path):
    pq.write_table(pa.table({"ad": ["NA"], "y": [0]}), tmp_path / "0.parquet")
    dataset = ds.dataset([open_csv("ad,y\nNA,1\na,1\n"), ds.dataset(tmp_path / "0.parquet")])
    assert read_table(dataset).to_pydict() == {"ad": [None, "a", "NA"], "y": [1, 1, 0]}


def test_fingerprint_depends_on_options_and_reading_leaves_them_unchanged(open_csv):
    datasets = [
        open_csv(CLEAN, convert_options=ConvertOptions(null_values=[marker])) for marker in "??3"
    ]
    read_table(datasets[0])
    assert not datasets[0].format.parse_options.newlines_in_values
    first, same, other = (make_reader(dataset).compute_fingerprint() for dataset in datasets)
    assert first == same != other
