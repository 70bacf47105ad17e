"""Selection of the time column, and its division into time bins."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from skctr._data.factorization import FactorizedData, LabeledData
from skctr._data.fields.numeric import NumericField
from skctr._data.fields.temporal import CalendarField, DurationField, TimestampField
from skctr._data.schema import Schema
from skctr._data.table import Table
from skctr._data.time_range import MAX_OUTLIER_FRACTION, MAX_PAUSE, MIN_COUNT, TimeRange

N_TIME_BINS = 32  # one per bit of a uint32 mask
MAX_LAG_FRACTION = 0.25  # the longest simulated forecast horizon, relative to the elapsed time


@dataclass(frozen=True)
class TimeColumn:
    number_index: int | None  # among the numeric fields, or None if the row order is the time
    end: float  # the latest time of the first fit: rows after it are out-of-time
    valid_range: TimeRange | None = None  # of all fits so far; None for the row order

    def assign_times(self, data: FactorizedData) -> FactorizedData:
        """Set ``data.times`` to the column's values, with NaN for outliers."""
        assert self.valid_range is not None
        numbers, values = data.numbers, data.numbers[self.number_index]
        # A row with an early outlier is predicted in-time, so that value remains a feature. One
        # with a late outlier never is, and would only distort the embedding of the latest times.
        if (is_late := values > self.valid_range.upper).any():
            numbers = numbers.copy()
            numbers[self.number_index, is_late] = np.nan
        return replace(data, numbers=numbers, times=self.valid_range.mask_outliers(values))

    def update_range(self, schema: Schema, data: LabeledData) -> TimeColumn:
        """Extend ``valid_range`` to the valid times of a ``partial_fit`` call."""
        if self.valid_range is None:
            return self
        times = read_times(schema, self, data.table)[data.weights > 0]
        return replace(self, valid_range=self.valid_range.update(times))

    def is_timestamp(self, schema: Schema) -> bool:
        return self.number_index is not None and isinstance(
            schema.fields[self.number_index], TimestampField
        )


class TimeBins(NamedTuple):
    """Bin ``i`` spans ``starts[i]`` to ``starts[i + 1]``, and the last bin ends at ``end``."""

    starts: np.ndarray
    end: float

    @classmethod
    def from_quantiles(cls, times: np.ndarray) -> TimeBins:
        """Return up to ``N_TIME_BINS`` equal-frequency bins."""
        quantiles = np.arange(N_TIME_BINS) / N_TIME_BINS
        starts = np.unique(np.quantile(times, quantiles, method="lower"))
        return cls(starts, float(times.max()))

    @classmethod
    def continue_from(cls, start: float, now: float, times: np.ndarray) -> TimeBins:
        """Return bins from ``now`` to the latest of ``times``, for an incremental fit.

        Their width is that of ``N_TIME_BINS`` equal-width bins over all the time since ``start``.
        """
        end = max(now, float(times.max())) if len(times) else now
        starts = np.unique(now + (end - start) / N_TIME_BINS * np.arange(N_TIME_BINS))
        return cls(starts[starts <= end], end)

    def assign(self, times: np.ndarray) -> np.ndarray:
        """Return the bin index of each time. Missing times go to bin 0."""
        return self.starts[1:].searchsorted(np.nan_to_num(times, nan=-np.inf), side="right")


def sample_cutoffs(time_bins: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return each row's time bin minus a random lag, which simulates a forecast horizon.

    A row's target encodings use only the bins strictly before its cutoff.
    """
    lags = (rng.random(len(time_bins)) * MAX_LAG_FRACTION * time_bins).astype(np.int64)
    return time_bins - lags


def apply_time_column(schema: Schema, time_column: Any) -> tuple[Schema, int | None]:
    """Validate the ``time_column`` parameter, and make that column a numeric-only field.

    Return the new schema and the column index, which is None for None and ``"auto"``.
    """
    if time_column is None or (isinstance(time_column, str) and time_column == "auto"):
        return schema, None
    names = schema.column_names or []
    index = names.index(time_column) if time_column in names else time_column
    if not isinstance(index, int | np.integer) or not -schema.n_columns <= index < schema.n_columns:
        raise ValueError(
            f"time_column={time_column!r} is not a column of X. Pass a DataFrame column name, or "
            f"a column index below {schema.n_columns}."
        )
    index = int(index) % schema.n_columns
    time_field = next(
        field for field in reversed(schema.column_fields) if field.column_index <= index
    )
    if not isinstance(time_field, TimestampField | DurationField | NumericField):
        raise ValueError(
            f"time_column={time_column!r} is read as {time_field.dtype_family}, but must hold "
            "timestamps or numbers. Convert it first, for example with "
            "pd.to_datetime(..., format=...)."
        )
    if time_field.monotonic_direction:
        raise ValueError(
            f"monotonic_cst constrains the column {time_field.name!r}, which is the time_column. "
            "Out-of-time rows are predicted by a separate network, so the constraint cannot hold. "
            "Drop the column from monotonic_cst, or pass another time_column."
        )
    numeric_field = replace(time_field, has_id=False, has_number=True)
    fields = [numeric_field if field is time_field else field for field in schema.fields]
    return Schema(fields, schema.column_names), index


def detect_time_column(
    schema: Schema, sample: FactorizedData, column_index: int | None, is_auto: bool
) -> TimeColumn | None:
    """Return the column at ``column_index`` or, if ``is_auto``, the likeliest event timestamp."""
    candidates: dict[TimeColumn, np.ndarray] = {}
    for number_index, field in enumerate(schema.numeric_fields):
        is_specified = field.column_index == column_index
        is_timestamp = isinstance(field, TimestampField)
        if is_specified or (is_auto and is_timestamp):
            values = sample.numbers[number_index]
            if np.isfinite(values).sum() >= (1 if is_specified else len(sample) / 2):
                valid_range = TimeRange.estimate(values, is_timestamp)
                times = valid_range.mask_outliers(values)
                candidates[TimeColumn(number_index, float(np.nanmax(times)), valid_range)] = times
    if len(candidates) < 2:
        return next(iter(candidates), None)
    return _select_event_time(schema, sample, candidates)


def _select_event_time(
    schema: Schema, sample: FactorizedData, candidates: dict[TimeColumn, np.ndarray]
) -> TimeColumn:
    """Tell the time of the event from dates such as a birth, a sign-up or a deadline.

    A log is written in the order of the event time, has many times for one entity, and is a window
    on that time, which other dates extend beyond. Each of the three can mislead, as in a table that
    is sorted by customer, so the column with the most of them wins. Ties go by that order.
    """
    candidates = {
        column: times
        for column, times in candidates.items()
        if not any(_is_derived_from(times, other) for other in candidates.values())
    } or candidates
    # A constant is either the date of a one-day log, or no event time. The other spans decide.
    spans = {
        column: column.end - np.nanmin(times) or MAX_PAUSE for column, times in candidates.items()
    }
    id_codes = [
        sample.codes[index]
        for index, field in enumerate(schema.id_fields)
        if not isinstance(field, CalendarField)
    ]
    row_order = np.argsort(sample.row_indices)  # fit_dataset shuffles the rows

    def compute_rank(column: TimeColumn) -> tuple[float, ...]:
        times = candidates[column]
        votes = (
            _is_ordered(times[row_order]),
            not _is_entity_attribute(times, id_codes),
            bool(spans[column] == min(spans.values())),
        )
        return sum(votes), *votes, -spans[column]

    return max(candidates, key=compute_rank)


def _is_derived_from(times: np.ndarray, source: np.ndarray) -> bool:
    """Return whether ``times`` is ``source`` rounded or delayed, as its week or a due date is."""
    is_present = ~np.isnan(times + source)
    if times is source or not is_present.any():
        return False
    order = np.lexsort((times[is_present], source[is_present]))
    times, source = times[is_present][order], source[is_present][order]
    steps, source_steps = np.diff(times), np.diff(source)
    if not steps.any() or (steps < 0).any() or steps[source_steps == 0].any():
        return False
    return bool(np.count_nonzero(steps) < np.count_nonzero(source_steps) or times[0] > source[0])


def _is_ordered(times: np.ndarray) -> bool:
    """Return whether nearly all steps between consecutive rows have the same sign."""
    steps = np.diff(times[~np.isnan(times)])
    n_reversals = min((steps < 0).sum(), (steps > 0).sum())
    return bool(n_reversals < MAX_OUTLIER_FRACTION * np.count_nonzero(steps))


def _is_entity_attribute(times: np.ndarray, id_codes: list[np.ndarray]) -> bool:
    """Return whether, in some id field, nearly all rows that repeat an id also repeat its time."""
    is_present = ~np.isnan(times)
    gaps = np.diff(np.unique(times[is_present]))
    if not len(gaps):
        return False
    is_regular = np.median(gaps) == gaps.min()
    for codes in id_codes:
        has_id = is_present & (codes > 0)
        codes, values = codes[has_id], times[has_id]
        n_ids = np.count_nonzero(np.bincount(codes))
        # One id for each of consecutive dates is a day number, and a few repeats may be chance.
        if (is_regular and n_ids == len(gaps) + 1) or len(codes) - n_ids < MIN_COUNT:
            continue
        time_by_id = np.empty(codes.max() + 1)
        time_by_id[codes] = values
        if (time_by_id[codes] != values).sum() < MAX_OUTLIER_FRACTION * (len(codes) - n_ids):
            return True
    return False


def read_times(schema: Schema, time_column: TimeColumn, table: Table) -> np.ndarray:
    assert time_column.number_index is not None
    return np.asarray(schema.fields[time_column.number_index].read(table).numbers)
