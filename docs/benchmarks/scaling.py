"""Time data sizes, input types and API calls: python docs/benchmarks/scaling.py [section ...]"""

import multiprocessing
import pickle
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from unittest import mock

import numpy as np
import polars as pl
import psutil
import torch
from measure import measure_median_seconds, measure_peak_memory, run_sections, time_call
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from skorch.callbacks import Callback
from speed import VARIANTS, make_estimator
from tables import get_string_columns, load_split, make_synthetic_data
from threadpoolctl import threadpool_limits

from skctr import DCNClassifier, XDeepFMClassifier, make_column_encoder, metrics
from skctr.datasets import make_clicks
from skctr.export import to_onnx
from skctr.inspection import feature_interactions


def run_in_subprocess(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def measure_row_count(n_rows):
    DCNClassifier(max_epochs=1).fit(*make_synthetic_data(3000))  # warm-up: loads the libraries
    X, y = make_synthetic_data(n_rows)
    rss_before_fit = psutil.Process().memory_info().rss
    fit_seconds, fit_peak, model = measure_peak_memory(
        lambda: DCNClassifier(max_epochs=2, random_state=0).fit(X, y)
    )
    rss_after_fit = psutil.Process().memory_info().rss
    predict_seconds, predict_peak, _ = measure_peak_memory(lambda: model.predict_proba(X))
    model_bytes = len(pickle.dumps(model))
    return {
        "rows": f"{n_rows:,}",
        "fit, µs per row and epoch": f"{fit_seconds / n_rows / 2 * 1e6:.1f}",
        "predict, µs per row": f"{predict_seconds / n_rows * 1e6:.1f}",
        "model, MB": f"{model_bytes / 1e6:,.0f}",
        "fit, extra bytes per row": f"{(fit_peak - rss_before_fit - model_bytes) / n_rows:,.0f}",
        "predict, extra bytes per row": f"{max(0, predict_peak - rss_after_fit) / n_rows:,.0f}",
    }


def report_row_count():
    return (run_in_subprocess(measure_row_count, n_rows) for n_rows in (10**5, 10**6, 10**7))


class StepTimer(Callback):
    def on_train_begin(self, net, **kwargs):
        self.start = time.perf_counter()

    def on_epoch_end(self, net, **kwargs):
        net.history.record(
            "step", (time.perf_counter() - self.start) / len(net.history[-1, "batches"])
        )


def report_vocabulary_size():
    rng, n_rows = np.random.default_rng(0), 1_600_000
    X, y = make_synthetic_data(n_rows, max_cardinality=4)
    for n_ids in (10**6, 2 * 10**7):
        # Every id occurs at least once; the remaining values follow a long-tailed distribution.
        cardinality = n_ids // 26
        for column in X.columns[13:]:
            X[column] = rng.permutation(
                np.r_[:cardinality, cardinality ** rng.random(n_rows - cardinality)].astype(int)
            )
        model = make_estimator(
            X, VARIANTS["DCN, vector cross"], categorical_features=X.columns[13:], max_epochs=1
        )
        net = model.set_params(callbacks=[StepTimer()]).fit(X, y).net_
        yield {
            "vocabulary size": f"{len(net.module_.embedding.table):,}",
            "step, ms": f"{net.history[-1, 'step'] * 1e3:.2f}",
        }


def report_preparation():
    class TrainingStartedError(Exception):
        pass

    def prepare_fit(X, y):
        stop = mock.patch("skctr._training.fit.initialize_state", side_effect=TrainingStartedError)
        with stop, suppress(TrainingStartedError):
            DCNClassifier(n_estimators=1, random_state=0).fit(X, y)

    prepare_fit(*make_synthetic_data(3000))  # warm-up: loads the libraries
    n_threads, tables = (
        torch.get_num_threads(),
        {"a million synthetic rows": make_synthetic_data(10**6)},
    )
    tables |= {name: load_split(name, "train") for name in ("criteo", "flights", "kuairand")}
    for name, (X, y) in tables.items():
        row = {"preparation of one member, s": name}
        for count in 1, n_threads:
            torch.set_num_threads(count)
            with threadpool_limits(count):
                row[f"threads: {count}"] = f"{time_call(lambda: prepare_fit(X, y))[0]:.1f}"
        yield row


def report_input_types():
    n_rows = 100_000
    X, y = make_synthetic_data(n_rows, max_cardinality=1e4)
    sparse = get_string_columns(X)
    model = DCNClassifier(max_epochs=2, random_state=0)
    pipeline = make_pipeline(make_column_encoder(list(X.columns[:13]), sparse), model)
    lists = np.random.default_rng(0).integers(1000, size=(n_rows, 5)).tolist()
    cases = {
        "pandas, 39 columns": lambda: (model, X, y),
        "pandas, 39 columns, xDeepFM": lambda: (
            XDeepFMClassifier(max_epochs=2, random_state=0),
            X,
            y,
        ),
        "pandas, 39 columns, `n_estimators=4`": lambda: (
            DCNClassifier(max_epochs=2, n_estimators=4),
            X,
            y,
        ),
        "Pipeline with `make_column_encoder`": lambda: (pipeline, X, y),
        "polars": lambda: (model, pl.from_pandas(X), y),
        "one-hot, 26 fields": lambda: (model, OneHotEncoder().fit_transform(X[sparse]), y),
        "with a list column": lambda: (model, X.assign(tags=lists), y),
        "7 classes": lambda: (
            model,
            *make_synthetic_data(n_rows, max_cardinality=1e4, n_classes=7),
        ),
        "5 columns": lambda: (
            model,
            *make_synthetic_data(n_rows, n_sparse=3, n_dense=2, max_cardinality=1e4),
        ),
        "500 columns, 20,000 rows": lambda: (
            model,
            *make_synthetic_data(20_000, n_sparse=350, n_dense=150, max_cardinality=1e4),
        ),
    }
    for name, build_case in cases.items():
        estimator, features, labels = build_case()
        yield {
            "input": name,
            "fit, s": f"{time_call(lambda: estimator.fit(features, labels))[0]:.1f}",
            "predict, s": f"{time_call(lambda: estimator.predict_proba(features))[0]:.2f}",
        }


def report_cpu_contention():
    X, y = make_synthetic_data(600_000, max_cardinality=1e4)  # large enough for an ensemble of one
    model, n_threads = DCNClassifier(max_epochs=1, random_state=0), torch.get_num_threads()

    def time_fit(name):
        return {
            "one epoch of 600,000 rows": name,
            "seconds": f"{time_call(lambda: model.fit(X, y))[0]:.1f}",
        }

    # With a trial length of 0, the tuner never compares thread counts.
    disable_tuning = mock.patch("skctr._training.threads._TRIAL_STEPS", 0)
    yield time_fit("two threads")
    with disable_tuning:
        yield time_fit("two threads, without thread tuning")
    with threadpool_limits(1):
        torch.set_num_threads(1)
        yield time_fit("one thread")
    torch.set_num_threads(n_threads)
    busy_process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield time_fit("two threads, while another process occupies one core")
        with disable_tuning:
            yield time_fit("the same, without thread tuning")
    finally:
        busy_process.kill()


def report_api_calls():
    def make_python_call(code):
        return lambda: subprocess.run([sys.executable, "-c", code], check=True)

    def make_search_call(n_jobs):
        grid = GridSearchCV(
            DCNClassifier(random_state=0), {"n_cross_layers": [1, 2, 3, 4]}, cv=3, n_jobs=n_jobs
        )
        return lambda: grid.fit(*make_clicks(6000, random_state=0))

    X, y = load_split("criteo", "train")
    model = DCNClassifier(random_state=0).fit(X, y)
    pickled, rng = pickle.dumps(model), np.random.default_rng(0)
    clicked = rng.integers(2, size=10**6)
    y_proba = rng.random(10**6)
    users = rng.integers(10**5, size=10**6)
    for name, call in {
        "`import skctr`": make_python_call("import skctr"),
        "`from skctr import DCNClassifier`": make_python_call("from skctr import DCNClassifier"),
        "importing torch, scikit-learn, pandas and skorch": make_python_call(
            "import torch, sklearn, pandas, skorch"
        ),
        "`GridSearchCV`, 13 fits of up to 6,000 rows, `n_jobs=1`": make_search_call(1),
        "the same search, `n_jobs=2`": make_search_call(2),
        f"pickling the criteo model ({len(pickled) / 1e6:.0f} MB)": lambda: pickle.dumps(model),
        "unpickling the criteo model": lambda: pickle.loads(pickled),
        "`get_embeddings`, 14,000 ids": lambda: model.get_embeddings("C3"),
        "`feature_interactions` on criteo": lambda: feature_interactions(model, X),
        "`to_onnx` on criteo": lambda: to_onnx(model),
        "`make_clicks`, a million rows": lambda: make_clicks(10**6),
        "`roc_auc_score`, a million rows": lambda: roc_auc_score(clicked, y_proba),
        "`group_auc`, with 100,000 users": lambda: metrics.group_auc(clicked, y_proba, users),
        "`normalized_entropy`": lambda: metrics.normalized_entropy(clicked, y_proba),
        "`calibration_ratio`": lambda: metrics.calibration_ratio(clicked, y_proba),
    }.items():
        yield {"call": name, "seconds": f"{measure_median_seconds(call, 1):.2g}"}


if __name__ == "__main__":
    run_sections(
        row_count=report_row_count,
        vocabulary_size=report_vocabulary_size,
        preparation=report_preparation,
        input_types=report_input_types,
        cpu_contention=report_cpu_contention,
        api_calls=report_api_calls,
    )
