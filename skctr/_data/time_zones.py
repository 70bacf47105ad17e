"""Time zones as tables of UTC offsets, which numpy and an ONNX graph can both search."""

import zoneinfo
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

_FIRST_YEAR, _LAST_YEAR = "1900", "2100"  # the offset is constant outside this range
_SECONDS_PER_DAY = 86_400


class OffsetTable(NamedTuple):
    """A time ``t`` has the offset ``offsets[transitions.searchsorted(t, side="right")]``.

    All values are ``float64`` seconds.
    """

    transitions: np.ndarray  # (n,)
    offsets: np.ndarray  # (n + 1,)

    def to_local(self, seconds: np.ndarray) -> np.ndarray:
        return seconds + self.offsets[self.transitions.searchsorted(seconds, side="right")]


@cache
def build_offset_table(time_zone: str) -> OffsetTable:
    """``time_zone`` is a name from the IANA database, or a fixed offset such as ``"+05:30"``."""
    first, last = np.array([_FIRST_YEAR, _LAST_YEAR], "datetime64[s]").astype(np.int64)
    days = np.arange(first, last, _SECONDS_PER_DAY)
    offsets = _compute_offsets(days, time_zone)
    changes = np.flatnonzero(np.diff(offsets))
    # zoneinfo does not list the transitions, so each is found by bisecting its day.
    before, after = days[changes], days[changes + 1]
    while (after - before > 1).any():
        middle = (before + after) // 2
        is_before = _compute_offsets(middle, time_zone) == offsets[changes]
        before, after = np.where(is_before, middle, before), np.where(is_before, after, middle)
    return OffsetTable(after.astype(float), offsets[np.append(0, changes + 1)].astype(float))


def infer_time_zone(seconds: np.ndarray, offsets: np.ndarray) -> str:
    """Return the zone that has the most of these UTC ``offsets`` at the times ``seconds``.

    A fixed offset wins a tie, since it does not tell whether the zone has daylight saving time.
    """
    values, counts = np.unique(offsets, return_counts=True)
    mode = int(values[counts.argmax()])
    hours, minutes = divmod(abs(mode) // 60, 60)
    fixed_zone = f"{'-' if mode < 0 else '+'}{hours:02}:{minutes:02}" if mode else "UTC"
    if len(values) == 1:
        return fixed_zone
    # Names without a region, such as "localtime", are not the same on every machine.
    names = sorted(name for name in zoneinfo.available_timezones() if "/" in name)
    time = datetime.fromtimestamp(seconds[offsets == mode].max(), UTC)
    zones = [fixed_zone] + [
        name
        for name in names
        if time.astimezone(zoneinfo.ZoneInfo(name)).utcoffset() == timedelta(seconds=mode)
    ]
    return max(zones, key=lambda zone: np.sum(_compute_offsets(seconds, zone) == offsets))


def _compute_offsets(seconds: np.ndarray, time_zone: str) -> np.ndarray:
    tzinfo = pa.timestamp("s", time_zone).to_pandas_dtype().tz
    local = pd.DatetimeIndex(seconds.astype("datetime64[s]"), tz="UTC").tz_convert(tzinfo)
    return local.tz_localize(None).asi8 - seconds
