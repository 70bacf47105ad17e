"""Custom list field types: shared id namespaces and ordered entries."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from skorch.callbacks import Callback
from tables import SMALL_NETWORK, assert_same

from skctr import DCNClassifier
from skctr._data.fields.lists import ListField
from skctr.inspection import contributions

PARAMS = SMALL_NETWORK | {"max_epochs": 2, "batch_size": 64, "random_state": 0}


class SharedListField(ListField):
    """Shares the ids of the first column."""

    @classmethod
    def infer(cls, column):
        return [replace(field, namespace_column=0) for field in super().infer(column)]


class SequenceField(ListField):
    is_ordered = True


class SharedListClassifier(DCNClassifier):
    _field_types = (SharedListField, *DCNClassifier._field_types)


class SequenceClassifier(DCNClassifier):
    _field_types = (SequenceField, *DCNClassifier._field_types)


class BatchRecorder(Callback):
    def on_batch_end(self, net, batch, training, **kwargs):
        if training:
            net.history.record_batch("inputs", batch.inputs)


def make_history_table(items, history_items, n_rows=300):
    rng = np.random.default_rng(0)
    history = [rng.choice(list(history_items), rng.integers(6)).tolist() for _ in range(n_rows)]
    X = pd.DataFrame({"item": rng.choice(list(items), n_rows), "history": history})
    return X.assign(x=rng.normal(size=n_rows)), rng.integers(2, size=n_rows)


def capture_prediction_inputs(model, X):
    batches = []
    with model.net_.module_.register_forward_pre_hook(lambda _, args: batches.append(args[0])):
        model.predict(X)
    (inputs,) = batches
    return inputs


def decode_histories(model, inputs):
    """Return each row's entries as strings, in the order in which the network receives them."""
    strings, (n_rows, n_fields) = model._model.vocabulary.strings.to_pylist(), inputs.ids.shape
    histories = [[] for _ in range(n_rows)]
    for index, slot in zip(inputs.members.ids.tolist(), inputs.members.slots.tolist(), strict=True):
        histories[slot // n_fields].append(strings[index])
    return histories


def assert_shared_namespace(model, expected_ids):
    strings = [string for string in model._model.vocabulary.strings.to_pylist() if string]
    assert sorted(strings) == list(expected_ids)
    embeddings = model.get_embeddings("history")
    assert sorted(embeddings.index) == list(expected_ids)
    np.testing.assert_array_equal(model.get_embeddings("item"), embeddings)
    assert model.fields_["n_categories"].tolist() == [len(expected_ids)] * 2 + [0]
    X = pd.DataFrame({"item": [*expected_ids], "history": [[i] for i in expected_ids], "x": 0.0})
    inputs = capture_prediction_inputs(model, X)
    assert inputs.members.ids.tolist() == inputs.ids[:, 0].tolist()
    assert_same(inputs.rates[:, 1], inputs.rates[:, 0])


@pytest.mark.parametrize("validation_split", ["random", "last"])
def test_shared_namespace_holds_through_fit_partial_fit_and_pickle(validation_split):
    X, y = make_history_table("abcd", "cdef")
    model = SharedListClassifier(**PARAMS, validation_split=validation_split).fit(X, y)
    assert_shared_namespace(model, "abcdef")
    X, y = make_history_table("aegh", "bfhi")
    assert_shared_namespace(model.partial_fit(X, y), "abcdefghi")
    loaded = pickle.loads(pickle.dumps(model))
    assert_shared_namespace(loaded, "abcdefghi")
    assert_same(loaded.predict_proba(X), model.predict_proba(X))
    actual = contributions(loaded, X)
    assert (actual[X.columns].std() > 0).all()
    np.testing.assert_allclose(actual.sum(axis=1), model.decision_function(X), atol=1e-4)


def test_shared_namespace_counts_missing_items_separately_from_lists():
    X, y = make_history_table("abcd", "cdef")
    X.loc[:19, "item"] = None
    model = SharedListClassifier(**PARAMS).fit(X, y)
    missing_index = capture_prediction_inputs(model, X).ids[0, 0]
    assert model._model.members[0].encoder.count_ids()[missing_index] == pytest.approx(20)


def test_namespace_column_without_ids_raises():
    X, y = make_history_table("ab", "ab")
    with pytest.raises(ValueError, match="'history' shares the ids of column 0, which has no ids"):
        SharedListClassifier(**PARAMS).fit(X[["x", "history"]], y)


def test_ordered_entries_keep_order_and_repeats_in_training_and_prediction(monkeypatch):
    monkeypatch.setattr("skctr._training.id_dropout._UNSEEN_FRACTION", 0)
    X, y = make_history_table("a", "abcd")
    X["item"] = [f"row{row}" for row in X.index]  # identifies the rows of a shuffled batch
    model = SequenceClassifier(**PARAMS, callbacks=[BatchRecorder()], early_stopping=False)
    batches = model.fit(X, y).net_.history[0, "batches", :, "inputs"]
    strings, rows = model._model.vocabulary.strings.to_pylist(), []
    for inputs in batches:
        batch_rows = [int(strings[index].removeprefix("row")) for index in inputs.ids[:, 0]]
        assert decode_histories(model, inputs) == X["history"][batch_rows].tolist()
        rows += batch_rows
    assert rows != sorted(rows) == X.index.tolist()
    assert decode_histories(model, capture_prediction_inputs(model, X)) == X["history"].tolist()


@pytest.mark.parametrize("validation_split", ["random", "last"])
def test_repeated_ordered_entry_counts_once_in_target_statistics(validation_split):
    X, y = make_history_table("uv", "abcd")
    model = SequenceClassifier(**PARAMS, validation_split=validation_split).fit(X, y)._model
    strings, statistics = model.vocabulary.strings.to_pylist(), model.members[0].encoder.statistics
    for item in "abcd":
        expected = np.bincount(y[[item in history for history in X["history"]]])
        np.testing.assert_allclose(statistics[0].array[strings.index(item), :2], expected, 1e-5)
