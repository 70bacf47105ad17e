"""``timeout=``: the time at which training must stop, on which all ranks agree."""

import time
from dataclasses import dataclass, replace

from skctr._distributed import ProcessGroup

_STEPS_PER_COLLECTIVE = 16


@dataclass(frozen=True)
class Deadline:
    end_time: float | None  # on the monotonic clock; None without a timeout
    group: ProcessGroup

    @classmethod
    def from_timeout(cls, timeout: float | None, group: ProcessGroup) -> Deadline:
        return cls(None if timeout is None else time.monotonic() + float(timeout), group)

    def divide(self, n_parts: int) -> Deadline:
        """Return the end of the first of ``n_parts`` equal parts of the remaining time."""
        if self.end_time is None:
            return self
        now = time.monotonic()
        return replace(self, end_time=now + (self.end_time - now) / n_parts)

    def is_within(self, seconds: float) -> bool:
        """Return whether at most ``seconds`` remain on any rank. All ranks must call it."""
        if self.end_time is None:
            return False
        return any(self.group.gather(time.monotonic() + seconds >= self.end_time))

    def has_expired(self, step: int) -> bool:
        """With several ranks, only some steps compare the clocks."""
        return (self.group.size == 1 or step % _STEPS_PER_COLLECTIVE == 0) and self.is_within(0)
