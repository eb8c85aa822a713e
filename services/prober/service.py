"""The prober's loop."""

import time
from collections import Counter

from msgspec.structs import replace

from common.config.limits import require_writable_folder
from common.config.settings import Settings
from common.hardware.detect import find_backend, find_host
from common.model.device import Epoch, Inventory
from common.model.holds import Holds
from common.model.record import utc_now
from common.process.service import FreshProcessNeeded, Service
from common.statefile import StateFile
from common.store import keys
from services.prober.driver import DriverWatch, Sighting
from services.prober.host_setup import HostSetup
from services.prober.survey import Survey, carry_over, unidentified, update

# A first list that lacks a GPU could fail its pod, so slow cards get this long to answer.
FIRST_ANSWERS_SECONDS = 2.0
STALE_LIBRARY_SECONDS = 3.0


def check(settings: Settings) -> None:
    if settings.writes_cdi:
        require_writable_folder(settings.cdi_dir, "--cdi-dir")


def run(service: Service) -> None:
    service.loop(Prober(service).step, follow=[keys.HOLDS])


class Prober:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._opened = self._recut = 0.0
        self._host = find_host(service.settings)
        self._backend = find_backend(service.settings)
        self._setup = HostSetup(service, self._backend, self._host)
        self._file = StateFile(service.settings.state_dir / "prober.json", Survey)
        self._survey = carry_over(service.load(self._file), self._epoch(), utc_now())
        self._holds: Holds | None = None
        self._driver: DriverWatch | None = None

    def step(self) -> float | None:
        if self._epoch() != self._survey.epoch:
            raise FreshProcessNeeded("the driver was loaded or unloaded")
        try:
            self._follow_lease()
        finally:  # without Redis too, so that faults are noted while it is away
            sighting = self._look()
        waited = time.monotonic() - self._opened > FIRST_ANSWERS_SECONDS
        if self._driver and sighting.links is None and sighting.trouble is None and not waited:
            return 0.1
        self._publish(sighting)
        return (
            0.02 if self._driver and sighting.cards and self._recut != self._wanted_recut else None
        )

    @property
    def _wanted_recut(self) -> float:
        return self._holds.recut if self._holds else 0.0

    def _follow_lease(self) -> None:
        holds = self._service.store.read(keys.HOLDS)[keys.HOLDS]
        if holds and holds.is_news(self._holds, self._survey.epoch.boot):
            if self._driver and holds.recut != self._wanted_recut:
                self._driver.look_again()
            self._holds, self._survey = holds, replace(self._survey, lease=holds.lease)

    def _look(self) -> Sighting:
        sighting = Sighting(None, None, None, None, ())
        if self._driver is None and self._survey.lease is None:
            timeout, self._opened = self._service.settings.driver_timeout, time.monotonic()
            self._driver = DriverWatch(self._backend, timeout, self._service.wake)
        if self._driver:
            if self._driver.has_looked_since(
                self._wanted_recut
            ):  # asked first: look() is then as new
                self._recut = self._wanted_recut
            sighting = self._driver.look()
        before, self._survey = self._survey, update(self._survey, sighting, utc_now())
        self._service.save(self._file, self._survey)
        self._tell(before, sighting)
        if self._driver and self._survey.lease:
            # Only a new process is sure to have neither the library nor a call into it.
            raise FreshProcessNeeded("the driver is to be released")
        stale = self._driver and self._driver.library_is_stale
        if stale and time.monotonic() - self._opened > STALE_LIBRARY_SECONDS:
            raise FreshProcessNeeded("the driver's library does not match its kernel module")
        return sighting

    def _epoch(self) -> Epoch:
        return Epoch(self._host.boot_id(), self._backend.driver_load())

    def _publish(self, sighting: Sighting) -> None:
        survey, devices = self._survey, self._survey.devices()
        inventory = Inventory(
            epoch=survey.epoch,
            default_resource=self._backend.default_resource,
            runtime=self._backend.runtime(),
            driver_version=sighting.version,
            lease=survey.lease,
            recut=self._recut,
            nodes={id: nodes for card in survey.cards.values() for id, nodes in card.nodes.items()},
            links=survey.links,
        )
        inventory = replace(inventory, unprepared=self._setup.keep(devices, inventory))
        cards = sighting.answered
        self._service.store.publish(
            keys.INVENTORY.holding(inventory),
            keys.DEVICES.holding(devices),
            keys.PARTITIONS.holding(survey.partitions()),
            keys.HEALTH.holding(survey.health()),
            keys.READINGS.holding({id: r for card in cards for id, r in card.readings.items()}),
        )

    def _tell(self, before: Survey, sighting: Sighting) -> None:
        service, trouble = self._service, sighting.trouble
        if trouble or sighting.cards is not None:
            none_found = "the driver lists no GPU" if sighting.cards == {} else None
            service.problem("driver", str(trouble) if trouble else none_found)
        silent = unidentified(self._survey, sighting).items()
        service.warning("unidentified", "; ".join(f"GPU {i}: {t}" for i, t in silent) or None)
        cards = sighting.answered
        deaf = ", ".join(card.devices[0].label for card in cards if not card.sends_signals)
        service.warning("signals", f"GPU {deaf} sends no error events" if deaf else None)

        old_devices, devices = before.devices(), self._survey.devices()
        for id, device in (old_devices | devices).items():
            name = f"GPU {device.label} ({device.profile or device.model})"
            if id not in old_devices:
                service.event("DeviceFound", f"found {name}", device=id)
            elif id not in devices:
                service.event("DeviceGone", f"{name} no longer exists", device=id)
        for id, card in self._survey.cards.items():
            old, name = before.cards.get(id), f"GPU {devices[id].label}"
            if card.health.reason == (old.health.reason if old else ""):
                continue
            if card.health.serves:
                service.event("DeviceHealthy", f"{name} is healthy again", device=id)
            else:
                message = f"{name} is withdrawn: {card.health.reason}; {card.health.next_action}"
                service.event("DeviceUnhealthy", message, "warning", device=id)
        for fault, count in Counter(f for f in sighting.faults if not f.fatal).items():
            if fault.device in devices:
                times = f" {count} times" if count > 1 else ""
                what = f"GPU {devices[fault.device].label} reported {fault.trouble.reason}{times}"
                service.event("DeviceError", f"{what}, and stays in service", device=fault.device)
