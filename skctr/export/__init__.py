"""ONNX export, for serving without Python. ``to_onnx`` requires the extra ``skctr[onnx]``."""

from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.utils.validation import check_is_fitted

from skctr._estimators.base import FieldEstimator
from skctr._estimators.wrappers import unwrap_estimator
from skctr._extras import import_optional
from skctr._torch_modes import use_default_modes
from skctr.export._inputs import build_input_feed
from skctr.preprocessing import KeepColumns

__all__ = ["onnx_inputs", "to_onnx"]


@use_default_modes
def to_onnx(model: Any) -> Any:
    """Convert a fitted model, including its feature encoding, to a self-contained ONNX model.

    The model has an input named after each column; :func:`onnx_inputs` builds their arrays. Its
    output is a classifier's ``probabilities``, as from ``predict_proba``, or a regressor's
    ``(n, 1)`` ``predictions``.

    Parameters
    ----------
    model : fitted estimator, Pipeline, search or FrozenEstimator
        The only supported preprocessing step is the default ``make_column_encoder``.

    Returns
    -------
    onnx.ModelProto

    Raises
    ------
    ValueError
        If a Pipeline step or a column type is unsupported, or the model exceeds 2 GiB.
    """
    import_optional("onnx", "onnx")
    import_optional("onnxscript", "onnx")
    from skctr.export._convert import convert_model

    _, estimator = _unwrap_exportable(model)
    return convert_model(estimator._predictor)


def onnx_inputs(model: Any, X: Any, *, offset: Any = None) -> dict[str, np.ndarray]:
    """Convert ``X`` to the input feed of the ONNX model that :func:`to_onnx` returns.

    Parameters
    ----------
    model : fitted estimator, Pipeline, search or FrozenEstimator
        As for :func:`to_onnx`.
    X : table
        As for ``model.predict``. Lists and free text are padded to their maximum length, so pass
        a large table in batches.
    offset : array-like, optional
        The input ``offset`` of a model that was fitted with one. It defaults to 0.

    Returns
    -------
    dict of str to ndarray
        The ``(n, width)`` array for each input name.
    """
    steps, estimator = _unwrap_exportable(model)
    for _, step in steps:
        X = step.transform(X)
    return build_input_feed(estimator._predictor, estimator._validate_table(X), offset)


def _unwrap_exportable(model: Any) -> tuple[list[tuple[str, Any]], FieldEstimator]:
    """Return the validated preprocessing steps and the fitted estimator of ``model``."""
    steps, estimator = unwrap_estimator(model)
    if not isinstance(estimator, FieldEstimator):
        raise TypeError(
            f"ONNX export requires a skctr estimator, such as DCNClassifier, got {estimator!r}."
        )
    check_is_fitted(estimator)
    for name, step in steps:
        _validate_passthrough(name, step)
    return steps, estimator


def _validate_passthrough(name: str, step: Any) -> None:
    """Raise ``ValueError`` if ``step`` does more than select columns."""
    nested_steps, step = unwrap_estimator(step)
    if isinstance(step, ColumnTransformer) and step.verbose_feature_names_out is False:
        for transformer_name, transformer, columns in step.transformers_:
            if len(columns) if hasattr(columns, "__len__") else True:
                _validate_passthrough(f"{name}__{transformer_name}", transformer)
    elif not (
        step in (None, "passthrough", "drop")
        or (isinstance(step, KeepColumns) and step.kind != "text")
    ):
        raise ValueError(
            f"ONNX export does not support the step {name!r}: {step!r}. Fit the estimator on the "
            "raw table, or use make_column_encoder with its default encoders."
        )
    for nested_name, nested_step in nested_steps:
        _validate_passthrough(nested_name, nested_step)
