"""Connections that fail fast, and errors that never show a password."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from common.config.limits import require_socket_path
from common.errors import UserError

TIMEOUT_SECONDS = 1.0
_URL_FORMS = "unix:///path/redis.sock, redis://host:6379/0 or rediss://host:6379/0"


class StoreUnavailable(Exception):
    """Redis is down, frozen, full or refusing us. Try again later."""


class Server:
    """One Redis server. Nothing connects until the first command."""

    def __init__(self, url: str, flag: str, timeout: float = TIMEOUT_SECONDS) -> None:
        options = _parse(url, flag)
        self.address: str = options.get("path") or f"{options['host']}:{options.get('port', 6379)}"
        defaults: dict[str, Any] = {
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "retry": Retry(NoBackoff(), 0),  # our loops retry, and stay responsive meanwhile
            "protocol": 2,
        }
        try:
            pool = redis.ConnectionPool(**(defaults | options))
            pool.connection_class(**pool.connection_kwargs)  # finds unknown options now
        except (TypeError, ValueError, redis.RedisError) as error:
            raise UserError(f"{flag} has a wrong option ({error}); remove it") from error
        self.client = redis.Redis(connection_pool=pool)

    @contextmanager
    def guarded(self) -> Iterator[redis.Redis]:
        try:
            yield self.client
        except (redis.RedisError, OSError) as error:
            raise StoreUnavailable(f"Redis at {self.address} {_describe(error)}") from error

    def answers(self) -> bool:
        try:
            with self.guarded() as client:
                return bool(client.ping())
        except StoreUnavailable:
            return False

    def close(self) -> None:
        self.client.connection_pool.disconnect()


def _parse(url: str, flag: str) -> dict[str, Any]:
    # Neither the URL nor the parser's message is shown: either may hold a password.
    try:
        options: dict[str, Any] = redis.connection.parse_url(url)  # type: ignore[no-untyped-call]
    except ValueError:
        options = {}
    if not options.get("host") and not options.get("path"):
        raise UserError(f"{flag} is not a Redis URL; give {_URL_FORMS}")
    if "path" in options:
        require_socket_path(Path(options["path"]), flag)
    return options


def _describe(error: Exception) -> str:
    if isinstance(error, redis.AuthenticationError):
        return "refused the user or password"
    if isinstance(error, redis.TimeoutError):
        return "did not answer in time"
    if isinstance(error, redis.BusyLoadingError):
        return "is still loading its data"
    if isinstance(error, redis.ResponseError):
        return f"refused a command: {str(error)[-160:]}"
    return f"cannot be reached: {str(error).rpartition('. ')[2].rstrip('.')}"
