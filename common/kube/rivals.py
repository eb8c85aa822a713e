"""Other device plugins beside ours.

A plugin does not say which resource it serves, and asking for its list would take health news away
from the kubelet. So rivals are known by their sockets' names.
"""

import socket
from collections.abc import Iterable
from pathlib import Path

from common.kube.rpc import KUBELET_SOCKET

OWN_PREFIX = "microgpu-"
_FIXED_NAMES = {"nvidia.com/gpu": "nvidia.sock", "aliyun.com/gpu-mem": "aliyungpushare.sock"}


def is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(0.2)
        try:
            probe.connect(str(path))
        except (TimeoutError, BlockingIOError):  # its backlog is full
            return True
        except OSError:
            return False
    return True


def socket_names(resource: str) -> list[str]:
    """What NVIDIA's, HAMi's, gpushare's and Huawei's plugins call their socket for it."""
    domain, _, name = resource.partition("/")
    names = [f"{domain.partition('.')[0]}-{name}.sock", f"{name}.sock", _FIXED_NAMES.get(resource)]
    return [name for name in names if name and not name.startswith(OWN_PREFIX)]


def rivals_for(plugin_dir: Path, resources: Iterable[str]) -> dict[str, Path]:
    sockets = ((r, plugin_dir / name) for r in resources for name in socket_names(r))
    return {r: path for r, path in sockets if path.name != KUBELET_SOCKET and is_listening(path)}
