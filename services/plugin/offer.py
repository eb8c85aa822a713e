"""What to advertise, from what the other services have published. Pure."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from common.model.device import Device, family
from services.plugin.inputs import Inputs

SIBLING_SCORE = 1  # instances are packed onto one GPU, which keeps the other GPUs idle


class Unit(NamedTuple):
    id: str
    healthy: bool
    numa_node: int | None


@dataclass(frozen=True)
class Offer:
    inputs: Inputs
    units: dict[str, list[Unit]] = field(default_factory=lambda: defaultdict(list))
    withdrawn: dict[str, str] = field(default_factory=dict)
    effective_holds: dict[str, tuple[str, ...]] = field(default_factory=dict)
    links: dict[str, dict[str, int]] = field(default_factory=dict)


def build_offer(inputs: Inputs, boot: str) -> Offer:
    offer = Offer(inputs, links=dict(inputs.inventory.links))
    held: defaultdict[str, list[str]] = defaultdict(list)
    for hold in inputs.holds.holds:
        reached = family(hold.device, inputs.devices)
        for device_id in reached:
            held[device_id].append(hold.reason)
        if reached.isdisjoint(inputs.init_units):
            offer.effective_holds[hold.id] = tuple(sorted(reached))

    for device in sorted(inputs.devices.values(), key=lambda device: device.position):
        assignment = inputs.applied.assignments.get(device.id)
        if assignment is None:
            continue
        unfit = _why_unfit(device, inputs, boot)
        if reasons := [*filter(None, [unfit]), *held[device.id]]:
            offer.withdrawn[device.id] = "; ".join(reasons)
        # A kubelet that restarts kills a pod whose init container's unit is withdrawn. So a hold
        # leaves that unit listed, which gives it to no one else while the pod lives.
        healthy = not unfit and (not held[device.id] or device.id in inputs.init_units)
        offer.units[assignment.resource].append(Unit(device.id, healthy, device.numa_node))
        if device.parent:
            siblings = family(device.parent, inputs.devices) - {device.parent, device.id}
            offer.links[device.id] = dict.fromkeys(siblings, SIBLING_SCORE)
    return offer


def _why_unfit(device: Device, inputs: Inputs, boot: str) -> str | None:
    health = inputs.health.get(device.id)
    if inputs.inventory.epoch.boot != boot:
        return "it has not been seen since the node rebooted"
    if health is None:
        return "its health is not known"
    if not health.serves:
        return health.reason
    if device.partitioned:
        return "it is in MIG mode"
    if inputs.applied.assignments[device.id].epoch != inputs.inventory.epoch:
        return inputs.applied.left_out.get(device.id, "it has no pool since the driver was loaded")
    return inputs.inventory.unprepared.get(device.id)
