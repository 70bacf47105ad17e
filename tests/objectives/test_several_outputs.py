"""Multi-output regression, lists of quantiles, and labels that only some rows observe."""

import pickle

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import torch
from scipy.special import expit, logit
from sklearn.metrics import d2_pinball_score, log_loss, mean_pinball_loss, r2_score, roc_auc_score
from tables import make_small_dcn, make_small_regressor, make_store_table, sample_labels

from skctr._features.target_encoder import TargetEncoder, assign_statistic_columns, compute_priors
from skctr._objectives import losses
from skctr._objectives.intercept import compute_intercept, estimate_quantile_shift
from skctr._objectives.objective import Objective, make_label_encoder
from skctr._training.calibration import Calibrator
from skctr._training.intercept_series import ScoredRows, estimate_series
from skctr.export import onnx_inputs, to_onnx
from skctr.inspection import contributions, feature_interactions

ONE_EPOCH = {"max_epochs": 1, "early_stopping": False, "batch_size": 256}
FROZEN = {"learning_rate": 1e-12, "embedding_learning_rate": 1e-12}
REGRESSION_LOSSES = [
    losses.SquaredError(),
    losses.PinballLoss(0.8),
    losses.TweedieLoss(1.5),
    losses.BinomialLoss(),
]


def fit_objective(loss, y, weights):
    """Return the objective and the encoded labels."""
    encoder = make_label_encoder(loss, 1 if y.ndim == 1 else y.shape[1])
    labels = encoder.read(y, weights)
    encoder = encoder.fit(labels, weights, len(y))
    return Objective(loss, encoder), encoder.encode(labels)


def make_partial_labels(n_rows, n_columns, is_binary=False):
    """Return fractions on different scales with NaN in about half of the cells, and weights."""
    rng = np.random.default_rng(0)
    y = rng.random((n_rows, n_columns))
    y = (y < 0.3).astype(float) if is_binary else y**2 / np.arange(1, n_columns + 1) ** 3
    y[rng.random(y.shape) < 0.5] = np.nan
    return y, rng.uniform(0.5, 2, n_rows), rng


@pytest.mark.parametrize("loss", REGRESSION_LOSSES)
def test_each_output_matches_a_single_target_of_its_observed_rows(loss):
    y, weights, rng = make_partial_labels(300, 3)
    objective, encoded = fit_objective(loss, y, weights)
    logits, bins = rng.normal(0, 0.3, y.shape), np.zeros(300, int)
    totals = objective.statistics.compute_totals(encoded[:100], weights[:100])
    intercept = compute_intercept(objective, totals)
    calibrator = Calibrator(intercept, objective.statistics.count_events(totals, objective.link))
    rows = ScoredRows(logits, encoded, weights, bins)
    shifts = calibrator.compute_shift(objective, rows)
    series = estimate_series(objective, rows, np.zeros(1), np.zeros((1, 3)))
    predictions, expected_losses = objective.predict(torch.tensor(logits)), np.zeros(300)

    for column, is_observed in enumerate(~np.isnan(y.T)):
        single, single_y = fit_objective(loss, y[is_observed, column], weights[is_observed])
        rows = ScoredRows(logits[is_observed][:, [column]], single_y, weights[is_observed], None)
        rows, n_first = rows._replace(time_bins=bins[is_observed]), is_observed[:100].sum()
        single_logits = torch.tensor(rows.logits)
        expected_losses[is_observed] += single.compute_loss(
            single_logits, torch.tensor(single_y)
        ).numpy()
        assert np.allclose(predictions[is_observed, column], single.predict(single_logits)[:, 0])
        totals = single.statistics.compute_totals(single_y[:n_first], rows.weights[:n_first])
        calibrator = Calibrator(
            compute_intercept(single, totals), single.statistics.count_events(totals, single.link)
        )
        assert intercept[column] == pytest.approx(calibrator.intercept[0])
        assert abs(shifts[column] - calibrator.compute_shift(single, rows)) < 1e-3
        expected = estimate_series(single, rows, np.zeros(1), np.zeros((1, 1))).values[0, 0]
        assert series.values[0, column] == pytest.approx(expected, abs=1e-6)
    actual_losses = objective.compute_loss(torch.tensor(logits), torch.tensor(encoded))
    np.testing.assert_allclose(actual_losses, expected_losses)


def test_time_bins_without_a_label_follow_the_center_of_a_quantiles_residuals():
    rng, weights, bins = np.random.default_rng(0), np.ones(2000), np.arange(2000) // 1000
    objective, y = fit_objective(losses.PinballLoss(0.9), rng.normal(size=(2000, 3)), weights)
    centers = y.mean(axis=0)
    y[bins == 1, 1] = y[:, 2] = np.nan
    rows = ScoredRows(np.zeros(y.shape), y, weights, bins)
    series = estimate_series(objective, rows, np.arange(2.0), np.zeros((2, 3)), -centers)
    np.testing.assert_allclose(series.values, [centers, centers], atol=0.05)


def test_latest_time_bins_without_a_label_continue_its_latest_level():
    rng, weights, bins = np.random.default_rng(0), np.ones(4000), np.arange(4000) // 100
    y = rng.normal(0, 0.1, (4000, 2)) + (bins >= 15)[:, None]
    y[bins >= 37, 1] = np.nan
    objective, encoded = fit_objective(losses.SquaredError(), y, weights)
    rows = ScoredRows(np.zeros(y.shape), encoded, weights, bins)
    series = estimate_series(objective, rows, np.arange(40.0), np.zeros((40, 2)))
    np.testing.assert_allclose(objective.predict(torch.tensor(series.values[37:])), 1, atol=0.1)


def test_multilabel_loss_auc_and_base_rates_ignore_missing_labels():
    y, weights, rng = make_partial_labels(300, 3, is_binary=True)
    objective, encoded = fit_objective(losses.MultilabelLogLoss(), y, weights)
    logits, is_observed = rng.normal(size=y.shape), ~np.isnan(y)
    cell_weights, probabilities = weights[:, None] * is_observed, expit(logits)
    expected_loss = log_loss(
        y[is_observed], probabilities[is_observed], sample_weight=cell_weights[is_observed]
    )
    assert objective.compute_mean_loss(logits, encoded, weights) == pytest.approx(expected_loss)
    aucs = [
        roc_auc_score(y[rows, i], probabilities[rows, i], sample_weight=weights[rows])
        for i, rows in enumerate(is_observed.T)
    ]
    assert objective.metrics["auc"](encoded, probabilities, weights) == pytest.approx(np.mean(aucs))
    rates = np.average(np.nan_to_num(y), axis=0, weights=cell_weights)
    totals = objective.statistics.compute_totals(encoded, weights)
    np.testing.assert_allclose(compute_intercept(objective, totals), logit(rates))


@pytest.mark.parametrize("n_labels", [2, 12])
def test_target_encodings_are_rates_among_observed_rows(n_labels):
    y, weights, _ = make_partial_labels(200, n_labels, is_binary=True)
    objective, encoded = fit_objective(losses.MultilabelLogLoss(), y, weights)
    statistics = objective.statistics
    totals = statistics.compute_totals(encoded, weights)
    columns = assign_statistic_columns(totals, n_labels)
    priors, _ = compute_priors(columns, totals, statistics.event_increments)
    rates = TargetEncoder(columns, priors, n_labels, []).list_rates(np.bincount(columns, totals))
    assert len(rates) == min(n_labels, 7)
    for label in np.flatnonzero(columns[1 : 1 + n_labels]):
        positives, total = weights @ (y[:, label] == 1), weights @ ~np.isnan(y[:, label])
        expected = positives, total, (positives + 0.5) / (total + 1)
        assert rates[columns[1 + label] - 1] == pytest.approx(expected)


@pytest.mark.parametrize("loss", [losses.MultilabelLogLoss(), losses.SquaredError()])
def test_summary_of_chunks_fits_the_same_encoder(loss):
    y, weights, _ = make_partial_labels(200, 3, isinstance(loss, losses.MultilabelLogLoss))
    y[:50, 1] = np.nan
    encoder, summary = make_label_encoder(loss, 3), []
    for rows in np.split(np.arange(200), [0, 50, 120]):
        summary = [encoder.summarize([*summary, encoder.read_weighted(y[rows], weights[rows])])]
    expected, encoded = fit_objective(loss, y, weights)
    actual = encoder.fit(*summary[0], 200)
    np.testing.assert_allclose(actual.encode(actual.read(y, weights)), encoded, atol=1e-6)
    np.testing.assert_allclose(
        actual.make_statistics().measure_means, expected.statistics.measure_means, atol=1e-6
    )


def test_quantiles_are_ordered_for_any_logits_and_calibrated_separately():
    rng, quantiles = np.random.default_rng(0), [0.9, 0.1, 0.5]
    y, weights = rng.lognormal(size=1000), rng.uniform(0.5, 2, 1000)
    objective, encoded = fit_objective(losses.MultiQuantileLoss(quantiles), y, weights)
    members = list(torch.tensor(rng.normal(0, 3, (2, 1000, 3))))
    predictions = objective.predict(objective.average_logits(members))
    assert (predictions[:, [1, 2, 0]].diff() >= 0).all()
    assert np.allclose(predictions, sum(map(objective.predict, members)) / 2)

    logits = rng.normal([0.5, -1, 0.1], 0.01, (1000, 3))
    logits += estimate_quantile_shift(objective, logits, encoded, weights)
    predictions = objective.predict(torch.tensor(logits)).numpy()
    coverage = np.average(y[:, None] <= predictions, axis=0, weights=weights)
    np.testing.assert_allclose(coverage, quantiles, atol=0.003)
    expected = [
        mean_pinball_loss(y, column, sample_weight=weights, alpha=quantile)
        for column, quantile in zip(predictions.T, quantiles, strict=True)
    ]
    assert objective.compute_mean_loss(logits, encoded, weights) == pytest.approx(np.mean(expected))


def test_quantile_list_covers_and_supports_updates_saving_contributions_and_onnx():
    X, effects, rng = make_store_table(5000)
    y, quantiles = 50 + 10 * effects + np.exp(X["x"]) * rng.normal(size=5000), [0.9, 0.1, 0.5]
    model = make_small_regressor(
        loss="quantile", quantile=quantiles, max_epochs=4, monotonic_cst={"x": 1}
    )
    model.fit(X[:3000], y[:3000]).partial_fit(X[3000:3200], y[3000:3200])
    X, y = X[3200:], y[3200:].to_numpy()
    predictions = model.predict(X)
    np.testing.assert_allclose((y[:, None] <= predictions).mean(axis=0), quantiles, atol=0.07)
    scores = [d2_pinball_score(y, predictions[:, i], alpha=q) for i, q in enumerate(quantiles)]
    assert model.score(X, y) == pytest.approx(np.mean(scores))

    model._model.members[0].module.bias.data[:] = torch.tensor([-2.0, 2.0, 0.0])  # crossed logits
    model = pickle.loads(pickle.dumps(model))  # whose predictor has the new bias
    X, predictions = X[:20], model.predict(X[:20])
    assert (np.diff(predictions[:, [1, 2, 0]]) >= 0).all()
    assert (model.predict(X.assign(x=X["x"] + 0.1)) >= predictions).all()
    assert np.allclose(contributions(model, X, output=0.1).sum(axis=1), predictions[:, 1])
    session = onnxruntime.InferenceSession(to_onnx(model).SerializeToString())
    np.testing.assert_allclose(session.run(None, onnx_inputs(model, X))[0], predictions, rtol=1e-5)
    assert session.get_modelmeta().custom_metadata_map["outputs"] == "[0.9, 0.1, 0.5]"


def test_outputs_on_different_scales_with_nulls_in_a_dataset():
    X, effects, rng = make_store_table(3000)
    y = pd.DataFrame({"small": 1e-4 * np.exp(effects), "large": 1e6 * np.exp(-effects)})
    y = (y * rng.gamma(100, 0.01, y.shape)).mask(rng.random(y.shape) < 0.3)
    dataset = ds.dataset(pa.table(X.join(y)[:2500]))
    model = make_small_regressor(loss="gamma", max_epochs=3).fit_dataset(dataset, list(y))
    model, X, y = pickle.loads(pickle.dumps(model)), X[2500:], y[2500:]
    predictions = pd.DataFrame(model.predict(X), y.index, y.columns)
    scores = [r2_score(y[name].dropna(), predictions[name][y[name].notna()]) for name in y]
    assert min(scores) > 0.8
    assert model.score(X, y) == pytest.approx(np.mean(scores))
    explained = contributions(model, X[:5], output="large").sum(axis=1)
    assert np.allclose(explained, np.log(predictions["large"][:5]))
    assert len(feature_interactions(model, X, n_samples=5)) == 1


def test_conversion_rate_is_conditional_on_a_click():
    X, effects, rng = make_store_table(6000)
    click, rate = sample_labels(2 * effects - 1, rng), expit(-2 * effects)
    y = pd.DataFrame({"click": click, "buy": sample_labels(logit(rate), rng)}, dtype="boolean")
    y["buy"] = y["buy"].where(y["click"])
    model = make_small_dcn(max_epochs=4).fit(X, y)
    assert np.abs(model.predict_proba(X)[:, 1] - rate)[click == 1].mean() < 0.05
    is_correct = (y == model.predict(X).astype(bool)).fillna(True).all(axis=1)
    assert model.score(X, y) == pytest.approx(is_correct.mean())


def test_cross_of_a_rarely_observed_label_is_selected():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(6, size=(12_000, 3)), columns=list("abc"))
    click = sample_labels(np.full(len(X), -2.2), rng)
    buy = np.where(click, sample_labels((X["a"] + X["b"]) % 2 * 2 - 1, rng), np.nan)
    model = make_small_dcn(**ONE_EPOCH | {"batch_size": 4096})
    assert model.fit(X.astype(str), np.column_stack([click, buy])).combinations_ == [("a", "b")]


def test_rows_without_any_label_have_no_influence():
    X, _, rng = make_store_table(200)
    y = pd.DataFrame(rng.random((200, 2)), dtype=object)
    y.iloc[150:] = None
    expected = make_small_regressor(**ONE_EPOCH).fit(X[:150], y[:150]).predict(X)
    model = make_small_regressor(**ONE_EPOCH).fit(X, y).partial_fit(X[150:], y[150:])
    np.testing.assert_array_equal(model.predict(X), expected)


def test_refitting_one_output_keeps_the_predictions_of_all():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": np.resize(rng.random(300), 375)})
    y = np.column_stack([(1 + X["x"]) * np.repeat([0.05, 0.2], [300, 75]), 5 + X["x"]])
    y[::3, 1] = np.nan
    model = make_small_regressor(loss="gamma").partial_fit(X[:300], y[:300])
    expected, old_columns = model.predict(X), model._model.objective.label_encoder.columns
    model.set_params(**FROZEN).partial_fit(X[300:], y[300:])
    assert model._model.objective.label_encoder.columns[0].scale > 1.5 * old_columns[0].scale
    np.testing.assert_allclose(model.predict(X), expected, rtol=1e-3)


def test_first_missing_label_in_an_update_keeps_the_target_statistics():
    X, effects, rng = make_store_table(600)
    y = np.column_stack([sample_labels(effects, rng), sample_labels(-effects, rng)]).astype(float)
    y[500:][y[500:, 0] == 0, 1] = np.nan
    model = make_small_dcn(**ONE_EPOCH).partial_fit(X[:500], y[:500]).partial_fit(X[500:], y[500:])
    encoder = pickle.loads(pickle.dumps(model))._model.members[0].encoder
    positives, total, _ = encoder.target_encoder.list_rates(encoder.statistics[0].array.sum(0))[1]
    assert (positives, total) == pytest.approx(((y[:, 1] == 1).sum(), np.isfinite(y[:, 1]).sum()))


def test_invalid_targets_and_quantiles_are_named():
    X, effects, _ = make_store_table(30)
    y = pd.DataFrame({"a": effects > 0, "b": None})
    for make_model in (make_small_dcn, make_small_regressor):
        with pytest.raises(ValueError, match="label 'b' is missing in every row"):
            make_model().fit(X, y)
    with pytest.raises(ValueError, match=r"Column 'b' of y holds -1 in row 0, which is outside"):
        make_small_regressor(loss="poisson").fit(X, y.assign(b=-1))
    with pytest.raises(ValueError, match="needs one target, but y has 2 columns"):
        make_small_regressor(loss="quantile", quantile=[0.1, 0.9]).fit(X, y.assign(b=1))
    for quantile in ([], [0.5, 0.5], [0.5, 1], [[0.5]]):
        with pytest.raises(ValueError, match="list of distinct"):
            make_small_regressor(loss="quantile", quantile=quantile).fit(X, effects)
