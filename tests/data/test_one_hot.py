"""One-hot fields."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.preprocessing import OneHotEncoder
from tables import compute_auc


@pytest.mark.any_network
def test_100_000_one_hot_columns_are_grouped_into_fields(make_one_epoch_classifier):
    rng = np.random.default_rng(0)
    codes = np.column_stack([rng.permutation(99_990), rng.integers(10, size=99_990)])
    X = OneHotEncoder().fit_transform(codes)
    y = codes[:, 1] % 2
    model = make_one_epoch_classifier(batch_size=2048).fit(X, y)
    assert X.shape[1] == 100_000
    assert len(model.fields_) == 2
    assert compute_auc(model, X[:500], y[:500]) == 1


def test_multi_hot_and_all_zero_rows_have_ordered_logits(make_one_epoch_classifier):
    codes = np.random.default_rng(0).integers(4, size=2000)
    model = make_one_epoch_classifier(max_epochs=3, rate_features=False).fit(
        sparse.csr_array(np.eye(4)[codes]), codes < 2
    )
    logits = model.decision_function(
        np.array([[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0], [0, 0, 0, 1]])
    )
    assert logits[1] > logits[0] > logits[2] > logits[3]
