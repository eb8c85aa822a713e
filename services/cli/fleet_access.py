"""Reach the Redis that a command should use, and choose nodes in it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

from common.config.settings import Settings
from common.errors import UserError
from common.store.connection import Server, StoreUnavailable
from common.store.fleet import Fleet, Presence
from services.cli.output import Failure

TIMEOUT_SECONDS = 5.0


@contextmanager
def open_fleet(settings: Settings) -> Iterator[Fleet]:
    flag = "--redis-url (REDIS_URL)" if settings.redis_url else "--state-dir"
    try:
        yield Fleet(Server(settings.node_redis_url, flag, TIMEOUT_SECONDS))
    except StoreUnavailable as error:
        raise Failure(f"{error}; check that it runs, and check {flag}") from error


def chosen_nodes(fleet: Fleet, names: Sequence[str]) -> list[Presence]:
    """These nodes, or all if none is named."""
    known = {presence.node: presence for presence in fleet.nodes()}
    for name in names:
        if name not in known:
            nearest = get_close_matches(name[:253], known, n=1)
            fix = f"did you mean {nearest[0]}?" if nearest else "`microgpu status` lists the nodes"
            raise UserError(f"no node {name[:80]!r} has reported to {fleet.server.address}; {fix}")
    return [known[name] for name in dict.fromkeys(names or known)]
