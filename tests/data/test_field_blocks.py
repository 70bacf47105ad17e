"""Reading similar fields in one call, against reading each field by itself."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from skctr._data.field_blocks import BlockReader
from skctr._data.schema_inference import infer_schema
from skctr._data.table import Table

NUMBERS = [None, np.nan, 0, 7, -3, 2.0, 2.5, 2**24 + 1, 2**60 + 1, np.int64(2**60 + 1), np.inf]
RARE_NUMBERS = [np.float32(0.5), np.float16(3), np.int8(3), np.uint64(2**63), True, "7", Decimal(4)]
STRINGS = [None, np.nan, pd.NA, "", "a", "e\u0301"]
RARE_STRINGS = [b"\xe9", 7, 2.5, True, "\ud800"]
TRAINING_TABLE = pd.DataFrame(
    {
        **{f"integer_{index}": [1, 5, 3, 5] for index in range(3)},
        **{f"float_{index}": [0.5, 1.5, 2, 3] for index in range(2)},
        **{f"string_{index}": [*"abca"] for index in range(3)},
    }
)


@pytest.fixture(scope="module")
def schema():
    return infer_schema(Table(TRAINING_TABLE), "auto")


def assert_blocks_match_fields(schema, X):
    expected = schema.read(Table(X))
    blocks, values = BlockReader(schema).read(Table(X))
    np.testing.assert_array_equal(values.numbers, expected.numbers)
    assert sorted(field for block in blocks for field in block.fields) == [*range(6)]
    for fields, ids in blocks:
        strings = [schema.format_ids(expected.ids[field]) for field in fields]
        assert schema.format_ids(ids) == pa.concat_arrays(strings)
    return len(blocks)


@pytest.mark.parametrize(
    ("X", "n_blocks"),
    [
        (TRAINING_TABLE, 2),
        (pa.table(TRAINING_TABLE), 2),
        (TRAINING_TABLE.to_numpy(), 2),
        (TRAINING_TABLE.convert_dtypes(dtype_backend="pyarrow"), 2),
        (TRAINING_TABLE.astype({"integer_1": float}), 4),
        (TRAINING_TABLE.astype("category"), 6),
    ],
)
def test_columns_of_one_type_form_a_block(schema, X, n_blocks):
    assert assert_blocks_match_fields(schema, X) == n_blocks


def test_cell_types_in_one_column_do_not_affect_another(schema):
    rng = np.random.default_rng(0)

    def sample_cell(name):
        common, rare = (STRINGS, RARE_STRINGS) if "string" in name else (NUMBERS, RARE_NUMBERS)
        cells = rare if rng.random() < 0.2 else common
        return cells[rng.integers(len(cells))]

    for _ in range(100):
        assert_blocks_match_fields(schema, [{name: sample_cell(name) for name in TRAINING_TABLE}])
