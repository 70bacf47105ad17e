"""Measure each data-dependent rule by disabling it: python docs/benchmarks/ablation.py"""

import time
from functools import cache, partial
from unittest import mock

import numpy as np
import pandas as pd
from measure import run_sections
from scipy.special import expit
from signal_tables import LOW_NOISE_TABLES, WIDE_TABLES, make_split
from sklearn.metrics import log_loss, mean_squared_error, roc_auc_score
from tables import DATA_DIRECTORY, load_split

from skctr import DCNClassifier, DCNRegressor
from skctr._data.fields import numeric
from skctr._data.splits import duplicates
from skctr._data.splits.folds import Splitter
from skctr._data.splits.row_hasher import RowHasher
from skctr._training.stages import design, sizing
from skctr._training.validation import Validator
from skctr.datasets import make_clicks

SEEDS = (0, 1)
N_TRAIN = 6000
N_TEST = 10_000
ID_COLUMNS = ["ad", "site", "device"]


def sample_labels(logits, rng):
    return (rng.random(len(logits)) < expit(logits)).astype(int)


def split_rows(X, y, n_train=N_TRAIN):
    return (X[:n_train], y[:n_train]), (X[n_train:], y[n_train:])


def make_log(rng, columns=slice(None), click_rate=0.2):
    seed = int(rng.integers(2**31))
    X, y = make_clicks(N_TRAIN + N_TEST, click_rate=click_rate, random_state=seed)
    return split_rows(X.loc[:, columns], y.to_numpy())


def add_row_ids(train, test):
    (X, *targets), (X_test, y_test) = train, test
    X = X.assign(row=[f"r{index}" for index in range(len(X))])
    return (X, *targets), (X_test.assign(row="unseen"), y_test)


def replicate_rows(train, test, counts):
    (X, y), rows = train, np.arange(N_TRAIN).repeat(counts)
    return (X.iloc[rows], y[rows]), test


def make_replicated_log(rng, columns=slice(None)):
    return replicate_rows(*make_log(rng, columns), rng.integers(1, 4, N_TRAIN))


def make_zipf_replicated_log(rng):
    return replicate_rows(*make_log(rng), rng.zipf(2, N_TRAIN).clip(max=50))


def make_oversampled_log(rng, noise_scale=0.0):
    (X, y), test = make_log(rng, click_rate=0.1)
    rows = np.r_[:N_TRAIN, rng.choice(np.flatnonzero(y), N_TRAIN - 2 * y.sum())]
    noise = np.r_[np.ones(N_TRAIN), rng.normal(1, noise_scale, len(rows) - N_TRAIN)]
    return (X.iloc[rows].assign(price=X["price"].to_numpy()[rows] * noise), y[rows]), test


def make_paired_log(rng):
    """Give each feature row one positive and one negative, so that the best loss is log(2)."""
    (X, _), (X_test, _) = make_log(rng)
    rows = np.arange(N_TRAIN).repeat(2)
    return (X.iloc[rows], np.arange(len(rows)) % 2), (X_test, rng.integers(2, size=N_TEST))


def make_mostly_zero_log(rng):
    """Set every feature to zero in half of the rows, whose labels are all negative."""
    X = pd.DataFrame(rng.normal(size=(N_TRAIN + N_TEST, 6))).add_prefix("x")
    is_active = rng.random(len(X)) < 0.5
    y = sample_labels(2 * X["x0"].to_numpy(), rng) * is_active
    return split_rows(X.mul(is_active, axis=0), y)


def make_id_log(rng, effect_size, n_attributes=0, n_slots=1, n_ids=600):
    """Return ids with logits of ±``effect_size``, their attributes, and an irrelevant slot."""
    ids = rng.integers(n_ids, size=N_TRAIN + N_TEST)
    X = pd.DataFrame(rng.integers(40, size=(n_ids, n_attributes))[ids]).add_prefix("attribute")
    X = X.assign(id=ids, slot=rng.integers(n_slots, size=len(ids))).astype(str)
    return split_rows(X, sample_labels(rng.choice([-effect_size, effect_size], n_ids)[ids], rng))


def make_id_pair_log(rng):
    """Return two ids of 30 values, whose combination nearly determines the label."""
    ids = rng.integers(30, size=(N_TRAIN + N_TEST, 2))
    logits = rng.choice([-3.5, 3.5], (30, 30))[*ids.T]
    return split_rows(pd.DataFrame(ids, columns=["a", "b"]).astype(str), sample_labels(logits, rng))


def make_aggregated_log(rng):
    (X, y), test = make_id_log(rng, effect_size=0.8, n_ids=150)
    cells = X.assign(label=y).value_counts().reset_index()
    return add_row_ids((cells[X.columns], cells["label"], cells["count"]), test)


def make_campaign_log(rng):
    """Return campaigns of 30 rows with five equivalent ids. The test campaigns are unseen."""
    campaigns = np.r_[rng.permutation(N_TRAIN) // 30, N_TRAIN + np.arange(N_TEST) // 5]
    X = pd.DataFrame({f"id{index}": campaigns for index in range(5)}).map("c{}".format)
    x = rng.normal(size=len(X))
    logits = rng.normal(0, 2, campaigns.max() + 1)[campaigns] + x - 1.5
    return split_rows(X.assign(x=x), sample_labels(logits, rng))


def make_sorted_log(rng, encoding):
    """Sort the training rows by label, and then add row numbers or ordinal-encode the ids."""
    (X, y), (X_test, y_test) = make_log(rng)
    order = y.argsort(kind="stable")
    X = pd.concat([X.iloc[order], X_test], ignore_index=True)
    if encoding == "row_number":
        X["row"] = X.index
    else:
        X = X.assign(**{name: pd.factorize(X[name])[0] for name in ("user", "ad", "site")})
    return split_rows(X, np.r_[y[order], y_test])


SYNTHETIC_DATASETS = {
    "Rows replicated 1-3 times": make_replicated_log,
    "Replicated rows with row ids": lambda rng: add_row_ids(*make_replicated_log(rng)),
    "Zipf-distributed replica counts": make_zipf_replicated_log,
    "Three ids, replicated 1-3 times": partial(make_replicated_log, columns=ID_COLUMNS),
    "One id, replicated 3 times": lambda rng: replicate_rows(*make_id_log(rng, effect_size=0.5), 3),
    "Oversampled positives (AUC)": make_oversampled_log,
    "Oversampled with noise (AUC)": partial(make_oversampled_log, noise_scale=0.02),
    "Positive-negative pairs": make_paired_log,
    "Half of the rows all zero": make_mostly_zero_log,
    "Aggregated log with row ids": make_aggregated_log,
    "Predictive id and a slot": partial(make_id_log, effect_size=2, n_slots=4, n_ids=1500),
    "Deterministic id": partial(make_id_log, effect_size=20),
    "Strong id with attributes": partial(make_id_log, effect_size=3.5, n_attributes=6),
    "Strong id pair": make_id_pair_log,
    "Unseen campaigns with five ids each": make_campaign_log,
    "Sorted by label, then numbered": partial(make_sorted_log, encoding="row_number"),
    "Sorted by label, then ordinal-encoded": partial(make_sorted_log, encoding="ordinal"),
}


def patch_result(owner, name, result):
    """Return a patch that makes a function return ``result``, or fill its array with it."""
    function = getattr(owner, name)

    def replacement(*args, **kwargs):
        original = function(*args, **kwargs)
        return np.full_like(original, result) if isinstance(original, np.ndarray) else result

    return mock.patch.object(owner, name, replacement)


def patch_mixed_labels():
    function = duplicates.is_determined_by_id
    return mock.patch.object(
        duplicates, function.__name__, lambda *args: function(*args[:-1], has_mixed_labels=False)
    )


# Each rule has the patch that disables it, and the datasets to measure it on.
RULES = {
    "Replicas share a fold": (
        patch_result(Splitter, "_classify_sets", True),
        ["Rows replicated 1-3 times", "Oversampled positives (AUC)", "avazu", "bank"],
    ),
    "Independent duplicates span folds": (
        patch_result(Splitter, "_classify_sets", False),
        ["Aggregated log with row ids", "Strong id with attributes", "avazu", "bank"],
    ),
    "Common factor of the counts": (
        patch_result(duplicates, "find_replication_factors", 1),
        ["One id, replicated 3 times"],
    ),
    "Replicas in independent sets": (
        patch_result(duplicates, "estimate_replica_count", 1),
        ["Three ids, replicated 1-3 times"],
    ),
    "Label disagreement": (
        patch_result(duplicates, "detect_independent_duplicates", False),
        ["Predictive id and a slot"],
    ),
    "Its upper bound for pairs": (
        mock.patch.object(duplicates, "_MAX_INDEPENDENT_PAIR_DISAGREEMENT", np.inf),
        ["Positive-negative pairs"],
    ),
    "An id determines the row": (
        patch_result(duplicates, "is_determined_by_id", False),
        ["Deterministic id"],
    ),
    "Its condition of mixed labels": (patch_mixed_labels(), ["Strong id with attributes"]),
    "Expected collisions": (
        patch_result(duplicates, "estimate_collision_counts", 0),
        ["Strong id pair"],
    ),
    "Frequent rows": (
        patch_result(duplicates, "detect_frequent_sets", False),
        ["Half of the rows all zero"],
    ),
    "Noisy replicas": (
        patch_result(duplicates, "has_noisy_replicas", False),
        ["Oversampled with noise (AUC)"],
    ),
    "Replicas share a weight": (
        mock.patch.object(duplicates, "normalize_replica_weights", lambda weights, *_: weights),
        ["Zipf-distributed replica counts"],
    ),
    "Duplicates ignore row ids": (
        mock.patch.object(
            RowHasher, "without_row_ids", lambda _, schema: RowHasher.for_all_fields(schema)
        ),
        ["Replicated rows with row ids"],
    ),
    "Functional dependencies": (
        patch_result(design, "find_functional_dependencies", []),
        ["Unseen campaigns with five ids each", "avazu", "amazon_access", "criteo"],
    ),
    "Row-number detection": (
        patch_result(numeric, "_encodes_row_order", False),
        ["Sorted by label, then numbered", "Sorted by label, then ordinal-encoded"],
    ),
}


def score_dataset(dataset):
    """Return the mean held-out log loss over the seeds, or the AUC if the name says so."""
    metric = roc_auc_score if dataset.endswith("(AUC)") else log_loss
    scores = []
    for seed in SEEDS:
        if dataset in SYNTHETIC_DATASETS:
            train, (X_test, y_test) = SYNTHETIC_DATASETS[dataset](np.random.default_rng(seed))
        else:
            train, (X_test, y_test) = load_split(dataset, "train"), load_split(dataset, "valid")
        model = DCNClassifier(n_estimators=1, batch_size=256, random_state=seed).fit(*train)
        scores.append(metric(y_test, model.predict_proba(X_test)[:, 1]))
    return np.mean(scores)


def report_ablation():
    score_with_all_rules = cache(score_dataset)
    for rule, (patch, datasets) in RULES.items():
        for dataset in datasets:
            enabled_score = score_with_all_rules(dataset)
            with patch:
                disabled_score = score_dataset(dataset)
            print(rule, dataset, enabled_score, disabled_score, flush=True)
            yield {
                "rule": rule,
                "dataset": dataset,
                "enabled": f"{enabled_score:.4f}",
                "disabled": f"{disabled_score:.4f}",
            }


# As RULES, for the rules that follow a table's signal.
SIGNAL_RULES = {
    "Noise level": (patch_result(Validator, "estimate_noise_level", 1.0), [*LOW_NOISE_TABLES]),
    "Group lasso": (mock.patch.object(sizing, "_GROUP_LASSO", 0.0), [*WIDE_TABLES, "criteo"]),
    "Embeddings of 4": (
        mock.patch.object(sizing, "_WIDE_TABLE_COLUMNS", np.inf),
        ["15 of 200 columns"],
    ),
}


def measure_fit(dataset, seed=1):
    """Return the held-out loss and the CPU seconds of one default member."""
    if dataset in LOW_NOISE_TABLES | WIDE_TABLES:
        (X, y), (X_test, y_test) = make_split(dataset, seed)
    else:
        (X, y), (X_test, y_test) = load_split(dataset, "train"), load_split(dataset, "valid")
    is_regression, start = y.dtype.kind == "f", time.process_time()
    estimator_class = DCNRegressor if is_regression else DCNClassifier
    model = estimator_class(n_estimators=1, random_state=seed).fit(X, y)
    seconds = time.process_time() - start
    if is_regression:
        return mean_squared_error(y_test, model.predict(X_test)), seconds
    return log_loss(y_test, model.predict_proba(X_test)), seconds


def report_signal():
    measure_with_all_rules = cache(measure_fit)
    for rule, (patch, datasets) in SIGNAL_RULES.items():
        for dataset in datasets:
            enabled = measure_with_all_rules(dataset)
            with patch:
                disabled = measure_fit(dataset)
            print(rule, dataset, enabled, disabled, flush=True)
            loss_ratio, time_ratio = np.divide(enabled, disabled)
            yield {
                "rule": rule,
                "dataset": dataset,
                "change in loss": f"{loss_ratio - 1:+.1%}",
                "fit time ratio": f"{time_ratio:.1f}",
            }


def report_row_numbers():
    """Count the numeric columns of the real datasets that are detected as row numbers."""
    paths = sorted(DATA_DIRECTORY.glob("*/train.parquet"))
    results = []
    for path in paths:
        X, _ = load_split(path.parent.name, "train")
        for _, column in X.select_dtypes("number").items():
            values = column.dropna().to_numpy(float)
            if (values == values.round()).all():
                # The detection is most sensitive on rows that are sorted by label.
                results.append(numeric._encodes_row_order(values, is_sorted_by_label=True))
    yield {
        "real datasets": len(paths),
        "integer columns": len(results),
        "detected as row numbers": sum(results),
    }


if __name__ == "__main__":
    run_sections(ablation=report_ablation, signal=report_signal, row_numbers=report_row_numbers)
