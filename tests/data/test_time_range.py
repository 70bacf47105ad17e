"""The valid range of a time column, on seeded random logs with sentinels and mistyped years."""

import numpy as np
import pandas as pd
import pytest

from skctr._data.time_range import TimeRange

DAY = 86_400.0
YEAR = 365 * DAY
START = pd.Timestamp("2026-03-02").timestamp()
SENTINELS = [
    pd.Timestamp(date).timestamp()
    for date in ("9999-12-31", "2099-12-31", "2038-01-19", "2000-01-01", "1970-01-01", "1900-01-01")
]
SEEDS = range(25)


def make_log(rng, n_days=None, n_rows=None):
    """Return timestamps with a daily cycle, the same shared by requests, or daily dates."""
    n_days = n_days or rng.choice([5, 30, 120, 300])
    n_rows = n_rows or rng.choice([500, 3000, 20_000])
    times = START + DAY * (rng.integers(n_days, size=n_rows) + rng.beta(3, 2, n_rows))
    match rng.choice(["timestamps", "requests", "dates"]):
        case "requests":
            return times[: n_rows // 4].repeat(4)
        case "dates":
            return times // DAY * DAY
    return times


def make_outliers(rng, times):
    """Return up to 3% as many outliers as ``times``, of one or two types."""
    outliers = rng.choice(times, max(1, int(len(times) * rng.uniform(0, 0.03))))
    for part in np.array_split(outliers, rng.integers(1, 3)):
        if rng.random() < 0.5:
            part[:] = rng.choice(SENTINELS)
        else:
            part += YEAR * rng.choice([-1824, -10, -1, 1, 1, 2, 36, 180])
    return outliers


def assert_separates(valid_range, times, outliers=()):
    assert not np.isnan(valid_range.mask_outliers(times)).any()
    assert np.isnan(valid_range.mask_outliers(np.asarray(outliers))).all()


def test_range_excludes_sentinels_and_mistyped_years():
    for rng in map(np.random.default_rng, SEEDS):
        times = make_log(rng)
        outliers = make_outliers(rng, times)
        assert_separates(TimeRange.estimate(np.r_[times, outliers, np.nan], True), times, outliers)


def test_mistyped_years_that_overlap_a_long_log_move_its_bounds_by_under_a_month():
    for rng in map(np.random.default_rng, range(8)):
        times = make_log(rng, 1000, 20_000)
        outliers = rng.choice(times, 600) + YEAR * rng.choice([-1, 1], 600)
        valid_range = TimeRange.estimate(np.r_[times, outliers], True)
        assert valid_range.upper < times.max() + 30 * DAY
        assert valid_range.lower > times.min() - 30 * DAY


@pytest.mark.parametrize(
    ("first", "unit", "sentinels"),
    [
        (0, 1, [-1, 9999]),
        (100, 1, [0, -1, -999]),
        (START, DAY, [0, -1, 253_402_214_400]),
        (START * 1000, DAY * 1000, [0, -1, START]),
        (20_260_301, 1, [0, 19_700_101, 99_991_231]),
    ],
    ids=["days_from_0", "days", "seconds", "milliseconds", "yyyymmdd"],
)
def test_range_excludes_numeric_sentinels(first, unit, sentinels):
    times = first + unit * np.arange(30.0).repeat(100)
    outliers = np.repeat(sentinels, 50).astype(float)
    valid_range = TimeRange.estimate(np.r_[times, outliers], False)
    assert_separates(valid_range, times, outliers)
    assert_separates(valid_range.update(outliers), times, outliers)


def test_range_includes_bursts_after_pauses():
    for rng in map(np.random.default_rng, SEEDS):
        times = make_log(rng, 30, 6000)
        pause = DAY * rng.choice([3, 60, 400, 1000])
        first_fraction, last_fraction = rng.choice([0.01, 0.03, 0.3], 2)
        first, last = np.quantile(times, [first_fraction, 1 - last_fraction])
        times = times - pause * (times <= first) + pause * (times >= last)
        outliers = np.repeat(SENTINELS, 20)
        assert_separates(TimeRange.estimate(np.r_[times, outliers], True), times, outliers)


def test_range_includes_a_quiet_last_night():
    times = START + DAY * np.r_[np.linspace(0, 14, 50_000), np.linspace(14, 14.3, 10)]
    assert_separates(TimeRange.estimate(times, True), times)


@pytest.mark.parametrize("direction", [1, -1], ids=["fading", "growing"])
def test_range_follows_a_gradual_change_of_rate(direction):
    times = START + direction * DAY * np.random.default_rng(0).exponential(50, 20_000)
    assert np.isnan(TimeRange.estimate(times, True).mask_outliers(times)).mean() < 0.002


def test_update_excludes_outliers_beside_valid_times_or_alone():
    for rng in map(np.random.default_rng, SEEDS):
        times = make_log(rng, 60)
        is_old = times < START + 50 * DAY
        valid_range = TimeRange.estimate(times[is_old], True)
        outliers = make_outliers(rng, times[~is_old])
        for call in (outliers, np.repeat(rng.choice(SENTINELS), 50_000), np.array([np.nan])):
            updated = valid_range.update(call)
            assert (updated.lower, updated.upper) == (valid_range.lower, valid_range.upper)
        assert_separates(valid_range.update(np.r_[times[~is_old], outliers]), times, outliers)


@pytest.mark.parametrize(("n_rows", "pause_days"), [(1, 0.1), (1, 150), (20, 30), (500, 800)])
def test_update_includes_rows_after_a_pause(n_rows, pause_days):
    valid_range = TimeRange.estimate(START + DAY * np.linspace(0, 30, 6000), True)
    times = START + DAY * (30 + pause_days + np.linspace(0, 2, n_rows))
    assert_separates(valid_range.update(times), times)


def test_single_row_updates_resume_after_any_pause_unless_constant():
    valid_range = TimeRange.estimate(START + DAY * np.linspace(0, 30, 6000), True)
    for _ in range(30):
        valid_range = valid_range.update(np.array(SENTINELS[:1]))
    assert valid_range.upper < START + 32 * DAY
    times = START + 8 * YEAR + DAY * np.arange(10)
    for call in times[:, None]:
        valid_range = valid_range.update(call)
    assert_separates(valid_range, times, SENTINELS[:3])
