"""Put each device in its pool. Pure."""

from collections.abc import Iterable, Mapping, Sequence, Set

from common.model.allocation import Allocation
from common.model.device import Device, Epoch
from common.model.pools import Applied, Assignment, Pool


def resolve(
    pools: Sequence[Pool],
    devices: Mapping[str, Device],
    epoch: Epoch,
    before: Applied,
    free_to_move: Set[str],
    frozen: Mapping[str, str],
) -> tuple[Applied, dict[str, str]]:
    """The assignments, and the devices that must be held before they can move, with the reason.

    The kubelet counts each resource apart, so it would give a device in use to a second pod under
    a new name. A device keeps its old resource until it is in `free_to_move`. Nothing new is
    offered of a GPU in `frozen`, which gives the reason.
    """
    assignments: dict[str, Assignment] = {}
    left_out, moving = {}, {}
    parents = {device.parent for device in devices.values()}
    for device in sorted(devices.values(), key=lambda device: device.position):
        old, wait = before.assignments.get(device.id), frozen.get(device.parent or device.id)
        if device.partitioned:
            if device.id not in parents:
                left_out[device.id] = wait or "it is in MIG mode, and has no instance"
            continue
        if wait and not (old and old.epoch == epoch):
            left_out[device.id] = wait
            assignments |= {device.id: old} if old else {}  # it stays listed, as withdrawn
            continue
        resource = next((pool.resource for pool in pools if pool.picks(device)), None)
        may_be_in_use = old and old.epoch.boot == epoch.boot and device.id not in free_to_move
        if old and may_be_in_use and old.resource != resource:
            moving[device.id] = f"the config moves it to {resource or 'no pool'} once it is free"
            resource = old.resource
        if resource:
            assignments[device.id] = Assignment(resource, epoch)
        else:
            left_out[device.id] = "no pool in the config picks it"
    return Applied(assignments, left_out, settling=bool(frozen)), moving


def used_under_another_name(applied: Applied, allocations: Iterable[Allocation]) -> dict[str, str]:
    """Devices to hold for pods that another plugin, or a config now forgotten, has served."""
    return {
        entry.device: f"{entry.namespace}/{entry.pod} still has it as {entry.resource}"
        for entry in allocations
        if entry.device in applied.assignments
        and applied.assignments[entry.device].resource != entry.resource
    }
