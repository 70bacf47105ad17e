"""Each column's contribution to each row's prediction."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from skctr._data.table import Table
from skctr._estimators.base import FieldEstimator
from skctr._estimators.wrappers import convert_model_records, unwrap_estimator
from skctr._inference.contributions import compute_contributions, rescale_to_sum
from skctr._objectives.links import RegressionLink
from skctr._objectives.objective import Objective
from skctr._torch_modes import use_default_modes
from skctr.inspection._pipeline import transform_and_trace

BASELINE = "baseline"


@use_default_modes
def contributions(model: Any, X: Any, *, output: Any = None) -> pd.DataFrame:
    """Decompose each row's logit into one contribution per column, and a baseline.

    The contributions are integrated gradients from the average row, and approximate Shapley
    values. That of a feature cross or of a pair of text columns is divided among its columns.

    Parameters
    ----------
    model : fitted estimator, Pipeline or search
        Each column that a Pipeline's transformers output must be named after a column of ``X``, as
        those of ``make_column_encoder``, scalers, and ordinal and one-hot encoders are.
    X : table
        The rows to explain. No background data is needed.
    output : class, label or quantile, optional
        The output to explain, if the model has several. A column of ``y`` is given by its name or
        its index.

    Returns
    -------
    DataFrame
        It has the index and the columns of ``X``, followed by ``baseline``. A row sums to its
        ``decision_function`` or, for a regressor, to its prediction on the link scale: the
        prediction itself, its logarithm or its log-odds, depending on the loss. An ``offset`` is
        not included.
    """
    X = convert_model_records(model, X)
    estimator, table = unwrap_estimator(model)[1], Table(X)
    if not isinstance(estimator, FieldEstimator):
        raise TypeError(f"contributions takes an estimator of skctr, not {estimator!r}.")
    names = [table.get_column_name(index) for index in range(table.n_columns)]
    if BASELINE in names:
        raise ValueError(f"X has a column named {BASELINE!r}, as the result will. Rename it.")
    transformed, sources = transform_and_trace(model, X, names)
    table, objective = estimator._validate_table(transformed), estimator._model.objective
    output_index, sign = objective.resolve_output(output)
    values = sign * compute_contributions(estimator._predictor, table, output_index)
    if isinstance(objective.link, RegressionLink):
        values = _convert_to_link_scale(objective, objective.link, values, output_index)
    column_mapping = np.arange(len(sources) + 1), [*sources, len(names)]
    values = values @ sparse.csr_array((np.ones(len(sources) + 1), column_mapping))
    columns = pd.Index([*names, BASELINE], tupleize_cols=False)
    return pd.DataFrame(values, X.index if isinstance(X, pd.DataFrame) else None, columns)


def _convert_to_link_scale(
    objective: Objective, link: RegressionLink, values: np.ndarray, output: int
) -> np.ndarray:
    """The link scale is an affine function of a regressor's logit, except where it is clipped."""

    def convert(logits: Any) -> np.ndarray:
        logits = torch.tensor(logits, dtype=torch.float64)[:, None].expand(-1, objective.n_outputs)
        return link.linearize(objective.predict(logits)[:, output].numpy())

    baselines, slope = convert(values[:, -1]), np.diff(convert([0, 1]))
    attributions = rescale_to_sum(values[:, :-1] * slope, convert(values.sum(1)) - baselines)
    return np.column_stack([attributions, baselines])
