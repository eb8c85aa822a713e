"""NVIDIA's MIG strategies, as pools."""

from collections.abc import Iterable

from common.model.device import Device
from common.model.pools import Pool

WHOLE = "nvidia.com/gpu"


def default_pools(strategy: str, resource: str, devices: Iterable[Device]) -> tuple[Pool, ...]:
    """The pools of a node that has no config file."""
    if strategy == "none":
        return (Pool(resource),)
    profiles = sorted({d.profile for d in devices if d.profile}) if strategy == "mixed" else []
    named = (Pool(f"nvidia.com/mig-{name.replace('+', '.')}", (name,)) for name in profiles)
    return (*named, Pool(WHOLE))
