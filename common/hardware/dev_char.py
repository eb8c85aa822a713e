"""Links in /dev/char. systemd finds a container's devices by them, and drops the rest at reload."""

import os
from collections.abc import Iterable
from pathlib import Path

from common.hardware.host import Host
from common.model.device import DeviceNode


def lacking_links(nodes: Iterable[DeviceNode], host: Host) -> dict[Path, DeviceNode]:
    """Those that are absent, dangling, or left by an earlier driver."""
    lacking = {}
    for node in nodes:
        if (number := host.device_number(Path(node.host_path))) is not None:
            link = host.root / "dev/char" / f"{os.major(number)}:{os.minor(number)}"
            if host.device_number(link) != number:
                lacking[link] = node
    return lacking


def keep_dev_char_links(nodes: Iterable[DeviceNode], host: Host) -> None:
    for link, node in lacking_links(nodes, host).items():
        host.seen(link.parent).mkdir(exist_ok=True)
        host.seen(link).unlink(missing_ok=True)
        host.seen(link).symlink_to(os.path.relpath(node.host_path, link.parent))
