"""Seeded schedules of ``partial_fit`` calls, scored beside references that see each row once.

The reference model is HistGradientBoosting, fitted on the unique rows. Regret is skctr's loss over
its loss, minus 1. Both are expected losses under the true conditional mean, so that the test labels
add no noise. The reference vocabulary is the set of ids in at least ``min_frequency`` unique rows.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from skctr import DCNClassifier, DCNRegressor

COMPONENTS = [
    "overlap",  # each call repeats the rows of up to six calls before it
    "retries",  # some calls are made up to four times
    "shuffled",  # the rows within each call
    "tiny_first_call",
    "range_jump",  # x has a narrow range in the first call
    "range_growth",  # the range of z grows with every row
    "small_first_target",  # zeros, or a thousandth of the later values
    "first_fit",  # the first call is fit
]
TARGETS = ["binary", "squared_error", "poisson"]
N_ITEMS, N_TEST_ROWS, NOISE_SCALE = 100, 2000, 0.5


class Scenario(NamedTuple):
    X: pd.DataFrame
    y: np.ndarray
    calls: list[np.ndarray]  # row indices
    X_test: pd.DataFrame
    test_mean: np.ndarray
    target: str
    components: set[str]
    params: dict

    def describe(self):
        return f"{self.target} {self.params}: {' '.join(sorted(self.components))}"


class Score(NamedTuple):
    regret: float
    n_excess_ids: int  # in the model, but in fewer than min_frequency unique rows
    n_missing_ids: int


def make_scenario(seed, n_rows=6000, n_calls=12):
    rng = np.random.default_rng(seed)
    target = TARGETS[seed % len(TARGETS)]
    components = {name for name in COMPONENTS if rng.random() < 0.4}
    if target == "binary":
        components.discard("small_first_target")
    params = {"min_frequency": int(rng.choice([1, 5]))}
    if rng.random() < 0.2:
        params["numeric_embedding"] = "raw"
    n_first = int(rng.integers(8, 30)) if "tiny_first_call" in components else n_rows // n_calls

    n_all = n_rows + N_TEST_ROWS
    items, (x, z) = rng.zipf(1.3, n_all) % N_ITEMS, rng.uniform(-1, 1, (2, n_all))
    if "range_jump" in components:
        x[:n_first] = rng.uniform(-1, 0.8) + 0.2 * rng.random(n_first)
    if "range_growth" in components:
        z *= np.linspace(0.02, n_all / n_rows, n_all).clip(max=1)
    signal = 0.8 * np.sin(3 * x) + z + 0.5 * rng.normal(size=N_ITEMS)[items]
    X = pd.DataFrame({"item": [f"item{item}" for item in items], "x": 50 * x + 200, "z": z})
    X["user"] = [f"user{user}" for user in rng.integers(n_rows // 3, size=n_all)]
    if target == "binary":
        mean = expit(signal - 1)
        y = (rng.random(n_all) < mean).astype(int)
    elif target == "poisson":
        mean = np.exp(signal)
        y = rng.poisson(mean).astype(float)
    else:
        mean = signal + 3
        y = mean + NOISE_SCALE * rng.normal(size=n_all)
    if "small_first_target" in components:
        y[:n_first] *= rng.choice([0, 1e-3])
        X["is_launched"] = np.arange(n_all) >= n_first
    if target == "binary":
        y[:2] = 0, 1  # fit needs both classes

    stops = np.linspace(n_first, n_rows, n_calls).astype(int)
    calls = _schedule_calls(stops, components, rng)
    test_rows = slice(n_rows, None)
    return Scenario(
        X[:n_rows], y[:n_rows], calls, X[test_rows], mean[test_rows], target, components, params
    )


def _schedule_calls(stops, components, rng):
    window = int(rng.integers(2, 8)) if "overlap" in components else 1
    calls = []
    for index, stop in enumerate(stops):
        rows = np.arange(stops[index - window] if index >= window else 0, stop)
        n_attempts = rng.integers(2, 5) if "retries" in components and rng.random() < 0.3 else 1
        for _ in range(n_attempts):
            calls.append(rng.permutation(rows) if "shuffled" in components else rows)
    return calls


def run_schedule(scenario):
    X, y, calls, params = scenario.X, scenario.y, scenario.calls, scenario.params
    if scenario.target == "binary":
        model = DCNClassifier(random_state=0, **params)
    else:
        model = DCNRegressor(loss=scenario.target, random_state=0, **params)
    for index, rows in enumerate(calls):
        uses_fit = index == 0 and "first_fit" in scenario.components
        (model.fit if uses_fit else model.partial_fit)(X.iloc[rows], y[rows])
    return model


def compute_loss(scenario, model, X):
    mean = scenario.test_mean
    if scenario.target == "binary":
        probability = model.predict_proba(X)[:, 1]
        return -np.mean(mean * np.log(probability) + (1 - mean) * np.log1p(-probability))
    prediction = model.predict(X)
    if scenario.target == "squared_error":
        return np.mean((prediction - mean) ** 2) + NOISE_SCALE**2
    # The KL divergence, plus about 1/2: half the deviance of the true mean.
    return np.mean(mean * np.log(mean / prediction) - mean + prediction) + 0.5


def compute_reference_loss(scenario):
    dtypes = {"item": pd.CategoricalDtype([f"item{item}" for item in range(N_ITEMS)])}
    X, X_test = (X.drop(columns="user").astype(dtypes) for X in (scenario.X, scenario.X_test))
    options = {"max_leaf_nodes": 8, "max_iter": 300, "early_stopping": True, "random_state": 0}
    if scenario.target == "binary":
        model = HistGradientBoostingClassifier(**options)
    else:
        model = HistGradientBoostingRegressor(loss=scenario.target, **options)
    return compute_loss(scenario, model.fit(X, scenario.y), X_test)


def score_scenario(scenario):
    """``fit`` keeps no counts of rare ids, so an id is missing only by the rows after it."""
    model, users = run_schedule(scenario), scenario.X["user"]

    def find_frequent_ids(start):
        counts = users[start:].value_counts()
        return set(counts.index[counts >= scenario.params["min_frequency"]])

    n_fitted = len(scenario.calls[0]) if "first_fit" in scenario.components else 0
    stored_ids = set(model.get_embeddings("user").index)
    return Score(
        compute_loss(scenario, model, scenario.X_test) / compute_reference_loss(scenario) - 1,
        len(stored_ids - find_frequent_ids(0)),
        len(find_frequent_ids(n_fitted) - stored_ids),
    )
