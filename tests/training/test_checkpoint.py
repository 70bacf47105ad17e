"""Resuming ``fit_dataset`` from a checkpoint."""

from pathlib import Path

import pyarrow.dataset as ds
import pytest
import torch
from skorch.callbacks import Callback, LRScheduler
from tables import assert_same, make_click_table, make_small_dcn

from skctr._distributed import ProcessGroup
from skctr._persistence.checkpoint import Checkpoint

pytestmark = pytest.mark.usefixtures("small_chunks")


class CrashAtBatch(Callback):
    """Its state is in the class, since a fit copies its callbacks and records their parameters."""

    batch_count, crash_batch = 0, None

    @classmethod
    def reset(cls, crash_batch=None):
        cls.batch_count, cls.crash_batch = 0, crash_batch

    def on_batch_end(self, net, **kwargs):
        CrashAtBatch.batch_count += 1
        if CrashAtBatch.batch_count == CrashAtBatch.crash_batch:
            raise MemoryError


def test_resumed_fit_equals_uninterrupted_fit(make_small_classifier, click_files, tmp_path):
    dataset, X = ds.dataset(click_files[0]), click_files[3]
    callbacks = [CrashAtBatch(), LRScheduler("ExponentialLR", step_every="batch", gamma=0.98)]
    model = make_small_classifier(max_epochs=2, batch_size=500, callbacks=callbacks)
    CrashAtBatch.reset()
    expected = model.fit_dataset(dataset, "click").predict_proba(X)
    n_batches = CrashAtBatch.batch_count

    CrashAtBatch.reset(crash_batch=n_batches - 5)
    with pytest.raises(MemoryError):
        model.fit_dataset(dataset, "click", checkpoint_dir=tmp_path)
    CrashAtBatch.reset()
    model.fit_dataset(dataset, "click", checkpoint_dir=tmp_path)
    assert_same(model.predict_proba(X), expected)
    assert 0 < CrashAtBatch.batch_count < n_batches / 2

    with pytest.raises(ValueError, match="dataset changed"):
        model.fit_dataset(ds.dataset(dataset.files[1:]), "click", checkpoint_dir=tmp_path)
    model.set_params(callbacks__LRScheduler__gamma=0.5)
    with pytest.raises(ValueError, match="callbacks changed"):
        model.fit_dataset(dataset, "click", checkpoint_dir=tmp_path)
    model.set_params(callbacks=callbacks)
    with pytest.raises(ValueError, match="dropout changed"):
        model.set_params(dropout=0.3).fit_dataset(dataset, "click", checkpoint_dir=tmp_path)


@pytest.mark.parametrize(("interval_seconds", "expected_steps"), [(-1, [32, 50, 64]), (3600, [50])])
def test_checkpoint_is_due_after_progress_or_its_interval(
    interval_seconds, expected_steps, tmp_path, monkeypatch
):
    monkeypatch.setattr("skctr._persistence.checkpoint._SAVE_INTERVAL_SECONDS", interval_seconds)
    checkpoint = Checkpoint(tmp_path, {}, 0, ProcessGroup(), torch.device("cpu"))
    due_steps = [step for step in range(1, 70) if checkpoint.is_due(step, (0, step // 50))]
    assert due_steps == expected_steps


@pytest.fixture
def resume_fit(tmp_path):
    """Fit once, and return a function that rewrites the CSV file and repeats the call."""
    X, y = make_click_table(3000)

    def fit_csv(labels=y):
        X.assign(click=labels).to_csv(tmp_path / "log.csv", index=False)
        dataset = ds.dataset(tmp_path / "log.csv", format="csv")
        model = make_small_dcn(max_epochs=1)
        model.fit_dataset(dataset, "click", checkpoint_dir=tmp_path / "checkpoint")

    fit_csv()
    return fit_csv


def test_resume_raises_if_one_label_changed(resume_fit):
    y = make_click_table(3000)[1]
    with pytest.raises(ValueError, match=r"checkpoint.*dataset changed"):
        resume_fit(y.mask(y.index == 5, 1 - y))


@pytest.mark.parametrize("file_name", ["run.pt", "settings.pt"])
def test_checkpoint_holds_no_raw_values_and_detects_a_bit_flip(resume_fit, tmp_path, file_name):
    path = tmp_path / "checkpoint" / file_name
    content = bytearray(path.read_bytes())
    assert b"desktop" not in content
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"checkpoint.*damaged"):
        resume_fit()


@pytest.mark.parametrize(
    "directory", ["memory://a/run", Path("memory://a/run"), "simplecache::memory://a", ""]
)
def test_url_as_checkpoint_dir_raises(click_files, directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"checkpoint_dir=.*URLs are not supported"):
        make_small_dcn().fit_dataset(ds.dataset(click_files[0]), "click", checkpoint_dir=directory)
    assert not list(tmp_path.iterdir())
