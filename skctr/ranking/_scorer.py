"""Scores for a block of users and items, by the fastest method that is exact for the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import joblib
import numpy as np
from sklearn.utils.validation import check_is_fitted

from skctr._data.table import Table
from skctr._estimators.base import FieldEstimator
from skctr._estimators.wrappers import unwrap_estimator
from skctr._events.transformer import treat_rows_as_candidates
from skctr._features.encoder import get_chunk_rows
from skctr._objectives.links import BinaryLink
from skctr.ranking._blocks import Block, split_pairs
from skctr.ranking._columnwise import is_columnwise
from skctr.ranking._cross_join import CrossJoin
from skctr.ranking._pair_predictor import can_predict_pairs, predict_pairs

_MAX_BLOCK_PAIRS = 2**19
_MAX_JOIN_CELLS, _MIN_JOIN_ROWS = 2**19, 2048  # of a block whose cross join is materialized


class Scorer:
    """``convert`` turns a pandas frame into the container that the model's first step expects."""

    def __init__(self, model: Any, output: Any, convert: Callable[[Any], Any]) -> None:
        named_steps, self._estimator = unwrap_estimator(model)
        check_is_fitted(self._estimator)
        self._steps, self._convert = [step for _, step in named_steps], convert
        self._predict = getattr(self._estimator, "predict_proba", None) or self._estimator.predict
        # A subclass that overrides the method is treated as another library's estimator.
        self._is_native = self._predict.__module__.startswith("skctr.")
        self._column = _resolve_column(self._estimator, output)
        self.column_names = _get_column_names([*self._steps, self._estimator][0])

    def split_pairs(self, join: CrossJoin) -> tuple[list[slice], list[slice]]:
        """Return blocks of users and of items that bound the memory of :meth:`score`."""
        n_columns = max(len(self.column_names), getattr(self._estimator, "n_features_in_", 0))
        max_pairs = max_rows = max(_MIN_JOIN_ROWS, _MAX_JOIN_CELLS // n_columns)
        if self._is_native:
            schema = self._estimator._model.schema
            max_pairs = max_rows = min(max_rows, get_chunk_rows(schema))
        if self._reads_sides_only(join, join.shape):
            max_pairs = _MAX_BLOCK_PAIRS
        return split_pairs(join.shape, max_pairs, max_rows)

    def score(self, join: CrossJoin, block: Block) -> np.ndarray:
        """Return the ``(n_users, n_items)`` scores of a block."""
        if self._reads_sides_only(join, block.shape):
            return self._score_sides(join, block)
        if self._is_native and self._steps:
            return self._score_transformed(self._read_table(join, block), block.shape)
        if self._is_native:
            return self._score_rows(self._read_table(join, block), block.shape)
        with _isolate_candidates():
            scores = np.array(self._predict(self._transform(join, block)), float)
        scores = scores.reshape(*block.shape, -1)
        if self._column is None and scores.shape[2] > 1:
            raise ValueError(f"The model has {scores.shape[2]} outputs. Pass an index as output.")
        if not np.isfinite(scores).all():
            raise ValueError("The model predicts NaN or infinity for some pairs.")
        return scores[..., self._column or 0]

    def _reads_sides_only(self, join: CrossJoin, shape: tuple[int, int]) -> bool:
        """Whether the cross join is needed by neither the transformers nor the estimator."""
        if not self._is_native or not all(map(is_columnwise, self._steps)):
            return False
        schema = self._estimator._model.schema
        # The sides of transformed columns are not known yet. Assume that one-hot groups span both.
        is_user_column = np.arange(schema.n_columns) % 2 if self._steps else join.is_user_column
        return can_predict_pairs(schema, is_user_column, shape)

    def _transform(self, join: CrossJoin, block: Block) -> Any:
        X = self._convert(join.to_pandas(block))
        for step in self._steps:
            X = step.transform(X)
        return X

    def _read_table(self, join: CrossJoin, block: Block, row_offset: int = 0) -> Table:
        if self._steps:
            with _isolate_candidates():
                return self._estimator._validate_table(self._transform(join, block))
        unpacks_cells = all(field.normalizes_ids for field in self._estimator._model.schema.fields)
        return join.to_table(block, unpacks_cells, row_offset)

    def _score_sides(self, join: CrossJoin, block: Block) -> np.ndarray:
        first_user, first_item = (slice(rows.start, rows.start + 1) for rows in block)
        users = self._read_table(join, Block(block.users, first_item), block.users.start)
        items = self._read_table(join, Block(first_user, block.items), block.items.start)
        is_user_column = join.is_user_column
        if self._steps:
            rows, columns = np.zeros(items.n_rows, int), range(items.n_columns)
            is_user_column = np.array([items.equals_at_rows(index, rows) for index in columns])
        return predict_pairs(self._estimator._predictor, users, items, is_user_column, self._column)

    def _score_transformed(self, table: Table, shape: tuple[int, int]) -> np.ndarray:
        """A transformer can mix columns, so only the values show which depend on one side alone."""
        predictor = self._estimator._predictor
        schema = predictor.model.schema
        if len(schema.column_fields) < table.n_columns:  # one-hot columns are too many to compare
            return self._score_rows(table, shape)
        users, items = np.divmod(np.arange(table.n_rows), shape[1])
        is_user_column = np.zeros(table.n_columns, bool)
        for index in range(table.n_columns):
            is_user_column[index] = table.equals_at_rows(index, users * shape[1])
            if not (is_user_column[index] or table.equals_at_rows(index, items)):
                return self._score_rows(table, shape)
        if not can_predict_pairs(schema, is_user_column, shape):
            return self._score_rows(table, shape)
        user_table, item_table = table.take(np.flatnonzero(items == 0)), table.slice(0, shape[1])
        return predict_pairs(predictor, user_table, item_table, is_user_column, self._column)

    def _score_rows(self, table: Table, shape: tuple[int, int]) -> np.ndarray:
        predictor = self._estimator._predictor
        predictions = predictor.model.objective.predict(predictor.predict_logits(table))
        return predictions.numpy()[:, self._column].reshape(shape)


@contextmanager
def _isolate_candidates() -> Iterator[None]:
    """The context variable of the event features would not reach joblib's workers."""
    with treat_rows_as_candidates(), joblib.parallel_config("sequential"):
        yield


def _get_column_names(first_step: Any) -> list[Any]:
    names = getattr(first_step, "feature_names_in_", None)
    if isinstance(first_step, FieldEstimator):  # which also keeps names that are not strings
        names = first_step._model.schema.column_names
    if names is None:
        raise ValueError(
            f"{type(first_step).__name__} has no feature_names_in_, so its columns cannot be found "
            "in users and items. Fit it on a data frame whose column names are strings."
        )
    return list(names)


def _resolve_column(estimator: Any, output: Any) -> Any:
    """Return the column of the predictions, or None if only they can show how many there are."""
    if isinstance(estimator, FieldEstimator):
        objective = estimator._model.objective
        index, sign = objective.resolve_output(output)
        return int(sign > 0) if isinstance(objective.link, BinaryLink) else index
    classes = np.asarray(getattr(estimator, "classes_", [])).tolist()
    if output is None:
        return 1 if len(classes) == 2 else None
    return classes.index(output) if output in classes else output
