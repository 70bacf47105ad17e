import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import sklearn
from scipy.special import expit, logit, softmax
from sklearn.metrics import log_loss, mean_tweedie_deviance
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from tables import make_small_dcn, make_small_regressor, make_store_table, sample_labels

from skctr._objectives.losses import BinomialLoss, LogLoss, MultilabelLogLoss, TweedieLoss
from skctr._objectives.objective import Objective
from skctr._objectives.offsets import OffsetBaseline, absorb_offsets, read_offsets
from skctr.inspection import contributions


def make_confounded_table(n):
    """Return features, their effects, offsets that depend on the store, and a generator."""
    X, effects, rng = make_store_table(n)
    offsets = rng.normal(-2, 1, 20)[X["store"].astype(int)] + rng.normal(0, 0.7, n)
    return X, effects, offsets, rng


def compute_rmse(a, b):
    return np.sqrt(np.mean(np.square(a - b)))


@pytest.fixture(scope="module")
def classification():
    X, effects, offsets, rng = make_confounded_table(6000)
    y = sample_labels(1 + effects + offsets, rng)
    validation = {"X_val": X[5000:], "y_val": y[5000:], "offset_val": offsets[5000:]}
    model = make_small_dcn().fit(X[:5000], y[:5000], offset=offsets[:5000], **validation)
    return model, X[5000:], y[5000:], 1 + effects[5000:], offsets[5000:]


@pytest.mark.parametrize("power", [1, 1.5, 2, 3])
def test_absorbed_offsets_keep_the_tweedie_deviance(power):
    y, weights, exposures, rates = np.random.default_rng(0).lognormal(size=(4, 50))
    offsets = np.log(exposures)[:, None]
    new_y, new_weights, _ = absorb_offsets(TweedieLoss(power), y, weights, offsets)
    expected = mean_tweedie_deviance(y, rates * exposures, sample_weight=weights, power=power)
    deviance = mean_tweedie_deviance(new_y, rates, sample_weight=new_weights, power=power)
    assert deviance * new_weights.sum() == pytest.approx(expected * weights.sum())


@pytest.mark.parametrize("target", ["binary", "fraction", "multiclass", "multilabel"])
def test_target_statistics_do_not_depend_on_the_offsets(target):
    rng, weights = np.random.default_rng(0), np.ones(60_000)
    is_exposed = np.arange(len(weights)) % 2 == 1
    n_outputs = 1 if target in ("binary", "fraction") else 3
    offsets = rng.normal(size=(len(weights), n_outputs)) - 3
    offsets[:, 0] += 3 * is_exposed
    loss, labels = {
        "binary": (LogLoss(), rng.binomial(1, expit(offsets[:, 0]))),
        "fraction": (BinomialLoss(), rng.binomial(5, expit(offsets[:, 0])) / 5),
        "multiclass": (LogLoss(), (offsets + rng.gumbel(size=offsets.shape)).argmax(1)),
        "multilabel": (MultilabelLogLoss(), rng.binomial(1, expit(offsets))),
    }[target]
    encoder = loss.make_label_encoder()
    labels = encoder.read(labels, weights)
    objective = Objective(loss, encoder.fit(labels, weights, len(weights)))
    y, statistics = objective.label_encoder.encode(labels), objective.statistics
    expected_mean = statistics.compute_mean(statistics.compute_totals(y, weights))
    y, weights = OffsetBaseline.fit(objective, y, weights, offsets).remove_offsets(
        y, weights, offsets
    )
    for rows in is_exposed, ~is_exposed:
        mean = statistics.compute_mean(statistics.compute_totals(y[rows], weights[rows]))
        np.testing.assert_allclose(mean, expected_mean, rtol=0.06)


def test_classifier_recovers_the_true_probabilities(classification):
    model, X, _, effects, offsets = classification
    probabilities = model.predict_proba(X, offset=offsets)[:, 1]
    assert compute_rmse(probabilities, expit(effects + offsets)) < 0.04
    assert compute_rmse(model.decision_function(X), effects) < 0.3


def test_predictions_add_the_offset_to_the_log_odds(classification):
    model, X, y, _, offsets = classification
    model, expected = pickle.loads(pickle.dumps(model)), model.decision_function(X) + offsets
    np.testing.assert_allclose(model.decision_function(X, offset=pl.Series(offsets)), expected)
    np.testing.assert_allclose(logit(model.predict_proba(X, offset=offsets)[:, 1]), expected)
    assert model.score(X, y, offset=offsets) == np.mean((expected > 0) == y)


def test_contributions_explain_the_prediction_without_an_offset(classification):
    model, X, *_ = classification
    sums = contributions(model, X[:20]).sum(axis=1)
    np.testing.assert_allclose(sums, model.decision_function(X[:20]), atol=1e-5)


def test_validation_loss_includes_the_offset(classification):
    model, X, y, _, offsets = classification
    expected = log_loss(y, model.predict_proba(X, offset=offsets))
    assert model.history_["val_loss"].min() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("method", ["score", "partial_fit"])
def test_methods_with_labels_require_the_offset(classification, method):
    model, X, y, *_ = classification
    with pytest.raises(ValueError, match=f"fitted with an offset, so {method} needs one"):
        getattr(model, method)(X, y)


def test_multiclass_offsets_have_a_column_per_class():
    X, _, rng = make_store_table(600)
    offsets = rng.normal(0, 2, (600, 3)) + np.array([50, 0, -50])
    logits = offsets - np.array([50, 0, -50])
    y = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    model = make_small_dcn(max_epochs=1, n_estimators=2).fit(X, y, offset=offsets)
    probabilities = model.predict_proba(X, offset=offsets)
    assert compute_rmse(probabilities, softmax(logits, axis=1)) < 0.05
    np.testing.assert_allclose(model.predict_members(X, offset=offsets).mean(0), probabilities)
    with pytest.raises(ValueError, match=r"has 1 column\(s\), but the model has 3 output"):
        model.predict(X, offset=offsets[:, 0])


def test_fractions_with_a_time_intercept():
    """The offset drifts over time, which must not be taken for a trend of the intercept."""
    X, effects, rng = make_store_table(1500)
    X["day"] = pd.Timestamp("2026") + pd.to_timedelta(X.index // 50, "D")
    effects, offsets = effects / 5, np.linspace(-3, 0, 1500)
    y = rng.binomial(200, expit(effects + offsets)) / 200
    model = make_small_regressor(loss="log_loss", max_epochs=3, out_of_time_only=True)
    model.fit(X[:1200], y[:1200], offset=offsets[:1200])
    log_odds = logit(model.predict(X[1200:], offset=offsets[1200:]))
    assert compute_rmse(log_odds, (effects + offsets)[1200:]) < 0.1


def test_poisson_offset_equals_exposure_weights_in_updates():
    X, effects, offsets, rng = make_confounded_table(400)
    counts, exposures = rng.poisson(np.exp(3 + effects + offsets)), np.exp(offsets)
    model, weighted = (make_small_regressor(loss="poisson") for _ in range(2))
    for rows in slice(200), slice(200, None):
        model.partial_fit(X[rows], counts[rows], offset=offsets[rows])
        weighted.partial_fit(X[rows], (counts / exposures)[rows], exposures[rows])
    np.testing.assert_allclose(model.predict(X, offset=offsets), weighted.predict(X) * exposures)


def test_updates_of_a_classifier_keep_the_meaning_of_the_offset():
    X, _, rng = make_store_table(2400)
    offsets, model = np.repeat([-5.0, -7.0, -4.0], 800), make_small_dcn()
    y = sample_labels(5 + offsets, rng)
    for rows in np.split(np.arange(2400), 3):
        model.partial_fit(X.iloc[rows], y[rows], offset=offsets[rows])
    assert model.decision_function(X).mean() == pytest.approx(5, abs=0.2)


def test_fit_dataset_reads_one_offset_column_per_label():
    X, _, rng = make_store_table(1000)
    offsets = rng.normal([-1, 1], 2, (1000, 2))
    table = X.assign(a=sample_labels(offsets[:, 0], rng), b=sample_labels(offsets[:, 1], rng))
    dataset = ds.dataset(pa.table(table.assign(offset_a=offsets[:, 0], offset_b=offsets[:, 1])))
    model = make_small_dcn(max_epochs=1)
    model.fit_dataset(dataset, ["a", "b"], offset=["offset_a", "offset_b"], validation=dataset)
    assert compute_rmse(model.predict_proba(X, offset=offsets), expit(offsets)) < 0.04


@pytest.mark.parametrize("loss", [None, "log_loss"])
def test_update_with_the_first_missing_labels(loss):
    X, _, rng = make_store_table(800)
    offsets = rng.normal([-1, 1], 2, (800, 2))
    Y = rng.binomial(1, expit(offsets - 1)).astype(float)
    Y[400::2, 1] = np.nan
    model = make_small_regressor(loss=loss) if loss else make_small_dcn()
    for rows in slice(400), slice(400, None):
        model.partial_fit(X[rows], Y[rows], offset=offsets[rows])
    assert compute_rmse(model.predict_members(X, offset=offsets)[0], expit(offsets - 1)) < 0.05


@pytest.mark.parametrize(
    ("params", "n_label_columns"),
    [({"loss": "poisson"}, 2), ({"loss": "quantile", "quantile": [0.1, 0.9]}, 1)],
)
def test_outputs_that_must_share_one_offset(params, n_label_columns):
    X, effects, rng = make_store_table(100)
    offsets, model = rng.normal(size=100), make_small_regressor(**params)
    y = np.tile(np.exp(effects), (n_label_columns, 1)).T.squeeze()
    with pytest.raises(ValueError, match=r"has 2 columns\. Pass one offset per row"):
        model.partial_fit(X, y, offset=np.column_stack([offsets, offsets]))
    model.partial_fit(X, y, offset=offsets)
    linearize = np.log if n_label_columns == 2 else np.asarray
    shifts = linearize(model.predict(X, offset=offsets)) - linearize(model.predict(X))
    np.testing.assert_allclose(shifts.T, [offsets, offsets])


def test_offsets_are_routed_through_a_pipeline_and_cross_validation():
    X, effects, rng = make_store_table(300)
    offsets = rng.normal(5000, 1000, (300, 2))
    Y = offsets + effects[:, None]
    pipeline = make_pipeline(FunctionTransformer(), make_small_regressor(max_epochs=1))
    with sklearn.config_context(enable_metadata_routing=True):
        scores = cross_val_score(pipeline, X, Y, cv=2, params={"offset": offsets})
    assert (scores > 0.9999).all()


@pytest.mark.parametrize(
    ("offset", "message"),
    [
        ([0, 1], r"offset has shape \(2,\). Pass one offset for each of 3 rows"),
        ([0, -np.inf, 0], "offset is -inf in row 1.*exposure of 0"),
        (pd.Series([0, 0, None], dtype="Float64"), "offset is nan in row 2"),
        (pl.Series([0.0, None, 0.0]), "offset is nan in row 1"),
        ([365, 0, 0], "offset is 365.0 in row 0.*logarithm of the exposure"),
        (["a", "b", "c"], "offset must hold numbers"),
    ],
)
def test_invalid_offsets_are_named(offset, message):
    with pytest.raises(ValueError, match=message):
        read_offsets(offset, TweedieLoss(), np.ones(3))


def test_a_row_of_weight_zero_may_have_an_infinite_offset():
    offsets = read_offsets([-np.inf, 2], TweedieLoss(), np.array([0.0, 1.0]))
    assert offsets.tolist() == [[0], [2]]


@pytest.mark.parametrize("name", ["offset", "offset_val"])
def test_a_validation_set_needs_both_offsets(classification, name):
    _, X, y, _, offsets = classification
    with pytest.raises(ValueError, match="both offset and offset_val, or neither"):
        make_small_dcn().fit(X, y, X_val=X, y_val=y, **{name: offsets})
