"""The API server in plain JSON, on the `kubernetes` package's credentials and transport.

Its generated API and model classes would cost each process that loads them about 20 MiB.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import urllib3
from kubernetes import config
from kubernetes.client.api_client import ApiClient
from kubernetes.client.configuration import Configuration
from kubernetes.client.exceptions import ApiException

from common.config.settings import Settings
from common.errors import UserError

CONNECT_SECONDS = 3
READ_SECONDS = 5


class ApiError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # None if no answer came


def find_api_server(settings: Settings) -> "ApiServer | None":
    """From --kubeconfig, or the pod's service account. `~/.kube/config` is never assumed."""
    configuration = Configuration()
    if settings.kubeconfig:
        try:
            config.load_kube_config(  # type: ignore[no-untyped-call]
                str(settings.kubeconfig), client_configuration=configuration, persist_config=False
            )
        except Exception as error:  # the loader raises many kinds, and may quote a secret
            cause = error if isinstance(error, config.ConfigException) else type(error).__name__
            raise UserError(
                f"cannot use {settings.kubeconfig} ({cause}); give --kubeconfig a valid file"
            ) from error
    elif os.environ.get("KUBERNETES_SERVICE_HOST"):
        try:
            config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
        except config.ConfigException:
            return None  # a pod without a token works like a node without an API server
    else:
        return None
    configuration.retries = 0  # callers decide what may be sent twice
    return ApiServer(ApiClient(configuration))


class ApiServer:
    def __init__(self, client: ApiClient) -> None:
        self._client = client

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
        client: Any = self._client
        try:
            request = client.param_serialize(
                method,
                path,
                query_params=list((query or {}).items()),
                header_params={"Accept": "application/json", "Content-Type": content_type},
                body=body,
                auth_settings=["BearerToken"],
            )
            reply = client.call_api(*request, _request_timeout=(CONNECT_SECONDS, read_seconds))
            response = reply.response
            try:
                if response.status >= 400:
                    raise ApiError(_refusal(response), response.status)
                yield response
            finally:
                response.close()
                response.release_conn()
        except (urllib3.exceptions.HTTPError, ApiException, OSError, ValueError) as error:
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
