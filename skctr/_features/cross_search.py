"""Greedy forward selection of feature crosses, ranked by a score test."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import reduce
from itertools import batched, combinations

import numpy as np
import pandas as pd
from scipy.special import xlogy

from skctr._data.factorization import FactorizedData
from skctr._features.target_encoder import PRIOR_WEIGHT
from skctr._hashing import compact_codes
from skctr._parallel import map_in_parallel

# The caller subsamples to these limits. A cell is one row of one id field.
MAX_ROWS = 250_000
MAX_CELLS = 2**22

_MAX_CROSS_ORDER = 4  # fields per cross
_MAX_CANDIDATE_FIELDS = 40  # all pairs of them are scored
_MAX_MODELS = 3  # one logistic model per soft label
_SHORTLIST_SIZE = 10  # top candidates that are rescored after each selection
_L2_PENALTY = 10.0
_MIN_GAIN = 12.0  # p = 1/400 under a chi-squared distribution with 2 degrees of freedom
# Multiple-testing correction: the expected maximum gain of n null candidates is 2 * log(n).
_MIN_GAIN_PER_LOG_CANDIDATES = 4.0
# In a large table, many gains are significant but too small to justify another field.
_MIN_DEVIANCE_FRACTION = 0.0005
_BATCH_CELLS = 2**22  # rows times candidates times models, per batch
_MIN_NEWTON_GAIN = 1.0  # a Newton step must promise this reduction in deviance
_BLOCK_ROWS = 4096
_MAX_CODES_PER_ROW = 8  # a larger table of sums is slower than compacting the codes
_STEP_SIZES = [0.5**k for k in range(8)]  # for the backtracking line search

Cross = tuple[int, ...]  # sorted id field indices


def search_crosses(
    sample: FactorizedData,
    soft_labels: np.ndarray,
    duplicate_keys: np.ndarray,
    max_crosses: int,
    from_past: bool,
    request_keys: np.ndarray | None = None,
    leaking_fields: Collection[int] = (),
) -> list[Cross]:
    """Select up to ``max_crosses`` crosses of id fields, and return them in selection order.

    Each step adds the cross whose target encoding and count most reduce the deviance of a
    logistic regression on the numeric features, the id fields and the crosses selected so far.

    ``soft_labels`` is ``(n_labels, n_rows)``, with values in [0, 1]. Rows with equal
    ``duplicate_keys`` are merged into one weighted row. Target encodings are leave-one-out or,
    with ``from_past``, computed from the earlier quarters of the time-sorted rows.

    Rows with equal ``request_keys`` are left out together. ``leaking_fields`` can be crossed, but
    have only their count as a feature.
    """
    scorer = _CrossScorer(
        sample, soft_labels, duplicate_keys, from_past, request_keys, leaking_fields
    )
    fields = scorer.select_candidate_fields()
    gains = scorer.compute_gains(combinations(fields, 2))
    selected: list[Cross] = []
    expanded: set[Cross] = set()  # crosses whose supersets have been scored
    while len(selected) < max_crosses and gains:
        # Lazy greedy evaluation: gains mostly decrease as the model grows, so only the top
        # candidates are rescored.
        rescored: set[Cross] = set()
        while True:
            shortlist = sorted(gains, key=gains.__getitem__, reverse=True)[:_SHORTLIST_SIZE]
            best = shortlist[0]
            if best not in rescored:
                candidates = set(shortlist) - rescored
            elif best not in expanded and len(best) < _MAX_CROSS_ORDER and gains[best] > _MIN_GAIN:
                expanded.add(best)
                supersets = {tuple(sorted({*best, field})) for field in fields}
                candidates = supersets - {*gains, *selected}
            else:
                break
            gains |= scorer.compute_gains(sorted(candidates))
            rescored |= candidates
        threshold = max(
            _MIN_GAIN,
            _MIN_GAIN_PER_LOG_CANDIDATES * np.log(len(gains)),
            _MIN_DEVIANCE_FRACTION * scorer.scaled_deviance,
        )
        if gains.pop(best) < threshold:
            break
        selected.append(best)
        scorer.add_cross(best)
    return selected


class _LogisticModel:
    """L2-regularized binomial regression, with a score test for candidate features.

    ``positives`` is the soft label times ``weights``. Both are ``(n_rows,)``.
    """

    def __init__(self, positives: np.ndarray, weights: np.ndarray) -> None:
        self.positives = positives
        self.weights = weights
        self.prior = float((positives.sum() + 0.5) / (weights.sum() + 1))
        self.features = np.empty((0, len(positives)), np.float32)  # (n_features, n_rows)
        self.coefficients = np.empty(0, np.float32)
        self.dispersion = 1.0  # residual variance divided by binomial variance
        self._hessian = np.empty((0, 0))  # without the penalty
        self._set_logits(np.full_like(positives, np.log(self.prior / (1 - self.prior))))
        # The loss of a perfect fit, which is positive for soft labels and merged rows.
        counts = np.stack([positives, np.maximum(weights - positives, 0)])
        fractions = counts / np.maximum(counts.sum(axis=0), 1e-30)
        self._saturated_loss = -float(xlogy(counts, fractions).sum(dtype=np.float64))

    @property
    def deviance(self) -> float:
        return 2 * (self._compute_loss(self._logits) - self._saturated_loss)

    def add_features(self, features: list[np.ndarray], n_steps: int) -> None:
        """Append features and refit with up to ``n_steps`` Newton steps from the current fit."""
        n_old = len(self.features)
        X = self.features = np.vstack([self.features, *features], dtype=np.float32)
        self.coefficients = np.pad(self.coefficients, (0, len(X) - n_old))
        self._hessian = np.pad(self._hessian, (0, len(X) - n_old))
        self._hessian[n_old:] = (X[n_old:] * self.hessian_weights) @ X.T
        self._hessian[:, n_old:] = self._hessian[n_old:].T
        # The extra iteration computes the Newton step for the score test.
        for iteration in range(n_steps + 1):
            self.inverse_hessian = np.linalg.inv(self._hessian + _L2_PENALTY * np.eye(len(X)))
            gradient = X @ self.residuals - _L2_PENALTY * self.coefficients
            self.newton_step = self.inverse_hessian @ gradient
            if iteration == n_steps or gradient @ self.newton_step < _MIN_NEWTON_GAIN:
                return
            self._take_newton_step()
            self._hessian = _sum_blocks(self._compute_block_hessian, X.shape[1])

    def compute_gains(self, candidates: np.ndarray) -> np.ndarray:
        """Return each candidate's score statistic, which estimates its reduction in deviance.

        ``candidates`` is ``(n_candidates, 2, n_rows)``: a target encoding and a count feature.
        A leave-one-out encoding is lower on positive rows, so a negative coefficient indicates
        label leakage. Such a candidate gets the gain of its count feature alone.
        """

        def multiply_block(rows: slice) -> np.ndarray:
            block = candidates[..., rows]
            weighted = block * self.hessian_weights[rows]
            mixed = weighted.reshape(2 * len(block), -1) @ self.features[:, rows].T
            own = np.vecdot(weighted[:, :, None], block[:, None])
            return np.concatenate([own, mixed.reshape(len(block), 2, -1)], axis=2)

        products = _sum_blocks(multiply_block, len(self.weights))
        information, mixed_hessian = products[..., :2] + _L2_PENALTY * np.eye(2), products[..., 2:]
        # The Fisher information, conditional on the current features (a Schur complement).
        information -= mixed_hessian @ self.inverse_hessian @ mixed_hessian.mT
        gradient = candidates @ self.residuals - mixed_hessian @ self.newton_step
        coefficients = np.linalg.solve(information, gradient[..., None])[..., 0]
        joint_gains = np.vecdot(gradient, coefficients)
        count_gains = gradient[:, 1] ** 2 / information[:, 1, 1]
        return np.where(coefficients[:, 0] < 0, count_gains, joint_gains) / self.dispersion

    def _compute_block_hessian(self, rows: slice) -> np.ndarray:
        block = self.features[:, rows] * np.sqrt(self.hessian_weights[rows])
        return block @ block.T

    def _take_newton_step(self) -> None:
        """Take the largest step that reduces the loss. A full step can diverge on a rare class."""
        logit_step = self.newton_step.astype(np.float32) @ self.features

        def compute_objective(size: float) -> float:
            penalty = np.square(self.coefficients + size * self.newton_step).sum() / 2
            return self._compute_loss(self._logits + size * logit_step) + _L2_PENALTY * penalty

        initial = compute_objective(0)
        size = next((size for size in _STEP_SIZES if compute_objective(size) < initial), 0)
        self.coefficients += size * self.newton_step
        self._set_logits(self._logits + size * logit_step)

    def _set_logits(self, logits: np.ndarray) -> None:
        p = np.exp(-_softplus(-logits))
        # Keeps Newton steps from overshooting on rows with probabilities near 0 or 1.
        min_variance = self.prior * (1 - self.prior) / 20
        self._logits, self.residuals = logits, self.positives - self.weights * p
        self.hessian_weights = self.weights * np.maximum(p * (1 - p), min_variance)

    def _compute_loss(self, logits: np.ndarray) -> float:
        losses = self.weights * _softplus(logits) - self.positives * logits
        return float(losses.sum(dtype=np.float64))


class _CrossScorer:
    """Scores crosses on the deduplicated sample, with one logistic model per soft label."""

    def __init__(
        self,
        sample: FactorizedData,
        soft_labels: np.ndarray,
        duplicate_keys: np.ndarray,
        from_past: bool,
        request_keys: np.ndarray | None = None,
        leaking_fields: Collection[int] = (),
    ) -> None:
        # `inverse` maps sample rows to unique rows, and `unique_rows` maps them back.
        unique_keys, inverse = np.unique(duplicate_keys, return_inverse=True)
        unique_rows = np.empty(len(unique_keys), int)
        unique_rows[inverse] = np.arange(len(inverse))
        self.quarter_starts: list[int] = []  # of all but the first quarter
        if from_past:
            times = np.nan_to_num(sample.times[unique_rows], nan=-np.inf)
            order = np.argsort(times, kind="stable")
            times = times[order]
            unique_rows = unique_rows[order]
            inverse = np.argsort(order)[inverse]
            starts = times.searchsorted(times[[len(times) * k // 4 for k in (1, 2, 3)]])
            self.quarter_starts = np.unique(starts[starts > 0]).tolist()
        # The first quarter has no earlier rows to be encoded from.
        scored_rows = slice(self.quarter_starts[0] if self.quarter_starts else 0, None)

        self.n_rows = len(unique_rows)
        weights = np.bincount(inverse, sample.weights).astype(np.float32)
        self.models: list[_LogisticModel] = []
        # Per model, each row's positives and negatives relative to the prior. They are the real
        # and imaginary parts of one number, so that one scatter and one gather sum both.
        self.outcomes: list[np.ndarray] = []
        for labels in soft_labels[:_MAX_MODELS]:
            positives = np.bincount(inverse, sample.weights * labels).astype(np.float32)
            model = _LogisticModel(positives[scored_rows], weights[scored_rows])
            self.models.append(model)
            self.outcomes.append(
                positives / model.prior + 1j * (weights - positives) / (1 - model.prior)
            )
        self.field_codes = [compact_codes(codes[unique_rows]) for codes in sample.codes]
        self.requests = None
        if request_keys is not None:
            request_codes, unique_requests = pd.factorize(request_keys[unique_rows])
            self.requests = request_codes, len(unique_requests)
        encodings = self._encode_crosses([(field,) for field in range(len(sample.codes))])
        encodings[:, list(leaking_fields), 0] = 0
        numeric_features = sample.numbers.take(unique_rows[scored_rows], axis=1)
        for model, labels, features in zip(self.models, soft_labels, encodings, strict=False):
            intercept = np.ones_like(model.weights)
            model.add_features([intercept, numeric_features, *features], n_steps=4)
            if (labels % 1).any():  # fractional labels have less than binomial variance
                squared_error = model.residuals @ model.residuals
                model.dispersion = float(squared_error / model.hessian_weights.sum())

    @property
    def scaled_deviance(self) -> float:
        return float(np.mean([model.deviance / model.dispersion for model in self.models]))

    def select_candidate_fields(self) -> list[int]:
        """Return the fields whose target encodings covary most with the first soft label.

        Constant and nearly unique fields are skipped. Must be called before ``add_cross``.
        """
        fields = [
            field
            for field, (_, cardinality) in enumerate(self.field_codes)
            if 1 < cardinality < 0.9 * self.n_rows
        ]
        model = self.models[0]
        target_encodings = model.features[-2 * len(self.field_codes) :: 2]
        covariances = target_encodings @ (model.positives - model.weights * model.prior)
        fields.sort(key=lambda field: -covariances[field])
        return sorted(fields[:_MAX_CANDIDATE_FIELDS])

    def compute_gains(self, crosses: Iterable[Cross]) -> dict[Cross, float]:
        """Return the score statistic of each cross, averaged over the models."""
        gains: dict[Cross, float] = {}
        batch_size = 1 + _BATCH_CELLS // (self.n_rows * len(self.models))
        for batch in batched(crosses, batch_size, strict=False):
            encodings = zip(self.models, self._encode_crosses(batch), strict=True)
            model_gains = [model.compute_gains(candidates) for model, candidates in encodings]
            gains.update(zip(batch, np.mean(model_gains, axis=0).tolist(), strict=True))
        return gains

    def add_cross(self, cross: Cross) -> None:
        for model, features in zip(self.models, self._encode_crosses([cross]), strict=True):
            model.add_features(list(features), n_steps=2)

    def _encode_crosses(self, crosses: Sequence[Cross]) -> np.ndarray:
        """Return ``(n_models, n_crosses, 2, n_scored_rows)`` target encodings and log counts."""
        shape = len(self.models), len(crosses), 2, len(self.models[0].weights)
        features = np.empty(shape, np.float32)

        def encode_cross(index: int) -> None:
            codes = reduce(_combine_codes, [self.field_codes[field] for field in crosses[index]])
            for model, sums, (log_odds, log_counts) in zip(
                self.models, self._sum_other_rows(*codes), features[:, index], strict=True
            ):
                parts = sums.view(np.float32)
                parts += PRIOR_WEIGHT
                parts.clip(PRIOR_WEIGHT, np.inf, out=parts)  # against rounding errors
                np.log(sums.real / sums.imag, out=log_odds)  # as in compute_log_odds
                counts = sums.real * model.prior + sums.imag * (1 - model.prior)
                counts = np.log(counts + (1 - PRIOR_WEIGHT))
                np.multiply(counts - counts.mean(), 0.5, out=log_counts)

        list(map_in_parallel(encode_cross, range(len(crosses)), self.n_rows))
        return features

    def _sum_other_rows(self, codes: np.ndarray, cardinality: int) -> list[np.ndarray]:
        """For each model and scored row, sum ``outcomes`` over the other rows with the same code.

        If the rows are split into quarters, only earlier quarters are summed.
        """
        if self.quarter_starts:
            return [self._sum_earlier_rows(values, codes, cardinality) for values in self.outcomes]
        excluded = self.outcomes
        if self.requests is not None:
            cells = _combine_codes(self.requests, (codes, cardinality))
            excluded = [_sum_equal_rows(values, *cells) for values in self.outcomes]
        return [
            _sum_equal_rows(values, codes, cardinality) - own
            for values, own in zip(self.outcomes, excluded, strict=True)
        ]

    def _sum_earlier_rows(
        self, values: np.ndarray, codes: np.ndarray, cardinality: int
    ) -> np.ndarray:
        sums = np.zeros(cardinality, values.dtype)
        quarter_sums = []
        edges = [0, *self.quarter_starts, len(values)]
        for previous_start, start, stop in zip(edges, edges[1:], edges[2:], strict=False):
            np.add.at(sums, codes[previous_start:start], values[previous_start:start])
            quarter_sums.append(sums.take(codes[start:stop]))
        return np.concatenate(quarter_sums)


def _sum_equal_rows(values: np.ndarray, codes: np.ndarray, cardinality: int) -> np.ndarray:
    """For each row, sum ``values`` over the rows with its code, including itself."""
    sums = np.zeros(cardinality, values.dtype)
    np.add.at(sums, codes, values)
    return sums.take(codes)


def _combine_codes(
    left: tuple[np.ndarray, int], right: tuple[np.ndarray, int]
) -> tuple[np.ndarray, int]:
    """Return mixed-radix codes and their cardinality, compacted if most would be unused."""
    codes, cardinality = left[0] * right[1] + right[0], left[1] * right[1]
    is_dense = cardinality <= _MAX_CODES_PER_ROW * len(codes)
    return (codes, cardinality) if is_dense else compact_codes(codes)


def _sum_blocks(function: Callable[[slice], np.ndarray], n_rows: int) -> np.ndarray:
    """Sum ``function(rows)`` over blocks of rows whose temporary arrays stay in the cache."""
    blocks = [slice(start, start + _BLOCK_ROWS) for start in range(0, n_rows, _BLOCK_ROWS)]
    return np.sum(list(map_in_parallel(function, blocks, n_rows)), 0, np.float64)


def _softplus(logits: np.ndarray) -> np.ndarray:
    """Equal to ``np.logaddexp(0, logits)``, which is not vectorized."""
    return np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
