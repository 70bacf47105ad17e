"""The strength of the pairwise interactions in a fitted model."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse
from sklearn.utils import check_random_state

from skctr._data.table import Table
from skctr._estimators.base import FieldEstimator
from skctr._estimators.wrappers import convert_model_records, unwrap_estimator
from skctr._objectives.links import RegressionLink, SigmoidLink

_CHUNK_CELLS = 2**21


def feature_interactions(
    model: Any,
    X: Any,
    *,
    n_samples: int = 400,
    max_features: int = 50,
    random_state: int | np.random.RandomState | None = 0,
) -> pd.DataFrame:
    """Rank pairs of columns by the non-additive part of their effect on the logit.

    In each sampled row, column ``a``, column ``b`` and then both take the values of another row.
    The second difference ``f(x) - f(x_a) - f(x_b) + f(x_ab)`` is zero wherever their effects are
    additive. The strength is half its root mean square, which for independent columns is the
    standard deviation of their interaction effect, in logits. For a regressor it is on the link
    scale: the unit of ``y``, its logarithm or its log-odds, depending on the loss.

    Parameters
    ----------
    model : fitted estimator, Pipeline or search
        The whole model is measured: transformers, target encodings, cross layers and MLP.
    X : table
        Rows from the distribution that the model predicts on.
    n_samples : int, default=400
        The number of rows to sample. The error of a strength falls with its square root.
    max_features : int, default=50
        In a wider table, only this many columns are paired: those that interact most with the rest.
    random_state : int, RandomState or None, default=0
        Seeds the sample.

    Returns
    -------
    DataFrame
        ``feature_a``, ``feature_b`` and ``strength``, the strongest pair first.
    """
    if n_samples < 1 or max_features < 2:
        raise ValueError(
            f"n_samples={n_samples} must be at least 1, and max_features={max_features} at least 2."
        )
    seed = None if random_state is None else check_random_state(random_state).randint(2**31)
    X = convert_model_records(model, X)
    swapper = _FeatureSwapper(model, X, n_samples, np.random.default_rng(seed))
    masks = np.eye(len(swapper.names), dtype=bool)
    unswapped, single = swapper.predict(np.zeros_like(masks[:1])), swapper.predict(masks)
    features = np.arange(len(masks))
    if len(features) > max_features:
        complement, all_swapped = swapper.predict(~masks), swapper.predict(np.ones_like(masks[:1]))
        total_strengths = _compute_strengths(unswapped - single - complement + all_swapped)
        features = np.sort(np.argsort(-total_strengths)[:max_features])
    a, b = (features[indices] for indices in np.triu_indices(len(features), 1))
    strengths = np.empty(0)
    if len(a):
        both = swapper.predict(masks[a] | masks[b])
        strengths = _compute_strengths(unswapped - single[a] - single[b] + both)
    names = pd.Series(swapper.names)
    pairs = pd.DataFrame(
        {"feature_a": names[a].array, "feature_b": names[b].array, "strength": strengths}
    )
    return pairs.sort_values("strength", ascending=False, kind="stable", ignore_index=True)


def _compute_strengths(differences: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(differences).mean(axis=(1, 2))) / 2


def _predict_on_link_scale(model: Any, X: Any) -> np.ndarray:
    """Return ``(n_rows, n_outputs)`` logits, or a regressor's predictions on the link scale."""
    estimator = unwrap_estimator(model)[1]
    link = estimator._model.objective.link if isinstance(estimator, FieldEstimator) else None
    if isinstance(link, RegressionLink):
        predictions = link.linearize(model.predict(X))
        return predictions.reshape(len(predictions), -1)
    logits = model.decision_function(X)
    logits = logits.reshape(len(logits), -1)
    if logits.shape[1] > 1 and not isinstance(link, SigmoidLink):
        return logits - logits.mean(axis=1, keepdims=True)  # softmax ignores a common shift
    return logits


class _FeatureSwapper:
    """Predicts sampled rows in which some features are taken from a second sampled row."""

    def __init__(self, model: Any, X: Any, n_samples: int, rng: np.random.Generator) -> None:
        self.model, self.container_type, self.n_samples = model, type(X), n_samples
        table = Table(X)
        self.data = table.take(rng.integers(table.n_rows, size=2 * n_samples)).data
        self.names = [table.get_column_name(index) for index in range(table.n_columns)]
        self.feature_by_column = np.arange(table.n_columns)
        if isinstance(model, FieldEstimator):  # a group of one-hot columns is one feature
            model._validate_table(X)
            fields = model._model.schema.column_fields
            self.names = [field.name for field in fields]
            self.feature_by_column = np.arange(len(fields)).repeat([f.n_columns for f in fields])

    def predict(self, masks: np.ndarray) -> np.ndarray:
        """From ``(n_masks, n_features)`` swaps to ``(n_masks, n_samples, n_outputs)`` logits."""
        size = max(1, _CHUNK_CELLS // self.n_samples // len(self.names))
        tables = (self._swap(masks[start : start + size]) for start in range(0, len(masks), size))
        logits = np.concatenate([_predict_on_link_scale(self.model, table) for table in tables])
        return logits.reshape(len(masks), self.n_samples, -1)

    def _swap(self, masks: np.ndarray) -> Any:
        data, n_samples, features = self.data, self.n_samples, self.feature_by_column
        base_rows = np.tile(np.arange(n_samples), len(masks))
        if sparse.issparse(data):
            halves = [data[base_rows + offset].tocoo() for offset in (0, n_samples)]
            for is_swapped, half in enumerate(halves):
                half.data *= masks[half.row // n_samples, features[half.col]] == is_swapped
            return halves[0] + halves[1]
        selections = enumerate(
            base_rows + n_samples * masks[:, feature].repeat(n_samples) for feature in features
        )
        if isinstance(data, np.ndarray):
            return np.stack([data[rows, column] for column, rows in selections], axis=1)
        if isinstance(data, pd.DataFrame):
            columns = {
                data.columns[column]: data.iloc[:, column].array.take(rows)
                for column, rows in selections
            }
            return pd.DataFrame(columns, copy=False)
        table = pa.table(
            [data[column].take(rows) for column, rows in selections], data.column_names
        )
        return self.container_type(table) if hasattr(self.container_type, "to_arrow") else table
