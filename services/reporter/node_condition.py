"""Sum the devices' health up in the node's conditions GPUsHealthy and SwitchHealthy."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from common.kube.api import ApiServer
from common.kube.node_status import set_condition
from common.model.device import Device
from common.model.health import Health
from common.model.status import NodeStatus
from common.process.service import Service
from common.store import keys

HEARTBEAT_SECONDS = 300.0


class Condition(NamedTuple):
    status: str
    reason: str
    message: str


def condition_of(
    status: NodeStatus, devices: Mapping[str, Device], health: Mapping[str, Health]
) -> Condition:
    current = {id: status.current(last) for id, last in sorted(health.items())}
    if not current or any(known.state == "unknown" for known in current.values()):
        return Condition(
            "Unknown", "NotProbed", "the prober is not reporting, or has found no device"
        )
    parents = {id: current.get(device.parent or "") for id, device in devices.items()}
    ill = {id: h for id, h in current.items() if h.state != "healthy" and h != parents.get(id)}
    notes = (
        f"{devices[id].title if id in devices else f'GPU {id}'}: {h.reason}"
        for id, h in ill.items()
    )
    message = "; ".join(sorted(notes))[:1000]
    if not all(known.serves for known in ill.values()):
        return Condition("False", "DeviceUnhealthy", message)
    return (
        Condition("True", "DeviceDegraded", message) if ill else Condition("True", "AllHealthy", "")
    )


def switch_condition(switch: Health) -> Condition:
    status = "Unknown" if switch.state == "unknown" else str(switch.serves)
    return Condition(status, f"Switch{switch.state.capitalize()}", switch.reason[:1000])


class NodeCondition:
    def __init__(self, service: Service, api: ApiServer) -> None:
        self._store = service.store
        self._api = api
        self._sent: dict[str, Condition] = {}
        self._sent_at = 0.0

    def follow(self) -> None:
        view = self._store.read(keys.STATUS, keys.INVENTORY, keys.DEVICES, keys.HEALTH)
        status = view[keys.STATUS]
        if status is None or view[keys.INVENTORY] is None:
            return
        conditions = {"GPUsHealthy": condition_of(status, view[keys.DEVICES], view[keys.HEALTH])}
        if status.switch:
            conditions["SwitchHealthy"] = switch_condition(status.current(status.switch))
        if conditions != self._sent or time.monotonic() - self._sent_at > HEARTBEAT_SECONDS:
            for kind, condition in conditions.items():
                set_condition(self._api, self._store.node, kind, *condition)
            self._sent, self._sent_at = conditions, time.monotonic()
