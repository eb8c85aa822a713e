"""Answer GetPreferredAllocation for one container. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from common.placement.shared import Stock, on_one_device, one_by_one
from common.placement.topology import best_connected
from services.plugin.offer import Lot, Offer


def prefer(
    offer: Offer, resource: str, available: Iterable[str], required: Sequence[str], size: int
) -> list[str]:
    # In our order, since the kubelet's varies; and without units that it has yet to withdraw.
    lots = [lot for lot in offer.lots.get(resource, {}).values() if lot.serves]
    if all(lot.cut.mode == "exclusive" for lot in lots):
        offered = set(available)
        whole = [lot.device.id for lot in lots if lot.device.id in offered]
        return best_connected(whole, required, size, offer.links)

    stocks, packs = _stocks(lots, available, required), any(lot.terms.packs for lot in lots)
    if not lots[0].cut.needs_one_device:
        return one_by_one(stocks, size, packs)
    clients = offer.inputs.mps_clients
    with_room = [
        stock
        for lot, stock in zip(lots, stocks, strict=True)
        if stock.required
        or not lot.cut.mps
        or len(clients.get(lot.device.id, ())) < lot.device.mps_clients
    ]
    chosen = on_one_device(with_room, size, packs) or on_one_device(stocks, size, packs)
    # If no device holds it, the container will be refused. Until then it blocks the least room.
    return chosen or one_by_one(stocks, size, packs=True)


def _stocks(lots: Sequence[Lot], available: Iterable[str], required: Sequence[str]) -> list[Stock]:
    if taken := set(required):
        available = (unit for unit in available if unit not in taken)
    free, bound = _by_stem(available), _by_stem(required)
    stems = ((lot.cut.units, lot.cut.stem(lot.device.id)) for lot in lots)
    return [Stock(total, free[stem], bound[stem]) for total, stem in stems]


def _by_stem(units: Iterable[str]) -> defaultdict[str, list[str]]:
    groups = defaultdict(list)
    for unit in units:
        groups[unit.rpartition(":")[0] or unit].append(unit)
    return groups
