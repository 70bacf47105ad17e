"""Fitting the quantile transform of each numeric field on a sample of the training rows."""

import numpy as np

from skctr._data.schema import Schema
from skctr._data.splits.folds import Split
from skctr._features.quantile_transform import (
    QuantileTransform,
    anonymize_knots,
    fit_quantile_transform,
)
from skctr._parallel import map_in_parallel

_MAX_SAMPLE_ROWS = 100_000


def mask_raw_numbers(schema: Schema, uses_raw_numbers: bool) -> list[bool]:
    """Mark the fields to standardize. A monotonic field always needs quantile knots."""
    return [uses_raw_numbers and not field.monotonic_direction for field in schema.numeric_fields]


def fit_transforms(
    sample: Split,
    is_raw: list[bool],
    min_frequency: int,
    rng: np.random.Generator,
) -> list[QuantileTransform]:
    data, rows = sample.data, sample_training_rows(sample, _MAX_SAMPLE_ROWS, rng)
    weights = data.weights[rows]
    first_fragments = np.unique(data.row_indices[rows], return_index=True)[1]

    def fit_transform(field: int) -> QuantileTransform:
        values = data.numbers[field, rows]
        transform = fit_quantile_transform(values, weights, is_raw[field])
        if min_frequency > 1:
            return anonymize_knots(transform, values[first_fragments], min_frequency)
        return transform

    return list(map_in_parallel(fit_transform, range(len(is_raw)), len(rows)))


def sample_training_rows(split: Split, max_rows: int, rng: np.random.Generator) -> np.ndarray:
    rows = split.train_indices if len(split.train_indices) else np.arange(len(split.data))
    return rows if len(rows) <= max_rows else np.sort(rng.choice(rows, max_rows, replace=False))
