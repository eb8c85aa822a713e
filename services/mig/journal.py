"""Which orders the journal takes, and which it keeps. Pure."""

from collections.abc import Mapping
from datetime import datetime

from msgspec.structs import replace

from common.model.orders import Order, OrderState

MOST_OPEN = 50
KEPT_ENDED = 100
KEPT_REFUSED = 20  # apart, so that a flood of bad jobs pushes out no ID that must not run twice


def ended(order: Order, state: OrderState, result: str, now: datetime) -> Order:
    return replace(order, state=state, result=result, waiting_for="", finished=now)


def take(
    journal: Mapping[str, Order], order: Order, now: datetime
) -> tuple[dict[str, Order], Order]:
    """The journal with a newly arrived order, and what to tell its sender."""
    known = journal.get(order.id)
    if known and known.state != "refused":
        if order.state == "refused":
            return dict(journal), order
        if order.action == "unknown" or known.asks_the_same(order):  # unknown: its job is gone
            return dict(journal), known
        reason = f"the ID {order.id} belongs to another order ({known.action}); choose a new one"
        return dict(journal), ended(order, "refused", reason, now)
    crowded = sum(other.is_open for other in journal.values()) >= MOST_OPEN
    if order.is_open and crowded and order.action != "cancel":
        order = ended(order, "refused", f"{MOST_OPEN} orders are open; wait, or cancel some", now)
    others = {id: other for id, other in journal.items() if id != order.id}
    return trimmed(others | {order.id: order}), order


def trimmed(journal: dict[str, Order]) -> dict[str, Order]:
    over = sorted(
        (o for o in journal.values() if o.finished), key=lambda o: o.finished or o.created
    )
    refused = [order.id for order in over if order.state == "refused"]
    others = [order.id for order in over if order.state != "refused"]
    dropped = {*refused[:-KEPT_REFUSED], *others[:-KEPT_ENDED]}
    return {id: order for id, order in journal.items() if id not in dropped}
