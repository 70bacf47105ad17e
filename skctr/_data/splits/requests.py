"""Detection of requests: rows that share some fields, and whose labels compete.

If one candidate of a request is clicked, the others are not. Statistics of anything that they share
then reveal a row's label, unless they exclude its whole request. The *request key* is the finest
grouping by field values within which the labels are negatively correlated.

``signals`` are always ``(n_signals, n_rows)`` labels in [0, 1].
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from skctr._data.factorization import FactorizedData
from skctr._data.fields.base import Field
from skctr._data.schema import Schema
from skctr._data.splits.dispersion import CRITICAL_Z_SCORE, Grouping
from skctr._data.splits.duplicates import detect_frequent_sets
from skctr._data.splits.row_hasher import RowHasher
from skctr._hashing import MULTIPLIER, factorize_keys, find_first_indices
from skctr._parallel import map_in_parallel

# These three bound the time of the search.
_MAX_TEST_ROWS = 2**15
_MAX_SCREENING_ROWS = 2**13  # to select the next field of a key
_N_SEARCH_STARTS = 3
_MAX_REQUEST_CO_OCCURRENCE = 0.25  # halfway between that of one request, 0, and of two, 0.5
_N_NUMERIC_BINS = 16
_N_PRECHECK_ROWS = 2**11
_EFFECT_SMOOTHING = 10  # in rows


@dataclass(frozen=True, eq=False)
class Requests:
    """The request key of a dataset. With no ``key_fields``, all rows are one request."""

    key_fields: list[int]  # indices of schema.fields
    hasher: RowHasher
    # Keys of many requests each, such as a returning user's. Their rows are assigned separately.
    recurring_keys: np.ndarray
    leaking_fields: list[int]  # id fields that folds cannot protect

    @classmethod
    def from_key_fields(cls, schema: Schema, key_fields: list[int]) -> Self:
        """Treat every key as one request, for rows that are too few to test."""
        return cls(key_fields, RowHasher.for_fields(schema, key_fields), np.empty(0, np.uint64), [])

    def identify(self, data: FactorizedData) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the rows whose request is identified, and their request keys."""
        keys = self.hasher(data)
        rows = np.flatnonzero(~np.isin(keys, self.recurring_keys))
        return rows, keys[rows]


class _Candidate(NamedTuple):
    """A grouping of some rows, by the values of ``fields``."""

    z_score: float
    fields: tuple[int, ...]
    rows: np.ndarray
    codes: np.ndarray


class RequestDetector:
    """Tests the labels of ``data``, with duplicate rows merged into one of their mean label.

    Otherwise replicas would hide the dependence, and the rows of an aggregated log, one per
    outcome, would look like a request.
    """

    def __init__(self, data: FactorizedData, signals: np.ndarray, schema: Schema) -> None:
        self._schema = schema
        # Of the fields that rows can share, for the first row of each duplicate set.
        self._field_codes: dict[int, np.ndarray] = {}
        row_keys = np.zeros(len(data), np.uint64)
        factorize = partial(_factorize_field, data, schema)
        fields = map_in_parallel(factorize, range(len(schema.fields)), len(data))
        for index, (codes, n_values) in enumerate(fields):
            if 1 < n_values < len(data):
                self._field_codes[index] = codes
            if n_values < len(data) or not _can_be_row_id(schema.fields[index]):
                row_keys += codes.view(np.uint32)
                row_keys *= MULTIPLIER
        set_codes = factorize_keys(row_keys)[0]
        self._data, self._rows = data, find_first_indices(set_codes)
        if len(self._rows) < len(data):
            for index, codes in self._field_codes.items():
                self._field_codes[index] = codes.take(self._rows)
        set_weights = np.bincount(set_codes, data.weights)
        self._signals = np.stack(
            [np.bincount(set_codes, data.weights * y) / set_weights for y in _to_events(signals)]
        )

    def find_key_fields(self) -> list[int]:
        """Return the fields of the request key, or ``[]`` if no grouping has competing labels.

        A key may need several fields, such as a user and a date, of which none is significant
        alone. The search starts from the field with the lowest z-score, and from those with the
        most groups, since the power of the test grows with their number.
        """
        candidates = list(map_in_parallel(self._sample_groups, self._field_codes, len(self._rows)))
        candidates.sort(key=lambda candidate: -candidate.codes.max(initial=0))
        starts = {
            candidate.fields: candidate
            for candidate in (*candidates[:_N_SEARCH_STARTS], *_select_best(candidates))
            if len(candidate.rows)
        }
        for best in _select_best([self._refine(start) for start in starts.values()]):
            if best.z_score < CRITICAL_Z_SCORE and self._is_unexplained(best):
                return sorted(best.fields)
        return []

    def describe_requests(self, key_fields: list[int], may_be_incomplete: bool) -> Requests:
        """Find the keys that do not identify one request, and the fields that leak as a result.

        ``may_be_incomplete`` is whether other rows of these requests may have been fitted on
        before. They are assumed to have been if the rows of a request are not consecutive.
        """
        hasher = RowHasher.for_fields(self._schema, key_fields)
        codes, keys = pd.factorize(hasher(self._data)[self._rows])
        grouping = Grouping(codes)
        is_recurring = grouping.compute_co_occurrence(self._signals) > _MAX_REQUEST_CO_OCCURRENCE
        if not self._is_determined_by_ids(hasher, len(keys)):
            is_recurring &= detect_frequent_sets(grouping.sizes)
        is_exposed = is_recurring[codes] | (may_be_incomplete and not _is_consecutive(codes))
        first_id_field = len(self._schema.fields) - len(self._schema.id_fields)
        leaking_fields = [
            index - first_id_field
            for index in key_fields
            if index >= first_id_field and self._is_underdispersed(index, is_exposed)
        ]
        leaking_fields = sorted({*leaking_fields, *list_history_key_fields(hasher)})
        return Requests(key_fields, hasher, keys[is_recurring], leaking_fields)

    def _sample_groups(self, index: int) -> _Candidate:
        """Test a field on a random sample of its groups that have at least two rows."""
        codes = self._field_codes[index]
        sizes = np.bincount(codes)
        groups = np.flatnonzero((sizes > 1) & (sizes < _MAX_TEST_ROWS))
        groups = np.random.default_rng(0).permutation(groups)
        groups = groups[sizes[groups].cumsum() <= _MAX_TEST_ROWS]
        new_codes = np.full(len(sizes), -1)
        new_codes[groups] = np.arange(len(groups))
        rows = np.flatnonzero((new_codes >= 0).take(codes))
        codes = new_codes[codes[rows]]
        z_score = Grouping(codes).compute_z_score(self._signals[:, rows]) if len(rows) else 0.0
        return _Candidate(z_score, (index,), rows, codes)

    def _refine(self, candidate: _Candidate) -> _Candidate:
        """Add fields to the key greedily, while they make the dependence (more) significant."""
        while True:
            fields = tuple(i for i in self._field_codes if self._is_constant(i, candidate))
            candidate = candidate._replace(fields=fields)
            n_groups = 1 + np.bincount(candidate.codes).cumsum().searchsorted(_MAX_SCREENING_ROWS)
            is_screened = candidate.codes < n_groups
            sample = candidate._replace(
                rows=candidate.rows[is_screened], codes=candidate.codes[is_screened]
            )
            z_scores = {
                index: self._add_field(sample, index).z_score
                for index in self._field_codes
                if index not in fields
            }
            if not z_scores:
                return candidate
            refined = self._add_field(candidate, min(z_scores, key=z_scores.__getitem__))
            if refined.z_score >= min(candidate.z_score, CRITICAL_Z_SCORE):
                return candidate
            candidate = refined

    def _is_constant(self, index: int, candidate: _Candidate) -> bool:
        """Return whether a field has one value within each group."""
        group_values = np.empty(candidate.codes.max() + 1, np.int32)
        for rows in slice(_N_PRECHECK_ROWS), slice(None):
            groups, values = candidate.codes[rows], self._field_codes[index][candidate.rows[rows]]
            group_values[groups] = values
            if not np.array_equal(group_values[groups], values):
                return False
        return True

    def _add_field(self, candidate: _Candidate, index: int) -> _Candidate:
        """Divide the groups by a field's values."""
        _, fields, rows, codes = candidate
        codes = pd.factorize(codes << 32 | self._field_codes[index][rows])[0]
        z_score = Grouping(codes).compute_z_score(self._signals[:, rows])
        return _Candidate(z_score, (*fields, index), rows, codes)

    def _is_unexplained(self, candidate: _Candidate) -> bool:
        """Return whether the dependence remains, given the main effects of the other fields.

        In a balanced panel, such as the same stores on every day, the days are underdispersed only
        because each contains the same mix of stores. The effects are cross-fitted by group.
        """
        signals, halves = self._signals[:, candidate.rows], candidate.codes % 2
        means = signals.mean(axis=1, keepdims=True)
        residuals, predictions = signals - means, np.zeros_like(signals)
        for index in self._field_codes.keys() - candidate.fields:
            codes = self._field_codes[index][candidate.rows]
            if not self._schema.fields[index].has_id:
                values = self._data.numbers[index][self._rows[candidate.rows]]
                codes = np.sort(values)[:: -(-len(values) // _N_NUMERIC_BINS)].searchsorted(values)
            cells = 2 * codes + halves
            counts = np.bincount(cells, minlength=cells.max() + 2) + _EFFECT_SMOOTHING
            for residual, prediction in zip(residuals, predictions, strict=True):
                effects = np.bincount(cells, residual, len(counts)) / counts
                residual -= effects[cells]
                prediction += effects[cells ^ 1]  # that of the other half
        return Grouping(candidate.codes).compute_z_score(signals, predictions) < CRITICAL_Z_SCORE

    def _is_determined_by_ids(self, hasher: RowHasher, n_keys: int) -> bool:
        """Return whether the key's single-valued id fields have under two keys per combination.

        Such a key, like a user in a city, can recur in new rows. If it were kept in one fold, no
        training row would be encoded from the other requests of its ids.
        """
        id_fields = tuple(index for index in hasher.id_fields if index not in self._data.multi_ids)
        return bool(id_fields) and 2 * len(pd.unique(RowHasher(id_fields)(self._data))) > n_keys

    def _is_underdispersed(self, index: int, is_selected: np.ndarray) -> bool:
        if index not in self._field_codes or not is_selected.any():
            return False
        grouping = Grouping(self._field_codes[index][is_selected])
        return grouping.compute_z_score(self._signals[:, is_selected]) < CRITICAL_Z_SCORE


def list_history_key_fields(key_hasher: RowHasher) -> tuple[int, ...]:
    """Return the id fields of a request key with both a history and another id, such as a user.

    A click extends the history, so the labels decide which rows share one. The statistics of the
    key's ids without those rows then reveal how many there are, and how soon a click comes.
    """
    n_histories = len({*key_hasher.history_fields} & {*key_hasher.id_fields})
    return key_hasher.id_fields if 0 < n_histories < len(key_hasher.id_fields) else ()


def _select_best(candidates: list[_Candidate]) -> list[_Candidate]:
    """Return the candidate with the lowest z-score, in a list that is empty if there is none."""
    return sorted(candidates, key=lambda candidate: candidate.z_score)[:1]


def _can_be_row_id(field: Field) -> bool:
    return not (field.dtype_family.startswith("float") or field.is_pooled or field.n_dense)


def _factorize_field(data: FactorizedData, schema: Schema, index: int) -> tuple[np.ndarray, int]:
    """Return the field's ``int32`` codes, and the number of distinct ones."""
    hasher = RowHasher.for_fields(schema, [index])
    if hasher.id_fields and not hasher.vector_slices and hasher.id_fields[0] not in data.multi_ids:
        codes = data.codes[hasher.id_fields[0]]
        return codes, int(np.count_nonzero(np.bincount(codes)))
    codes, keys = pd.factorize(hasher(data), size_hint=_MAX_TEST_ROWS)
    return codes.astype(np.int32), len(keys)


def _to_events(signals: np.ndarray) -> list[np.ndarray]:
    """Return indicators of each signal's rarer value or, if it is graded, also of its extremes."""
    events = []
    for signal in signals:
        is_highest, is_lowest = signal == signal.max(), signal == signal.min()
        is_binary = (is_highest | is_lowest).all()
        for indicator in (is_highest,) if is_binary else (is_highest, is_lowest):
            events.append(~indicator if indicator.mean() > 0.5 else indicator)
        if not is_binary:
            events.append(signal)
    return events


def _is_consecutive(codes: np.ndarray) -> bool:
    """Return whether most rows that repeat a code directly follow a row with that code."""
    n_repeats = len(codes) - codes.max() - 1
    return bool(2 * np.count_nonzero(codes[1:] == codes[:-1]) >= n_repeats)
