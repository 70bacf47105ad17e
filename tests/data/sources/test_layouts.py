"""Files with dictionary and view types, which polars writes by default."""

from contextlib import closing

import pyarrow as pa
import pyarrow.dataset as ds
import pytest

from skctr._data.sources.csv_reader import make_reader
from skctr._data.sources.layouts import to_plain_layout
from skctr._data.sources.shuffle import ShuffledChunks

STRINGS = ["a", None, "longer than the 12 inlined bytes", "a"]
LISTS = [["a", None], None, [], ["b", "c"]]
VIEW, STRING = pa.string_view(), pa.large_string()
STRING_LIST = pa.large_list(STRING)
CATEGORIES = pa.DictionaryArray.from_arrays([0, None, 1, 0], pa.array(["a", "b"], VIEW))
ARRAYS = {
    "string": (pa.array(STRINGS, VIEW), STRING),
    "binary": (pa.array(STRINGS, pa.binary_view()), pa.large_binary()),
    "dictionary": (CATEGORIES, STRING),
    "list": (pa.array(LISTS, pa.large_list(VIEW)), STRING_LIST),
    "fixed-size list": (pa.array([["a"], None, ["b"], ["c"]], pa.list_(VIEW, 1)), STRING_LIST),
    "list of categories": (pa.ListArray.from_arrays([0, 1, 1, 3, 4], CATEGORIES), STRING_LIST),
    "list view": (pa.array(LISTS, pa.list_view(VIEW)).take([3, 1, 0, 3]), STRING_LIST),
    "struct": (pa.array([{"a": "b"}, None] * 2, pa.struct({"a": VIEW})), pa.struct({"a": STRING})),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_slices_keep_their_values(name):
    array, expected_type = ARRAYS[name]
    for start in range(len(array) + 1):
        plain = to_plain_layout(array[start:])
        plain.validate(full=True)
        assert (plain.type, plain.to_pylist()) == (expected_type, array[start:].to_pylist())


def test_vectors_are_not_copied():
    vectors = pa.array([[1.0, 2.0]], pa.list_(pa.float32(), 2))
    assert to_plain_layout(vectors) is vectors


@pytest.mark.parametrize("file_format", ["ipc", "parquet"])
def test_shuffled_file_keeps_its_values(tmp_path, file_format):
    table = pa.table({name: array for name, (array, _) in ARRAYS.items()})
    if file_format == "parquet":  # Arrow cannot write these
        table = table.drop_columns(["dictionary", "list of categories"])
    ds.write_dataset(table, tmp_path, format=file_format)
    reader = make_reader(ds.dataset(tmp_path, format=file_format))
    with closing(ShuffledChunks(2)) as chunks:
        chunks.partition(reader, table.column_names, 100)
        for chunk, row_indices in chunks.read_chunks():
            assert chunk.to_pylist() == [table.to_pylist()[index] for index in row_indices]
