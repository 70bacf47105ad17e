"""Generalization to unseen ids and groups."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from tables import compute_holdout_loss, compute_log_loss, make_small_dcn, sample_labels


def make_customer_table(n_customers, rows_per_customer):
    """Return rows with one label per customer, and the index at which unseen customers begin."""
    rng = np.random.default_rng(0)
    effects = rng.normal(size=n_customers)
    customers = np.arange(n_customers).repeat(rows_per_customer)
    x = effects[customers] + rng.normal(0, 0.5, len(customers))
    X = pd.DataFrame({"customer": customers.astype(str), "x": x})
    return X, sample_labels(1.5 * effects - 1, rng)[customers], len(customers) // 2


def compute_relative_loss(X, y, n_train):
    """Return the holdout loss, relative to that of a model of the column ``x`` alone."""
    return compute_holdout_loss(X, y, n_train) / compute_holdout_loss(X[["x"]], y, n_train)


@pytest.mark.parametrize(("n_customers", "rows_per_customer"), [(3000, 3), (1000, 10), (160, 60)])
def test_loss_on_unseen_ids_matches_a_model_without_ids(n_customers, rows_per_customer):
    assert compute_relative_loss(*make_customer_table(n_customers, rows_per_customer)) < 1.06


def test_loss_on_unseen_multi_valued_ids_matches_a_model_without_ids(larger_batches):
    X, y, n_train = make_customer_table(1000, 10)
    X["customer"] = [[customer] for customer in X["customer"]]
    assert compute_relative_loss(X, y, n_train) < 1.06


def test_functionally_dependent_ids_are_dropped_together(larger_batches):
    """If the five ids were dropped independently, no training row would have all of them unseen.

    The relative loss would then be 1.10.
    """
    rng = np.random.default_rng(0)
    effects, campaigns = rng.normal(size=300), np.arange(300).repeat(40)
    x = effects[campaigns] + rng.normal(0, 0.3, len(campaigns))
    X = pd.DataFrame({"campaign": campaigns.astype(str), "x": x})
    X = X.assign(**{f"alias{i}": f"a{i}_" + X["campaign"] for i in range(4)})
    y = sample_labels(2.5 * effects[campaigns] - 1, rng)
    assert compute_relative_loss(X, y, n_train=len(X) // 2) < 1.06


@pytest.mark.parametrize("method", ["fit", "fit_dataset"])
def test_groups_prevent_leakage_through_group_level_features(method, small_chunks, larger_batches):
    X, y, n_train = make_customer_table(1000, 20)
    attributes = np.random.default_rng(1).normal(size=(1000, 6)).repeat(20, axis=0)
    X = X.join(pd.DataFrame(attributes).add_prefix("attribute"))
    X_train, y_train = X[:n_train], y[:n_train]
    if method == "fit":
        model = make_small_dcn().fit(X_train, y_train, groups=X_train["customer"])
    else:
        dataset = ds.dataset(pa.table(X_train.assign(y=y_train)))
        model = make_small_dcn().fit_dataset(dataset, "y", groups="customer")
    assert model.history_["val_loss"].min() > 0.35
    baseline_loss = compute_holdout_loss(X[["x"]], y, n_train)
    assert compute_log_loss(model, X[n_train:], y[n_train:]) < 1.08 * baseline_loss
