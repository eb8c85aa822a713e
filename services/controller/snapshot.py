"""What the controller knows of the node at one step of its loop."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass

from common.model.advertised import Advertised
from common.model.allocation import Allocation, LedgerState, WaitingPod
from common.model.device import Device, Epoch, Inventory, family
from common.model.health import Health
from common.model.holds import Hold
from common.model.partition import Partitioning
from common.model.pods import PodName

Pods = dict[PodName, str | None]  # with their UIDs


@dataclass(frozen=True)
class NodeSnapshot:
    """The node as the other services last described it."""

    inventory: Inventory
    devices: Mapping[str, Device]
    partitions: Mapping[str, Partitioning]
    advertised: Advertised
    ledger: LedgerState
    allocations: Mapping[str, Allocation]
    health: Mapping[str, Health]
    holds_in_slices: tuple[str, ...] = ()  # those that the node's ResourceSlices show

    @property
    def epoch(self) -> Epoch:
        return self.inventory.epoch

    def reach_of(self, holds: Iterable[Hold]) -> set[str]:
        """The held devices, and their instances."""
        return {device for hold in holds for device in family(hold.device, self.devices)}

    def reached_by_reset(self, gpu: str) -> set[str]:
        return {id for mate in self.inventory.reset_with(gpu) for id in family(mate, self.devices)}

    def plugin_has_seen(self, holds: Iterable[Hold]) -> bool:
        return all(hold.id in self.advertised.holds_seen for hold in holds)

    def ledger_knows(self, devices: Set[str]) -> bool:
        """Whether the ledger can say who has these devices in this load of the driver."""
        return self.ledger.speaks_for(self.epoch, devices)

    def name_of(self, device: str) -> str:
        return self.devices[device].title if device in self.devices else f"GPU {device}"

    def pods_on(self, devices: Set[str]) -> Pods:
        """With those that wait for a device which the scheduler has given to their claim.

        KAI's reservation pods come last: at their end, KAI deletes the others despite any budget.
        """
        entries = sorted(self.allocations.values(), key=lambda a: (a.is_reservation, a.key))
        users = (a for a in entries if a.device in devices)
        waiting = (pod for pod in self.ledger.waiting if pod.device in devices)
        pods: Pods = {PodName(pod.namespace, pod.pod): pod.pod_uid for pod in waiting}
        return pods | {PodName(a.namespace, a.pod): a.pod_uid for a in users}

    def claims_on(self, devices: Set[str]) -> dict[str, set[str | None]]:
        """The UIDs of those pods, by the namespace and the name of each claim."""
        users: list[tuple[Allocation | WaitingPod, str]] = [
            (w, w.claim) for w in self.ledger.waiting
        ]
        users += [(a, claim) for a in self.allocations.values() for claim in a.claims]
        claims: dict[str, set[str | None]] = {}
        for user, claim in users:
            if user.device in devices:
                claims.setdefault(f"{user.namespace}/{claim}", set()).add(user.pod_uid)
        return claims

    def pod_names(self, devices: Set[str]) -> str:
        """The pods that have these devices, for a message. Empty if there is none."""
        return ", ".join(map(str, self.pods_on(devices)))

    def podless_claims_on(self, devices: Set[str]) -> str:
        """Likewise, the claims that the kubelet has yet to unprepare, though no pod has them."""
        claims = {claim for id, claim in self.ledger.podless_claims.items() if id in devices}
        return ", ".join(sorted(claims))

    def user_of(self, devices: Set[str]) -> str:
        """Who is known to have these devices, as the subject of a sentence. Empty if no one is."""
        if pods := self.pod_names(devices):
            return pods
        if claims := self.podless_claims_on(devices):
            return f"the claim {claims}, which the kubelet has yet to unprepare,"
        is_busy = self.ledger_knows(devices) and not devices.isdisjoint(self.ledger.busy)
        return "a pod that the kubelet does not name" if is_busy else ""

    def health_of(self, device: str) -> list[Health]:
        """The verdicts on a device and on its instances."""
        return [self.health[id] for id in sorted(family(device, self.devices)) if id in self.health]

    def first_fault(self, device: str) -> Health | None:
        return next((found for found in self.health_of(device) if found.state != "healthy"), None)
