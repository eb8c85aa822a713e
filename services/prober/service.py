"""The prober's loop."""

import dataclasses
import threading
import time
from collections.abc import Iterator

from msgspec.structs import replace

from common.config.limits import require_writable_folder
from common.config.settings import Settings
from common.hardware.detect import find_backends, find_driver_log, find_vendors
from common.hardware.locate import find_host
from common.health.rulebook import Rulebook
from common.model.device import Epoch, Inventory
from common.model.holds import ProberRequests
from common.model.readings import Readings
from common.model.record import utc_now
from common.process.service import REST_SECONDS, FreshProcessNeeded, Service
from common.process.withdrawals import DRA_SOCKET, WithdrawalSender
from common.statefile import StateFile
from common.store import keys
from common.store.affected_pods import LEDGER_KEYS
from services.prober.events import HealthEventRecorder
from services.prober.host_setup import HostSetup
from services.prober.recovery import RECOVERY_KEYS, taken_back
from services.prober.sources.driver import DriverWatch, ProbeResult, combined
from services.prober.sources.kernel_log import LogLines, LogWatch
from services.prober.sources.strategy import UNASKED, StrategyWatch
from services.prober.sources.vendor_rules import VendorRules
from services.prober.state import ProberState, carry_over
from services.prober.verdicts.assessment import apply_actions, unidentified, update
from services.prober.verdicts.duplicates import DuplicateFilter
from services.prober.verdicts.logged_errors import PLACING_SECONDS, apply_lines

# A first list that lacks a GPU could fail its pod, so slow cards get this long to answer.
FIRST_ANSWERS_SECONDS = 2.0
FIRST_STRATEGY_SECONDS = 15.0  # likewise for the container runtime; longer than its time-outs
STALE_LIBRARY_SECONDS = 3.0
LOOP_SECONDS = 0.4  # a loop that has not sent a fault on by then is waiting for Redis
DRA_LOOP_SECONDS = 0.02  # the scheduler allocates the device for as long as a slice has it
_READ_KEYS = (keys.PROBER_REQUESTS, keys.HEALTH_RULES, keys.APPLIED)


def check(settings: Settings) -> None:
    if settings.writes_cdi:
        require_writable_folder(settings.cdi_dir, "--cdi-dir")


def run(service: Service) -> None:
    service.loop(Prober(service).step, wake_on=_READ_KEYS)


class Prober:
    """Turns what the drivers and the kernel log report into the node's devices and verdicts."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._opened = self._probed_since = 0.0
        self._started = time.monotonic()
        self._host = find_host(service.settings)
        self._file = StateFile(service.settings.state_dir / "prober.json", ProberState)
        saved = service.load(self._file)
        # A vendor whose driver has gone is still awaited, until the next boot.
        is_same_boot = saved and saved.epoch.boot == self._host.boot_id()
        known = saved.devices().values() if saved and is_same_boot else ()
        self._found = find_vendors(service.settings)
        vendors = self._found | {device.vendor for device in known}
        self._backends = find_backends(service.settings, vendors)
        self._setup = HostSetup(service, self._backends, self._host)
        self._events = HealthEventRecorder(service)
        self._vendor_rules = VendorRules(service)
        rules, uptime = self._rules(saved), self._host.uptime()
        self._state = carry_over(saved, self._epoch(), rules, utc_now(), uptime)
        self._saved_actions = self._state.health_actions
        self._requests: ProberRequests | None = None
        self._drivers: dict[str, DriverWatch] = {}
        must_ask = self._backends[0].needs_list_strategy
        self._strategy = StrategyWatch(service, self._state.chosen) if must_ask else None
        self._withdrawals = WithdrawalSender(service.settings.state_dir)
        self._dra = WithdrawalSender(service.settings.state_dir, DRA_SOCKET)
        self._assessing = threading.RLock()
        self._assessed_at = self._sent_up_to = 0.0
        self._changed, self._changed_for_dra = threading.Event(), threading.Event()
        self._duplicates = DuplicateFilter()
        self._awaits_event = self._has_taken_back = False
        log = find_driver_log(service.settings, vendors)
        self._log = log and LogWatch(log, self._state.log.cursor, self._on_change)
        threading.Thread(target=self._send_faults_when_loop_is_late, daemon=True).start()
        threading.Thread(target=self._send_faults_to_dra_early, daemon=True).start()

    def step(self) -> float | None:
        """Poll and publish once, and return the pause before the next step, if it is unusual."""
        ledger = None
        try:
            pause = self._step()
            if self._events.needs_ledger:
                ledger = self._service.store.read_current(*LEDGER_KEYS)
            return pause
        finally:  # last, so that the keys normally explain a withdrawal as soon as it shows
            self._send_faults()
            with self._assessing:
                self._events.report_errors(self._state, self._rules(self._state), ledger)

    def _step(self) -> float | None:
        vendors = find_vendors(self._service.settings)
        if self._epoch() != self._state.epoch or vendors != self._found:
            raise FreshProcessNeeded("the driver was loaded or unloaded")
        self._vendor_rules.reload()
        try:
            self._read_requests()
        finally:  # without Redis too, so that faults are noted while it is away
            probed = self._poll_drivers()
        waited = time.monotonic() - self._opened > FIRST_ANSWERS_SECONDS
        awaits_links = probed.links is None and not probed.trouble
        is_opening = None in probed.outages.values() or awaits_links
        is_asking = self._strategy and not self._state.chosen
        if is_asking and time.monotonic() - self._started < FIRST_STRATEGY_SECONDS:
            return 0.02
        if self._drivers and is_opening and not waited:
            return 0.1
        if not self._has_taken_back:  # the last moment, so that no sound card shows as unseen
            self._take_back()
        self._publish(probed)
        if self._drivers and probed.cards and self._probed_since != self._hardware_changed:
            return 0.02
        if self._awaits_event:
            return PLACING_SECONDS / 4
        may_hang = any(driver.is_in_a_call for driver in self._drivers.values())
        may_rest = probed.answered and self._state.is_untroubled and not may_hang
        return REST_SECONDS if may_rest else None

    def _take_back(self) -> None:
        view = self._service.store.read(*RECOVERY_KEYS)
        with self._assessing:
            self._state, self._has_taken_back = taken_back(self._state, view, utc_now()), True

    @property
    def _hardware_changed(self) -> float:
        return self._requests.hardware_changed if self._requests else 0.0

    def _rules(self, state: ProberState | None) -> Rulebook:
        settings, changes = self._service.settings, state.rule_changes if state else None
        disabled, enabled = settings.disable_healthchecks, settings.enable_healthchecks
        return Rulebook(changes, disabled, enabled, self._vendor_rules.rules)

    def _read_requests(self) -> None:
        """Take the controller's requests, health rules and pools from Redis."""
        view = self._service.store.read_current(*_READ_KEYS)
        if applied := view[keys.APPLIED]:
            self._setup.serve_claims(applied.through("dra").keys())
        requests, rule_changes = view[keys.PROBER_REQUESTS], view[keys.HEALTH_RULES]
        with self._assessing:
            if rule_changes is not None:
                self._state = replace(self._state, rule_changes=rule_changes)
            if requests and requests.supersedes(self._requests, self._state.epoch.boot):
                if requests.hardware_changed != self._hardware_changed:
                    for driver in self._drivers.values():
                        driver.probe_again()
                self._requests, self._state = requests, replace(self._state, lease=requests.lease)

    def _on_change(self) -> None:
        self._service.wake()
        self._changed.set()
        self._changed_for_dra.set()

    def _send_faults_when_loop_is_late(self) -> None:
        """A fault must reach the plugin even while the loop waits for Redis to time out."""
        for _ in self._late_loops(self._changed, LOOP_SECONDS):
            if self._assess():
                self._send_faults()

    def _send_faults_to_dra_early(self) -> None:
        for _ in self._late_loops(self._changed_for_dra, DRA_LOOP_SECONDS):
            with self._assessing:
                if self._dra.has_socket() and self._assess():
                    self._dra.send(self._state.health())

    def _late_loops(self, changed: threading.Event, seconds: float) -> Iterator[None]:
        """Yields whenever the loop has not sent a change on within this time."""
        while changed.wait():
            changed.clear()
            heard_at = time.monotonic()
            time.sleep(seconds)
            if self._sent_up_to < heard_at:
                yield

    def _send_faults(self) -> None:
        with self._assessing:
            health = self._state.health()
            self._withdrawals.send(health)
            self._dra.send(health)
            self._sent_up_to = self._assessed_at

    def _assess(self) -> ProbeResult | None:
        """Bring the state up to date. None if the driver was reloaded: a new process must go on."""
        with self._assessing:
            self._assessed_at = time.monotonic()
            probed = combined({vendor: driver.poll() for vendor, driver in self._drivers.items()})
            # Second, so that the cursor is saved past the line of each event that has counted.
            lines = self._log.poll() if self._log else LogLines((), self._state.log.cursor)
            vendor = self._log.source.vendor if self._log else ""
            if self._epoch() != self._state.epoch:
                return None
            before, rules, now = self._state, self._rules(self._state), utc_now()
            state, found = apply_lines(before, lines, vendor, probed, self._duplicates, rules, now)
            self._awaits_event = found.awaits_event
            events = self._duplicates.new_events(probed.signals, time.monotonic())
            probed = dataclasses.replace(probed, signals=events)
            if self._requests:
                state = apply_actions(state, self._requests.health_actions, rules)
            state = update(state, probed, rules, now)
            self._state = replace(state, chosen=self._strategy and self._strategy.chosen)
            if self._service.save(self._file, self._state):
                self._saved_actions = self._state.health_actions
            self._events.record(before, self._state, probed, found, rules)
            self._service.warning("kernel-log", lines.trouble)
        return probed

    def _poll_drivers(self) -> ProbeResult:
        """Open the drivers unless they are released, and assess what they have reported."""
        if not self._drivers and self._state.lease is None:
            timeout, self._opened = self._service.settings.driver_timeout, time.monotonic()
            wake = self._on_change
            self._drivers = {b.vendor: DriverWatch(b, timeout, wake) for b in self._backends}
        with self._assessing:
            up = [driver for driver in self._drivers.values() if not driver.has_failed]
            # Checked before the poll, so that the result is at least that new.
            if up and all(driver.has_probed_since(self._hardware_changed) for driver in up):
                self._probed_since = self._hardware_changed
            probed = self._assess()
        if probed is None:
            raise FreshProcessNeeded("the driver was loaded or unloaded")
        if self._drivers and self._state.lease:
            # Only a new process is sure to have neither the library nor a call into it.
            raise FreshProcessNeeded("the driver is to be released")
        if any(driver.shows_old_instances for driver in self._drivers.values()):
            raise FreshProcessNeeded("the driver's library shows instances that are no more")
        stale = any(driver.library_is_stale for driver in self._drivers.values())
        if stale and time.monotonic() - self._opened > STALE_LIBRARY_SECONDS:
            raise FreshProcessNeeded("the driver's library has to be loaded anew")
        return probed

    def _epoch(self) -> Epoch:
        return Epoch(self._host.boot_id(), "+".join(b.driver_load() for b in self._backends))

    def _readings(self, state: ProberState, probed: ProbeResult) -> dict[str, Readings]:
        """The cards' readings, with those from the kernel log, which a silent card has too."""
        readings = {id: r for card in probed.answered for id, r in card.readings.items()}
        for gpu, card in state.cards.items():
            if self._log and card.devices[0].vendor == self._log.source.vendor:
                own = readings.get(gpu, Readings())
                logged = self._log.source.sensors(state.error_codes(gpu, self._rules(state)))
                readings[gpu] = replace(own, sensors=own.sensors | logged)
        return readings

    def _publish(self, probed: ProbeResult) -> None:
        state, devices = self._state, self._state.devices()
        runtime = self._backends[0].runtime()
        if self._strategy:
            strategy = state.chosen.strategy if state.chosen else UNASKED
            runtime = replace(runtime, strategy=strategy)
            if any(device.vendor == self._backends[0].vendor for device in devices.values()):
                self._strategy.report(strategy)
        inventory = Inventory(
            epoch=state.epoch,
            default_resource=self._backends[0].default_resource,
            runtime=runtime,
            other_runtimes={backend.vendor: backend.runtime() for backend in self._backends[1:]},
            topologies=state.topologies(),
            switch=state.switch,
            driver_version=probed.version,
            lease=state.lease,
            hardware_changed=self._probed_since,
            # The controller forgets these, so a successor must find their effect in the file.
            health_actions=tuple(id for id in state.health_actions if id in self._saved_actions),
            nodes={id: nodes for card in state.cards.values() for id, nodes in card.nodes.items()},
            links=state.links,
            unidentified=tuple(unidentified(state, probed)),
            redis_run=self._service.store.server.run,
        )
        versions = {vendor: d.version for vendor, d in self._drivers.items() if not d.has_failed}
        inventory = replace(inventory, unprepared=self._setup.keep(devices, inventory, versions))
        self._service.store.publish(
            keys.INVENTORY.holding(inventory),
            keys.DEVICES.holding(devices),
            keys.PARTITIONS.holding(state.partitions()),
            keys.ATTRIBUTES.holding(state.attributes()),
            keys.FAULTS.holding(state.faults(self._rules(state))),
            keys.VERDICTS.holding(state.health()),
            keys.READINGS.holding(self._readings(state, probed)),
        )
