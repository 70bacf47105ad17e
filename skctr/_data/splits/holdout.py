"""Selection of each ensemble member's validation rows."""

import math
from typing import NamedTuple

import numpy as np

# Below either threshold, a 10% validation set is too noisy for early stopping.
_SMALL_SAMPLE_SIZE = 2000
_SMALL_SAMPLE_EVENTS = 150
_N_QUANTILE_BLOCKS = 100
MIN_TIME_BLOCKS = 20
SECONDS_PER_DAY = 86_400


class Holdout(NamedTuple):
    """A validation set: a random ``fraction`` of the rows, or those later than ``after_time``."""

    fraction: float = 0.0
    fold_offset: float = 0.0  # rotates the fold assignment, so that members get different rows
    after_time: float = math.inf
    time_blocks: np.ndarray | None = None  # start times: if set, whole blocks are sampled

    @property
    def is_random(self) -> bool:
        return self.fraction > 0


def is_small_sample(n_samples: float, n_events: float) -> bool:
    """Return whether this is a small sample. ``n_events`` counts the non-majority labels."""
    return n_samples < _SMALL_SAMPLE_SIZE or n_events < _SMALL_SAMPLE_EVENTS


def make_random_holdouts(fraction: float, n_members: int) -> list[Holdout]:
    """Return one holdout per member, disjoint while ``n_members * fraction <= 1``."""
    return [Holdout(fraction, fold_offset=member * fraction) for member in range(n_members)]


def make_time_blocks(times: np.ndarray, in_seconds: bool) -> np.ndarray | None:
    """Return the start times of the blocks for blocked validation, or None if there are too few.

    Blocks are days if the times are ``in_seconds`` and cover enough days, and equal-frequency bins
    otherwise. Rows of the same day have correlated noise, which a row-wise split would leak.
    """
    times = times[np.isfinite(times)]
    if in_seconds:
        day_starts = np.unique(times // SECONDS_PER_DAY) * SECONDS_PER_DAY
        if len(day_starts) >= MIN_TIME_BLOCKS:
            return day_starts
    quantiles = np.arange(_N_QUANTILE_BLOCKS) / _N_QUANTILE_BLOCKS
    starts = np.unique(np.quantile(times, quantiles, method="lower"))
    return starts if len(starts) >= MIN_TIME_BLOCKS else None


def make_latest_holdout(fraction: float, times: np.ndarray) -> Holdout:
    """Hold out the latest ``fraction`` of the rows.

    Rows with equal times are not separated, and those with the earliest time are never held out.
    """
    times = np.sort(times[np.isfinite(times)])
    split_index = min(round(len(times) * (1 - fraction)), len(times) - 1)
    last_train_index = max(0, times.searchsorted(times[split_index]) - 1)
    return Holdout(after_time=float(times[last_train_index]))
