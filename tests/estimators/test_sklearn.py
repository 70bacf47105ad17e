"""scikit-learn's checks, routing and meta-estimators."""

from contextlib import suppress
from unittest import SkipTest

import numpy as np
import pytest
from sklearn import clone, config_context
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import StackingClassifier
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.inspection import PartialDependenceDisplay, permutation_importance
from sklearn.model_selection import GridSearchCV, HalvingGridSearchCV, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    estimator_checks_generator,
)
from tables import DENSE, SPARSE, assert_same, compute_auc, make_click_split, make_shop_table

from skctr import DCNClassifier, DCNRegressor, XDeepFMRegressor, make_column_encoder

# Weighted and repeated rows make different batches. objectives/test_sample_weights.py checks
# instead that aggregated rows score like raw rows.
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data",
    "check_sample_weight_equivalence_on_sparse_data",
}
ACCURACY_CHECKS = {
    "check_class_weight_classifiers",
    "check_classifiers_classes",
    "check_classifiers_train",
    "check_regressors_train",
}


def run_estimator_checks(model):
    """Only the checks of accuracy train for more than one epoch."""
    for estimator, check in estimator_checks_generator(model):
        name = check.func.__name__
        if name not in EXPECTED_FAILURES:
            with suppress(SkipTest):  # for example, without an array API library
                check(clone(estimator).set_params(max_epochs=6 if name in ACCURACY_CHECKS else 1))


@pytest.mark.filterwarnings("ignore")
def test_classifier_passes_estimator_checks(make_small_classifier, estimator):
    """Early stopping and ensembling do not depend on the network, so only DCN enables them."""
    model = make_small_classifier(
        max_epochs=1, learning_rate=0.01, early_stopping=estimator is DCNClassifier
    )
    model.set_params(n_estimators=1 + model.early_stopping)
    run_estimator_checks(model)
    check_dataframe_column_names_consistency("model", model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "model",
    [DCNRegressor(), XDeepFMRegressor(loss="poisson", cin_layer_sizes=(4,))],
    ids=["dcn", "xdeepfm"],
)
def test_regressor_passes_estimator_checks(model):
    model.set_params(hidden_layer_sizes=(16,), embedding_dim=4, early_stopping=False)
    run_estimator_checks(model.set_params(learning_rate=0.02))


@pytest.mark.any_network
def test_sample_weight_and_validation_set_are_routed(make_small_classifier):
    X, y, X_val, y_val = make_click_split(600, 300)
    weights = np.where(y, 3.0, 1.0)
    encoder = make_column_encoder(DENSE, SPARSE)
    encoded = encoder.fit_transform(X)
    direct = make_small_classifier(max_epochs=2).fit(
        encoded, y, weights, X_val=encoder.transform(X_val), y_val=y_val
    )
    with config_context(enable_metadata_routing=True):
        model = make_small_classifier(max_epochs=2).set_fit_request(sample_weight=True)
        model.set_score_request(sample_weight=True)
        pipeline = Pipeline([("encode", encoder), ("model", model)])
        search = GridSearchCV(pipeline, {"model__max_epochs": [2]}, cv=2, error_score="raise")
        search.fit(X, y, sample_weight=weights, X_val=X_val, y_val=y_val)
        score = search.score(X, y, sample_weight=weights)
    assert_same(search.predict_proba(X), direct.predict_proba(encoded))
    is_correct = direct.predict(encoded) == y
    assert score == pytest.approx(np.average(is_correct, weights=weights))
    assert score != pytest.approx(is_correct.mean())


@pytest.mark.any_network
def test_pipeline_transforms_validation_set(make_small_classifier):
    X, y = make_shop_table()
    for step in (StandardScaler(), make_column_encoder(["x"], ["shop"])):
        pipeline = Pipeline([("step", step), ("model", make_small_classifier(max_epochs=2))])
        pipeline.fit(X, y, model__X_val=X, model__y_val=y)
        encoded = step.transform(X)
        direct = make_small_classifier(max_epochs=2).fit(encoded, y, X_val=encoded, y_val=y)
        assert_same(pipeline.predict_proba(X), direct.predict_proba(encoded))


@pytest.mark.any_network
def test_validation_set_in_different_container_raises(make_small_classifier):
    X, y = make_shop_table()
    with pytest.raises(ValueError, match=r"same container and columns as X.*transform_input"):
        make_small_classifier().fit(X.to_numpy(), y, X_val=X, y_val=y)


@pytest.mark.any_network
def test_meta_estimators_and_sklearn_inspection_accept_classifier(make_one_epoch_classifier):
    X, y = make_shop_table(900)
    X, model = X.astype({"shop": str}), make_one_epoch_classifier(max_epochs=3)
    for meta_estimator in [
        CalibratedClassifierCV(model, cv=2),
        StackingClassifier([("model", model)], cv=2),
        TunedThresholdClassifierCV(model, cv=2),
        HalvingGridSearchCV(
            model, {"dropout": [0, 0.1]}, cv=2, error_score="raise", random_state=0
        ),
    ]:
        assert compute_auc(meta_estimator.fit(X, y), X, y) > 0.75
    importances = permutation_importance(model.fit(X, y), X, y, scoring="roc_auc", random_state=0)
    assert importances.importances_mean[0] > importances.importances_mean[1] > 0
    display = PartialDependenceDisplay.from_estimator(
        model, X, ["x", "shop"], categorical_features=["shop"], grid_resolution=20
    )
    curve = display.pd_results[0]["average"][0]
    assert curve[-1] > curve[0]
