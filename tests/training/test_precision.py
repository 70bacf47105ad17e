"""Mixed-precision training."""

import pytest
import torch
from tables import SPARSE, compute_log_loss, make_click_split


def test_bfloat16_loss_matches_float32_loss(make_small_classifier, monkeypatch):
    X, y, X_test, y_test = make_click_split(4000)

    def compute_test_loss(dtype):
        target = "skctr._training.stages.initialization.select_training_dtype"
        monkeypatch.setattr(target, lambda *_: dtype)
        model = make_small_classifier(max_epochs=3).fit(X[SPARSE], y)
        return compute_log_loss(model, X_test[SPARSE], y_test)

    bfloat16_loss = compute_test_loss(torch.bfloat16)
    assert compute_test_loss(torch.float32) == pytest.approx(bfloat16_loss, rel=0.005)
