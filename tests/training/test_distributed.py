"""Streamed and data-parallel fits against fits in memory, and a grid search on Dask."""

import socket
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pyarrow.dataset as ds
import pytest
from sklearn.model_selection import GridSearchCV
from tables import assert_same, compute_auc, make_shop_table, make_small_dcn

from skctr import DCNClassifier

pytestmark = pytest.mark.usefixtures("small_chunks")

WORKER_SCRIPT = str(Path(__file__).with_name("worker.py"))


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def in_memory_auc(click_files):
    """The mean of three seeds, since on so few rows two seeds differ by up to 0.005."""
    _, X, y, X_test, y_test = click_files
    return np.mean(
        [
            compute_auc(make_small_dcn(seed, n_estimators="auto").fit(X, y), X_test, y_test)
            for seed in range(3)
        ]
    )


def test_streaming_auc_matches_in_memory_auc(click_files, in_memory_auc):
    directory, X, _, X_test, y_test = click_files
    models = [make_small_dcn(seed).fit_dataset(ds.dataset(directory), "click") for seed in range(3)]
    assert models[0].feature_names_in_.tolist() == X.columns.tolist()
    assert models[0].combinations_
    assert np.mean([compute_auc(model, X_test, y_test) for model in models]) > in_memory_auc - 0.002


def test_two_ranks_return_identical_models_with_in_memory_auc(click_files, in_memory_auc, tmp_path):
    data_directory, _, _, X, y = click_files
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    subprocess.run([*torchrun, WORKER_SCRIPT, data_directory, tmp_path], check=True, timeout=240)
    for layout in ("shared", "sharded"):
        first, second = (joblib.load(tmp_path / f"{layout}-{rank}") for rank in range(2))
        np.testing.assert_array_equal(first[0].predict_proba(X), second[0].predict_proba(X))
        assert np.mean([compute_auc(model, X, y) for model in first]) > in_memory_auc - 0.002


def test_distributed_fit_without_torchrun_raises(click_files):
    with pytest.raises(ValueError, match="torchrun"):
        DCNClassifier().fit_dataset(ds.dataset(click_files[0]), "click", distributed=True)


def test_grid_search_scores_on_dask_equal_local_scores():
    from distributed import Client

    X, y = make_shop_table()
    model = make_small_dcn(max_epochs=1, early_stopping=False)
    search = GridSearchCV(model, {"n_cross_layers": [1, 2]}, scoring="roc_auc", cv=2, n_jobs=-1)
    # The worker is in this process, but TCP makes Dask serialize its tasks and their results.
    options = {"processes": False, "protocol": "tcp://", "host": "127.0.0.1"}
    client = Client(n_workers=1, threads_per_worker=2, dashboard_address=None, **options)
    with client, joblib.parallel_config(backend="dask"):
        dask_scores = search.fit(X, y).cv_results_["mean_test_score"]
    assert_same(dask_scores, search.set_params(n_jobs=1).fit(X, y).cv_results_["mean_test_score"])
