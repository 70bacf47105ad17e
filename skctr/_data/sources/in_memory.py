"""The row source of a table in memory."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from skctr._data.factorization import LabeledData
from skctr._data.sources.base import Chunks
from skctr._data.splits.groups import read_groups
from skctr._data.table import Table
from skctr._objectives.label_encoder import LabelEncoder
from skctr._objectives.label_validation import count_label_columns
from skctr._objectives.losses import Loss
from skctr._objectives.objective import Objective, make_label_encoder
from skctr._objectives.offsets import absorb_offsets, read_offsets, validate_offset_columns
from skctr._objectives.sample_weights import read_weights, validate_nonzero_weights


class InMemorySource:
    """A single chunk, of the rows with a positive weight.

    Without ``label_encoder``, that of ``loss`` is fitted on ``y``. A given one is updated, as one
    that has seen ``previous_weight``. ``validation_set`` is ``(X_val, y_val, sample_weight_val,
    groups_val, offset_val)``.
    """

    n_chunks = 1
    max_validation_fraction = math.inf
    validation_set_name = "X_val"

    def __init__(
        self,
        table: Table,
        y: Any,
        weights: Any,
        groups: Any,
        loss: Loss,
        *,
        offset: Any = None,
        label_encoder: LabelEncoder | None = None,
        previous_weight: float = 0.0,
        validation_set: tuple[Any, ...] = (None,) * 5,
    ) -> None:
        self._loss, self.has_offsets = loss, offset is not None
        label_encoder = label_encoder or make_label_encoder(loss, count_label_columns(y))
        weights = read_weights(weights, table.n_rows)
        validate_nonzero_weights(weights)
        labels, weights = label_encoder.read_weighted(y, weights)
        offsets = read_offsets(offset, loss, weights)
        labels, weights, offsets = absorb_offsets(loss, labels, weights, offsets)
        if label_encoder.n_outputs:
            label_encoder = label_encoder.update(labels, weights, previous_weight)
        else:
            label_encoder = label_encoder.fit(labels, weights, max(table.n_rows, weights.sum()))
        self.label_encoder = label_encoder
        group_keys = None if groups is None else read_groups(groups, table.n_rows)
        self._data = self._make_rows(
            table, label_encoder.encode(labels), weights, offsets, group_keys
        )
        self.n_rows = len(self._data.y)
        self.validation_set = self._read_validation_set(table, *validation_set)

    def read_chunks(self) -> Iterator[LabeledData]:
        yield self._data

    def cache_chunks[T](self, values: Iterator[T]) -> Chunks[T]:
        return Chunks(1, lambda: values)

    def _read_validation_set(
        self, train_table: Table, X: Any, y: Any, weights: Any, groups: Any, offset: Any
    ) -> LabeledData | None:
        if all(value is None for value in (X, y, weights, groups, offset)):
            return None
        if X is None:
            raise ValueError(
                "y_val, sample_weight_val, groups_val or offset_val was passed without X_val. Pass "
                "X_val too."
            )
        if (offset is not None) != self.has_offsets:
            raise ValueError("With X_val, pass both offset and offset_val, or neither.")
        table = Table(X)
        if _describe_layout(table) != _describe_layout(train_table):
            raise ValueError(
                f"X_val must have the same container and columns as X, but X_val is {table} and X "
                f"is {train_table}. In a Pipeline, pass both untransformed, and keep X_val in its "
                "transform_input."
            )
        weights = read_weights(weights, table.n_rows, "sample_weight_val")
        validate_nonzero_weights(weights, "The weights in sample_weight_val")
        labels, weights = self.label_encoder.read_weighted(y, weights, "y_val")
        validate_nonzero_weights(weights, "The weights of the labeled rows of y_val")
        offsets = read_offsets(offset, self._loss, weights, "offset_val")
        labels, weights, offsets = absorb_offsets(self._loss, labels, weights, offsets)
        keys = None if groups is None else read_groups(groups, table.n_rows, "groups_val")
        y = self.label_encoder.encode(labels, "y_val")
        return self._make_rows(table, y, weights, offsets, keys)

    def _make_rows(
        self,
        table: Table,
        y: np.ndarray,
        weights: np.ndarray,
        offsets: np.ndarray | None,
        groups: np.ndarray | None,
    ) -> LabeledData:
        """Drop the rows of weight 0. The others are renumbered, so that those have no influence."""
        encoder = self.label_encoder
        validate_offset_columns(offsets, encoder.n_outputs, Objective(self._loss, encoder).link)
        data = LabeledData(table, y, weights, np.arange(len(y)), groups, offsets)
        data = data.drop_zero_weights()
        return data._replace(row_indices=np.arange(len(data.y)))


def _describe_layout(table: Table) -> tuple[str, str, int]:
    return table.container, str(table.column_names), table.n_columns
