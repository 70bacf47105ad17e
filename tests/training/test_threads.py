"""The use of torch's threads, within one ensemble member and among several."""

import threading
from concurrent.futures import CancelledError
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from skorch.callbacks import Callback
from tables import make_click_table, make_shop_table, make_small_dcn

from skctr._training import threads


@pytest.fixture(autouse=True)
def _restore_thread_count():
    n_threads = torch.get_num_threads()
    yield
    torch.set_num_threads(n_threads)


class RecordThreadCount(Callback):
    def on_epoch_end(self, net, **kwargs):
        net.history.record("n_threads", torch.get_num_threads())


def test_small_fit_uses_one_thread_and_restores_the_thread_count():
    torch.set_num_threads(3)
    model = make_small_dcn(max_epochs=1, callbacks=[RecordThreadCount()])
    assert model.fit(*make_shop_table()).net_.history[0, "n_threads"] == 1
    assert torch.get_num_threads() == 3
    with pytest.raises(ValueError, match="NaN"):
        model.set_params(learning_rate=1e30).fit(*make_shop_table())
    assert torch.get_num_threads() == 3


def test_thread_count_is_halved_during_cpu_contention(monkeypatch):
    torch.set_num_threads(3)
    elapsed_seconds, thread_counts = 0.0, []
    monkeypatch.setattr(threads, "time", SimpleNamespace(perf_counter=lambda: elapsed_seconds))
    with threads.tune_threads(torch.device("cpu"), n_flops=10**9) as (tuner,):
        for step in range(1, 800):
            thread_counts.append(torch.get_num_threads())
            is_contended = 200 < step < 400
            elapsed_seconds += 2 if thread_counts[-1] == 1 else 4 if is_contended else 1
            tuner(SimpleNamespace(optimizer=SimpleNamespace(n_steps=step)))
    counts_by_cycle = [set(thread_counts[start + 20 : start + 250]) for start in (0, 256, 512)]
    assert counts_by_cycle == [{3}, {1}, {3}]


def test_parallel_members_predict_as_serial_members():
    X, y = make_click_table(3000)
    model = make_small_dcn(n_estimators="auto", max_epochs=2)
    expected = model.fit(X, y).predict_proba(X)
    torch.set_num_threads(2)
    np.testing.assert_allclose(model.fit(X, y).predict_proba(X), expected, atol=1e-5)
    assert torch.get_num_threads() == 2


def test_error_in_one_worker_cancels_the_other():
    torch.set_num_threads(2)
    has_started, worker_thread_counts = threading.Event(), []

    def run_until_cancelled(hooks):
        has_started.set()
        try:
            while True:
                hooks[0](None)
        except CancelledError:
            worker_thread_counts.append(torch.get_num_threads())

    def raise_error(hooks):
        has_started.wait()
        raise ValueError("diverged")

    with pytest.raises(ValueError, match="diverged"):
        threads.map_in_threads(lambda task, hooks: task(hooks), [run_until_cancelled, raise_error])
    assert worker_thread_counts == [1]
    assert torch.get_num_threads() == 2
