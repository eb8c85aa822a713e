"""How many free units to take of each shared device. Pure."""

import heapq
from collections.abc import Mapping
from typing import NamedTuple

from common.model.demand import Request


class Stock(NamedTuple):
    """One device's units, as the kubelet offers them for one container."""

    total: int
    free: int
    required: int = 0  # an init container's, which are used again


def on_one_device(stocks: Mapping[str, Stock], size: int, packs: bool) -> dict[str, int] | None:
    """The fullest device with room, or else the emptiest. None if no single one has room."""
    bound = [id for id, stock in stocks.items() if stock.required]
    roomy = [id for id in bound or stocks if stocks[id].required + stocks[id].free >= size]
    if not roomy or len(bound) > 1:
        return None
    id = (min if packs else max)(roomy, key=lambda id: stocks[id].free)
    return {id: max(0, size - stocks[id].required)}


def one_by_one(stocks: Mapping[str, Stock], size: int, packs: bool) -> dict[str, int]:
    """Each unit from the device with the most taken, or else the fewest."""
    step, counts = -1 if packs else 1, {}
    turns = [
        (step * (stock.total - stock.free), 0, position, id)
        for position, (id, stock) in enumerate(stocks.items())
        if stock.free
    ]
    heapq.heapify(turns)
    missing = size - sum(stock.required for stock in stocks.values())
    while turns and missing > 0:
        load, picked, position, id = heapq.heappop(turns)
        counts[id], missing = picked + 1, missing - 1
        if counts[id] < stocks[id].free:
            heapq.heappush(turns, (load + step, picked + 1, position, id))
    return counts


def place_pod(stocks: Mapping[str, Stock], request: Request, packs: bool) -> dict[str, int] | None:
    """The units that a pod would take of each device, if each container gets a single one.

    The kubelet serves them in order, and has later ones use an init container's units again.
    """
    left, taken = dict(stocks), dict[str, int]()
    init_at, lasting = request.sidecars_before, request.lasting
    for position, size in enumerate((*lasting[:init_at], request.init, *lasting[init_at:])):
        if not size:
            continue
        if (counts := on_one_device(left, size, packs)) is None:
            return None
        ((id, count),) = counts.items()
        reusable = size if position == init_at else max(0, left[id].required - size)
        left[id] = Stock(left[id].total, left[id].free - count, reusable)
        taken[id] = taken.get(id, 0) + count
    return taken
