"""Others who keep the driver open, and so block a change of MIG mode on Ampere."""

from collections.abc import Iterator

from common.hardware.host import Host

# By the first 15 bytes of the program's name, which is what /proc has.
_PROGRAMS = {
    "nv-hostengine": ("DCGM", "stop nvidia-dcgm"),
    "dcgm-exporter": ("dcgm-exporter", "stop its pod on this node"),
    "nvidia-persiste": ("nvidia-persistenced", "stop it for the change"),
    "nvsm": ("NVSM", "stop nvsm"),
    "nvidia-device-p": ("NVIDIA's device plugin", "stop its pod on this node"),
    "gpu-feature-dis": ("GPU feature discovery", "stop its pod on this node"),
}
_MIG_MANAGERS = ("nvidia-mig-mana", "nvidia-mig-part")


def find_mig_manager(host: Host) -> str | None:
    pids = (pid for pid, program in _programs(host) if program in _MIG_MANAGERS)
    return next((f"NVIDIA's MIG manager (process {pid})" for pid in pids), None)


def _programs(host: Host) -> Iterator[tuple[str, str | None]]:
    for folder in host.seen(host.root / "proc").glob("[0-9]*"):
        yield folder.name, host.read(f"proc/{folder.name}/comm")


def find_holders(host: Host) -> tuple[str, ...]:
    holders = []
    for pid, program in _programs(host):
        if program in _PROGRAMS:
            name, remedy = _PROGRAMS[program]
            holders.append(f"{name}, process {pid} ({remedy})")
    if host.seen(host.root / "sys/module/nvidia_drm").exists():
        holders.append("the module nvidia_drm (unload it with modprobe -r nvidia_drm)")
    return tuple(sorted(holders))
