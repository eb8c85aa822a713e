"""Others who keep the driver open, and so block a change of MIG mode on Ampere."""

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


def find_holders(host: Host) -> tuple[str, ...]:
    holders = []
    for folder in host.seen(host.root / "proc").glob("[0-9]*"):
        if (program := host.read(f"proc/{folder.name}/comm")) in _PROGRAMS:
            name, remedy = _PROGRAMS[program]
            holders.append(f"{name}, process {folder.name} ({remedy})")
    if host.seen(host.root / "sys/module/nvidia_drm").exists():
        holders.append("the module nvidia_drm (unload it with modprobe -r nvidia_drm)")
    return tuple(sorted(holders))
