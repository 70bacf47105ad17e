"""An estimator in a process that forks, has other threads, or has changed torch's modes."""

import multiprocessing
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import torch
from skorch.callbacks import Callback
from tables import assert_same, make_click_table, make_small_dcn

from skctr import DCNClassifier
from skctr._torch_modes import SeededInitialization
from skctr.inspection import contributions
from skctr.nn import DCN, XDeepFM

X, y = make_click_table(200)
X["timestamp"] = pd.date_range("2026", periods=len(X), freq="h")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs torch's OpenMP runtime")


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@linux_only
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.usefixtures("two_threads")
def test_forked_worker_predicts_with_the_thread_count_of_its_parent():
    model = make_small_dcn(max_epochs=1).fit(X, y)
    rows = pd.concat([X] * 20)  # enough for torch to use its thread pool
    expected = model.predict_proba(rows)

    def check_predictions():
        assert_same(model.predict_proba(rows), expected)
        assert torch.get_num_threads() == 2

    worker = multiprocessing.get_context("fork").Process(target=check_predictions)
    worker.start()
    worker.join(timeout=60)
    worker.kill()
    assert worker.exitcode == 0
    check_predictions()


def read_torch_settings():
    return torch.get_num_threads(), torch.get_default_dtype(), torch.get_rng_state().tolist()


def read_settings_of_new_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(read_torch_settings).result()


@linux_only
@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("is_parallel", [False, True])
def test_fit_changes_no_setting_of_another_thread(is_parallel):
    observed, own_thread_counts = [], set()

    class ObservedDCN(DCN):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            observed.append(read_settings_of_new_thread())

        def forward(self, *args):
            if self.training:
                observed.append(read_settings_of_new_thread())
                own_thread_counts.add(torch.get_num_threads())
            return super().forward(*args)

    class ObservedClassifier(DCNClassifier):
        _network_type = ObservedDCN

    model = ObservedClassifier(max_epochs=1, n_estimators=1, batch_size=100)
    with set_default_dtype(torch.float64):
        expected = read_torch_settings()
        model.set_params(callbacks=None if is_parallel else [Callback()]).fit(X, y)
        assert all(settings == expected for settings in [*observed, read_settings_of_new_thread()])
    assert own_thread_counts == {1}


@pytest.mark.parametrize(
    "make_network",
    [
        partial(DCN, 3, 4, n_experts=2, dropout=0.1, batch_norm=True),
        partial(DCN, 3, 4, cross_type="vector"),
        partial(XDeepFM, 3, 4),
        partial(torch.nn.MultiheadAttention, 4, 2),
        partial(torch.nn.Embedding, 3, 4),
    ],
)
def test_seeded_initialization_equals_a_global_seed(make_network):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(7)
        expected = make_network().state_dict()
    with set_default_dtype(torch.float64), SeededInitialization(7):
        weights = make_network().state_dict()
    assert all(torch.equal(weights[name].float(), expected[name].float()) for name in expected)


@contextmanager
def set_default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def run_all_methods():
    model = make_small_dcn(max_epochs=1, batch_size=100, monotonic_cst={"price": 1})
    results = [model.fit_dataset(ds.dataset(pa.table(X.assign(y=y))), "y").predict_proba(X)]
    model = pickle.loads(pickle.dumps(model.fit(X[:150], y[:150])))
    results += [model.predict_proba(X), contributions(model, X[:5]).to_numpy()]
    return model.partial_fit(X[150:], y[150:]), [*results, model.predict_proba(X)]


def test_results_are_invariant_to_torch_modes():
    reference, expected = run_all_methods()
    with (
        torch.inference_mode(),
        torch.autocast("cpu"),
        torch.device("meta"),
        set_default_dtype(torch.bfloat16),
    ):
        model, results = run_all_methods()
        loaded = pickle.loads(pickle.dumps(model))
        assert torch.is_inference_mode_enabled()
        assert torch.is_autocast_enabled("cpu")
        assert torch.get_default_device().type == "meta"
    for result, expected_result in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, expected_result)
    with torch.no_grad():
        model.partial_fit(X[:9], 1 - y[:9])
    for other in reference, loaded:
        assert_same(other.partial_fit(X[:9], 1 - y[:9]).predict_proba(X), model.predict_proba(X))
