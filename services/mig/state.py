"""What the worker cannot rebuild from the kubelet or the driver."""

from collections.abc import Mapping

from msgspec.structs import replace

from common.config.settings import Settings
from common.model.holds import Hold
from common.model.orders import Order
from common.model.pools import Applied, Pool
from common.model.record import Record, utc_now
from common.statefile import StateFile


class WorkerState(Record, frozen=True):
    pools: tuple[Pool, ...] | None = None  # the last good config
    applied: Applied = Applied()
    holds: tuple[Hold, ...] = ()
    releases: dict[str, str] = {}  # who wants the driver released, and why
    lease: str | None = None
    orders: dict[str, Order] = {}  # the journal, in order of arrival

    def holds_of(self, owner: str) -> dict[str, Hold]:
        return {hold.device: hold for hold in self.holds if hold.owner == owner}

    def with_holds(self, owner: str, reasons: Mapping[str, str]) -> "WorkerState":
        """Make one owner's holds be these, by device. One that stays keeps its identity."""
        old = self.holds_of(owner)
        own = (
            Hold(id, owner, reason, old[id].since if id in old else utc_now())
            for id, reason in reasons.items()
        )
        others = (hold for hold in self.holds if hold.owner != owner)
        return replace(self, holds=tuple(sorted((*others, *own), key=lambda hold: hold.id)))

    def with_hold(self, owner: str, device: str, reason: str | None) -> "WorkerState":
        """Take one hold, or with None lift it."""
        reasons = {id: hold.reason for id, hold in self.holds_of(owner).items() if id != device}
        return self.with_holds(owner, reasons if reason is None else reasons | {device: reason})

    def with_order(self, order: Order) -> "WorkerState":
        return replace(self, orders=self.orders | {order.id: order})


def state_file(settings: Settings) -> StateFile[WorkerState]:
    return StateFile(settings.state_dir / "worker.json", WorkerState)
