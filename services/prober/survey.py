"""From what the driver says to devices and their health. Pure."""

from datetime import datetime

from msgspec.structs import replace

from common.hardware.backend import Card
from common.model.device import Device, DeviceNode, Epoch
from common.model.health import Health, Trouble
from common.model.partition import Partitioning
from common.model.record import Record
from services.prober.driver import Links, Sighting

MISSING = Trouble("the driver no longer lists this GPU", "look for NVRM in the kernel log")


class Verdict(Record, frozen=True):
    """A fatal fault. It stands until the driver says that the card recovered, or is reloaded."""

    trouble: Trouble
    driver_agreed: bool = False  # without that, "not needed" may only mean that it never knew


class KnownCard(Record, frozen=True):
    devices: tuple[Device, ...]  # itself, then its instances
    nodes: dict[str, tuple[DeviceNode, ...]]
    health: Health
    verdict: Verdict | None = None
    partitioning: Partitioning | None = None


class Survey(Record, frozen=True):
    """Every card seen in this boot. One that stops answering stays, with the reason."""

    epoch: Epoch
    cards: dict[str, KnownCard] = {}
    links: Links = {}
    lease: str | None = None  # kept, so that a fresh prober does not open the library before asking

    def devices(self) -> dict[str, Device]:
        every = (device for card in self.cards.values() for device in card.devices)
        return {device.id: device for device in sorted(every, key=lambda d: d.position)}

    def partitions(self) -> dict[str, Partitioning]:
        return {id: card.partitioning for id, card in self.cards.items() if card.partitioning}

    def health(self) -> dict[str, Health]:
        """A card's health is its instances' too."""
        return {device.id: card.health for card in self.cards.values() for device in card.devices}


def carry_over(saved: Survey | None, epoch: Epoch, now: datetime) -> Survey:
    """What still holds of a survey that an earlier process made."""
    if saved is None or saved.epoch.boot != epoch.boot:
        return Survey(epoch, lease=saved.lease if saved else None)
    if saved.epoch == epoch:
        return saved
    unseen = Health("unhealthy", now, "the driver was reloaded", "wait for discovery")
    cards = {
        uuid: KnownCard(card.devices[:1], {uuid: card.nodes[uuid]}, unseen)
        for uuid, card in saved.cards.items()
    }
    return Survey(epoch, cards, saved.links, saved.lease)


def update(survey: Survey, sighting: Sighting, now: datetime) -> Survey:
    answered = {card.devices[0].id: card for card in sighting.answered}
    fatal = {fault.device: fault.trouble for fault in sighting.faults if fault.fatal}
    cards = {}
    for uuid in sorted(survey.cards.keys() | answered.keys()):
        known, card = survey.cards.get(uuid), answered.get(uuid)
        verdict = known.verdict if known else None
        if uuid in fatal:
            verdict = Verdict(verdict.trouble if verdict else fatal[uuid])
        if card:
            verdict = None if uuid in sighting.recovered else _reviewed(verdict, card)
            recovery = card.recovery if isinstance(card.recovery, Trouble) else None
            health = _health(verdict.trouble if verdict else recovery, known, now)
            cards[uuid] = KnownCard(card.devices, card.nodes, health, verdict, card.partitioning)
        elif known:
            silence = _why_silent(known, sighting)
            if verdict and silence and silence.needs_recovery:
                verdict = replace(verdict, driver_agreed=True)
            trouble = verdict.trouble if verdict else silence
            health = _health(trouble, known, now) if trouble else known.health
            cards[uuid] = replace(known, health=health, verdict=verdict)
    return replace(survey, cards=cards, links=_merged(survey.links, sighting.links or {}))


def unidentified(survey: Survey, sighting: Sighting) -> dict[int, Trouble]:
    """Cards that the driver counts but has never described."""
    known = {card.devices[0].index for card in survey.cards.values()}
    answers = (sighting.cards or {}).items()
    return {i: answer for i, answer in answers if isinstance(answer, Trouble) and i not in known}


def _reviewed(verdict: Verdict | None, card: Card) -> Verdict | None:
    if verdict and isinstance(card.recovery, Trouble):
        return replace(verdict, driver_agreed=True)
    if verdict and verdict.driver_agreed and card.recovery == "not needed":
        return None
    return verdict


def _why_silent(known: KnownCard, sighting: Sighting) -> Trouble | None:
    """None while its answer may yet come."""
    if sighting.cards is None:
        return sighting.trouble
    answer = sighting.cards.get(known.devices[0].index)
    if isinstance(answer, Trouble):
        return answer
    return None if None in sighting.cards.values() else MISSING


def _health(trouble: Trouble | None, known: KnownCard | None, now: datetime) -> Health:
    since = known.health.since if known and known.health.serves == (trouble is None) else now
    if trouble is None:
        return Health("healthy", since)
    return Health("unhealthy", since, trouble.reason, trouble.next_action)


def _merged(old: Links, new: Links) -> Links:
    return {uuid: old.get(uuid, {}) | new.get(uuid, {}) for uuid in sorted(old.keys() | new.keys())}
