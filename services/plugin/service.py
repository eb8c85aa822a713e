"""The plugin's loop: the only part of it that touches Redis."""

import os
import threading
import time

from msgspec.structs import replace

from common.config.limits import require_socket_path
from common.config.settings import Settings
from common.errors import UserError
from common.hardware.locate import find_host
from common.model.advertised import Advertised, ResourceCount
from common.model.allocation import AllocateCall
from common.process.priority import take_priority
from common.process.service import REST_SECONDS, Service
from common.process.withdrawals import listen_for_withdrawals
from common.serving.inputs import PLUGIN_SNAPSHOT, Inputs
from common.serving.merge import INPUT_KEYS, merge_inputs
from common.serving.offer import Offer, build_offer
from common.serving.withdrawals import Withdrawals
from common.statefile import StateFile
from common.store import keys
from common.store.connection import StoreUnavailable
from common.store.node import View
from services.plugin.interim import HANDOVER_SECONDS
from services.plugin.listener import new_socket_path
from services.plugin.sockets import Sockets
from services.plugin.state import PluginState

WRITE_DELAY_SECONDS = 0.02  # lets the reply leave first
BURST_SECONDS = 0.2  # while calls keep coming, so many share one write
HEARING_SECONDS = 1.5  # while Redis takes no write, withdrawals are repeated twice a second


def check(settings: Settings) -> None:
    """Refuse settings with which the plugin could never serve."""
    folder = settings.plugin_dir
    require_socket_path(new_socket_path(folder), "--kubelet-dir")
    if os.access(folder, os.F_OK) and not os.access(folder, os.W_OK | os.X_OK):
        raise UserError(f"cannot write to {folder}; run as root, or check --kubelet-dir")


def run(service: Service) -> None:
    take_priority()
    plugin = Plugin(service)
    try:
        service.loop(plugin.step, wake_on=INPUT_KEYS)
    finally:
        plugin.sockets.stop()


class Plugin:
    """Keeps the offer current, and writes to Redis what the kubelet was told and has asked."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._host = find_host(service.settings)
        self._state = PluginState(service.wake)
        self._snapshot = StateFile(
            service.settings.state_dir / PLUGIN_SNAPSHOT, Inputs, outlasts_boot=False
        )
        self._started = time.monotonic()
        self._unwritten: list[AllocateCall] = []
        self._seen: tuple[View, str, bool] | None = None
        self._updating = threading.RLock()
        saved, boot = service.load(self._snapshot), self._host.boot_id()
        saved = saved if saved and saved.inventory.epoch.boot == boot else None
        self._withdrawals = Withdrawals(saved)
        if saved:
            self._state.set_offer(build_offer(saved, boot))
        threading.Thread(target=self._listen_for_withdrawals, daemon=True).start()
        self.sockets = Sockets(self._state, service)

    def step(self) -> float | None:
        """One pass of the loop. Returns the seconds until the next, or None for the usual tick."""
        if self._state.has_calls and not self._state.is_collecting:
            time.sleep(WRITE_DELAY_SECONDS)
        try:
            self._read_inputs()
        finally:
            self.sockets.redis_was_read.set()
        self.sockets.interim_has_ended.wait(HANDOVER_SECONDS)  # it has calls too
        offer = self._state.offer
        # Before `advertised`: whoever sees a hold there must find every call that preceded it.
        self._unwritten = (self._unwritten + self._state.take_calls())[-keys.ALLOCATE_CALLS.cap :]
        self._state.is_collecting = bool(self._unwritten)
        self._service.store.append(keys.ALLOCATE_CALLS, self._unwritten)
        self._unwritten = []
        if offer:
            with self._updating:
                self._keep_snapshot(self._state.served.inputs)
            self._service.store.publish(
                keys.ADVERTISED.holding(self._advertised(offer)),
                keys.TIMINGS.holding(self._state.timer.timings()),
            )
        troubles = {e.trouble for e in self.sockets.endpoints.values() if not e.registered}
        self._service.problem("kubelet", "; ".join(sorted(filter(None, troubles))) or None)
        if self._state.is_collecting:
            return BURST_SECONDS
        if self._state.has_calls:
            return 0
        return None if troubles or self._uses_mps else REST_SECONDS

    def _may_lack_withdrawals(self) -> bool:
        """A full disk leaves no snapshot, and a Redis that shows old records and fails a ping."""
        is_starting = not self._state.offer and time.monotonic() - self._started < HEARING_SECONDS
        return is_starting and self._service.store.server.trouble() is not None

    def _read_inputs(self) -> None:
        if self._may_lack_withdrawals():
            raise StoreUnavailable("Redis does not work, so withdrawals are awaited on the socket")
        view, boot = self._service.store.read_current(*INPUT_KEYS), self._host.boot_id()
        seen = view, boot, self._mps_is_silent()
        if seen == self._seen:
            return
        self._seen = seen
        if inputs := merge_inputs(self._withdrawals.stored, view, boot):
            with self._updating:
                inputs = replace(inputs, mps=None) if seen[2] else inputs
                self._withdrawals.take_stored(inputs, boot)
                self._update_offer(boot)
            self.sockets.serve_offer()

    def _listen_for_withdrawals(self) -> None:
        try:
            messages = listen_for_withdrawals(self._service.settings.state_dir)
        except OSError as error:
            cause = f"cannot listen for faults and cordons ({error})"
            fix = "mend the state folder, and restart the agent"
            self._service.warning("faults", f"{cause}, so they arrive only through Redis; {fix}")
            return
        for message in messages:
            with self._updating:
                boot = self._host.boot_id()
                if self._withdrawals.take(message, boot):
                    self._update_offer(boot)
                    self._service.wake()

    def _update_offer(self, boot: str) -> None:
        if inputs := self._withdrawals.inputs():
            self._keep_snapshot(inputs)  # first: a successor must know all that the kubelet does
            self._state.set_offer(build_offer(inputs, boot))

    @property
    def _uses_mps(self) -> bool:
        offer = self._state.offer
        return bool(offer and any(e.sharing.mps for e in offer.inputs.applied.assignments.values()))

    def _mps_is_silent(self) -> bool:
        """Its daemons end with its pod, and then no one is left to say so."""
        if not self._uses_mps:
            return False
        report = self._service.store.read(keys.SERVICES)[keys.SERVICES].get("mps")
        return report is not None and not report.is_live(time.monotonic())

    def _keep_snapshot(self, inputs: Inputs) -> None:
        path = self._snapshot.path
        if not self._service.save(self._snapshot, inputs) and os.access(path.parent, os.W_OK):
            path.unlink(missing_ok=True)  # the old one may lack a hold or a fault

    def _advertised(self, offer: Offer) -> Advertised:
        endpoints = self.sockets.endpoints
        resources = {
            resource: ResourceCount(
                units=sum(entry.sharing.units for entry in entries.values()),
                healthy=sum(entry.healthy_count for entry in entries.values()),
                registered=resource in endpoints and endpoints[resource].registered,
            )
            for resource, entries in offer.resources.items()
        }
        seen = tuple(hold.id for hold in offer.inputs.holds.holds)
        return Advertised(resources, offer.withdrawn, seen, offer.effective_holds)
