"""The API server in plain JSON. Nothing here waits to try again: `retry` says when to."""

import json
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any
from urllib.parse import urlencode

import urllib3

from common import VERSION
from common.config.settings import Settings
from common.errors import UserError
from common.kube import credentials
from common.kube.errors import ApiError as ApiError
from common.kube.errors import refusal, transport_failure

CONNECT_SECONDS = 3
READ_SECONDS = 5
SILENCE_SECONDS = 70  # a watch gets a bookmark each minute
CHUNK_BYTES = 64 * 1024
MOST_EVENT_BYTES = 16 * 1024 * 1024  # etcd takes objects of 1.5 MiB
# A connection that a crashed host or a proxy has forgotten looks like a quiet watch until probed.
SOCKET_OPTIONS = (
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, getattr(socket, "TCP_KEEPIDLE", 0x10), 3),  # macOS has only the number
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 3),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 5),
)


class WatchSilent(Exception):
    """A watch has heard nothing for so long that its connection may be dead."""


def find_api_server(settings: Settings) -> "ApiServer | None":
    """From --kubeconfig, or the pod's service account. `~/.kube/config` is never assumed."""
    path = settings.kubeconfig
    access = credentials.of_kubeconfig(path) if path else credentials.of_this_pod()
    return ApiServer(access) if access else None


def require_api_server(settings: Settings, service: str) -> "ApiServer":
    if api := find_api_server(settings):
        return api
    raise UserError(f"the {service} needs the API server; give it a token or --kubeconfig")


class ApiServer:
    """Sends requests with our credentials, and turns every failure into an `ApiError`."""

    def __init__(self, access: credentials.Access, metadata_only: bool = False) -> None:
        access.pool.connection_pool_kw["socket_options"] = SOCKET_OPTIONS
        self._access = access
        self._metadata_only = metadata_only
        self._token_was_refused = False

    def for_metadata(self) -> "ApiServer":
        """For lists and watches of thousands of objects, of which only the metadata matter."""
        return ApiServer(self._access, metadata_only=True)

    def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
    ) -> Any:
        with self._open(method, path, body, query, content_type, READ_SECONDS) as response:
            return self._parse(response.data)

    def patch(self, path: str, changes: Any) -> Any:
        """Apply a JSON merge patch."""
        return self.request("PATCH", path, changes, content_type="application/merge-patch+json")

    def watch(
        self, path: str, query: Mapping[str, str], opened: Callable[[], None]
    ) -> Iterator[Any]:
        """Events until the server ends the watch. `opened` is called once it has accepted it."""
        query = {**query, "watch": "true"}
        with self._open("GET", path, None, query, "application/json", SILENCE_SECONDS) as response:
            opened()
            pending = b""
            try:
                while chunk := response.read1(CHUNK_BYTES):
                    *lines, pending = (pending + chunk).split(b"\n")
                    yield from map(self._parse, filter(None, lines))
                    if len(pending) > MOST_EVENT_BYTES:
                        raise ApiError("the API server sent an event that has no end")
            except urllib3.exceptions.ReadTimeoutError as error:
                self._access.pool.clear()  # the idle connections may be as dead
                raise WatchSilent from error

    def _parse(self, data: bytes) -> Any:
        try:
            return json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ApiError(
                f"the answer from {self._access.address} is not JSON; "
                "check that this is the API server, and any proxy before it"
            ) from error

    @contextmanager
    def _open(
        self,
        method: str,
        path: str,
        body: Any,
        query: Mapping[str, str] | None,
        content_type: str,
        read_seconds: int,
    ) -> Iterator[Any]:
        address, pool, authorization = self._access
        headers = {
            "Accept": "application/json",
            "Content-Type": content_type,
            "User-Agent": f"microgpu/{VERSION}",
        }
        if self._metadata_only:
            kind = "PartialObjectMetadata" + ("" if "watch" in (query or ()) else "List")
            headers["Accept"] = f"application/json;as={kind};g=meta.k8s.io;v=v1,application/json"
        if token := authorization(self._token_was_refused):
            if not (token.isascii() and token.isprintable()):
                raise ApiError("the token is not one line of ASCII text; check its file")
            headers["Authorization"] = token
        try:
            response = pool.request(
                method,
                f"{address}{path}?{urlencode(query)}" if query else address + path,
                body=None if body is None else json.dumps(body).encode(),
                headers=headers,
                timeout=urllib3.Timeout(connect=CONNECT_SECONDS, read=read_seconds),
                retries=False,  # callers decide what may be sent twice
                preload_content=False,
            )
            self._token_was_refused = response.status == HTTPStatus.UNAUTHORIZED
            try:
                if response.status >= 300:
                    retry_after = response.headers.get("Retry-After", "")
                    raise refusal(response.status, response.read(CHUNK_BYTES), retry_after)
                yield response
            finally:
                response.close()
                response.release_conn()
        except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
            pool.clear()  # or each dead connection would cost a later request its time-out
            raise transport_failure(error, address, read_seconds) from error
