"""Label leakage through target encoding and duplicate rows."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from tables import (
    compute_auc,
    compute_constant_loss,
    compute_log_loss,
    make_click_split,
    make_small_dcn,
    sample_labels,
)

pytestmark = [pytest.mark.usefixtures("small_chunks"), pytest.mark.any_network]


def test_replicated_rows_match_loss_of_original_rows():
    X, y, X_test, y_test = make_click_split(4000)
    losses = []
    for replica_counts in (1, 3, np.random.default_rng(0).integers(1, 4, 4000)):
        rows = np.arange(4000).repeat(replica_counts)
        models = (make_small_dcn(seed).fit(X.iloc[rows], y.iloc[rows]) for seed in range(2))
        losses.append(np.mean([compute_log_loss(model, X_test, y_test) for model in models]))
    assert max(losses) < 1.01 * losses[0]


def test_replicas_among_chance_duplicates_match_loss_of_original_rows(larger_batches):
    X, y, X_test, y_test = make_click_split(6000)
    columns = ["ad", "site", "device"]
    losses = []
    for replica_counts in (1, np.random.default_rng(0).integers(1, 4, 6000)):
        rows = np.arange(6000).repeat(replica_counts)
        models = (
            make_small_dcn(seed).fit(X[columns].iloc[rows], y.iloc[rows]) for seed in range(2)
        )
        losses.append(
            np.mean([compute_log_loss(model, X_test[columns], y_test) for model in models])
        )
    original_loss, replicated_loss = losses
    assert replicated_loss < 1.01 * original_loss


@pytest.mark.parametrize(
    "variant", ["plain", "row_id", "replicated", "replicated_with_row_id", "weighted"]
)
def test_permuted_labels_give_chance_performance(make_small_classifier, variant, larger_batches):
    X, y, X_test, y_test = make_click_split(4000)
    y = np.random.default_rng(0).permutation(y)
    if variant.startswith("replicated"):
        X, y = pd.concat([X] * 3), np.tile(y, 3)
    if variant.endswith("row_id"):
        X, X_test = (
            frame.assign(id=[f"{len(frame)}-{i}" for i in range(len(frame))])
            for frame in (X, X_test)
        )
    weights = np.random.default_rng(0).uniform(0.5, 3, len(y)) if variant == "weighted" else None
    model = make_small_classifier(n_estimators="auto").fit(X, y, weights)
    assert model.history_["val_auc"].iloc[-1] == pytest.approx(0.5, abs=0.1)
    permuted_y_test = np.random.default_rng(1).permutation(y_test)
    assert compute_log_loss(model, X_test, permuted_y_test) < 1.01 * compute_constant_loss(
        y, y_test
    )


def test_single_id_column_is_learned(make_small_classifier):
    """The rows of an id are duplicates, but independent samples that belong in different folds."""
    rng = np.random.default_rng(0)
    ids = rng.integers(1500, size=20_000)
    model = make_small_classifier().fit(
        ids.astype(str)[:, None], sample_labels(rng.normal(0, 1.5, 1500)[ids], rng)
    )
    assert model.history_["val_auc"].max() > 0.7


def test_target_encoding_excludes_own_label_in_fit_dataset_and_partial_fit(
    make_one_epoch_classifier,
):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"id": np.arange(18_000).astype(str), "x": rng.random(18_000)})
    y = rng.integers(2, size=18_000)
    streamed = make_one_epoch_classifier().fit_dataset(ds.dataset(pa.table(X.assign(y=y))), "y")
    updated = (
        make_one_epoch_classifier().partial_fit(X[:9000], y[:9000]).partial_fit(X[9000:], y[9000:])
    )
    for model in (streamed, updated):
        assert model.history_["auc"].max() < 0.54
        assert compute_log_loss(model, X.assign(id="new"), y) < 1.01 * compute_constant_loss(y, y)


@pytest.mark.parametrize("columns", [["domain"], ["domain", "suffix"]], ids=str)
@pytest.mark.parametrize("effect_size", [3.5, 20])
def test_nearly_deterministic_id_is_learned(columns, effect_size):
    rng = np.random.default_rng(0)
    logits, ids = rng.choice([effect_size, -effect_size], 600), rng.integers(600, size=8000)
    X = pd.DataFrame({"domain": ids, "suffix": ids % 7}).astype(str)[columns]
    y = sample_labels(logits[ids], rng)
    model = make_small_dcn(max_epochs=3).fit(X[:6000], y[:6000])
    assert compute_auc(model, X[6000:], y[6000:]) > 0.95


def test_noisy_oversampling_matches_auc_of_exact_oversampling(larger_batches):
    X, y, X_test, y_test = make_click_split(3000)
    rng = np.random.default_rng(0)
    rows = np.r_[:3000, rng.choice(np.flatnonzero(y), 2000)]
    noise = np.r_[np.ones(3000), rng.normal(1, 0.02, 2000)]
    X_exact = X.iloc[rows]
    X_noisy = X_exact.assign(price=X_exact["price"] * noise, age=(X_exact["age"] * noise).round())
    noisy_auc = compute_auc(make_small_dcn().fit(X_noisy, y.iloc[rows]), X_test, y_test)
    exact_auc = compute_auc(make_small_dcn().fit(X_exact, y.iloc[rows]), X_test, y_test)
    assert noisy_auc > exact_auc - 0.015


def test_integer_survey_weights_are_not_frequency_weights():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(40, size=(3400, 8))).add_prefix("q")
    y = sample_labels((X["q0"] + X["q1"] - 39) / 8 - 1, rng)
    integer_weights = rng.integers(50, 150, 400)
    integer_loss, fractional_loss = (
        compute_log_loss(make_small_dcn().fit(X[:400], y[:400], weights), X[400:], y[400:])
        for weights in (integer_weights, integer_weights + rng.random(400))
    )
    assert integer_loss < 1.02 * fractional_loss
