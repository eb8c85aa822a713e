"""Where the API server is, and who we are to it.

Only a kubeconfig loads the `kubernetes` package, which costs the agent about 20 MiB.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import urllib3

from common.errors import UserError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


class Access(NamedTuple):
    address: str
    pool: urllib3.PoolManager
    authorization: Callable[[], str | None]  # asked at each request, since tokens are renewed


def of_this_pod() -> Access | None:
    """A pod without a token works like a node without an API server."""
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    token, authority = SERVICE_ACCOUNT / "token", SERVICE_ACCOUNT / "ca.crt"
    if not (host and port and token.is_file() and authority.is_file()):
        return None
    return Access(
        f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
        urllib3.PoolManager(ca_certs=str(authority), maxsize=16),
        lambda: f"Bearer {token.read_text().strip()}",
    )


def of_kubeconfig(path: Path) -> Access:
    from kubernetes import config
    from kubernetes.client.configuration import Configuration
    from kubernetes.client.rest import RESTClientObject

    configuration: Any = Configuration()
    try:
        config.load_kube_config(  # type: ignore[no-untyped-call]
            str(path), client_configuration=configuration, persist_config=False
        )
    except Exception as error:  # the loader raises many kinds, and may quote a secret
        cause = error if isinstance(error, config.ConfigException) else type(error).__name__
        raise UserError(f"cannot use {path} ({cause}); give --kubeconfig a valid file") from error
    return Access(
        configuration.host.rstrip("/"),
        RESTClientObject(configuration).pool_manager,
        lambda: configuration.auth_settings().get("BearerToken", {}).get("value"),
    )
