"""Approximate functional dependencies between id fields, such as headline → campaign."""

import numpy as np

from skctr._data.factorization import FactorizedData
from skctr._hashing import sort_codes

HIGH_CARDINALITY = 100
_MAX_FIELDS = 32
_MAX_ROWS = 20_000
_MIN_ROW_PAIRS = 30
_MAX_CARDINALITY_RATIO = 5


def find_functional_dependencies(data: FactorizedData, rng: np.random.Generator) -> list[list[int]]:
    """Return the ``[determinant, dependent]`` pairs among the high-cardinality id fields.

    Two rows with the same determinant id usually have the same dependent id. A dependent field
    with far fewer ids is excluded, because its id is rarely unseen when the determinant's is.
    """
    cardinalities = np.array([len(uniques.keys) for uniques in data.uniques])
    fields = np.argsort(-cardinalities)[:_MAX_FIELDS]
    fields = fields[cardinalities[fields] > HIGH_CARDINALITY]
    rows = rng.permutation(np.flatnonzero(data.mask_first_fragments()))[:_MAX_ROWS]
    codes = data.codes[np.ix_(fields, rows)]  # (n_fields, n_rows), with the rows shuffled
    chance_agreement = (codes[:, 1:] == codes[:, :-1]).sum(axis=1) / len(rows)
    min_agreement = (1 + chance_agreement) / 2

    dependencies = []
    for determinant, determinant_codes in zip(fields.tolist(), codes, strict=True):
        row_pairs = _pair_rows_by_id(determinant_codes)
        if len(row_pairs[0]) < _MIN_ROW_PAIRS:
            continue
        has_enough_ids = cardinalities[fields] * _MAX_CARDINALITY_RATIO > cardinalities[determinant]
        candidates = np.flatnonzero(has_enough_ids & (fields != determinant))
        left_codes, right_codes = (codes[candidates].take(rows, 1) for rows in row_pairs)
        is_dependent = (left_codes == right_codes).mean(axis=1) > min_agreement[candidates]
        dependents = fields[candidates[is_dependent]].tolist()
        dependencies += [[determinant, dependent] for dependent in dependents]
    return dependencies


def _pair_rows_by_id(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair each row with the next row that has the same code, except code 0 (missing)."""
    order = sort_codes(codes)[1]
    left_rows, right_rows = order[:-1], order[1:]
    is_pair = (codes[left_rows] == codes[right_rows]) & (codes[left_rows] != 0)
    return left_rows[is_pair], right_rows[is_pair]
