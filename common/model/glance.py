"""A node in a few hundred bytes, so that a page can show thousands."""

from typing import Literal

from common.model.record import Count, Record

TileState = Literal["healthy", "degraded", "held", "unhealthy", "unknown"]


class Tile(Record, frozen=True, array_like=True):
    """One physical device, with its instances."""

    index: int
    state: TileState
    allocated_percent: Count
    load_percent: Count | None


class Glance(Record, frozen=True):
    ready: bool
    models: tuple[str, ...] = ()
    tiles: tuple[Tile, ...] = ()
    note: str = ""  # its first problem or warning
