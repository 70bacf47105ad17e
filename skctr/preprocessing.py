"""A ColumnTransformer for tables of dense and sparse columns."""

from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn import compose
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

from skctr._cross_fitted import CrossFitted
from skctr._data.columns import (
    Column,
    concat_columns,
    format_extension_values,
    get_dtype_family,
    normalize_column,
    to_strings,
)
from skctr._data.records import convert_records, is_records, list_keys
from skctr._data.table import Table, make_empty_table
from skctr._events.transformer import EventFeatures

__all__ = ["EventFeatures", "KeepColumns", "make_column_encoder"]

# The class name in category_encoders, and its parameters.
_CATEGORY_ENCODERS = {
    "ordinal": ("OrdinalEncoder", {}),
    "count": ("CountEncoder", {}),
    "hashing": ("HashingEncoder", {"n_components": 64, "max_process": 1}),
}


def make_column_encoder(
    dense: Any, sparse: Any, *, dense_encoder: Any = None, sparse_encoder: Any = None
) -> ColumnTransformer:
    """Build a ColumnTransformer that selects the numeric and the id columns of a table.

    By default the values are unchanged, and the sparse columns get a categorical dtype. Other
    columns are dropped. The output is a DataFrame with the original column names and index.

    Parameters
    ----------
    dense, sparse : column selections, as in ColumnTransformer
        The numeric columns and the id columns. Text and dense vector columns may be in either.
    dense_encoder : transformer, optional
        For example ``StandardScaler()``. The estimators do not require one.
    sparse_encoder : transformer or {"ordinal", "count", "target", "hashing"}, optional
        A string selects an encoder that also encodes integer ids. "target" is each id's smoothed
        mean label, with a column per class if there are more than two. It is cross-fitted, so that
        no training row is encoded with its own label, and receives ``sample_weight`` if metadata
        routing is enabled. The others are from category_encoders.

    Examples
    --------
    >>> X = pd.DataFrame({"price": [1.5, 20.0], "shop": [7, 4711]})
    >>> make_column_encoder(["price"], ["shop"]).fit_transform(X)["shop"].dtype.name
    'category'
    """
    if isinstance(sparse_encoder, str) and sparse_encoder not in ("passthrough", "drop"):
        sparse_encoder = _make_id_encoder(sparse_encoder)
    steps = [
        ("dense", KeepColumns() if dense_encoder is None else dense_encoder, dense),
        ("sparse", KeepColumns("category") if sparse_encoder is None else sparse_encoder, sparse),
    ]
    steps = [(name, step, _normalize_selection(columns)) for name, step, columns in steps]
    return ColumnTransformer(steps, verbose_feature_names_out=False).set_output(transform="pandas")


class ColumnTransformer(compose.ColumnTransformer):
    """Also transforms records. It keeps its base class's name, by which a Pipeline names steps."""

    def transform(self, X: Any, **params: Any) -> Any:
        return super().transform(self._convert_records(X), **params)

    def _convert_records(self, X: Any) -> Any:
        """The base class reports an absent key, unless its column is dropped."""
        if not is_records(X) or not hasattr(self, "feature_names_in_"):
            return convert_records(X, None)
        keys = set(list_keys(X))
        return convert_records(X, [name for name in self.feature_names_in_ if name in keys])


def _make_id_encoder(name: str) -> Pipeline:
    if name == "target":
        return make_pipeline(KeepColumns(kind="text"), CrossFitted())
    if name not in _CATEGORY_ENCODERS:
        raise ValueError(
            f"sparse_encoder must be a transformer or one of {[*_CATEGORY_ENCODERS, 'target']}, "
            f"not {name!r}."
        )
    import category_encoders  # slow to import, and only needed here

    class_name, parameters = _CATEGORY_ENCODERS[name]
    encoder = getattr(category_encoders, class_name)(**parameters)
    pipeline = make_pipeline(KeepColumns(kind="text"), encoder)
    return pipeline if name == "hashing" else _OneToOnePipeline(pipeline.steps)


class _OneToOnePipeline(Pipeline):
    """Keeps the names that a ColumnTransformer gives to the columns of an array.

    category_encoders ignores ``input_features``, and would number its own columns from x0.
    """

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        return self[0].get_feature_names_out(input_features)


def _normalize_selection(columns: Any) -> Any:
    """Adapt a scalar, which would select a Series, and tuple names, which sklearn rejects."""
    columns = [columns] if isinstance(columns, str | int) else columns
    if pd.api.types.is_list_like(columns) and any(isinstance(name, tuple) for name in columns):
        return partial(_positions, list(columns))
    return columns


def _positions(names: list[Any], X: pd.DataFrame) -> list[int]:
    """Return the column indices of ``names``. Pickled pipelines refer to this function by name."""
    return [X.columns.get_loc(name) for name in names]


class KeepColumns(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Passthrough transformer that converts any supported table to a DataFrame losslessly.

    Parameters
    ----------
    kind : {"same", "category", "text"}, default="same"
        "category" gives every column a categorical dtype, except list and vector columns. "text"
        formats ids as strings, so that an encoder treats 7, 7.0 and "7" as one category.
    """

    # Defaults for pickles of version 0.1, whose encoders saw UUIDs and periods as Arrow storage.
    _formats_extension_values = False
    _column_names: list[Any] | None = None
    _unpacks_cells = False  # up to version 0.2, a tensor was its string

    def __init__(self, kind: str = "same") -> None:
        self.kind = kind

    def fit(self, X: Any, y: Any = None) -> Self:
        if self.kind not in ("same", "category", "text"):
            raise ValueError(f"kind must be 'same', 'category' or 'text', not {self.kind!r}.")
        table = Table(X)
        validate_data(
            self, make_empty_table(table.column_names, table.n_columns), skip_check_array=True
        )
        self._formats_extension_values = self._unpacks_cells = True
        self._column_names = table.column_names
        return self

    def transform(self, X: Any) -> pd.DataFrame:
        X = self._convert_records(X)
        is_pandas = isinstance(X, pd.DataFrame)
        if is_pandas and self.kind == "same":
            return X.copy(deep=False)
        table = Table(X)
        columns = {
            table.get_column_name(index): self._convert_column(
                table.get_column(index, self._unpacks_cells)
            )
            for index in range(table.n_columns)
        }
        frame = pd.DataFrame(columns, copy=False)
        return frame.set_axis(X.index) if is_pandas else frame

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the column names seen during fit, including tuple names."""
        names = self._column_names or []
        if any(isinstance(name, tuple) for name in names):
            return np.fromiter(names, object)
        return super().get_feature_names_out(input_features)

    def _convert_records(self, X: Any) -> Any:
        return convert_records(X, self._column_names)

    def _convert_column(self, column: Column) -> Any:
        if self.kind == "text" and self._formats_extension_values:
            column = format_extension_values(column)
        if self.kind == "same" or get_dtype_family(column.type) in ("list", "other"):
            return pd.arrays.ArrowExtensionArray(pa.chunked_array([concat_columns([column])]))
        column = concat_columns([normalize_column(column)])
        if self.kind == "text":
            strings = pd.Series(to_strings(column).to_numpy(zero_copy_only=False), dtype=object)
            return strings.replace("", np.nan).array
        if get_dtype_family(column.type) in ("empty", "float32", "float64"):
            return pd.Categorical(column.to_numpy(zero_copy_only=False))
        encoded = column.dictionary_encode()
        dtype = pd.CategoricalDtype(pd.Index(encoded.dictionary.to_pandas()))
        codes = encoded.indices.fill_null(-1).to_numpy()
        return pd.Categorical.from_codes(codes, dtype=dtype, validate=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Translate the attribute names of version 0.2."""
        renamed = {"_prints": "_formats_extension_values", "_names": "_column_names"}
        super().__setstate__({renamed.get(name, name): value for name, value in state.items()})

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags
