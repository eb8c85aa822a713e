"""The prober's loop."""

import time

from msgspec.structs import replace

from common.config.limits import require_writable_folder
from common.config.settings import Settings
from common.hardware.detect import find_backend, find_host
from common.health.rulebook import Rulebook
from common.model.device import Epoch, Inventory
from common.model.holds import Holds
from common.model.record import utc_now
from common.process.service import FreshProcessNeeded, Service
from common.statefile import StateFile
from common.store import keys
from services.prober.assessment import take_remedies, update
from services.prober.driver import DriverWatch, Sighting
from services.prober.host_setup import HostSetup
from services.prober.news import News
from services.prober.survey import Survey, carry_over

# A first list that lacks a GPU could fail its pod, so slow cards get this long to answer.
FIRST_ANSWERS_SECONDS = 2.0
STALE_LIBRARY_SECONDS = 3.0


def check(settings: Settings) -> None:
    if settings.writes_cdi:
        require_writable_folder(settings.cdi_dir, "--cdi-dir")


def run(service: Service) -> None:
    service.loop(Prober(service).step, follow=[keys.HOLDS, keys.APPLIED])


class Prober:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._opened = self._recut = 0.0
        self._host = find_host(service.settings)
        self._backend = find_backend(service.settings)
        self._setup = HostSetup(service, self._backend, self._host)
        self._file = StateFile(service.settings.state_dir / "prober.json", Survey)
        self._news = News(service)
        saved = service.load(self._file)
        self._survey = carry_over(saved, self._epoch(), self._rules(saved), utc_now())
        self._holds: Holds | None = None
        self._driver: DriverWatch | None = None

    def step(self) -> float | None:
        if self._epoch() != self._survey.epoch:
            raise FreshProcessNeeded("the driver was loaded or unloaded")
        try:
            self._follow_worker()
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

    def _rules(self, survey: Survey | None) -> Rulebook:
        settings, changes = self._service.settings, survey.rule_changes if survey else None
        return Rulebook(changes, settings.disable_healthchecks, settings.enable_healthchecks)

    def _follow_worker(self) -> None:
        view = self._service.store.read(keys.HOLDS, keys.APPLIED)
        holds, applied = view[keys.HOLDS], view[keys.APPLIED]
        if applied:
            self._survey = replace(self._survey, rule_changes=applied.health_rules)
        if holds and holds.is_news(self._holds, self._survey.epoch.boot):
            if self._driver and holds.recut != self._wanted_recut:
                self._driver.look_again()
            self._holds, self._survey = holds, replace(self._survey, lease=holds.lease)

    def _look(self) -> Sighting:
        sighting = Sighting(None, None, None, None, {})
        if self._driver is None and self._survey.lease is None:
            timeout, self._opened = self._service.settings.driver_timeout, time.monotonic()
            self._driver = DriverWatch(self._backend, timeout, self._service.wake)
        if self._driver:
            if self._driver.has_looked_since(
                self._wanted_recut
            ):  # asked first: look() is then as new
                self._recut = self._wanted_recut
            sighting = self._driver.look()
        before, rules = self._survey, self._rules(self._survey)
        remedied = take_remedies(before, self._holds.remedies, rules) if self._holds else before
        self._survey = update(remedied, sighting, rules, utc_now())
        self._service.save(self._file, self._survey)
        self._news.tell(before, self._survey, sighting, rules)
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
            remedies=survey.remedies,
            nodes={id: nodes for card in survey.cards.values() for id, nodes in card.nodes.items()},
            links=survey.links,
        )
        inventory = replace(inventory, unprepared=self._setup.keep(devices, inventory))
        cards = sighting.answered
        self._service.store.publish(
            keys.INVENTORY.holding(inventory),
            keys.DEVICES.holding(devices),
            keys.PARTITIONS.holding(survey.partitions()),
            keys.TRAITS.holding(survey.traits()),
            keys.HEALTH.holding(survey.health()),
            keys.READINGS.holding({id: r for card in cards for id, r in card.readings.items()}),
        )
