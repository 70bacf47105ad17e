"""The range of valid times in a log, which excludes sentinels and mistyped years.

Such outliers are a small fraction of the rows, so they are either much sparser than the log, or
one repeated value far from it. The range therefore starts from the central rows, and extends as far
as maximizes the excess mass: the number of rows, minus the number that outliers could account for.
"""

from dataclasses import dataclass, replace

import numpy as np

MAX_OUTLIER_FRACTION = 0.1  # of the rows on each side, and of the log's rate
_SECONDS_PER_DAY = 86_400
_HALF_YEAR = 183 * _SECONDS_PER_DAY  # a time that is off by less has the right year
MAX_PAUSE = _HALF_YEAR / MAX_OUTLIER_FRACTION
MIN_COUNT = round(1 / MAX_OUTLIER_FRACTION)  # fewer rows or calls may be outliers by chance
_N_WINDOWS = 32  # in the central rows' time span
# Codes for "unknown" in a numeric column that are too close to valid times to be told by distance.
_NUMERIC_SENTINELS = (-1, 19000101, 19700101)


@dataclass(frozen=True)
class TimeRange:
    """The bounds lie between rows, so that a saved model does not reveal the time of one."""

    lower: float
    upper: float
    is_timestamp: bool  # otherwise the unit is unknown
    row_rate: float  # rows per unit of time, outside pauses
    window: float  # a longer interval without rows is a pause
    max_ties: int  # the most rows that share one of the central times
    # Consecutive updates without a valid time whose median has advanced, and the last median.
    n_rejected_updates: int = 0
    rejected_time: float = 0.0

    @classmethod
    def estimate(cls, times: np.ndarray, is_timestamp: bool) -> TimeRange:
        """``times`` must have a finite value."""
        return cls._from_central_rows(times, is_timestamp)._extend(times)

    def mask_outliers(self, times: np.ndarray) -> np.ndarray:
        """Return ``times`` with NaN outside the range."""
        return np.where((times >= self.lower) & (times <= self.upper), times, np.nan)

    def update(self, times: np.ndarray) -> TimeRange:
        """Return the range after a ``partial_fit`` call, which may have any size and any rate."""
        times = times[np.isfinite(times) & ~np.isin(times, _NUMERIC_SENTINELS)]
        distances = np.maximum(self.lower - times, times - self.upper)
        if (distances <= 0).all():
            return replace(self, n_rejected_updates=0) if len(times) else self
        is_near = (distances <= 0) | ((distances <= self._reach) & (times != 0))
        if is_near.any():
            central = self._from_central_rows(times[is_near], self.is_timestamp)
            extended = central._extend(times)
        else:
            extended = self._extend(times)
        if np.isnan(extended.mask_outliers(times)).all():
            return self._reject_update(times)
        lower, upper = min(self.lower, extended.lower), max(self.upper, extended.upper)
        return replace(self, lower=lower, upper=upper, n_rejected_updates=0)

    @classmethod
    def _from_central_rows(cls, times: np.ndarray, is_timestamp: bool) -> TimeRange:
        times = np.sort(times[np.isfinite(times)])
        n_trimmed = int(MAX_OUTLIER_FRACTION * len(times))
        central = times[n_trimmed : len(times) - n_trimmed]
        values, counts = np.unique(central, return_counts=True)
        gaps = np.diff(values)
        window = _SECONDS_PER_DAY if is_timestamp else 1.0
        if len(gaps):
            resolution = np.quantile(gaps, 1 - MAX_OUTLIER_FRACTION, method="higher")
            n_windows = min(_N_WINDOWS, len(central) * MAX_OUTLIER_FRACTION / MIN_COUNT)
            window = np.inf
            for _ in range(3):  # each pass shortens the pauses, which would inflate the window
                window = max(resolution, gaps.clip(max=window).sum() / n_windows)
        row_rate = len(central) / (gaps.clip(max=window).sum() or window)
        lower, upper = values[[0, -1]].tolist()
        return cls(lower, upper, is_timestamp, float(row_rate), float(window), int(counts.max()))

    @property
    def _reach(self) -> float:
        """The distance from the range within which the log may continue at any rate."""
        if self.is_timestamp:
            return max(_HALF_YEAR, self.window)
        # 1% of a time since 1970 is about half a year, in any unit.
        return max(self.upper - self.lower, abs(self.upper) / 100, self.window)

    def _extend(self, times: np.ndarray) -> TimeRange:
        values, counts = np.unique(times[np.isfinite(times)], return_counts=True)
        # A repeated value is no evidence of a dense log, nor is 0, which may mean "unknown".
        counts = np.where(values == 0, 0, counts.clip(max=self.max_ties))
        counts[np.isin(values, _NUMERIC_SENTINELS)] = -1
        lower = -self._find_bound(-self.lower, -values[::-1], counts[::-1])
        return replace(self, lower=lower, upper=self._find_bound(self.upper, values, counts))

    def _find_bound(self, start: float, values: np.ndarray, counts: np.ndarray) -> float:
        """Return the upper bound, at least ``start``. A value of negative count cannot set it."""
        row_totals = np.append(0, counts.clip(0).cumsum())
        is_candidate = (values > start) & (counts >= 0)
        tail, tail_counts = np.append(start, values[is_candidate]), counts[is_candidate]
        gaps = np.append(np.diff(tail), np.inf)

        # A pause counts as one window, so that a burst is judged by its own rate.
        durations = gaps[:-1].clip(max=self.window)
        durations[gaps[:-1] > self._reach / MAX_OUTLIER_FRACTION] = np.inf
        last = _maximize_excess_mass(tail_counts, durations, self.row_rate)

        # Until the next pause, a log may fade gradually, so the rate is that of its last window.
        before_pause = last + int((gaps[last:] > self.window).argmax())
        while last < before_pause:
            window_indices = values.searchsorted([tail[last] - self.window, tail[last]], "right")
            rate = np.ptp(row_totals[window_indices]) / self.window
            following = slice(last, before_pause)
            if not (
                n_added := _maximize_excess_mass(tail_counts[following], gaps[following], rate)
            ):
                break
            last += n_added

        # It may also end in a quiet period, such as a night. Mistyped years would go on for a year,
        # and resume soon after a pause.
        if tail[before_pause] - tail[last] <= min(self._reach, gaps[before_pause]):
            last = before_pause

        # The margin admits the rows of other chunks.
        end = tail[last]
        next_value = values[values > end].min(initial=np.inf)
        return float(min(_round_up(end + self.window / 2, self.window), (end + next_value) / 2))

    def _reject_update(self, times: np.ndarray) -> TimeRange:
        """A sentinel is constant, so times that keep advancing are a log that has resumed."""
        median = _round_up(np.quantile(times, 0.5, method="lower"), 1 / self.row_rate)
        if not self.n_rejected_updates or median < self.rejected_time or median < self.upper:
            return replace(self, n_rejected_updates=1, rejected_time=median)
        n_updates = self.n_rejected_updates + (median > self.rejected_time)
        if n_updates < MIN_COUNT:
            return replace(self, n_rejected_updates=n_updates, rejected_time=median)
        return replace(self, upper=self.rejected_time, n_rejected_updates=0).update(times)


def _maximize_excess_mass(counts: np.ndarray, durations: np.ndarray, row_rate: float) -> int:
    """Return the length of the prefix with the most rows in excess of the outliers' rate."""
    excess = counts - MAX_OUTLIER_FRACTION * row_rate * durations
    return int(np.append(0, excess).cumsum().argmax())


def _round_up(value: float, step: float) -> float:
    return float((value // step + 1) * step)
