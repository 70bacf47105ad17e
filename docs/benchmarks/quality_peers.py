"""Baseline models for the quality benchmark.

Each ``train_*`` function fits on ``X, y``, validates on ``X_val, y_val`` and returns a
``predict_proba`` function.
"""

import contextlib
import io
from functools import partial
from unittest import mock

import numpy as np
import torch
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, QuantileTransformer
from tables import get_string_columns


def import_deepctr():
    """Import DeepCTR-Torch without the version check that it sends over the network."""
    with mock.patch("threading.Thread.start"):
        import deepctr_torch.inputs
        import deepctr_torch.models
    return deepctr_torch


def fill_missing_strings(X):
    return X.fillna(dict.fromkeys(get_string_columns(X), ""))


def fit_catboost(X, y, X_val, y_val, **params):
    from catboost import CatBoostClassifier

    model = CatBoostClassifier(
        cat_features=get_string_columns(X),
        thread_count=torch.get_num_threads(),
        verbose=False,
        allow_writing_files=False,
        **params,
    )
    eval_set = None if X_val is None else (fill_missing_strings(X_val), y_val)
    return model.fit(fill_missing_strings(X), y, eval_set=eval_set)


def train_catboost(X, y, X_val, y_val, **params):
    model = fit_catboost(X, y, X_val, y_val, **params)
    return lambda X: model.predict_proba(fill_missing_strings(X))


def train_lightgbm(X, y, X_val, y_val):
    import lightgbm

    def cast_to_category(X):
        return X.astype(dict.fromkeys(get_string_columns(X), "category"))

    model = lightgbm.LGBMClassifier(
        learning_rate=0.05, n_estimators=5000, n_jobs=torch.get_num_threads(), verbose=-1
    )
    early_stopping = lightgbm.early_stopping(50, verbose=False)
    model.fit(
        cast_to_category(X),
        y,
        eval_X=cast_to_category(X_val),
        eval_y=y_val,
        callbacks=[early_stopping],
    )
    return lambda X: model.predict_proba(cast_to_category(X))


def make_encoder(categorical_encoder, X):
    numeric_encoder = make_pipeline(
        SimpleImputer(strategy="median"), QuantileTransformer(n_quantiles=200, random_state=0)
    )
    return make_column_transformer(
        (categorical_encoder, get_string_columns(X)), remainder=numeric_encoder
    )


def train_logistic_regression(X, y, X_val, y_val):
    encoder = make_encoder(OneHotEncoder(handle_unknown="ignore"), X)
    train, valid = encoder.fit_transform(X), encoder.transform(X_val)
    models = [LogisticRegression(alpha=1 / C, max_iter=300).fit(train, y) for C in (0.03, 0.3, 3)]
    model = min(models, key=lambda candidate: log_loss(y_val, candidate.predict_proba(valid)))
    return lambda X: model.predict_proba(encoder.transform(X))


def train_deepctr(X, y, X_val, y_val):
    if len(np.unique(y)) > 2:
        return None  # DeepCTR-Torch does not support multiclass targets
    deepctr_torch = import_deepctr()
    ordinal = OrdinalEncoder(
        handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-1
    )
    encoder = make_encoder(ordinal, X).fit(X)
    vocabulary_sizes = [len(values) + 1 for values in encoder.transformers_[0][1].categories_]
    columns = [
        deepctr_torch.inputs.SparseFeat(f"c{i}", size, 16)
        for i, size in enumerate(vocabulary_sizes)
    ]
    columns += [
        deepctr_torch.inputs.DenseFeat(f"n{i}") for i in range(X.shape[1] - len(vocabulary_sizes))
    ]

    def encode_inputs(X):
        encoded = encoder.transform(X)
        encoded[:, : len(vocabulary_sizes)] += 1
        return {column.name: encoded[:, i] for i, column in enumerate(columns)}

    def predict(X):
        y_proba = model.predict(encode_inputs(X), 4096)
        return np.hstack([1 - y_proba, y_proba])

    model = deepctr_torch.models.DCN(columns, columns, dnn_hidden_units=(256, 128))
    model.compile("adam", "binary_crossentropy")
    train, best_loss, n_epochs_no_change = encode_inputs(X), np.inf, 0
    while n_epochs_no_change < 2:
        with contextlib.redirect_stdout(io.StringIO()):
            model.fit(dict(train), y, batch_size=1024 if len(y) > 100_000 else 256, verbose=0)
        loss, n_epochs_no_change = log_loss(y_val, predict(X_val)), n_epochs_no_change + 1
        if loss < best_loss:
            best_loss, n_epochs_no_change = loss, 0
            best_state = {name: value.clone() for name, value in model.state_dict().items()}
    model.load_state_dict(best_state)
    return predict


CATBOOST_EARLY_STOPPING = "CatBoost, early stopping"
BASELINES = {
    "CatBoost": train_catboost,
    CATBOOST_EARLY_STOPPING: partial(train_catboost, early_stopping_rounds=50),
    "LightGBM": train_lightgbm,
    "DeepCTR-Torch": train_deepctr,
    "logistic regression": train_logistic_regression,
}
