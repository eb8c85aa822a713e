"""Links in /dev/char. systemd finds a container's devices by them, and drops the rest at reload."""

import os
from collections.abc import Iterable
from pathlib import Path

from common.hardware.host import Host
from common.model.device import DeviceNode


def keep_dev_char_links(nodes: Iterable[DeviceNode], host: Host) -> None:
    folder = host.root / "dev/char"
    for node in nodes:
        number = host.device_number(Path(node.host_path))
        if number is None:
            continue
        link = folder / f"{os.major(number)}:{os.minor(number)}"
        if host.device_number(link) != number:  # absent, dangling, or left by an earlier driver
            host.seen(folder).mkdir(exist_ok=True)
            host.seen(link).unlink(missing_ok=True)
            host.seen(link).symlink_to(os.path.relpath(node.host_path, folder))
