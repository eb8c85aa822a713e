"""When the node's usage is sampled, saved and sent."""

import time

from common.hardware.host import Host
from common.model.pools import Applied
from common.model.status import NodeStatus
from common.process.service import Service
from common.store import keys
from common.store.connection import Server
from common.store.node import View
from common.store.usage_sweeper import UsageSweeper
from services.reporter.status import live_readings
from services.reporter.usage.holdings import holdings_of
from services.reporter.usage.recorder import Recorder

SAVE_SECONDS = 15.0  # what a crash can lose of the measured load
COPY_SECONDS = 5.0  # how soon a wiped Redis has the history again
DOUBT_SECONDS = 5.0  # after a gap the ledger may still name pods that have ended


class UsageHistory:
    """Samples the ledger and the readings while they can be trusted."""

    def __init__(self, service: Service, server: Server) -> None:
        boot = Host().boot_id()  # the real one, which the monotonic clock belongs to
        now = time.time(), time.monotonic()
        self._recorder = Recorder(service.settings, server, service, boot, *now)
        self._sweeper = None if server.confined else UsageSweeper(server)  # else the relay sweeps
        self._node_redis = service.store.server
        self._save_due = self._copy_due = 0.0
        self._trusted_from: float | None = None

    def sample(self, status: NodeStatus, view: View) -> None:
        if not self._can_trust(status, view):
            return
        readings = live_readings(status, view)
        allocations, applied = view[keys.ALLOCATIONS].values(), view[keys.APPLIED] or Applied()
        health, labels = view[keys.VERDICTS], view[keys.POD_LABELS]
        holdings = holdings_of(allocations, view[keys.DEVICES], applied, readings, health, labels)
        if self._recorder.sample(holdings, time.time(), time.monotonic(), self._may_be_stale(view)):
            self._save_due = 0.0

    def flush(self) -> None:
        """Save and send what is due; on a thread, since it waits for the disk and for Redis."""
        if time.monotonic() >= self._save_due:
            self.save()
            self._copy_due = 0.0
        if time.monotonic() >= self._copy_due:
            self._recorder.send(time.monotonic())
            self._copy_due = time.monotonic() + COPY_SECONDS
        if self._sweeper:
            self._sweeper.step(time.monotonic())

    def save(self) -> None:
        self._save_due = time.monotonic() + SAVE_SECONDS
        self._recorder.save()

    def _may_be_stale(self, view: View) -> bool:
        """A Redis that has restarted may show an old ledger, which a new reclaimer takes up."""
        ledger = view[keys.LEDGER]
        is_current = ledger is not None and ledger.redis_run == self._node_redis.run
        return view[keys.SERVICES]["reclaimer"].catching_up or not is_current

    def _can_trust(self, status: NodeStatus, view: View) -> bool:
        """Whether the ledger is current enough to be counted."""
        known = None not in (view[keys.LEDGER], view[keys.APPLIED], view[keys.INVENTORY])
        if not (known and status.services["reclaimer"].running):
            self._trusted_from = None
            return False
        if not self._recorder.is_after_gap(time.monotonic()):
            self._trusted_from = None
            return True
        self._trusted_from = self._trusted_from or time.monotonic() + DOUBT_SECONDS
        reclaimer = view[keys.SERVICES]["reclaimer"]
        return time.monotonic() >= self._trusted_from and not reclaimer.catching_up
