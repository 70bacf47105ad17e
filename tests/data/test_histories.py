"""The pairing of list columns with id columns, and the reading of histories."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from history_scenarios import format_ids, make_match_log

from skctr._data.factorization import LabeledData, factorize
from skctr._data.history_pairing import pair_histories
from skctr._data.schema_inference import infer_schema
from skctr._data.splits.row_hasher import RowHasher
from skctr._data.table import Table


def make_schema(X, history_features="auto", y=None):
    y = np.random.default_rng(1).integers(2, size=len(X)) if y is None else y
    table = Table(X)
    return pair_histories(infer_schema(table, "auto"), table, history_features, y[None] * 1.0)


def find_pairs(X, history_features="auto", y=None):
    schema = make_schema(X, history_features, y)
    fields = schema.id_fields
    return {fields[history].name: fields[item].name for history, item in schema.histories.items()}


def sample_lists(rng, n_values, n_rows=2000):
    return [rng.integers(n_values, size=rng.integers(6)).tolist() for _ in range(n_rows)]


@pytest.mark.parametrize("convert", [pd.DataFrame.copy, format_ids, pa.table])
def test_history_is_paired_with_the_column_whose_matches_predict_the_label(convert):
    X, y, _ = make_match_log(2000)  # users and items have the same range
    X["last_item"] = [history[-1] if history else None for history in X["history"]]
    assert find_pairs(convert(X), y=y) == {"history": "item"}


def test_several_histories_are_paired_without_signal_in_the_labels():
    rng = np.random.default_rng(0)
    sizes = {"user": 700, "item": 500, "category": 40, "position": 10}
    X = pd.DataFrame({name: rng.integers(size, size=2000) for name, size in sizes.items()})
    X = X.assign(a=sample_lists(rng, 500), b=sample_lists(rng, 500), c=sample_lists(rng, 40))
    assert find_pairs(X) == {"a": "item", "b": "item", "c": "category"}
    assert find_pairs(X, {}) == {}
    assert find_pairs(X, {"a": "user", -1: 3}) == {"a": "user", "c": "position"}


@pytest.mark.parametrize(("n_tags", "n_values"), [(10, 10), (20, 24), (40, 60), (50, 2000)])
def test_unrelated_enumerations_are_not_paired(n_tags, n_values):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"code": rng.integers(n_values, size=2000), "tags": sample_lists(rng, n_tags)})
    assert find_pairs(X) == {}
    # Matches then correlate with the labels, through the main effects of both columns.
    y = (X["code"] < n_tags // 2) | (X["tags"].map(len) > 3)
    assert find_pairs(X, y=y.to_numpy()) == {}


def test_small_enumeration_is_paired_if_matches_predict_the_label():
    X, y, _ = make_match_log(2000, n_items=12, max_length=4)
    assert find_pairs(X, y=y) == {"history": "item"}


def test_pairs_of_a_real_log(load_real_table):
    X, y = load_real_table("kuairand", "valid")
    X = X[["tag", "tab", "onehot_feat2", "history", "user_id", "video_id", "follow_user_num"]]
    assert find_pairs(X, y=y.to_numpy()) == {"history": "video_id"}


@pytest.mark.parametrize("lists", [[["a"], ["b", "c"]], [[], []], [None, ["a"]]])
def test_list_without_common_values_is_not_paired(lists):
    assert find_pairs(pd.DataFrame({"item": ["x", None], "tags": lists})) == {}


@pytest.mark.parametrize(
    ("history_features", "message"),
    [
        ({"item": "history"}, "has the key 'item', but that column does not hold lists"),
        ({"history": "price"}, "pairs 'history' with the column 'price', which is not read as"),
        ({"history": "history"}, "pairs 'history' with the column 'history'"),
        ({"history": "itme"}, "history_features contains 'itme', which is not a column"),
    ],
)
def test_invalid_pair_raises(history_features, message):
    with pytest.raises(ValueError, match=message):
        make_schema(make_match_log(20)[0].assign(price=0.5), history_features)


def test_entries_and_match_features_equal_a_naive_loop():
    X, _, _ = make_match_log(60, n_items=40, max_length=150)
    X.loc[:4, "item"] = None  # converts the column to floats
    X["history"] = [None, [], [None], *([None, *history] for history in X["history"][3:])]
    values = make_schema(X, {"history": "item"}).read(Table(X))
    ((rows, strings, weights),) = values.multi_ids.values()
    for row, (item, history) in enumerate(zip(X["item"], X["history"], strict=True)):
        history = [entry for entry in history or [] if entry is not None][-100:]
        expected_weights = [1 / (len(history) - index) for index in range(len(history))]
        assert strings.filter(rows == row).to_pylist() == list(map(str, history))
        assert weights[rows == row].tolist() == expected_weights
        matches = [w for entry, w in zip(history, expected_weights, strict=True) if entry == item]
        expected = [bool(matches), np.log1p(len(matches)), sum(matches), np.log1p(len(history))]
        np.testing.assert_allclose(values.dense[row], expected, rtol=1e-6)


def test_row_hash_distinguishes_the_candidate_and_the_order_of_entries():
    X = pd.DataFrame(
        {"item": [*"abaab"], "history": [[*h] for h in ("bc", "ac", "cb", "bc", "bc")]}
    )
    schema = make_schema(X, {"history": "item"})
    data = factorize(schema, LabeledData(Table(X), np.zeros(5), np.ones(5), np.arange(5)))
    assert pd.factorize(RowHasher.for_all_fields(schema)(data))[0].tolist() == [0, 1, 2, 0, 3]
    history_keys = RowHasher.for_fields(schema, [1])(data)  # a request's rows share it
    assert pd.factorize(history_keys)[0].tolist() == [0, 1, 2, 0, 0]
