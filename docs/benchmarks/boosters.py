"""CatBoost and LightGBM baselines, for early stopping on a validation set and then refitting.

Each fit function returns its model and the ``(n_trees, learning_rate)`` to refit with. With
``power``, it fits a regressor that minimizes the Tweedie deviance of that power.
"""

from pathlib import Path

import joblib
import pandas as pd
import torch
from tables import get_string_columns

cache_on_disk = joblib.Memory(Path(__file__).parents[2] / ".cache" / "logs", verbose=0).cache


def prepare_booster_input(X):
    if "timestamp" in X:
        timestamps, X = X["timestamp"], X.drop(columns="timestamp")
        seconds = (timestamps - pd.Timestamp(0)).dt.total_seconds()
        X = X.assign(seconds=seconds, hour=timestamps.dt.hour, weekday=timestamps.dt.day_of_week)
    list_columns = [name for name in X if X[name].dtype == object]
    X = X.assign(
        **{
            name: X[name].map(lambda cell: "|".join(map(str, cell)), "ignore")
            for name in list_columns
        }
    )
    return X.fillna(dict.fromkeys(get_string_columns(X), "")).astype(
        dict.fromkeys(get_string_columns(X), "category")
    )


def fit_catboost(
    X, y, valid=None, n_trees=1000, learning_rate=None, weights=None, power=None, **params
):
    from catboost import CatBoostClassifier, CatBoostRegressor, Pool

    losses = {None: "Logloss", 0: "RMSE", 1: "Poisson"}
    model = (CatBoostClassifier if power is None else CatBoostRegressor)(
        n_trees,
        learning_rate,
        loss_function=losses.get(power, f"Tweedie:variance_power={power}"),
        thread_count=torch.get_num_threads(),
        verbose=False,
        allow_writing_files=False,
        **params,
    )

    def make_pool(X, y, weights=None):
        return Pool(X, y, get_string_columns(X), weight=weights)

    early_stopping = {"eval_set": make_pool(*valid), "early_stopping_rounds": 50} if valid else {}
    model.fit(make_pool(X, y, weights), **early_stopping)
    return model, (model.tree_count_, model.learning_rate_)


def fit_lightgbm(X, y, valid=None, n_trees=5000, learning_rate=0.05, weights=None, power=None):
    from lightgbm import LGBMClassifier, LGBMRegressor, early_stopping

    model = (LGBMClassifier if power is None else LGBMRegressor)(
        objective={None: "binary", 0: "l2", 1: "poisson"}.get(power, "tweedie"),
        tweedie_variance_power=power or 1,
        learning_rate=learning_rate,
        n_estimators=n_trees,
        n_jobs=torch.get_num_threads(),
        verbose=-1,
    )
    if valid is None:
        return model.fit(X, y, weights), ()
    eval_params = {
        "eval_X": valid[0],
        "eval_y": valid[1],
        "eval_sample_weight": [*valid[2:]] or None,
    }
    model.fit(X, y, weights, **eval_params, callbacks=[early_stopping(50, verbose=False)])
    return model, (model.best_iteration_, learning_rate)
