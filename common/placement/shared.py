"""Choose units of shared devices, in time linear in their number. Pure."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple


class Stock(NamedTuple):
    """One device's units, as the kubelet offers them for one container."""

    total: int
    free: Sequence[str]
    required: Sequence[str] = ()  # an init container's, which are used again


def on_one_device(stocks: Sequence[Stock], size: int, packs: bool) -> list[str] | None:
    """From the fullest device with room, or else the emptiest. None if no single one has room."""
    bound = [stock for stock in stocks if stock.required]
    roomy = [s for s in bound or stocks if len(s.required) + len(s.free) >= size]
    if not roomy or len(bound) > 1:
        return None
    stock = (min if packs else max)(roomy, key=lambda stock: len(stock.free))
    return [*stock.required, *stock.free][:size]


def one_by_one(stocks: Sequence[Stock], size: int, packs: bool) -> list[str]:
    """Each from the device with the most units taken, or else the fewest."""
    chosen = [unit for stock in stocks for unit in stock.required]
    step = -1 if packs else 1
    turns = [
        (step * (stock.total - len(stock.free)), 0, position)
        for position, stock in enumerate(stocks)
        if stock.free
    ]
    heapq.heapify(turns)
    while turns and len(chosen) < size:
        load, picked, position = heapq.heappop(turns)
        free = stocks[position].free
        chosen.append(free[picked])
        if picked + 1 < len(free):
            heapq.heappush(turns, (load + step, picked + 1, position))
    return chosen
