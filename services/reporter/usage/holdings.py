"""What each pod has of each device right now, and how hard it works there. Pure."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from common.model.allocation import Allocation, without_reservations
from common.model.device import Device
from common.model.health import Health
from common.model.pod_load import pod_loads
from common.model.pools import Applied
from common.model.readings import Readings

Holder = tuple[str, str, str]  # namespace, pod and device


class Holding(NamedTuple):
    """One pod's share of one device at one instant."""

    model: str | None  # None if the device is not known just now
    weight: float  # 0 on a dead device, which is not billed
    since: float
    busy: float | None  # in whole GPUs; None if it cannot be told
    resource: str = ""
    labels: str = ""  # empty if they are not known
    is_dated: bool = True  # otherwise `since` is the present


def holdings_of(
    allocations: Iterable[Allocation],
    devices: Mapping[str, Device],
    applied: Applied,
    readings: Mapping[str, Readings],
    health: Mapping[str, Health],
    labels: Mapping[str, str],
) -> dict[Holder, Holding]:
    """The labels are by the pod's UID."""
    entries: dict[Holder, list[Allocation]] = {}
    for entry in without_reservations(allocations):
        entries.setdefault((entry.namespace, entry.pod, entry.device), []).append(entry)
    sharers = Counter(unit for own in entries.values() for unit in _claimed_units(own))
    holdings, loads = {}, pod_loads((own[0] for own in entries.values()), readings)
    for holder, own in entries.items():
        since, id, first = min(entry.since.timestamp() for entry in own), holder[2], own[0]
        device, names = devices.get(id), (first.resource, labels.get(first.pod_uid or "", ""))
        if device is None and first.state == "device-lost":
            holdings[holder] = Holding("(gone)", 0.0, since, None, *names)
        elif device is None:
            holdings[holder] = Holding(None, 1.0, since, None, *names)
        elif id in health and health[id].state == "unhealthy" and not health[id].runs_work:
            holdings[holder] = Holding(device.model, 0.0, since, None, *names)
        else:
            load, weight = (
                loads[first.pod_name, id],
                _share(own, applied, sharers) * (first.fraction or 1) * device.fraction,
            )
            busy = None if load is None else load * device.fraction
            holdings[holder] = Holding(device.model, weight, since, busy, *names)
    return holdings


def _claimed_units(own: list[Allocation]) -> set[str]:
    return {unit for entry in own if entry.claim for unit in entry.units}


def _share(own: list[Allocation], applied: Applied, sharers: Mapping[str, int]) -> float:
    """Pods that share a claim divide its units among them."""
    units = {unit for entry in own for unit in entry.units}
    held = sum(1 / sharers.get(unit, 1) for unit in units)
    assignment = applied.assignments.get(own[0].device)
    if assignment is None or assignment.resource != own[0].resource:
        return held / len(units)
    return min(1, held / assignment.sharing.units)
