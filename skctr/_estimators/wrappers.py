"""Access to the estimator inside a Pipeline, a search or a FrozenEstimator."""

from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from skctr._data.records import convert_records, is_records, list_keys


def unwrap_estimator(model: Any) -> tuple[list[tuple[str, Any]], Any]:
    """Return the named transformers that ``X`` passes through, and the final estimator."""
    if isinstance(model, FrozenEstimator):
        return unwrap_estimator(model.estimator)
    if hasattr(model, "best_estimator_"):
        return unwrap_estimator(model.best_estimator_)
    if not isinstance(model, Pipeline):
        return [], model
    inner_steps, estimator = unwrap_estimator(model[-1])
    steps = [(name, step) for name, step in model.steps[:-1] if step not in (None, "passthrough")]
    return steps + inner_steps, estimator


def convert_model_records(model: Any, X: Any) -> Any:
    """Return records as a frame of the columns that ``model`` was fitted on, or ``X`` unchanged."""
    if not is_records(X):
        return X
    steps, estimator = unwrap_estimator(model)
    first_step = steps[0][1] if steps else estimator
    if hasattr(first_step, "_convert_records"):
        return first_step._convert_records(X)
    return convert_records(X, getattr(first_step, "feature_names_in_", list_keys(X)))
