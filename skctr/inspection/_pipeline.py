"""Tracing of a table's columns through the transformers of a Pipeline."""

from typing import Any, NoReturn

from skctr._data.table import Table
from skctr._estimators.wrappers import unwrap_estimator


def transform_and_trace(model: Any, X: Any, names: list[Any]) -> tuple[Any, list[int]]:
    """Return the final estimator's input, and the index in ``X`` of each column's source."""
    sources = list(range(len(names)))
    for step_name, step in unwrap_estimator(model)[0]:
        X, input_indices = step.transform(X), {name: index for index, name in enumerate(names)}
        names = _get_output_names(step_name, step, X, names)
        sources = [sources[_find_source(step_name, name, input_indices)] for name in names]
    return X, sources


def _get_output_names(step_name: str, step: Any, output: Any, input_names: list[Any]) -> list[Any]:
    if (names := Table(output).column_names) is not None:
        return names
    if not hasattr(step, "get_feature_names_out"):
        _raise_untraceable(step_name, "has no get_feature_names_out")
    return list(step.get_feature_names_out(input_names))


def _find_source(step_name: str, name: Any, input_indices: dict[Any, int]) -> int:
    """An output name may have a ColumnTransformer's prefix, and a category as its suffix."""
    if name in input_indices:
        return input_indices[name]
    if isinstance(name, tuple) and name[0] in input_indices:  # as EventFeatures names its outputs
        return input_indices[name[0]]
    parts = str(name).split("__")
    unprefixed_names = ["__".join(parts[index:]) for index in range(len(parts))]
    matches = [
        candidate[:end]
        for candidate in unprefixed_names
        for end, character in enumerate(candidate + "_")
        if character == "_" and candidate[:end] in input_indices
    ]
    if not matches:
        _raise_untraceable(step_name, f"outputs the column {name!r}, which is named after no input")
    return input_indices[max(matches, key=len)]


def _raise_untraceable(step_name: str, reason: str) -> NoReturn:
    raise ValueError(
        f"The step {step_name!r} {reason}. Explain the last step on the output of the others: "
        "contributions(pipeline[-1], pipeline[:-1].transform(X))."
    )
