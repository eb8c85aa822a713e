"""The API server in plain JSON."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlencode

import urllib3

from common.config.settings import Settings
from common.kube import credentials

CONNECT_SECONDS = 3
READ_SECONDS = 5


class ApiError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # None if no answer came


def find_api_server(settings: Settings) -> "ApiServer | None":
    """From --kubeconfig, or the pod's service account. `~/.kube/config` is never assumed."""
    path = settings.kubeconfig
    access = credentials.of_kubeconfig(path) if path else credentials.of_this_pod()
    return ApiServer(access) if access else None


class ApiServer:
    def __init__(self, access: credentials.Access) -> None:
        self._access = access

    def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
    ) -> Any:
        with self._open(method, path, body, query, content_type, READ_SECONDS) as response:
            return json.loads(response.data)

    def patch(self, path: str, changes: Any) -> Any:
        return self.request("PATCH", path, changes, content_type="application/merge-patch+json")

    def watch(self, path: str, query: Mapping[str, str], seconds: int) -> Iterator[Any]:
        """Events until the server ends the watch. Silence for longer than that is an error."""
        query = {**query, "watch": "true", "timeoutSeconds": str(seconds)}
        with self._open("GET", path, None, query, "application/json", seconds + 10) as response:
            pending = b""
            for chunk in response.stream(None):
                *lines, pending = (pending + chunk).split(b"\n")
                yield from map(json.loads, filter(None, lines))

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
            "User-Agent": "microgpu",
        }
        try:
            if token := authorization():
                headers["Authorization"] = token
            response = pool.request(
                method,
                f"{address}{path}?{urlencode(query)}" if query else address + path,
                body=None if body is None else json.dumps(body).encode(),
                headers=headers,
                timeout=urllib3.Timeout(connect=CONNECT_SECONDS, read=read_seconds),
                retries=False,  # callers decide what may be sent twice
                preload_content=False,
            )
            try:
                if response.status >= 300:
                    raise ApiError(_refusal(response), response.status)
                yield response
            finally:
                response.close()
                response.release_conn()
        except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
            cause = type(getattr(error, "reason", None) or error).__name__
            raise ApiError(f"the API server does not answer ({cause})") from error


def _refusal(response: Any) -> str:
    try:
        status = json.loads(response.data)
        causes = (status.get("details") or {}).get("causes") or []
        text = " ".join([status["message"], *(cause.get("message", "") for cause in causes)])
    except (ValueError, KeyError, AttributeError):
        text = str(response.reason)
    return f"the API server answered {response.status}: {text.strip()[:400]}"
