"""Synthetic tables with a strong signal and little noise, or a weak signal in many columns."""

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit

N_TEST = 10_000


def make_frame(values):
    return pd.DataFrame(values).add_prefix("x")


def add_noise(signal, relative_std, rng):
    return signal + rng.normal(0, relative_std * signal.std(), len(signal))


def sample_rare_labels(signal, logit_std, rate, rng):
    logits = signal / signal.std() * logit_std
    intercept = brentq(lambda shift: expit(logits + shift).mean() - rate, -20, 20)
    return (rng.random(len(logits)) < expit(logits + intercept)).astype(int)


def make_house_prices(rng, n):
    area, age, distance = rng.lognormal(4.4, 0.4, n), rng.uniform(0, 80, n), rng.gamma(2, 4, n)
    district, kind = rng.zipf(1.3, n) % 120, rng.integers(6, size=n)
    price = area * np.exp(rng.normal(0, 0.3, 120)[district] + rng.normal(0, 0.2, 6)[kind])
    price *= (1 - 0.004 * age) * (1 + 0.8 * np.exp(-distance / 5))
    X = make_frame(np.c_[area, age, distance])
    return X.assign(district=district.astype(str), kind=kind.astype(str)), add_noise(
        price, 0.15, rng
    )


def make_catalog(rng, n):
    x, sizes = rng.normal(size=(14, n)), (300, 40, 12, 5, 3, 80)
    ids = {f"id{size}": rng.integers(size, size=n) for size in sizes}
    a, b, c, d, *_ = (rng.normal(size=size)[ids[f"id{size}"]] for size in sizes)
    y = a + b * (1 + x[0] / 2) + 0.7 * c * d + x[1] * x[2] + 2 * (x[3] > 0.5) * (x[4] < 0)
    return make_frame(x.T).join(pd.DataFrame(ids).astype(str)), add_noise(y + abs(x[5]), 0.2, rng)


def make_rare_ids(rng, n):
    users, items, x = rng.integers(1500, size=n), rng.zipf(1.2, n) % 600, rng.normal(size=n)
    y = rng.normal(size=1500)[users] + rng.normal(size=600)[items] + 3 * x
    X = pd.DataFrame({"user": users, "item": items}).astype(str)
    return X.assign(x=x), add_noise(y, 0.25, rng)


def make_step_functions(rng, n):
    x, zones = rng.random((n, 12)), rng.integers(30, size=n)
    y = rng.normal(0, 0.7, 30)[zones]
    for _ in range(25):
        columns = rng.choice(8, rng.integers(1, 4), replace=False)
        y += rng.normal() * (x[:, columns] > rng.uniform(0.15, 0.7, len(columns))).all(axis=1)
    return make_frame(x).assign(zone=zones.astype(str)), add_noise(y, 0.25, rng)


def make_sparse_effects(rng, n):
    x, shapes = rng.normal(size=(200, n)), [np.tanh, np.abs, lambda x: 1.5 * (x > 0.7)] * 5
    signal = sum(rng.normal() * shape(x[index]) for index, shape in enumerate(shapes))
    return make_frame(np.exp(x.T)), sample_rare_labels(signal, 0.8, 0.02, rng)


def make_dense_effects(rng, n):
    x = rng.normal(size=(n, 200)) + rng.normal(size=(n, 10)) @ rng.normal(size=(10, 200)) / 6
    signal = x[:, :100] @ rng.laplace(size=100)
    return make_frame(x), sample_rare_labels(signal, 0.9, 0.05, rng)


def make_hidden_units(rng, n):
    x = rng.normal(size=(n, 60))
    signal = np.tanh(x @ rng.normal(size=(60, 8)) / 7) @ rng.normal(size=8)
    return make_frame(x), add_noise(signal, 0.5, rng)


def make_pair_products(rng, n):
    x = rng.normal(size=(n, 100))
    signal = np.vecdot(x[:, :20], x[:, 20:40]) + x[:, 30:60].sum(axis=1) / 2
    return make_frame(x), add_noise(signal, 1.0, rng)


# The generator and the number of training rows of each table.
LOW_NOISE_TABLES = {
    "House prices": (make_house_prices, 12_000),
    "Ids and interactions": (make_catalog, 12_000),
    "Rare ids": (make_rare_ids, 12_000),
    "Step functions": (make_step_functions, 12_000),
}
WIDE_TABLES = {
    "15 of 200 columns": (make_sparse_effects, 50_000),
    "100 of 200 columns": (make_dense_effects, 50_000),
    "60 columns in 8 hidden units": (make_hidden_units, 12_000),
    "20 products among 100 columns": (make_pair_products, 12_000),
}


def make_split(name, seed):
    make_table, n_train = (LOW_NOISE_TABLES | WIDE_TABLES)[name]
    X, y = make_table(np.random.default_rng(seed), n_train + N_TEST)
    return (X[:n_train], y[:n_train]), (X[n_train:], y[n_train:])
