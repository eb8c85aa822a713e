"""How a device is cut into units, and what a unit's ID tells."""

import base64
import functools
import hashlib
from collections.abc import Iterable, Iterator
from typing import Literal

from common.model.record import Record


class Cut(Record, frozen=True):
    """What must not change while a pod has the device."""

    mode: Literal["exclusive", "replicas", "memory"] = "exclusive"
    units: int = 1
    unit_mib: int | None = None  # the memory that one unit of a shared device stands for
    mps: bool = False
    one_per_container: bool = False

    @property
    def needs_one_device(self) -> bool:
        """Whether a container's units must all be of one device."""
        return self.mps or self.mode == "memory"

    @property
    def may_refuse(self) -> bool:
        return self.needs_one_device or self.one_per_container

    def stem(self, device: str) -> str:
        """What stands before the last colon of its units' IDs. Replicas are named as NVIDIA's."""
        if self.mode == "memory":  # with a mark, so that no unit passes for one of another size
            return short_key(device) + short_key(f"{self.unit_mib} {self.mps}")[:2]
        return f"{device}:" if self.mode == "replicas" else device

    def unit_ids(self, device: str) -> Iterator[str]:
        stem = self.stem(device)
        if self.mode == "exclusive":
            return iter([stem])
        return (f"{stem}:{number}" for number in range(self.units))

    def has(self, device: str, unit: str) -> bool:
        if self.mode == "exclusive":
            return unit == device
        stem, _, number = unit.rpartition(":")
        return stem == self.stem(device) and number.isdecimal() and int(number) < self.units

    def __str__(self) -> str:
        shared = {
            "exclusive": "whole",
            "replicas": f"{self.units} {'shares' if self.mps else 'replicas'}",
            "memory": f"{self.units} x {self.unit_mib} MiB",
        }
        return shared[self.mode] + (" under MPS" if self.mps else "")


@functools.lru_cache(maxsize=1024)
def short_key(device: str) -> str:
    """Stands for a device where bytes count: a list of units has to fit one gRPC message."""
    return base64.b32encode(hashlib.sha256(device.encode()).digest()[:5]).decode().lower()


class UnitOwners:
    """Finds the device behind a unit: `<device>`, `<device>::<n>` or `<key><mark>:<n>`."""

    def __init__(self, devices: Iterable[str]) -> None:
        self._by_key = {short_key(device): device for device in devices}

    def __call__(self, unit: str) -> str:
        stem = unit.partition(":")[0]
        return self._by_key.get(stem[:-2], stem)

    def group(self, units: Iterable[str]) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for unit in units:
            groups.setdefault(self(unit), []).append(unit)
        return groups
