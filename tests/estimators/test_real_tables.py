"""Accuracy on real datasets, in typical scikit-learn workflows. Skipped without SKCTR_DATA."""

import category_encoders as ce
import pytest
from sklearn.compose import ColumnTransformer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from tables import compute_auc, compute_constant_loss, compute_log_loss

from skctr import DCNClassifier

DENSE, SPARSE = [f"I{i}" for i in range(1, 14)], [f"C{i}" for i in range(1, 27)]


def make_encoding_pipeline(model):
    encoder = ColumnTransformer(
        [("dense", StandardScaler(), DENSE), ("sparse", ce.OrdinalEncoder(), SPARSE)]
    )
    return Pipeline([("encode", encoder), ("model", model)])


@pytest.mark.any_network
def test_default_auc_on_criteo_sorted_by_label(load_real_table, estimator):
    X, y = load_real_table("criteo", "train")
    order = y.argsort(kind="stable")
    model = make_encoding_pipeline(estimator(n_estimators=1, random_state=0)).fit(
        X.iloc[order], y.iloc[order]
    )
    assert compute_auc(model, *load_real_table("criteo", "valid")) > 0.765


@pytest.mark.any_network
def test_grid_search_and_cross_validation_on_criteo(load_real_table, make_one_epoch_classifier):
    X, y = load_real_table("criteo", "valid")
    pipeline = make_encoding_pipeline(make_one_epoch_classifier(max_combinations=0, max_epochs=2))
    search = GridSearchCV(pipeline, {"model__dropout": [0, 0.1]}, scoring="roc_auc", cv=2, n_jobs=2)
    assert search.fit(X, y).best_score_ > 0.65
    assert cross_val_score(pipeline, X, y, scoring="roc_auc", cv=2).mean() > 0.65


def test_original_dcn_configuration_on_criteo(load_real_table):
    model = DCNClassifier(
        cross_type="vector", n_cross_layers=3, embedding_dim=8, hidden_layer_sizes=(128, 64),
        numeric_embedding="raw", rate_features=False, categorical_features=SPARSE, random_state=0,
        n_estimators=1,
    ).fit(*load_real_table("criteo", "train"))  # fmt: skip
    assert model.net_.module_.networks[0].width == 221
    assert compute_auc(model, *load_real_table("criteo", "valid")) > 0.74


@pytest.mark.parametrize("table", ["criteo", "adult"])
def test_fit_on_300_rows_outperforms_constant_prediction(load_real_table, table, estimator):
    (X, y), valid = load_real_table(table, "train"), load_real_table(table, "valid")
    model = estimator(random_state=0).fit(X[:300], y[:300])
    assert compute_log_loss(model, *valid) < compute_constant_loss(y[:300], valid[1])
