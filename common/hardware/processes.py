"""Who a process on a device is, from the host's /proc."""

import re

from common.hardware.host import Host

# systemd's cgroup driver writes the UID with underscores. A static pod's has no dashes.
_POD = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})")


def identify(host: Host, pid: int) -> tuple[str | None, str | None]:
    """Its program and its pod's UID, each None if it is not to be seen."""
    try:
        program, cgroups = host.read(f"proc/{pid}/comm"), host.read(f"proc/{pid}/cgroup")
    except PermissionError:
        return None, None
    if cgroups is None:
        return None, None
    uids = _POD.findall(cgroups)
    return program, uids[-1].replace("_", "-") if uids else None
