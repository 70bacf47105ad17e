"""The real and synthetic benchmark datasets."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

DATA_DIRECTORY = Path(os.environ.get("SKCTR_DATA", Path(__file__).parents[3] / "shared" / "data"))


DATASETS = [
    *("adult", "amazon_access", "avazu", "bank", "covertype", "criteo"),
    *("flights", "flights_future", "frappe", "ml100k", "ml1m"),
]
TIME_ORDERED_DATASETS = ["kuairand", "journey", "flights_time"]


def load_split(dataset, split, label="label"):
    """Return ``X, y`` of a real dataset's ``train``, ``valid`` or ``test`` split."""
    X = pd.read_parquet(DATA_DIRECTORY / dataset / f"{split}.parquet")
    return X[[name for name in X if not name.startswith("label")]], X[label].to_numpy()


def load_splits(dataset, *splits, label="label"):
    X, y = zip(*(load_split(dataset, split, label) for split in splits), strict=True)
    return pd.concat(X, ignore_index=True), np.concatenate(y)


def get_string_columns(X):
    return list(X.select_dtypes(exclude="number"))


def make_synthetic_data(
    n_rows=400_000, *, n_sparse=26, n_dense=13, max_cardinality=1e7, n_classes=2, seed=0
):
    """Return Criteo-like data: long-tailed ids as eight hex digits, and heavy-tailed counts.

    At the default size it has about a million distinct ids. The effects do not depend on ``seed``.
    """
    rng, columns, logits = np.random.default_rng(seed), {}, np.zeros(n_rows)
    for i in range(n_dense):
        values = rng.normal(size=n_rows)
        logits += 0.2 * values
        columns[f"I{i + 1}"] = np.exp(2 * values + 2).round()
    previous_ids = 0
    for i, cardinality in enumerate(np.geomspace(4, max_cardinality, n_sparse)):
        ids = ((cardinality + 1) ** rng.random(n_rows)).astype(np.uint32) * np.uint32(2654435761)
        logits += 0.3 * np.sin(ids + i) + (0.7 * np.sin(ids ^ previous_ids) if i in (3, 6) else 0)
        previous_ids = ids
        digits = pa.py_buffer(ids.tobytes().hex().encode())
        offsets = pa.py_buffer(np.arange(n_rows + 1) * 8)
        columns[f"C{i + 1}"] = pa.LargeStringArray.from_buffers(n_rows, offsets, digits).to_pandas()
    logits += rng.logistic(size=n_rows)
    thresholds = np.quantile(
        logits, np.linspace(0, 1, n_classes + 1)[1:-1] if n_classes > 2 else [0.75]
    )
    return pd.DataFrame(columns, copy=False), thresholds.searchsorted(logits)
