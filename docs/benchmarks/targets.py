"""Evaluate regression and multilabel targets: python docs/benchmarks/targets.py [section ...]

Baseline results are cached in .cache/logs; delete that directory to recompute them.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from boosters import cache_on_disk, fit_catboost, fit_lightgbm, prepare_booster_input
from measure import run_sections, time_call
from scipy.stats import gmean
from sklearn.metrics import log_loss, mean_pinball_loss, mean_tweedie_deviance
from tables import load_split, load_splits

from skctr import DCNClassifier, DCNRegressor

TASKS = {  # (dataset, target column, Tweedie power)
    "restaurants": ("restaurants", "label", 1),
    "bemtpl, claims": ("bemtpl", "label", 1),
    "journey, spend": ("journey", "label_2", 1.5),
    "airbnb, log price": ("airbnb", "label", 0),
    "bemtpl, amounts": ("bemtpl", "label_2", 1.5),
}
LOSSES = {0: "squared_error", 1: "poisson", 1.5: "tweedie"}
QUANTILES = [0.1, 0.5, 0.9]
BOOSTERS = {"CatBoost": fit_catboost, "LightGBM": fit_lightgbm}


class WeightedData(NamedTuple):
    X: pd.DataFrame
    y: np.ndarray
    weights: np.ndarray

    def slice_rows(self, start, stop):
        return WeightedData(*(values[start:stop] for values in self))

    def compute_deviance(self, predictions, power):
        return mean_tweedie_deviance(self.y, predictions, sample_weight=self.weights, power=power)

    def compute_mean(self, values):
        return np.average(values, weights=self.weights)


def load_task(task, *splits):
    dataset, label, _ = TASKS[task]
    X, y = load_splits(dataset, *splits, label=label)
    weights = X.pop("exposure").to_numpy() if "exposure" in X else np.ones(len(y))
    X = X.drop(columns="title", errors="ignore")
    return WeightedData(X, np.log(y) if dataset == "airbnb" else y / weights, weights)


def load_booster_splits(task):
    """Return the train, valid, train + valid and test splits, with shared category codes."""
    data = load_task(task, "train", "valid", "test")
    data = data._replace(X=prepare_booster_input(data.X))
    train_end, valid_end = np.cumsum(
        [len(load_task(task, split).y) for split in ("train", "valid")]
    )
    return (
        data.slice_rows(0, train_end),
        data.slice_rows(train_end, valid_end),
        data.slice_rows(0, valid_end),
        data.slice_rows(valid_end, None),
    )


@cache_on_disk
def score_baseline(name, task):
    fit = BOOSTERS[name]
    power = TASKS[task][2]
    train, valid, train_valid, test = load_booster_splits(task)
    early_stopped, refit_params = fit(*train[:2], valid, weights=train.weights, power=power)
    refitted, _ = fit(
        *train_valid[:2], None, *refit_params, weights=train_valid.weights, power=power
    )
    return min(
        test.compute_deviance(model.predict(test.X), power) for model in (early_stopped, refitted)
    )


def time_catboost(task):
    (X, y, weights), valid, *_ = load_booster_splits(task)
    return time_call(lambda: fit_catboost(X, y, valid, weights=weights, power=TASKS[task][2]))[0]


def report_regression():
    ratios = []
    for task in list(TASKS)[:4]:
        train_valid = load_task(task, "train", "valid")
        test = load_task(task, "test")
        power = TASKS[task][2]
        model = DCNRegressor(loss=LOSSES[power], random_state=0)
        seconds, _ = time_call(lambda: model.fit(*train_valid))
        scores = {
            "DCN": test.compute_deviance(model.predict(test.X), power),
            **{name: score_baseline(name, task) for name in BOOSTERS},
            "constant": test.compute_deviance(
                np.full(len(test.y), train_valid.compute_mean(train_valid.y)), power
            ),
        }
        best_score = min(scores[name] for name in BOOSTERS)
        ratios.append((scores["DCN"] / best_score, seconds / time_catboost(task)))
        row = {
            "test deviance": task,
            "loss": LOSSES[power],
            "DCN vs. best GBDT": f"{ratios[-1][0] - 1:+.2%}",
            **{name: f"{score:.4f}" for name, score in scores.items()},
            "DCN fit time, s": f"{seconds:.0f}",
            "fit time ÷ CatBoost": f"{ratios[-1][1]:.2f}",
        }
        print(row, flush=True)
        yield row
    loss_ratio, time_ratio = gmean(ratios)
    yield {
        "test deviance": "geometric mean",
        "DCN vs. best GBDT": f"{loss_ratio - 1:+.2%}",
        "fit time ÷ CatBoost": f"{time_ratio:.2f}",
    }


def report_mean_calibration():
    for task, loss in [
        ("bemtpl, claims", "poisson"),
        ("bemtpl, claims", "squared_error"),
        ("bemtpl, amounts", "tweedie"),
        ("airbnb, log price", "squared_error"),
        ("airbnb, price", "gamma"),
        ("airbnb, price", "tweedie"),
        ("airbnb, fraction of days available", "log_loss"),
    ]:
        train_valid, test = (
            load_task_variant(task, *splits) for splits in (("train", "valid"), ("test",))
        )
        predictions = DCNRegressor(loss=loss, random_state=0).fit(*train_valid).predict(test.X)
        residuals = test.weights * (test.y - predictions)
        yield {
            "predicted ÷ observed mean": task,
            "loss": loss,
            "DCN": f"{test.compute_mean(predictions) / test.compute_mean(test.y):.3f}",
            "two standard errors": f"{2 * np.linalg.norm(residuals) / (test.weights @ test.y):.3f}",
        }


def load_task_variant(task, *splits):
    if task in TASKS:
        return load_task(task, *splits)
    X, y, weights = load_task("airbnb, log price", *splits)
    y = np.exp(y) if task == "airbnb, price" else X.pop("availability_365").to_numpy() / 365
    return WeightedData(X, y, weights)


def report_quantile_coverage():
    for task in ("airbnb, price", "airbnb, log price"):
        train_valid = load_task_variant(task, "train", "valid")
        test = load_task_variant(task, "test")
        model = DCNRegressor(loss="quantile", quantile=0.9, random_state=0).fit(*train_valid)
        yield {
            "0.9 quantile": task,
            "coverage": f"{test.compute_mean(test.y <= model.predict(test.X)):.1%}",
        }


def make_heteroscedastic_data(n_rows, seed):
    """The location and the scale of skewed noise each depend on an id and on a number."""
    effects, rng = np.random.default_rng(0).normal(size=(2, 200)), np.random.default_rng(seed)
    shops, (a, b) = rng.integers(200, size=n_rows), rng.uniform(-1, 1, (2, n_rows))
    noise = np.exp(effects[1, shops] / 2 + b) * rng.gumbel(size=n_rows)
    X = pd.DataFrame({"shop": shops.astype(str), "a": a, "b": b})
    return WeightedData(X, 2 * effects[0, shops] + 3 * a**2 + noise, np.ones(n_rows))


def load_quantile_tasks():
    """Yield each task's name, its training rows and its test rows."""
    yield "synthetic", make_heteroscedastic_data(20_000, 1), make_heteroscedastic_data(20_000, 2)
    for task in ("airbnb, price", "airbnb, log price"):
        yield task, load_task_variant(task, "train", "valid"), load_task_variant(task, "test")


def report_quantile_list():
    def fit_and_predict(quantile, train, test):
        model = DCNRegressor(loss="quantile", quantile=quantile, random_state=0)
        return time_call(lambda: model.fit(*train))[0], model.predict(test.X)

    for task, train, test in load_quantile_tasks():
        times, columns = zip(*(fit_and_predict(q, train, test) for q in QUANTILES), strict=True)
        results = {
            "three fits": (sum(times), np.column_stack(columns)),
            "one fit": fit_and_predict(QUANTILES, train, test),
        }
        for name, (seconds, predictions) in results.items():
            pairs = list(zip(QUANTILES, predictions.T, strict=True))
            loss = np.mean([mean_pinball_loss(test.y, column, alpha=q) for q, column in pairs])
            yield {
                "quantiles": f"{task}: {name}",
                **{f"coverage of {q}": f"{np.mean(test.y <= column):.3f}" for q, column in pairs},
                "mean pinball loss": f"{loss:.4g}",
                "crossing rows": f"{(np.diff(predictions) < 0).any(axis=1).mean():.2%}",
                "seconds": f"{seconds:.1f}",
            }


def report_permuted_targets():
    for task in ("bemtpl, claims", "bemtpl, amounts", "airbnb, log price"):
        rng, power = np.random.default_rng(0), TASKS[task][2]
        train_valid, test = (
            data._replace(X=data.X.sample(frac=1, random_state=rng))
            for data in (load_task(task, "train", "valid"), load_task(task, "test"))
        )
        predictions = (
            DCNRegressor(loss=LOSSES[power], random_state=0).fit(*train_valid).predict(test.X)
        )
        constant_deviance = test.compute_deviance(
            np.full(len(test.y), train_valid.compute_mean(train_valid.y)), power
        )
        loss_ratio = test.compute_deviance(predictions, power) / constant_deviance
        yield {"permuted targets": task, "DCN vs. constant": f"{loss_ratio - 1:+.2%}"}


def report_offsets():
    train_valid, test = (
        load_task("bemtpl, claims", *splits) for splits in (("train", "valid"), ("test",))
    )
    X, rates, exposures = train_valid
    fits = {
        "sample_weight=exposure": {"y": rates, "sample_weight": exposures},
        "offset=log(exposure)": {"y": rates * exposures, "offset": np.log(exposures)},
    }
    for name, arguments in fits.items():
        model = DCNRegressor(loss="poisson", random_state=0).fit(X, **arguments)
        deviance = test.compute_deviance(model.predict(test.X), power=1)
        yield {"bemtpl, claims": f"`{name}`", "test deviance": f"{deviance:.4f}"}


def report_multilabel():
    names = {"label": "click", "label_2": "long view", "label_3": "like"}
    X, Y = load_splits("kuairand", "train", "valid", label=list(names))
    X_test, Y_test = load_split("kuairand", "test", list(names))

    def fit_and_predict(y):
        seconds, model = time_call(lambda: DCNClassifier(random_state=0).fit(X, y))
        return seconds, model.predict_proba(X_test)

    separate_fits = [fit_and_predict(y) for y in Y.T]
    results = {
        "three binary models": (
            sum(s for s, _ in separate_fits),
            np.column_stack([p[:, 1] for _, p in separate_fits]),
        ),
        "one multilabel model": fit_and_predict(Y),
    }
    for name, (seconds, Y_proba) in results.items():
        losses = (f"{log_loss(y, p):.5f}" for y, p in zip(Y_test.T, Y_proba.T, strict=True))
        cells = dict(zip(names.values(), losses, strict=True))
        yield {"test log loss": name, **cells, "seconds": f"{seconds:.0f}"}


if __name__ == "__main__":
    run_sections(
        regression=report_regression,
        mean_calibration=report_mean_calibration,
        quantile_coverage=report_quantile_coverage,
        quantile_list=report_quantile_list,
        permuted_targets=report_permuted_targets,
        offsets=report_offsets,
        multilabel=report_multilabel,
    )
