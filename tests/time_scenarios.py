"""Seeded random logs with temporal structure, scored on their next days beside a reference."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit, xlogy
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from skctr import DCNClassifier, DCNRegressor

N_STORES = 60
NOISE_STD = 0.6  # of a Gaussian target


def add_growth(days, rng):
    return rng.uniform(-2, 2) * (days / len(days)) ** rng.uniform(0.5, 2), {}


def add_drift(days, rng):
    return rng.standard_t(4, len(days)).cumsum() * 0.5 / len(days) ** 0.5, {}


def add_season(days, rng):
    return 0.5 * np.sin(2 * np.pi * (days / len(days) * rng.uniform(1, 3) + rng.random())), {}


def add_relaunch(days, rng):
    return rng.normal() * (days > len(days) * rng.uniform(0.3, 0.8)), {}


def add_outages(days, rng):
    """They may fall on the last training day, but never in the test days."""
    return -1.5 * np.isin(days, rng.integers(len(days) * 9 // 10, size=2)), {}


def add_daily_noise(days, rng):
    return rng.normal(0, 0.2, len(days)), {}


def add_weekly_cycle(days, rng):
    return rng.normal(0, 0.35, 7)[days % 7], {}


def add_campaigns(days, rng):
    campaigns = rng.choice(3, len(days), p=[0.7, 0.15, 0.15])[days // 3]
    return np.array([0, 0.6, 1.2])[campaigns], {
        "campaign": np.array(["none", "email", "tv"])[campaigns]
    }


def add_price(days, rng):
    prices = rng.uniform(8, 12, len(days)).round(2)[days // 2]
    return -0.3 * (prices - 10), {"price": prices}


def add_week_number(days, rng):
    return np.zeros(len(days)), {"week": days // 7}


COMPONENTS = [
    add_growth,
    add_drift,
    add_season,
    add_relaunch,
    add_outages,
    add_daily_noise,
    add_weekly_cycle,
    add_campaigns,
    add_price,
    add_week_number,
]


@dataclass(frozen=True)
class TimeScenario:
    X: pd.DataFrame
    y: np.ndarray
    mean: np.ndarray  # the true conditional mean
    is_train: np.ndarray
    family: str

    def compute_loss(self, model, X):
        """Return the expected test loss, which has no sampling noise from the test labels."""
        X, mean = X[~self.is_train], self.mean[~self.is_train]
        if self.family == "binary":
            probabilities = model.predict_proba(X)
            return -np.mean(xlogy(1 - mean, probabilities[:, 0]) + xlogy(mean, probabilities[:, 1]))
        predictions = model.predict(X)
        if self.family == "gaussian":
            return np.mean(np.square(predictions - mean)) + NOISE_STD**2
        # The Poisson deviance of the true mean is about 1.
        return 1 + 2 * np.mean(xlogy(mean, mean / predictions) - mean + predictions)

    def score_reference(self):
        """Return the lower loss of gradient boosting with and without the time as a feature."""
        timestamps = self.X["timestamp"]
        X = self.X.assign(timestamp=timestamps.astype("int64"), weekday=timestamps.dt.day_of_week)
        X = X.astype(dict.fromkeys(X.select_dtypes("str"), "category"))
        params = {"max_leaf_nodes": 8, "max_iter": 300, "early_stopping": True, "random_state": 0}
        model = HistGradientBoostingClassifier(**params)
        if self.family != "binary":
            model = HistGradientBoostingRegressor(loss=self._regression_loss, **params)
        return min(
            self.compute_loss(model.fit(features[self.is_train], self.y[self.is_train]), features)
            for features in (X, X.drop(columns=["timestamp", "week"], errors="ignore"))
        )

    def score_skctr(self, **params):
        model = (
            DCNClassifier() if self.family == "binary" else DCNRegressor(loss=self._regression_loss)
        )
        model.set_params(out_of_time_only=True, random_state=0, **params)
        return self.compute_loss(model.fit(self.X[self.is_train], self.y[self.is_train]), self.X)

    @property
    def _regression_loss(self):
        return "poisson" if self.family == "poisson" else "squared_error"


def make_time_scenario(seed, n_rows=6000):
    """The seed selects the family of the target, the length of the log and its components."""
    rng = np.random.default_rng(seed)
    family, n_days = ["gaussian", "binary", "poisson"][seed % 3], rng.choice([30, 70, 200, 500])
    times = np.sort(rng.uniform(0, n_days, n_rows))
    row_days, stores, x = (
        times.astype(int),
        rng.integers(N_STORES, size=n_rows),
        rng.normal(size=n_rows),
    )
    X = pd.DataFrame(
        {"timestamp": pd.Timestamp("2025-03-03") + pd.to_timedelta(times, "D").round("s")}
    )
    X = X.assign(store=[f"store{index}" for index in stores], x=x)
    effects = rng.normal(0, 0.4, N_STORES)[stores] + 0.5 * np.tanh(x)
    for component in COMPONENTS:
        if rng.random() < 0.35:
            daily_effects, columns = component(np.arange(n_days), rng)
            effects += daily_effects[row_days]
            X = X.assign(**{name: values[row_days] for name, values in columns.items()})
    if family == "gaussian":
        mean, y = effects, rng.normal(effects, NOISE_STD)
    elif family == "binary":
        mean = expit(effects - 1)
        y = rng.binomial(1, mean)
    else:
        mean = np.exp(effects + 1)
        y = rng.poisson(mean)
    return TimeScenario(X, y, mean, row_days < n_days * 9 // 10, family)
