"""Answer GetPreferredAllocation for one container, in time linear in the request. Pure."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from common.model.health import Health
from common.placement.rings import in_rings
from common.placement.shared import Stock, on_one_device, one_by_one
from common.placement.topology import best_connected, in_neighbouring_slices
from common.serving.offer import DeviceUnits, Offer


class _FreeUnits:
    """Searched as one text, which for thousands of IDs is several times faster than a loop."""

    def __init__(self, units: Iterable[str]) -> None:
        self._text = "\n" + ":\n".join(units) + ":"

    def count(self, entry: DeviceUnits) -> int:
        end = ":" if entry.sharing.mode == "exclusive" else ""
        return self._text.count(f"\n{entry.sharing.prefix(entry.device.id)}{end}")

    def take(self, entry: DeviceUnits, count: int) -> list[str]:
        number = "" if entry.sharing.mode == "exclusive" else "[0-9]+"
        prefix = re.escape(entry.sharing.prefix(entry.device.id))
        return re.findall(rf"\n({prefix}{number}):", self._text)[:count]


def prefer(
    offer: Offer, resource: str, available: Sequence[str], required: Sequence[str], size: int
) -> list[str]:
    """The best `size` units, on degraded devices only if the others cannot supply them."""
    # In our order, since the kubelet's varies; and without units that it has yet to withdraw.
    entries = {id: entry for id, entry in offer.of(resource).items() if entry.serves}
    health = offer.inputs.health
    degraded = {id for id, entry in entries.items() if _is_last_choice(entry, health[id], size)}
    if degraded:
        sound = {id: entry for id, entry in entries.items() if id not in degraded}
        chosen = _among(offer, sound, available, required, size)
        needs_one = any(entry.sharing.needs_one_device for entry in entries.values())
        split = needs_one and len(offer.device_of.group(chosen)) > 1
        if len(chosen) == size and not split:
            return chosen
    return _among(offer, entries, available, required, size)


def _is_last_choice(entry: DeviceUnits, health: Health, size: int) -> bool:
    would_be_refused = entry.sharing.one_per_container and size > 1
    return health.is_impaired or would_be_refused


def _among(
    offer: Offer,
    entries: Mapping[str, DeviceUnits],
    available: Sequence[str],
    required: Sequence[str],
    size: int,
) -> list[str]:
    """The best `size` units of these devices."""
    if all(entry.sharing.mode == "exclusive" for entry in entries.values()):
        offered, topologies = set(available), offer.inputs.inventory.topologies
        free_ids = [id for id in entries if id in offered]
        chosen = in_rings(free_ids, required, size, topologies) if topologies else None
        chosen = chosen or best_connected(free_ids, required, size, offer.links)
        devices = [entry.device for entry in entries.values()]
        return in_neighbouring_slices(chosen, required, offered, devices)

    free = _FreeUnits(set(available).difference(required) if required else available)
    bound = Counter(map(offer.device_of, required))
    stocks = {id: Stock(e.sharing.units, free.count(e), bound[id]) for id, e in entries.items()}
    counts = _counts(offer, entries, stocks, size)
    return [*required, *(unit for id, n in counts.items() for unit in free.take(entries[id], n))]


def _counts(
    offer: Offer, entries: Mapping[str, DeviceUnits], stocks: Mapping[str, Stock], size: int
) -> dict[str, int]:
    """How many units to take of each shared device."""
    packs = any(entry.options.packs for entry in entries.values())
    if not any(entry.sharing.needs_one_device for entry in entries.values()):
        return one_by_one(stocks, size, packs)
    clients, known = offer.inputs.mps_clients, offer.inputs.devices
    full = {id for id in entries.keys() & clients if len(clients[id]) >= known[id].mps_clients}
    not_full = {id: stock for id, stock in stocks.items() if stock.required or id not in full}
    counts = on_one_device(not_full, size, packs) or on_one_device(stocks, size, packs)
    # If no device holds it, the container will be refused. Until then it blocks the fewest units.
    return counts or one_by_one(stocks, size, packs=True)
