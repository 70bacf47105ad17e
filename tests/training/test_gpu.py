"""Accelerators: with mocked device queries, and on a GPU if available."""

import pickle
from functools import partial
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import torch
from history_scenarios import make_mixed_table
from skorch.callbacks import BatchScoring, Callback, EpochScoring, Freezer, LRScheduler, Unfreezer
from tables import (
    compute_log_loss,
    make_click_split,
    make_click_table,
    make_small_dcn,
    make_small_regressor,
)
from torch.cuda import CUDAGraph

from skctr._devices import resolve_device
from skctr._training.batches import _fits_on_device
from skctr._training.precision import select_training_dtype
from skctr.inspection import contributions

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

SELECT_DTYPE = "skctr._training.stages.initialization.select_training_dtype"
FITS_ON_DEVICE = "skctr._training.batches._fits_on_device"


def add_list_column(X):
    return X.assign(tags=[[ad, site] for ad, site in zip(X["ad"], X["site"], strict=True)])


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch, "zeros", mock.Mock())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)


@pytest.mark.parametrize("requested", ["cuda", "auto", torch.device("cuda")], ids=repr)
def test_gpu_index_follows_rank_unless_the_user_selects_one(requested, four_gpus, monkeypatch):
    monkeypatch.setenv("RANK", "6")
    assert resolve_device(requested).index == 0
    assert resolve_device(requested, distributed=True).index == 2
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert resolve_device(requested, distributed=True).index == 1
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert resolve_device(requested, distributed=True).index == 3
    assert resolve_device("cuda:0", distributed=True).index == 0


def test_distributed_fit_does_not_use_mps(monkeypatch):
    monkeypatch.setattr(torch, "zeros", mock.Mock())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert resolve_device("auto").type == "mps"
    assert resolve_device("auto", distributed=True).type == "cpu"
    with pytest.raises(ValueError, match=r"'mps'.*only on CPUs and CUDA"):
        resolve_device("mps", distributed=True)


def test_forward_iter_yields_float32_because_mps_lacks_float64():
    dtypes = set()

    class RecordLogitDtypes(Callback):
        def on_epoch_end(self, net, dataset_valid, **kwargs):
            dtypes.update(logits.dtype for logits in net.forward_iter(dataset_valid, device="meta"))

    make_small_dcn(max_epochs=1, callbacks=[RecordLogitDtypes()]).fit(*make_click_table())
    assert dtypes == {torch.float32}


def test_data_is_stored_on_mps_only_within_its_free_memory(monkeypatch):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 1000)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 700)
    assert _fits_on_device(torch.device("mps"), 99)
    assert not _fits_on_device(torch.device("mps"), 101)


@pytest.mark.parametrize(
    ("capability", "batch_size", "expected_dtype"),
    [((8, 0), 600, torch.bfloat16), ((8, 0), 100, torch.float32), ((7, 5), 600, torch.float32)],
    ids=["ampere", "ampere with a small batch", "turing"],
)
def test_large_step_backpropagates_in_bfloat16_if_the_gpu_supports_it(
    capability, batch_size, expected_dtype, monkeypatch
):
    """The fit runs on the CPU, in the precision that it would select for the mocked GPU."""
    gradient_dtypes = set()

    class RecordGradientDtype(Callback):
        def on_grad_computed(self, net, named_parameters, **kwargs):
            gradient_dtypes.add(dict(named_parameters)["embedding.table"].grad.dtype)

    gpu = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(SELECT_DTYPE, lambda _, n_flops: select_training_dtype(gpu, n_flops))
    model = make_small_dcn(hidden_layer_sizes=(256, 64), batch_size=batch_size, max_epochs=1)
    model.set_params(callbacks=[RecordGradientDtype()], early_stopping=False)
    model.fit(*make_click_table())
    assert gradient_dtypes == {expected_dtype}
    assert {weight.dtype for weight in model.net_.module_.parameters()} == {torch.float32}


@requires_gpu
@pytest.mark.parametrize("fits_on_device", [True, False])
def test_gpu_loss_matches_cpu_loss(make_small_classifier, fits_on_device, monkeypatch):
    monkeypatch.setattr(FITS_ON_DEVICE, lambda *_: fits_on_device)
    monkeypatch.setattr("skctr._training.precision._MIN_FLOPS_FOR_BFLOAT16", 0)
    X, y, X_test, y_test = make_click_split()
    X, X_test = add_list_column(X), add_list_column(X_test)
    model = make_small_classifier(device="auto").fit(X, y)
    assert model.net_.module_.bias.is_cuda
    cpu_loss = compute_log_loss(make_small_classifier().fit(X, y), X_test, y_test)
    assert compute_log_loss(model, X_test, y_test) == pytest.approx(cpu_loss, rel=0.01)
    model.partial_fit(X_test, y_test)
    expected = model.predict_proba(X)
    cpu_model = pickle.loads(pickle.dumps(model.set_params(device="cpu")))
    np.testing.assert_allclose(cpu_model.predict_proba(X), expected, atol=1e-4)


@requires_gpu
def test_time_column_callbacks_contributions_and_checkpoints_on_gpu(tmp_path):
    X, y = make_click_table(4000)
    X["timestamp"] = pd.date_range("2026-01-01", periods=4000, freq="15min")
    scorers = [EpochScoring("r2"), BatchScoring("r2", name="batch", on_train=True)]
    model = make_small_regressor(device="cuda", max_epochs=2, callbacks=scorers).fit(X, y)
    np.testing.assert_allclose(contributions(model, X).sum(axis=1), model.predict(X), atol=1e-4)
    dataset = ds.dataset(pa.table(X.assign(y=y)))
    model = make_small_dcn(device="cuda", max_epochs=2)
    original, resumed = (
        model.fit_dataset(dataset, "y", checkpoint_dir=tmp_path).predict_proba(X) for _ in range(2)
    )
    np.testing.assert_allclose(original, resumed, atol=1e-4)


@requires_gpu
@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("step_every", ["epoch", "batch"])
def test_cuda_graph_trains_the_same_weights_as_eager_steps(
    make_small_classifier, backend, step_every, monkeypatch
):
    X, y = make_mixed_table(3001)
    callbacks = [
        LRScheduler("ExponentialLR", step_every=step_every, gamma=0.95),
        Freezer("*table", at=2),
        Unfreezer("*table", at=3),
    ]
    model = make_small_classifier(device="cuda", max_epochs=3, early_stopping=False)
    model.set_params(batch_size=300, out_of_time_only=True, callbacks=callbacks)
    expected = model.fit(X, y).predict_proba(X)
    replay = mock.create_autospec(CUDAGraph.replay, side_effect=CUDAGraph.replay)
    monkeypatch.setattr(CUDAGraph, "replay", replay)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    model.set_params(compile=True).fit(X, y)
    assert replay.call_count == 3 * (11 - 2) - 1  # all but the first step, and two per capture
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-3)
