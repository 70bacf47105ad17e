"""Compare a default fit with slower, stronger baselines: python docs/benchmarks/anchors.py

Baseline results are cached in .cache/logs; delete that directory to recompute them.
"""

import numpy as np
import torch
from boosters import cache_on_disk
from measure import run_sections
from quality_peers import BASELINES, CATBOOST_EARLY_STOPPING, fill_missing_strings
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold
from tables import DATASETS, get_string_columns, load_split, load_splits

from skctr import DCNClassifier

MAX_ROWS = 40_000


@cache_on_disk
def score_catboost_ensemble(dataset):
    (X, y), (X_test, y_test) = load_splits(dataset, "train", "valid"), load_split(dataset, "test")
    folds = StratifiedKFold(5, shuffle=True, random_state=0).split(X, y)
    probabilities = [
        BASELINES[CATBOOST_EARLY_STOPPING](X.iloc[fit], y[fit], X.iloc[val], y[val])(X_test)
        for fit, val in folds
    ]
    return log_loss(y_test, np.mean(probabilities, axis=0))


@cache_on_disk
def score_realmlp(dataset):
    vars(torch.jit).setdefault("script", lambda function: function)  # missing in recent torch
    from pytabkit import RealMLP_TD_Classifier

    splits = [load_split(dataset, split) for split in ("train", "valid", "test")]
    medians = splits[0][0].median(numeric_only=True)  # RealMLP rejects missing numeric values
    train, valid, test = ((fill_missing_strings(X).fillna(medians), y) for X, y in splits)
    model = RealMLP_TD_Classifier(
        "cpu", 0, n_threads=torch.get_num_threads(), use_ls=False, val_metric_name="cross_entropy"
    )
    model.fit(*train, *valid, cat_col_names=get_string_columns(train[0]))
    return log_loss(test[1], model.predict_proba(test[0]))


def report_strong_baselines():
    for dataset in DATASETS:
        X, y = load_splits(dataset, "train", "valid")
        X_test, y_test = load_split(dataset, "test")
        if len(y) > MAX_ROWS:
            continue
        models = (DCNClassifier(random_state=seed).fit(X, y) for seed in range(3))
        dcn_loss = np.mean([log_loss(y_test, model.predict_proba(X_test)) for model in models])
        losses = {
            "DCN": dcn_loss,
            "CatBoost ensemble": score_catboost_ensemble(dataset),
            "RealMLP": score_realmlp(dataset),
        }
        print(dataset, losses, flush=True)
        yield {
            "test log loss": dataset,
            "DCN vs. CatBoost ensemble": f"{dcn_loss / losses['CatBoost ensemble'] - 1:+.2%}",
            **{name: f"{loss:.4f}" for name, loss in losses.items()},
        }


if __name__ == "__main__":
    run_sections(strong_baselines=report_strong_baselines)
