"""Each skorch callback behaves as skorch documents, or raises an error that names it."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import torch
from skorch import NeuralNet
from skorch import callbacks as cb
from tables import (
    assert_same,
    compute_auc,
    compute_log_loss,
    make_click_split,
    make_click_table,
    make_shop_table,
    make_small_dcn,
)
from torch.optim import lr_scheduler

X, y, X_VAL, Y_VAL = make_click_split(1200, 500)
LOGGERS = {"MlflowLogger", "NeptuneLogger", "SacredLogger", "TensorBoard", "WandbLogger"}


def fit_with(*callbacks, **params):
    defaults = {"max_epochs": 3, "batch_size": 50, "learning_rate": 2e-3}
    model = make_small_dcn(callbacks=list(callbacks), **defaults | params)
    return model.fit(X, y, X_val=X_VAL, y_val=Y_VAL)


class Recorder(cb.Callback):
    """Records each step's gradient norm and learning rates, and two L1 norms after each epoch."""

    def on_grad_computed(self, net, named_parameters, **kwargs):
        norms = [w.grad.float().norm() for _, w in named_parameters if w.grad is not None]
        net.history.record_batch("gradient_norm", torch.stack(norms).norm().item())
        net.history.record_batch("lrs", [group["lr"] for group in net.optimizer_.param_groups])

    def on_epoch_end(self, net, **kwargs):
        norms = {name: w.double().abs().sum().item() for name, w in net.module_.named_parameters()}
        net.history.record("table_norm", norms["embedding.table"])
        net.history.record("head_norm", norms["networks.0.mlp_head.weight"])


class SetLearningRate(cb.Callback):
    def on_epoch_begin(self, net, **kwargs):
        net.set_params(lr=1e-3)


def test_all_builtin_callbacks_run_in_one_fit(tmp_path, capsys):
    checkpoint = cb.Checkpoint(dirname=str(tmp_path), f_pickle="net.pickle")
    scorer = cb.EpochScoring("roc_auc", lower_is_better=False)
    callbacks = [
        cb.EpochTimer(),
        scorer,
        cb.BatchScoring("accuracy", on_train=True),
        Recorder(),
        cb.PassthroughScoring("gradient_norm", on_train=True),
        cb.GradientNormClipping(5.0),
        cb.Initializer("bias", fn=torch.nn.init.zeros_),
        cb.Freezer("*table"),
        cb.Unfreezer("*table", at=3),
        cb.ParamMapper("*mlp_head*", fn=torch.nn.init.zeros_, at=2),
        cb.LRScheduler(cb.WarmRestartLR, max_lr=0.004),
        cb.LoadInitState(checkpoint),
        checkpoint,
        cb.TrainEndCheckpoint(dirname=str(tmp_path)),
        cb.EarlyStopping(),
        cb.ProgressBar(),
        cb.PrintLog(),
    ]
    builtin_names = {name for name in cb.__all__ if issubclass(getattr(cb, name), cb.Callback)}
    tested_names = {type(callback).__name__ for callback in callbacks}
    assert builtin_names - tested_names - LOGGERS == {"Callback", "InputShapeSetter"}
    with pytest.raises(ValueError, match="InputShapeSetter"):
        fit_with(cb.InputShapeSetter())

    net = fit_with(*callbacks, early_stopping=False).net_
    history, output = net.history, capsys.readouterr()
    assert isinstance(net, NeuralNet)
    assert history[:, "epoch"] == [1, 2, 3]
    assert history[:, "train_batch_count"] == [24] * 3
    expected_keys = {"dur", "roc_auc", "accuracy", "gradient_norm", "event_lr", "event_cp"}
    assert expected_keys <= set(history[-1])
    assert history[0, "table_norm"] == history[1, "table_norm"] != history[2, "table_norm"]
    assert history[1, "head_norm"] < history[0, "head_norm"] / 2
    assert f"{history[-1, 'valid_loss']:.4f}" in output.out
    assert "/25" in output.err
    assert len(list(tmp_path.iterdir())) == 9
    assert pickle.loads((tmp_path / "net.pickle").read_bytes()).history
    assert not hasattr(scorer, "best_score_")  # the fit ran a copy


def test_read_only_callbacks_do_not_change_predictions():
    observed = fit_with(cb.EpochScoring("roc_auc", use_caching=False, on_train=True), Recorder())
    np.testing.assert_array_equal(observed.predict_proba(X), fit_with().predict_proba(X))


def test_scoring_callbacks_evaluate_the_averaged_weights():
    scorers = [
        scorer_type(
            "neg_log_loss",
            name=f"{scorer_type.__name__}{use_caching}{on_train}",
            use_caching=use_caching,
            on_train=on_train,
        )
        for scorer_type in (cb.EpochScoring, cb.BatchScoring)
        for use_caching in (True, False)
        for on_train in (True, False)
    ]
    model = fit_with(*scorers, early_stopping=False)
    scores = model.net_.history[-1]
    assert scores["valid_loss"] == pytest.approx(compute_log_loss(model, X_VAL, Y_VAL), rel=1e-5)
    for scorer in scorers:
        expected = scores["train_loss" if scorer.on_train else "valid_loss"]
        assert -scores[scorer.name] == pytest.approx(expected, rel=0.1 if scorer.on_train else 1e-5)


@pytest.mark.parametrize("first_day", ["2026-01-02", "2026-03-01"], ids=["in-time", "out-of-time"])
def test_callbacks_of_every_member_receive_x_val_in_order(first_day):
    train = X[:400].assign(timestamp=pd.date_range("2026-01-01", periods=400, freq="h"))
    validation = X_VAL[:90].assign(timestamp=pd.date_range(first_day, periods=90, freq="h"))
    weights, received = np.arange(90) % 9, []

    def record_rows(net, X_valid, y_valid):
        received.append((y_valid, net.predict_proba(X_valid)))
        return 0

    scorers = [cb.EpochScoring(record_rows, use_caching=value) for value in (True, False)]
    model = make_small_dcn(callbacks=scorers, max_epochs=1)
    model.fit(train, y[:400], X_val=validation, y_val=Y_VAL[:90], sample_weight_val=weights)
    assert len(received) == 2 * model.n_estimators_ == 4
    for (labels, cached), (_, uncached) in received[:2], received[2:]:
        np.testing.assert_array_equal(labels, Y_VAL[:90][weights > 0])
        assert_same(cached, uncached)
    if first_day == "2026-01-02":  # the final intercept of an out-of-time member is estimated later
        assert_same(received[-1][1], model.predict_proba(validation[weights > 0]))


def test_uncached_scoring_reads_a_dataset_of_several_chunks(monkeypatch):
    monkeypatch.setattr("skctr._data.sources.dataset.CHUNK_CELLS", 10_000)
    scorer = cb.EpochScoring("roc_auc", use_caching=False, on_train=True)
    model = make_small_dcn(callbacks=[scorer], max_epochs=3, early_stopping=False)
    model.fit_dataset(ds.dataset(pa.table(X.assign(y=y))), "y")
    assert model.net_.history[-1, "roc_auc"] > 0.7


@pytest.mark.parametrize("early_stopping", [True, False])
@pytest.mark.parametrize("lower_is_better", [True, False])
def test_load_best_restores_the_best_monitored_epoch(early_stopping, lower_is_better, tmp_path):
    scorer = cb.EpochScoring("roc_auc", lower_is_better=lower_is_better)
    for callback in (
        cb.EarlyStopping("roc_auc", 9, 0, lower_is_better=lower_is_better, load_best=True),
        cb.Checkpoint("roc_auc_best", dirname=str(tmp_path), load_best=True),
    ):
        model = fit_with(scorer, callback, early_stopping=early_stopping)
        epoch_aucs = model.history_.query("epoch % 1 == 0")["val_auc"]
        expected = epoch_aucs.min() if lower_is_better else epoch_aucs.max()
        assert compute_auc(model, X_VAL, Y_VAL) == pytest.approx(expected, abs=1e-6)


def test_validation_monitors_get_a_holdout_and_are_skipped_by_partial_fit(tmp_path):
    callbacks = [cb.EarlyStopping(patience=2, threshold=0.9), cb.Checkpoint(dirname=str(tmp_path))]
    model = make_small_dcn(callbacks=callbacks, early_stopping=False).fit(*make_click_table(2500))
    assert model.net_.history[:, "epoch"] == [1, 2, 3]
    assert model.partial_fit(X, y).history_["epoch"].iloc[-1] == 4
    make_small_dcn(callbacks=callbacks).partial_fit(X, y)
    with pytest.raises(ValueError, match="EarlyStopping monitors the validation rows"):
        model.fit(*make_shop_table(10))


@pytest.mark.parametrize("n_rows", [400, 2500], ids=["small sample", "large sample"])
def test_load_params_restores_both_checkpoint_types(n_rows, tmp_path):
    X, y = make_click_table(n_rows)
    final_checkpoint = cb.TrainEndCheckpoint(dirname=str(tmp_path))
    best_checkpoint = cb.Checkpoint(dirname=str(tmp_path))
    model = make_small_dcn(callbacks=[final_checkpoint, best_checkpoint], max_epochs=2).fit(X, y)
    expected, net = model.predict_proba(X), model.net_
    net.load_params(checkpoint=best_checkpoint)
    assert len(net.optimizer_.state) == len(list(net.module_.parameters()))
    assert net.optimizer_.accumulators.max() > 1
    net.module_.bias.data += 1
    net.load_params(checkpoint=final_checkpoint)
    assert_same(model.predict_proba(X), expected)


def test_load_init_state_resumes_history_and_weights(tmp_path):
    checkpoint = cb.TrainEndCheckpoint(dirname=str(tmp_path))
    original = fit_with(checkpoint, early_stopping=False)
    resumed = fit_with(cb.LoadInitState(checkpoint), cb.Freezer("*"), max_epochs=1)
    assert resumed.net_.history[:, "epoch"] == [1, 2, 3, 4]
    frozen = fit_with(cb.LoadInitState(checkpoint), cb.Freezer("*", at=4), max_epochs=1)
    assert_same(frozen.predict_proba(X), original.predict_proba(X))


def test_frozen_weights_stay_constant_in_fit_and_partial_fit():
    model = fit_with(cb.Freezer(["*table", "*mlp_head*"], at=2), Recorder(), early_stopping=False)
    for name in ("table_norm", "head_norm"):
        assert len(set(model.net_.history[:, name])) == 1
    embeddings, bias = model.get_embeddings("ad"), model.net_.module_.bias.item()
    model = pickle.loads(pickle.dumps(model)).partial_fit(X_VAL, Y_VAL)
    assert model.get_embeddings("ad").loc[embeddings.index].equals(embeddings)
    assert model.net_.module_.bias.item() != bias


def test_initializer_is_not_repeated_by_partial_fit():
    model = fit_with(cb.Initializer("*table", fn=torch.nn.init.ones_), max_epochs=1)
    model.net_.module_.embedding.table.data.zero_()
    assert model.partial_fit(X_VAL, Y_VAL).get_embeddings("ad").abs().mean(axis=None) < 0.2


def test_gradient_clipping_applies_to_embeddings():
    clipped = fit_with(cb.GradientNormClipping(1e-7), Recorder(), embedding_l2=0, max_epochs=1)
    unclipped = fit_with(embedding_l2=0, max_epochs=1)
    assert max(clipped.net_.history[0, "batches", :, "gradient_norm"]) < 1.01e-7
    assert clipped.get_embeddings("device").abs().max(axis=None) < 0.05
    assert unclipped.get_embeddings("device").abs().max(axis=None) > 0.05


@pytest.mark.parametrize(
    ("policy", "policy_params"),
    [
        ("StepLR", {"step_size": 5, "gamma": 0.5}),
        ("CyclicLR", {"base_lr": 1e-3, "max_lr": 4e-3, "step_size_up": 5}),
        ("WarmRestartLR", {"max_lr": 4e-3, "min_lr": 1e-4}),
        (lr_scheduler.OneCycleLR, {"max_lr": 4e-3, "total_steps": 30}),
        ("CosineAnnealingLR", {"T_max": 30}),
    ],
)
def test_scheduler_preserves_the_ratio_of_the_learning_rates(policy, policy_params):
    scheduler = cb.LRScheduler(policy, step_every="batch", **policy_params)
    history = fit_with(scheduler, Recorder(), max_epochs=1).net_.history
    dense_lrs, embedding_lrs = np.transpose(history[0, "batches", :, "lrs"])
    np.testing.assert_allclose(dense_lrs, scheduler.simulate(24, 2e-3))
    np.testing.assert_allclose(embedding_lrs, 100 * dense_lrs)


def test_warm_restart_scheduler_without_max_lr_raises():
    with pytest.raises(ValueError, match=r"LRScheduler.*max_lr"):
        fit_with(cb.LRScheduler())


def test_set_params_updates_a_named_callback():
    model = fit_with(("scheduler", cb.LRScheduler("StepLR", step_size=1, gamma=0.9)))
    model.set_params(callbacks__scheduler__gamma=0.5).fit(X, y, X_val=X_VAL, y_val=Y_VAL)
    assert model.net_.history[:, "event_lr"] == pytest.approx([2e-3, 1e-3, 5e-4])


def test_callback_that_sets_lr_scales_both_learning_rates():
    history = fit_with(SetLearningRate(), Recorder()).net_.history
    assert history[0, "batches", 0, "lrs"] == pytest.approx([1e-3, 0.1])
