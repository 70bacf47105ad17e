import gc
import os
from pathlib import Path

import pandas as pd
import pytest
import torch
from tables import SMALL_NETWORK, make_click_split

from skctr import DCNClassifier, XDeepFMClassifier

os.environ["MPLBACKEND"] = "Agg"
os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start
torch.set_num_threads(1)
gc.set_threshold(100_000)  # a full collection traverses all the objects of torch and pandas

DATA = Path(os.environ.get("SKCTR_DATA", Path(__file__).parents[2] / "shared" / "data"))


def pytest_collection_modifyitems(items):
    """Run the longest tests first, so that one worker builds their fixtures and none is last."""
    slow_modules = "test_distributed.py", "test_rank_failures.py", "test_export.py"
    items.sort(key=lambda item: item.path.name not in slow_modules)


def pytest_generate_tests(metafunc):
    """Parametrize ``estimator`` with both classifiers, or only DCN for ``any_network`` tests."""
    if "estimator" in metafunc.fixturenames:
        estimators = {"dcn": DCNClassifier, "xdeepfm": XDeepFMClassifier}
        if metafunc.definition.get_closest_marker("any_network"):
            del estimators["xdeepfm"]
        metafunc.parametrize("estimator", estimators.values(), ids=estimators.keys())


@pytest.fixture
def make_small_classifier(estimator):
    """A factory of each classifier, with one small network and the default training settings."""
    defaults = SMALL_NETWORK | {"random_state": 0}
    if estimator is XDeepFMClassifier:
        defaults["cin_layer_sizes"] = (16, 16)
    return lambda **params: estimator(**{**defaults, **params})


@pytest.fixture
def make_one_epoch_classifier(make_small_classifier):
    """A factory for tests of input handling, where a few training steps are enough."""
    defaults = {"max_epochs": 1, "early_stopping": False, "batch_size": 128}
    return lambda **params: make_small_classifier(**{**defaults, **params})


@pytest.fixture(scope="session")
def load_real_table():
    def load_table(table, part):
        if not (DATA / table).exists():
            pytest.skip("SKCTR_DATA does not hold the real tables")
        X = pd.read_parquet(DATA / table / f"{part}.parquet")
        return X, X.pop("label")

    return load_table


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("skctr._data.sources.dataset.CHUNK_CELLS", 120_000)
    monkeypatch.setattr("skctr._data.sources.dataset_reader._BATCH_ROWS", 100)


@pytest.fixture
def larger_batches(monkeypatch):
    """Avoid hundreds of tiny steps per epoch, whose time is all overhead."""
    monkeypatch.setattr("skctr._training.stages.configuration._MIN_BATCH_SIZE", 256)


@pytest.fixture(scope="session")
def click_files(tmp_path_factory):
    """Parquet files of unequal sizes, sorted by user, with the same rows in memory."""
    X, y, X_test, y_test = make_click_split(20_000, 10_000)
    directory, rows = tmp_path_factory.mktemp("log"), X.assign(click=y).sort_values("user")
    for i, (start, stop) in enumerate([(0, 300), (300, 9000), (9000, 11_000), (11_000, 20_000)]):
        rows[start:stop].to_parquet(directory / f"{i}.parquet", index=False, row_group_size=3000)
    return directory, X, y, X_test, y_test
