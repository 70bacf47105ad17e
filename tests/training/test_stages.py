"""Stages do not mutate their inputs, which ensemble members and a failed update rely on."""

import joblib
import numpy as np
import pandas as pd
import pytest
from tables import make_click_table, make_small_dcn

from skctr._features.key_index import KeyIndex
from skctr._training import fit, update


@pytest.mark.parametrize("has_time_column", [False, True])
def test_aggregation_and_encoding_leave_their_inputs_unchanged(has_time_column, monkeypatch):
    # A lookup builds the hash tables lazily, so the digests exclude them.
    monkeypatch.setattr(KeyIndex, "__getstate__", lambda index: vars(index) | {"_hash_tables": []})
    checked_calls = set()

    def check_inputs(module, name):
        stage = getattr(module, name)

        def run_stage(*inputs):
            expected_digests = list(map(joblib.hash, inputs))
            result = stage(*inputs)
            assert list(map(joblib.hash, inputs)) == expected_digests, name
            checked_calls.add((module, name))
            return result

        monkeypatch.setattr(module, name, run_stage)

    for module in (fit, update):
        check_inputs(module, "aggregate_statistics")
        check_inputs(module, "encode_member_data")
    X, y = make_click_table(1200)
    X["tags"] = np.column_stack([X["ad"], X["site"]]).tolist()
    if has_time_column:
        X["timestamp"] = pd.date_range("2026-01-01", periods=len(X), freq="h")
    model = make_small_dcn(max_epochs=1).fit(X[:900], y[:900])
    model.partial_fit(X[900:].assign(device="unseen"), y[900:])
    assert len(checked_calls) == 4
