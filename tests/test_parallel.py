"""The thread pool of preparation."""

import threading
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
import torch
from tables import make_small_dcn, sample_labels

from skctr import _parallel
from skctr._parallel import limit_blas_threads, map_in_parallel

LARGE_SIZE = 10**6


@pytest.fixture(autouse=True)
def _use_two_threads():
    n_threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(n_threads)


def list_thread_ids(item_size):
    return set(map_in_parallel(lambda _: threading.get_ident(), range(20), item_size))


def test_large_items_run_concurrently_and_are_yielded_in_order():
    barrier = threading.Barrier(2, timeout=30)

    def square_item(item):
        barrier.wait()
        return item**2

    assert list(map_in_parallel(square_item, range(6), LARGE_SIZE)) == [0, 1, 4, 9, 16, 25]


def test_small_items_and_a_limit_of_one_thread_use_the_calling_thread():
    assert list_thread_ids(100) == {threading.get_ident()}
    torch.set_num_threads(1)
    assert list_thread_ids(LARGE_SIZE) == {threading.get_ident()}


def test_nested_call_starts_no_threads():
    def is_nested_call_serial(_):
        return list_thread_ids(LARGE_SIZE) == {threading.get_ident()}

    assert all(map_in_parallel(is_nested_call_serial, range(4), LARGE_SIZE))


def test_error_is_raised_and_leaves_no_thread():
    n_threads = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        list(map_in_parallel(lambda item: 1 / item, range(-3, 100), LARGE_SIZE))
    assert threading.active_count() == n_threads


def test_overlapping_blas_limits_are_restored_by_the_last_to_end():
    libraries = _parallel._find_blas_libraries()

    def list_thread_counts():
        return [library["num_threads"] for library in libraries.info()]

    with libraries.limit(limits=2):
        first, second = ExitStack(), ExitStack()
        first.enter_context(limit_blas_threads())
        second.enter_context(limit_blas_threads())
        first.close()
        assert list_thread_counts() == [1] * len(libraries)
        second.close()
        assert list_thread_counts() == [2] * len(libraries)


def test_prepared_rows_do_not_depend_on_the_thread_count(monkeypatch):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(12, size=(5000, 4)), columns=list("abcd"))
    X = X.assign(price=rng.random(len(X)), tags=rng.integers(50, size=(len(X), 2)).tolist())
    y = sample_labels(rng.normal(0, 2, (12, 12))[X["a"], X["c"]], rng)
    monkeypatch.setattr(_parallel, "_MIN_ITEM_SIZE", 0)
    monkeypatch.setattr("skctr._features.encoder._CHUNK_CELLS", 1)
    predictions = []
    for n_threads in 1, 3:
        monkeypatch.setattr(_parallel, "get_thread_count", lambda count=n_threads: count)
        model = make_small_dcn(max_epochs=1, max_combinations=2).fit(X, y)
        predictions.append(model.predict_proba(X))
    assert ("a", "c") in model.combinations_
    np.testing.assert_array_equal(*predictions)
