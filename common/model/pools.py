"""Which devices serve which Kubernetes resource."""

from fnmatch import fnmatchcase
from typing import Literal

from common.model.device import Device, Epoch
from common.model.record import Record


class Pool(Record, frozen=True):
    """Devices that are offered under one resource name."""

    resource: str
    devices: tuple[str, ...] | None = None  # None picks them all

    def picks(self, device: Device) -> bool:
        """Match by index, UUID, model or profile. A GPU's index or UUID picks its instances."""
        if self.devices is None:
            return True
        names = (device.id, device.parent, device.label, str(device.index), device.profile)
        return any(
            pick in names or fnmatchcase(device.model.lower(), pick.lower())
            for pick in self.devices
        )


class Assignment(Record, frozen=True):
    """One device's place in a pool, and the driver load for which that was decided."""

    resource: str
    epoch: Epoch


class LabelAnswer(Record, frozen=True):
    """How far the layout that the node's label asks for has come."""

    state: Literal["pending", "success", "failed"]
    reason: str = ""


class Applied(Record, frozen=True):
    """The config as it stands on this node's hardware."""

    assignments: dict[str, Assignment] = {}
    left_out: dict[str, str] = {}  # device to reason
    settling: bool = False  # some are left out only until their MIG layout is in place
    mig_label: LabelAnswer | None = None


def device_of(unit: str) -> str:
    """The device behind a unit ID. A whole device's unit has its ID; a replica adds `::<n>`."""
    return unit.partition("::")[0]
