"""The base of every record."""

from datetime import UTC, datetime

import msgspec


class Record(msgspec.Struct, frozen=True):
    """Immutable and stored as JSON. Readers ignore unknown fields, so fields can be added."""


def utc_now() -> datetime:
    """The time as records carry it: UTC, to the millisecond."""
    now = datetime.now(UTC)
    return now.replace(microsecond=now.microsecond // 1000 * 1000)
