"""What the worker cannot rebuild from the kubelet or the driver."""

from collections.abc import Mapping

from common.config.settings import Settings
from common.model.holds import Hold
from common.model.pools import Applied, Pool
from common.model.record import Record, utc_now
from common.statefile import StateFile


class WorkerState(Record, frozen=True):
    pools: tuple[Pool, ...] | None = None  # the last good config
    applied: Applied = Applied()
    holds: tuple[Hold, ...] = ()


def state_file(settings: Settings) -> StateFile[WorkerState]:
    return StateFile(settings.state_dir / "worker.json", WorkerState)


def with_holds(holds: tuple[Hold, ...], owner: str, reasons: Mapping[str, str]) -> tuple[Hold, ...]:
    """Make one owner's holds be these, by device. One that stays keeps its identity."""
    since = {hold.device: hold.since for hold in holds if hold.owner == owner}
    own = (Hold(id, owner, reason, since.get(id) or utc_now()) for id, reason in reasons.items())
    others = (hold for hold in holds if hold.owner != owner)
    return tuple(sorted((*others, *own), key=lambda hold: hold.id))
