"""What the plugin has told the kubelet."""

from common.model.record import Count, Record


class ResourceCount(Record, frozen=True):
    units: Count
    healthy: Count
    registered: bool


class Advertised(Record, frozen=True):
    resources: dict[str, ResourceCount] = {}
    withdrawn: dict[str, str] = {}  # device to reason
    holds_seen: tuple[str, ...] = ()
    # Holds whose every unit was sent as withdrawn, with the devices that each one reaches.
    holds: dict[str, tuple[str, ...]] = {}
