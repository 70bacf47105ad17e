"""Recognition of the transformers that compute each output column from one cell of its row."""

from typing import Any

from sklearn import preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline

from skctr.preprocessing import KeepColumns

_COLUMNWISE_TYPES = (
    KeepColumns,
    preprocessing.MinMaxScaler,
    preprocessing.OrdinalEncoder,
    preprocessing.QuantileTransformer,
    preprocessing.RobustScaler,
    preprocessing.StandardScaler,
    preprocessing.TargetEncoder,
)


def is_columnwise(step: Any) -> bool:
    """False for an unknown transformer, including a subclass of a known one."""
    if isinstance(step, Pipeline):
        return all(is_columnwise(part) for _, part in step.steps)
    if isinstance(step, ColumnTransformer):
        return all(is_columnwise(part) for _, part, _ in step.transformers_)
    if isinstance(step, preprocessing.FunctionTransformer):  # also stands for "passthrough"
        return step.func is None
    return step is None or isinstance(step, str) or type(step) in _COLUMNWISE_TYPES
