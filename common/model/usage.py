"""The history of who had a device, and how much they used it."""

from datetime import UTC, date, datetime
from typing import Literal

from common.model.record import Record

HOUR, DAY = 3600, 86400


class Stint(Record, frozen=True, array_like=True):
    """One pod's unchanged share of one device, within one UTC day. Times are Unix seconds."""

    namespace: str
    pod: str
    device: str
    model: str
    weight: float  # in whole GPUs
    start: float
    end: float
    # For each clock hour from the start, in GPU-milliseconds: how much was measured, and was busy.
    hours: tuple[tuple[int, int], ...] = ()
    idle_seconds: float = 0.0  # measured as idle since it was last busy
    state: Literal["busy", "idle", "unknown", "ended"] = "unknown"


class UsageDay(Record, frozen=True):
    stints: tuple[Stint, ...] = ()


def date_of(day: int) -> date:
    """Days are numbered from 1970."""
    return datetime.fromtimestamp(day * DAY, UTC).date()
