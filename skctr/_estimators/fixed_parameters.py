"""The parameters that the first fit builds into a model, so that an update cannot apply them."""

from typing import Any

from sklearn.base import BaseEstimator

from skctr._rules import ARRAY

_CHANGEABLE_PARAMETERS = {
    # Each update applies these.
    *("min_frequency", "max_categories", "class_weight", "negatives_kept", "batch_size"),
    *("learning_rate", "embedding_learning_rate", "embedding_l2"),
    *("device", "compile", "callbacks", "random_state", "verbose", "timeout"),
    # An update is one epoch without validation.
    *("max_epochs", "early_stopping", "scoring", "n_iter_no_change"),
    *("validation_fraction", "validation_split"),
    # An update compares this one with the fitted fields.
    "monotonic_cst",
}


def format_fixed_parameters(estimator: BaseEstimator) -> dict[str, str]:
    params: dict[str, Any] = estimator.get_params(deep=False)
    return {
        name: repr(list(value) if ARRAY.accepts(value) else value)
        for name, value in params.items()
        if name not in _CHANGEABLE_PARAMETERS
    }


def find_changed_parameters(estimator: BaseEstimator, fitted: dict[str, str]) -> dict[str, str]:
    """Return the entries of ``fitted`` that differ from the estimator's current parameters."""
    current = format_fixed_parameters(estimator)
    return {name: value for name, value in fitted.items() if current.get(name) != value}


def validate_unchanged_parameters(estimator: BaseEstimator, fitted: dict[str, str]) -> None:
    for name, value in find_changed_parameters(estimator, fitted).items():
        raise ValueError(
            f"{name} has changed from {value} to {getattr(estimator, name)!r} since the first fit, "
            "which built it into the model. Set it back, or call fit."
        )
