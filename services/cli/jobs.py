"""Send orders, find them, and wait for them."""

import getpass
import os
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import click
from msgspec.structs import asdict

from common.config.settings import Settings
from common.errors import UserError
from common.model.orders import Order, parse_arguments, parse_order_id
from common.model.record import utc_now
from common.store import job_sender, keys
from common.store.connection import StoreUnavailable
from common.store.fleet import Fleet
from common.store.job_queue import waiting_orders
from common.text import printable
from services.cli.fleet_access import chosen_nodes, open_fleet
from services.cli.output import Failure, as_json, duration, say

POLL_SECONDS = 0.05
GRACE_SECONDS = 15.0  # beyond an order's expiry, for its node to say so


@dataclass(frozen=True)
class Sending:
    """The options that every order's command has."""

    settings: Settings
    output: str
    wait: bool = True
    job_id: str | None = None
    author: str | None = None
    expires_in: float | None = None


def all_orders(fleet: Fleet, nodes: Sequence[str]) -> list[tuple[str, Order]]:
    """Oldest first, with those that still wait in a queue."""
    found = {(node, o.id): o for node, o in waiting_orders(fleet.server, nodes)}
    for node, view in fleet.read(nodes, keys.JOBS).items():
        for order in view[keys.JOBS].values():
            if order.state != "refused" or (node, order.id) not in found:
                found[node, order.id] = order
    return sorted(((n, o) for (n, _), o in found.items()), key=lambda p: p[1].created.timestamp())


def find_order(fleet: Fleet, job_id: str, nodes: Sequence[str]) -> tuple[str, Order]:
    names = [presence.node for presence in chosen_nodes(fleet, nodes)]
    matches = [(node, order) for node, order in all_orders(fleet, names) if order.id == job_id]
    if not matches:
        raise UserError(f"there is no job {job_id[:100]!r}; `microgpu jobs list` shows those kept")
    if len(matches) > 1:
        raise UserError(f"{len(matches)} nodes have a job {job_id}; choose one with --node")
    return matches[0]


def give_order(sending: Sending, node: str, action: str, **arguments: Any) -> None:
    with open_fleet(sending.settings, [node]) as fleet:
        order = send(fleet, sending, node, action, arguments)
        if sending.wait:
            report(node, follow(fleet, node, order), sending.output)
        else:
            click.echo(as_json(row_of(node, order)) if sending.output == "json" else order.id)


def send(
    fleet: Fleet, sending: Sending, node: str, action: str, arguments: dict[str, Any]
) -> Order:
    given = arguments | {"author": sending.author or _user(), "expires_in": sending.expires_in}
    given = {name: value for name, value in given.items() if value is not None}
    parsed = asdict(parse_arguments(action, given))
    job_id = parse_order_id(sending.job_id or f"{action}-{uuid.uuid4().hex[:10]}")
    (presence,) = chosen_nodes(fleet, [node])
    if presence.stale:
        silence = duration(presence.silent_seconds)
        click.echo(f"{node} has been silent for {silence}; the job waits for it", err=True)
    order = Order.new(job_id, action, parsed, utc_now())
    if sending.job_id:
        for other_node, known in all_orders(fleet, [n.node for n in fleet.nodes()]):
            if known.id != job_id or known.state == "refused":
                continue
            if other_node != node or not known.asks_the_same(order):
                raise UserError(f"{other_node} has another job {job_id}; choose a new --job-id")
            return known
    job_sender.send(fleet.server, node, job_id, action, given)
    return order


def follow(fleet: Fleet, node: str, order: Order, timeout: float | None = None) -> Order:
    """Wait for an order's end, and print its progress on standard error."""
    if timeout is None:
        timeout = max(0, order.expires.timestamp() - time.time()) + GRACE_SECONDS
    began, shown = time.monotonic(), None
    while order.is_open:
        waited = time.monotonic() - began
        if waited > timeout:
            raise Failure(f"job {order.id} on {node} has not ended; see `microgpu jobs show`")
        time.sleep(min(POLL_SECONDS + waited / 20, 1))
        try:
            latest = fleet.read([node], keys.JOBS)[node][keys.JOBS].get(order.id, order)
            # A refusal from before belongs to an earlier try with this ID.
            if latest.state != "refused" or latest.created >= order.created:
                order = latest
            line = f"{order.step or order.state}: waiting for {order.waiting_for or node}"
        except StoreUnavailable as error:
            line = f"{error}; trying again"
        if order.is_open and line != shown and waited > 0.5:
            click.echo(printable(f"job {order.id}: {line}"), err=True)
            shown = line
    return order


def report(node: str, order: Order, output: str) -> None:
    """Print an ended order, and fail unless it succeeded."""
    if output == "json":
        click.echo(as_json(row_of(node, order)))
    if order.state != "succeeded":
        raise Failure(f"job {order.id} on {node} {order.state}: {order.result}")
    if output != "json":
        click.echo(printable(f"{node}: {order.result}"))


def cancel(sending: Sending, job_id: str, nodes: Sequence[str]) -> None:
    with open_fleet(sending.settings, nodes) as fleet:
        node, order = find_order(fleet, job_id, nodes)
        if order.state == "queued" and job_sender.withdraw(fleet.server, node, job_id):
            say(sending.output, f"job {job_id} is out of the queue", node=node, id=job_id)
            return
    give_order(sending, node, "cancel", job=job_id)


def row_of(node: str, order: Order) -> dict[str, Any]:
    return {"node": node, **asdict(order)}


def _user() -> str:
    try:
        name = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        name = str(os.getuid())
    return f"{name}@{os.uname().nodename}"[:100]
