"""Detection of the rows that are passed to ``partial_fit`` more than once.

A row whose fingerprint is stored is either a replay, or an independent row with equal values. The
Good-Turing estimate separates the two: if ``f1`` fingerprints have been counted once and ``f2``
twice, the odds of an independent row matching one of the ``f1``, against matching none at all, are
``2 f2 : f1``. Matches in significant excess of these odds are replays.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import betaln, comb

from skctr._hashing import factorize_keys, find_first_indices

LABEL_BITS = 4  # the low bits of a 32-bit fingerprint; the others hash the features
# Of each of the two tables. At 5 bytes a fingerprint, they add about 8% to the saved weights.
_MIN_CAPACITY, _MAX_CAPACITY, _WEIGHTS_PER_FINGERPRINT = 2**9, 2**14, 32
_SIGNIFICANCE = 1e-3
_WINDOW_SIZE = 32  # of consecutive rows that are tested together
_MAX_KEY = 2**32 - 1
_MAX_COUNT = 3  # the estimate distinguishes only 1, 2 and more


class Replays(NamedTuple):
    """One entry per row of a ``partial_fit`` call."""

    probabilities: np.ndarray  # that the model has already counted the row
    allows_duplicate: np.ndarray  # whether an earlier row with equal features can be independent
    has_conflict: np.ndarray  # whether its features are stored, but only with other labels


def make_fingerprints(feature_keys: np.ndarray, label_codes: np.ndarray) -> np.ndarray:
    """Truncate 64-bit hashes so far that many possible rows share each fingerprint."""
    features = (feature_keys >> np.uint64(32 + LABEL_BITS)).astype(np.uint32)
    return features << LABEL_BITS | (label_codes % 2**LABEL_BITS).astype(np.uint32)


@dataclass(frozen=True)
class FingerprintTable:
    keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint32))  # unique
    counts: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))  # of independent rows
    # Whether each of the last tested rows matched, so that a window can span several calls.
    match_history: np.ndarray = field(default_factory=lambda: np.empty(0, bool))

    def add(self, keys: np.ndarray, counts: np.ndarray) -> Self:
        """Return a table in which the new ones among ``keys`` come last."""
        codes, unique_keys = factorize_keys(np.append(self.keys, keys))
        totals = np.bincount(codes, np.append(self.counts, counts)).clip(0, _MAX_COUNT)
        return replace(self, keys=unique_keys, counts=totals.astype(np.uint8))

    def take(self, indices: np.ndarray | slice) -> Self:
        return replace(self, keys=self.keys[indices], counts=self.counts[indices])

    def detect_replays(self, keys: np.ndarray) -> tuple[Replays, Self]:
        """Also return the table with its ``match_history`` extended.

        A frequent fingerprint is no evidence, so its row follows the tested rows next to it.
        """
        codes, unique_keys = pd.factorize(keys)
        counts, is_known, has_duplicates = self._look_up(unique_keys, len(keys))
        has_conflict = is_known & (counts == 0)
        first_rows = find_first_indices(codes)
        tested_rows, is_match = first_rows[counts <= 1], counts[counts <= 1] == 1
        history = np.append(self.match_history, is_match)

        n_singletons = int(np.count_nonzero(self.counts == 1))
        n_pairs = np.count_nonzero(self.counts == 2) + np.count_nonzero(has_conflict)
        # The last term is a prior, for a table whose rows are almost all frequent.
        chance_weight = 2 * n_pairs + 1 - n_singletons / len(self.keys) if len(self.keys) else 0
        excess = np.zeros(len(is_match))
        is_unique = chance_weight < _SIGNIFICANCE * n_singletons
        if is_unique:
            excess[:], has_duplicates = 1, False
        elif is_match.any():
            excess = _estimate_excess(history, chance_weight, n_singletons)[-len(is_match) :]

        probabilities, allows_duplicate = np.zeros(len(keys)), np.full(len(keys), has_duplicates)
        if len(tested_rows):
            rows = np.arange(len(keys))
            probabilities = np.interp(rows, tested_rows, excess * is_match)
            is_decided = counts[codes] <= is_unique  # also for the later rows with that key
            probabilities = np.where(is_decided, probabilities[first_rows[codes]], probabilities)
            allows_duplicate &= np.interp(rows, tested_rows, excess) == 0
        table = replace(self, match_history=history[1 - _WINDOW_SIZE :].copy())
        return Replays(probabilities, allows_duplicate, has_conflict[codes]), table

    def _look_up(self, unique_keys: np.ndarray, n_rows: int) -> tuple[np.ndarray, np.ndarray, bool]:
        """Return each key's count, whether its features are stored, and whether rows can recur.

        Features that recur by chance between calls also recur within a large enough call. If they
        do not, the rows were sent again, even if with corrected labels.
        """
        codes = pd.factorize(np.append(unique_keys, self.keys) >> LABEL_BITS)[0]
        feature_codes, indices = codes[: len(unique_keys)], codes[len(unique_keys) :]
        n_features = feature_codes.max() + 1
        known = np.flatnonzero(indices < n_features)
        counts_by_label = np.zeros((n_features, 2**LABEL_BITS), np.uint8)
        counts_by_label[indices[known], self.keys[known] % 2**LABEL_BITS] = self.counts[known]
        is_known = counts_by_label.any(axis=1)
        n_stored = int(self.counts.sum(dtype=np.int64))
        n_expected_duplicates = is_known.sum() * (n_rows - 1) / max(2 * n_stored, 1)
        has_duplicates = n_features < n_rows or np.exp(-n_expected_duplicates) > _SIGNIFICANCE
        counts = counts_by_label[feature_codes, unique_keys % 2**LABEL_BITS]
        return counts, is_known[feature_codes], bool(has_duplicates)


@dataclass(frozen=True)
class SeenSampleSketch:
    """The fingerprints of all recent rows, and of a uniform (bottom-k) sample of the older ones."""

    recent: FingerprintTable = FingerprintTable()
    older: FingerprintTable = FingerprintTable()
    max_older_key: int = _MAX_KEY  # the sample holds every older fingerprint up to this one
    last_probability: float = 0.0  # that the last row within the sample's range was a replay

    @classmethod
    def from_rows(cls, keys: np.ndarray, has_conflict: np.ndarray) -> SeenSampleSketch:
        """``keys`` are of independent rows. Equal features with two labels count as a pair."""
        sketch = cls(FingerprintTable().add(keys, 1 + has_conflict))._evict(_MAX_CAPACITY)
        recent, older = map(_count_conflicts, (sketch.recent, sketch.older))
        return replace(sketch, recent=recent, older=older)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """The inverse of ``dataclasses.asdict``."""
        tables: dict[str, Any] = {
            name: FingerprintTable(**state.get(name, {})) for name in ("recent", "older")
        }
        return cls(**state | tables)

    def detect_replays(self, keys: np.ndarray) -> tuple[Replays, Self]:
        """Also return the sketch with its test state advanced. The rows are not inserted.

        A row that is neither recent nor in the sample's range follows the sampled rows next to it.
        """
        replays, recent = self.recent.detect_replays(keys)
        sketch = replace(self, recent=recent)
        if not len(self.older.keys):
            return replays, sketch
        rows = np.flatnonzero((keys <= self.max_older_key) & (replays.probabilities < 0.5))
        probabilities = np.full(len(keys), self.last_probability)
        if len(rows):
            sampled, older = self.older.detect_replays(keys[rows])
            sketch = replace(sketch, older=older, last_probability=float(sampled.probabilities[-1]))
            probabilities = np.interp(
                np.arange(len(keys)),
                np.append(-1, rows),
                np.append(self.last_probability, sampled.probabilities),
            )
            replays.has_conflict[rows] |= sampled.has_conflict
        # An inferred replay is never certain, so that its ids still reach the vocabulary.
        probabilities[keys > self.max_older_key] *= 1 - _SIGNIFICANCE
        probabilities = np.maximum(probabilities, replays.probabilities)
        allows_duplicate = replays.allows_duplicate & (probabilities == 0)
        return Replays(probabilities, allows_duplicate, replays.has_conflict), sketch

    def merge(self, later: SeenSampleSketch) -> Self:
        """Return the sketch of the union, with the test state of ``self``."""
        older, max_key = self.older, min(self.max_older_key, later.max_older_key)
        if len(later.older.keys):
            older = older.add(later.older.keys, later.older.counts)
            older = older.take(older.keys <= max_key)
        recent = self.recent.add(later.recent.keys, later.recent.counts)
        sketch = replace(self, recent=recent, older=older, max_older_key=max_key)
        return sketch._evict(_MAX_CAPACITY)

    def shrink(self, n_weights: int) -> Self:
        """Return a sketch that is small beside a model of ``n_weights`` weights."""
        capacity = n_weights // _WEIGHTS_PER_FINGERPRINT
        return self._evict(min(max(capacity, _MIN_CAPACITY), _MAX_CAPACITY))

    def _evict(self, capacity: int) -> Self:
        n_evicted = max(0, len(self.recent.keys) - capacity)
        evicted, older, max_key = self.recent.take(slice(n_evicted)), self.older, self.max_older_key
        max_key = _limit_range(evicted.keys, capacity, max_key)
        if (is_sampled := evicted.keys <= max_key).any():
            older = older.add(evicted.keys[is_sampled], evicted.counts[is_sampled])
        max_key = _limit_range(older.keys, capacity, max_key)
        recent = self.recent.take(np.arange(n_evicted, len(self.recent.keys)))
        older = older.take(older.keys <= max_key)
        return replace(self, recent=recent, older=older, max_older_key=max_key)


def _limit_range(keys: np.ndarray, capacity: int, max_key: int) -> int:
    """Lower ``max_key`` until at most ``capacity`` of the unique ``keys`` are within it."""
    if len(keys) <= capacity:
        return max_key
    return min(max_key, int(np.partition(keys, capacity - 1)[capacity - 1]))


def _count_conflicts(table: FingerprintTable) -> FingerprintTable:
    codes = pd.factorize(table.keys >> LABEL_BITS)[0]
    has_conflict = np.bincount(codes)[codes] > 1
    return replace(table, counts=np.maximum(table.counts, 1 + has_conflict.astype(np.uint8)))


def _estimate_excess(is_match: np.ndarray, chance_weight: float, novel_weight: float) -> np.ndarray:
    """Return, around each row, the fraction of the matches that chance does not explain.

    It is 0 unless the window that ends at the row, or the one that starts at it, is significant in
    a beta-binomial test whose prior odds of a match are ``chance_weight : novel_weight``.
    """
    sizes = np.arange(_WINDOW_SIZE + 1)
    n_misses = (sizes[:, None] - sizes).clip(0)
    log_probabilities = betaln(chance_weight + sizes, novel_weight + n_misses)
    log_probabilities -= betaln(chance_weight, novel_weight)
    probabilities = comb(sizes[:, None], sizes) * np.exp(log_probabilities)
    p_values = probabilities[:, ::-1].cumsum(axis=1)[:, ::-1]  # by window size and match count
    excess = (1 - n_misses * chance_weight / novel_weight / sizes.clip(1)).clip(0)
    excess *= p_values < _SIGNIFICANCE

    padded = np.pad([np.ones_like(is_match), is_match], ((0, 0), (_WINDOW_SIZE - 1,) * 2))
    by_window = excess[*sliding_window_view(padded, _WINDOW_SIZE, axis=1).sum(axis=2)]
    return np.maximum(by_window[: len(is_match)], by_window[_WINDOW_SIZE - 1 :])
