"""Compare skctr with baselines on real datasets: python docs/benchmarks/quality.py [section ...]

The baselines' losses are read from baseline_losses.json. Pass --refresh to recompute them.
"""

import json
import sys
from functools import cache, partial
from pathlib import Path

import category_encoders as ce
import numpy as np
from measure import run_sections, time_call
from quality_peers import BASELINES, CATBOOST_EARLY_STOPPING
from scipy.stats import gmean
from sklearn.compose import make_column_transformer
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tables import DATASETS, get_string_columns, load_split

from skctr import DCNClassifier, XDeepFMClassifier

RECORD_PATH = Path(__file__).with_name("baseline_losses.json")
CHART_PATH = Path(__file__).parents[1] / "images" / "quality.png"
SEEDS, MIN_LARGE_ROWS = range(3), 100_000
SKCTR_MODELS = {"DCN": DCNClassifier, "xDeepFM": XDeepFMClassifier}


def compute_scores(predict_proba, X, y):
    y_proba = predict_proba(X)
    auc = (
        roc_auc_score(y, y_proba[:, 1])
        if y_proba.shape[1] == 2
        else roc_auc_score(y, y_proba, multi_class="ovr")
    )
    return {"loss": log_loss(y, y_proba), "auc": auc, "mean": y_proba[:, -1].mean()}


def fit_baseline(name, dataset):
    """Return the duration of the fit, and its ``predict_proba`` if it supports the dataset."""
    data = *load_split(dataset, "train"), *load_split(dataset, "valid")
    return time_call(lambda: BASELINES[name](*data))


def refresh_record():
    record = json.loads(RECORD_PATH.read_text())
    for dataset, losses in record.items():
        for name in losses:
            predict, test = fit_baseline(name, dataset)[1], load_split(dataset, "test")
            losses[name] = predict and round(compute_scores(predict, *test)["loss"], 4)
    RECORD_PATH.write_text(json.dumps(record, indent=2) + "\n")


def evaluate_skctr(estimator_class, params, dataset, seeds):
    train, (X_val, y_val), runs = load_split(dataset, "train"), load_split(dataset, "valid"), []
    for seed in seeds:
        model = estimator_class(random_state=seed, **params)
        seconds, _ = time_call(lambda: model.fit(*train, X_val=X_val, y_val=y_val))
        test = compute_scores(model.predict_proba, *load_split(dataset, "test"))
        runs.append({"seconds": seconds, "n_estimators": model.n_estimators_, **test})
    return {name: np.mean([run[name] for run in runs]) for name in runs[0]}


@cache
def evaluate_defaults(name, dataset):
    result = evaluate_skctr(SKCTR_MODELS[name], {}, dataset, SEEDS if name == "DCN" else [0])
    print(dataset, name, f"{result['loss']:.4f}, {result['seconds']:.1f} s", flush=True)
    return result


def report_loss():
    ratios = {name: {} for name in SKCTR_MODELS}
    for dataset, baselines in json.loads(RECORD_PATH.read_text()).items():
        losses = {name: evaluate_defaults(name, dataset)["loss"] for name in SKCTR_MODELS}
        for name, loss in losses.items():
            ratios[name][dataset] = loss / min(baselines["CatBoost"], baselines["LightGBM"])
        losses |= {name: loss for name, loss in baselines.items() if loss}
        yield {"log loss": dataset, "DCN vs. best GBDT": f"{ratios['DCN'][dataset] - 1:+.2%}"} | {
            name: ("**{:.4f}**" if loss == min(losses.values()) else "{:.4f}").format(loss)
            for name, loss in losses.items()
        }
    yield {"log loss": "geometric mean, vs. best GBDT"} | {
        name: f"{gmean(list(values.values())) - 1:+.2%}" for name, values in ratios.items()
    }
    draw_chart(ratios["DCN"])


def draw_chart(loss_ratios):
    import matplotlib.pyplot as plt

    names = sorted(loss_ratios, key=loss_ratios.get, reverse=True)
    percentages = [100 * (loss_ratios[name] - 1) for name in names]
    figure, axes = plt.subplots(figsize=(6.5, 3.6), layout="constrained")
    bars = axes.barh(names, percentages, color=["C0" if p < 0 else "C3" for p in percentages])
    axes.bar_label(bars, fmt="%+.1f%%", padding=2)
    axes.set(
        title="Test log loss relative to the better of\nCatBoost and LightGBM (lower is better)"
    )
    axes.use_sticky_edges = False
    axes.margins(x=0.15)
    figure.savefig(CHART_PATH, dpi=100)


def report_fit_time(is_large):
    ratios = []
    for dataset in DATASETS:
        if (len(load_split(dataset, "train")[1]) >= MIN_LARGE_ROWS) != is_large:
            continue
        seconds = {name: evaluate_defaults(name, dataset)["seconds"] for name in SKCTR_MODELS}
        for name in CATBOOST_EARLY_STOPPING, "LightGBM":
            seconds[name] = fit_baseline(name, dataset)[0]
        ratios.append(seconds["DCN"] / seconds[CATBOOST_EARLY_STOPPING])
        yield {
            "fit time, s": dataset,
            "DCN ÷ CatBoost": f"{ratios[-1]:.2f}",
            "DCN ensemble size": f"{evaluate_defaults('DCN', dataset)['n_estimators']:.2g}",
            **{name: f"{value:.1f}" for name, value in seconds.items()},
        }
    yield {"fit time, s": "geometric mean", "DCN ÷ CatBoost": f"{gmean(ratios):.2f}"}


def report_calibration():
    for dataset in DATASETS:
        y = load_split(dataset, "test")[1]
        rate = np.mean(y == y.max())
        yield {
            "predicted ÷ observed rate": dataset,
            **{n: f"{evaluate_defaults(n, dataset)['mean'] / rate:.3f}" for n in SKCTR_MODELS},
            "two standard errors": f"{2 * np.sqrt((1 - rate) / rate / len(y)):.3f}",
        }


def report_small_samples():
    for dataset in ("criteo", "adult"):
        (X, y), test = load_split(dataset, "train"), load_split(dataset, "test")
        for n_rows in (300, 3000):
            losses = {"DCN": [], "xDeepFM": [], "CatBoost": [], "base rate": []}
            for seed in SEEDS:
                sample = X[seed * n_rows :][:n_rows], y[seed * n_rows :][:n_rows]
                for name in ("DCN", "xDeepFM"):
                    model = SKCTR_MODELS[name](random_state=seed).fit(*sample)
                    losses[name].append(compute_scores(model.predict_proba, *test)["loss"])
                losses["CatBoost"].append(
                    compute_scores(BASELINES["CatBoost"](*sample, None, None), *test)["loss"]
                )
                losses["base rate"].append(
                    log_loss(test[1], np.full(len(test[1]), sample[1].mean()))
                )
            yield {"log loss": f"{dataset}, {n_rows:,} rows"} | {
                name: f"{np.mean(values):.4f}" for name, values in losses.items()
            }


def report_ordinal_pipeline():
    for dataset in ("criteo", "ml100k"):
        (X, y), test = load_split(dataset, "train"), load_split(dataset, "test")
        encoder = make_column_transformer(
            (ce.OrdinalEncoder(), get_string_columns(X)), remainder=StandardScaler()
        )
        for ordering, order in [
            ("shuffled", np.arange(len(y))),
            ("sorted by label", y.argsort(kind="stable")),
        ]:
            row = {"AUC": f"{dataset}, {ordering}"}
            for name in ("DCN", "xDeepFM"):
                models = (
                    make_pipeline(encoder, SKCTR_MODELS[name](random_state=seed)).fit(
                        X.iloc[order], y[order]
                    )
                    for seed in SEEDS
                )
                aucs = [compute_scores(model.predict_proba, *test)["auc"] for model in models]
                row[name] = f"{np.mean(aucs):.4f}"
            yield row


FRAPPE_PARAMS = {
    "rate_features": False,
    "hidden_layer_sizes": (400, 400, 400),
    "batch_norm": True,
    "dropout": 0.2,
    "n_estimators": 1,
}


def report_frappe():
    for name, estimator_class, params, published in [
        ("DCN", DCNClassifier, {"cross_type": "vector", "n_cross_layers": 3}, 0.9839),
        ("DCN-V2", DCNClassifier, {"n_cross_layers": 3}, 0.9845),
        ("xDeepFM", XDeepFMClassifier, {}, 0.9845),
    ]:
        result = evaluate_skctr(estimator_class, FRAPPE_PARAMS | params, "frappe", SEEDS[:1])
        yield {
            "frappe": name,
            "test AUC": f"{result['auc']:.4f}",
            "published": published,
        }


GRID = {"embedding_dim": [8, 16], "n_estimators": [1, 4]}


def report_tuning():
    for dataset in ("covertype", "amazon_access"):
        train, test = load_split(dataset, "train"), load_split(dataset, "test")
        model = DCNClassifier(random_state=0)
        search = GridSearchCV(model, GRID, scoring="neg_log_loss", cv=3, n_jobs=2).fit(*train)
        default, tuned = (
            f"{compute_scores(fitted.predict_proba, *test)['loss']:.4f}"
            for fitted in (model.fit(*train), search)
        )
        yield {
            "log loss": dataset,
            "default": default,
            "tuned": tuned,
            "best parameters": search.best_params_,
        }


if __name__ == "__main__":
    if "--refresh" in sys.argv:
        sys.argv.remove("--refresh")
        refresh_record()
    run_sections(
        loss=report_loss,
        fit_time=partial(report_fit_time, is_large=False),
        large_fit_time=partial(report_fit_time, is_large=True),
        calibration=report_calibration,
        small_samples=report_small_samples,
        ordinal_pipeline=report_ordinal_pipeline,
        frappe=report_frappe,
        tuning=report_tuning,
    )
