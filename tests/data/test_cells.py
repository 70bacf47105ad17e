"""Equivalent forms of a cell: Python objects, polars dtypes and Unicode forms."""

import datetime as dt
import unicodedata
from dataclasses import replace
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from scipy import sparse
from tables import assert_same, factorize_table, make_small_dcn

from skctr._data.columns import STRING, compose_unicode
from skctr._data.schema import Schema
from skctr._data.schema_inference import infer_schema
from skctr._data.table import Table
from skctr.preprocessing import KeepColumns

VECTORS = np.random.default_rng(0).normal(size=(40, 3)).round(4)
CODES = np.arange(40) % 5
UUIDS = [UUID(int=7**30 + int(code)) for code in CODES]
TIMES = [dt.time(int(code), 30, 0, 500 * (int(code) % 2)) for code in CODES]


def make_frame(cells):
    return pd.DataFrame({"cell": pd.Series(np.fromiter(cells, object), dtype=object)})


def make_polars_frame(cells, dtype=None):
    return pl.DataFrame({"cell": pl.Series(cells, dtype=dtype)})


def read_values(schema, X):
    """Return everything that the network can receive from ``X``, as lists."""
    ids, numbers, multi_ids, dense = schema.read(Table(X))
    ids += [entries.values for entries in multi_ids.values()]
    strings = [schema.format_ids(column).to_pylist() for column in ids]
    return strings, numbers.tolist(), dense.round(4).tolist()


EQUIVALENT_TABLES = {
    "tensors": (make_frame(torch.tensor(VECTORS, requires_grad=True)), VECTORS),
    "lists of tensors": (make_frame(map(list, torch.tensor(VECTORS))), VECTORS),
    "scalar tensors": (make_frame(torch.tensor(VECTORS[:, 0])), VECTORS[:, 0]),
    "integer tensors": (make_frame(torch.tensor(CODES)), CODES),
    "scalar arrays": (make_frame(map(np.array, VECTORS[:, 0])), VECTORS[:, 0]),
    "pandas series": (make_frame(map(pd.Series, VECTORS)), VECTORS),
    "polars series": (make_frame(map(pl.Series, VECTORS)), VECTORS),
    "ranges": (make_frame(map(range, CODES)), [list(range(code)) for code in CODES]),
    "decimal lists": (make_frame([Decimal(str(x)) for x in row] for row in VECTORS), VECTORS),
    "long decimals": (make_frame(map(Decimal, VECTORS[:, 0] / 1e30)), VECTORS[:, 0] / 1e30),
    "uuid lists": (make_frame([key] for key in UUIDS), [[str(key)] for key in UUIDS]),
    "arrow uuid lists": (
        pa.table({"cell": pa.ListArray.from_arrays(np.arange(41), pa.array(UUIDS))}),
        [[str(key)] for key in UUIDS],
    ),
    "polars uuids": (make_polars_frame(UUIDS, pl.Object), map(str, UUIDS)),
    "polars arrays": (make_polars_frame(list(VECTORS), pl.Object), VECTORS),
    "small int128": (make_polars_frame(CODES, pl.Int128), CODES),
    "large uint128": (
        make_polars_frame([key.int for key in UUIDS], pl.UInt128),
        [str(key.int) for key in UUIDS],
    ),
    "int128 lists": (make_polars_frame([[2**100]] * 40, pl.List(pl.Int128)), [[2**100]] * 40),
    "times": (make_frame(TIMES), map(str, TIMES)),
    "polars times": (make_polars_frame(TIMES), TIMES),
}


@pytest.mark.parametrize("name", EQUIVALENT_TABLES)
def test_cells_are_read_as_their_plain_values(name):
    X, plain_cells = EQUIVALENT_TABLES[name]
    X_plain = make_frame(plain_cells)
    expected = read_values(infer_schema(Table(X_plain), "auto"), X_plain)
    schema = infer_schema(Table(X), "auto")
    for table in (X, X_plain, KeepColumns().fit_transform(X)):
        assert read_values(schema, table) == expected


@pytest.mark.parametrize(
    "X",
    [
        make_frame(torch.tensor(VECTORS)[:, None]),
        make_frame(map(sparse.csr_matrix, VECTORS)),
        make_frame(object() for _ in CODES),
        make_frame(VECTORS.astype(str).tolist()),
        make_frame([Decimal(str(x)), float(y)] for x, y, _ in VECTORS),
        make_frame(map(str, torch.tensor(VECTORS))),
        make_polars_frame([{"a": 1}] * 40, pl.Struct({"a": pl.Int128})),
    ],
)
def test_unreadable_cells_raise_an_error_that_names_the_column(X):
    with pytest.raises((TypeError, ValueError), match=r"(?s)'cell'.*(Convert|Pass)"):
        infer_schema(Table(X), "auto")


@pytest.mark.parametrize("dtype", [object, "string[python]", "category", list, np.str_])
def test_lone_surrogates_are_distinct_ids(dtype):
    strings = pd.Series(["a\ud83d", "a\ud83e", "a"], dtype=object)
    if dtype is np.str_:
        X = strings.to_numpy(dtype)[:, None]
    elif dtype == "category":
        X = pd.DataFrame({"cell": pd.Categorical.from_codes(range(3), pd.Index(strings, object))})
    else:
        X = make_frame([s] for s in strings) if dtype is list else strings.astype(dtype).to_frame()
    assert len(factorize_table(X, [0, 1, 0])[1].uniques[0].strings) == 1 + 3


def test_compose_unicode_matches_the_standard_library_on_slices():
    rng = np.random.default_rng(0)
    strings = ["".join(rng.choice(list("aeé\u0301\u0300\u1100\u1161\u212b"), 2)) for _ in range(99)]
    array = pa.array(strings, STRING)
    for start in range(100):
        expected = [unicodedata.normalize("NFC", string) for string in strings[start : start + 2]]
        assert compose_unicode(array[start : start + 2]).to_pylist() == expected
    ascii_strings = pa.array(["e\u0301", "plain"], STRING)[1:]
    assert compose_unicode(ascii_strings) is ascii_strings


def test_composed_and_decomposed_accents_are_one_id():
    cities = np.array(["Zürich", "São Paulo", "서울", "Oslo", "é" * 300])[np.arange(200) % 5]

    def make_table(forms):
        strings = list(map(unicodedata.normalize, np.resize(forms, 200), cities, strict=True))
        return pd.DataFrame({"city": strings, "text": strings, "list": [[s] for s in strings]})

    model = make_small_dcn(max_epochs=1, text_features=["text"])
    model.fit(make_table(["NFC", "NFD"]), cities > "P")
    assert model.fields_["n_categories"].tolist() == [5, 5, 5]
    assert_same(model.predict_proba(make_table(["NFD"])), model.predict_proba(make_table(["NFC"])))


def test_fields_that_do_not_normalize_ids_read_cells_as_written():
    X = make_frame(["e\u0301", "é", torch.tensor(5)])
    schema = Schema([replace(infer_schema(Table(X), "auto").fields[0], normalizes_ids=False)], None)
    assert read_values(schema, X)[0] == [["e\u0301", "é", "tensor(5)"]]
