"""Who has which device."""

from collections.abc import Iterable, Set
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from common.model.device import Epoch
from common.model.pods import PodName
from common.model.record import Count, Record, Time

AllocationState = Literal["active", "terminating", "device-lost"]
MOST_CALLS = 1000  # of Allocate, that are kept for the ledger


class AllocateCall(Record, frozen=True):
    """One Allocate call. The kubelet does not say which pod it is for."""

    resource: str
    units: tuple[str, ...]  # only the first of each device, since there may be thousands
    at: Time
    monotonic: float | None = None  # the same moment, on the clock that waits are measured by


class Allocation(Record, frozen=True):
    """One container's share of one device."""

    resource: str
    device: str
    units: Annotated[tuple[str, ...], Meta(min_length=1)]
    state: AllocationState
    namespace: str
    pod: str
    pod_uid: str | None
    container: str
    since: Time
    init: bool = False  # a plain init container, which the kubelet's List hides
    claim: str | None = None  # the ResourceClaim through which it came; several have commas
    # KAI's reservation pod and the pods on its GPU have the same group, and the same units.
    gpu_group: str | None = None
    fraction: Annotated[float, Meta(gt=0, le=1)] | None = None  # of those; None for the reservation
    fraction_mib: Count | None = None

    @property
    def is_reservation(self) -> bool:
        return bool(self.gpu_group) and not self.fraction

    @property
    def claims(self) -> list[str]:
        """More than one if the container has several shares of the device."""
        return self.claim.split(",") if self.claim else []

    @property
    def pod_name(self) -> PodName:
        return PodName(self.namespace, self.pod)

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.pod}/{self.container}/{self.device}"


class WaitingPod(NamedTuple):
    """A pod whose claim the scheduler has given a device, and which has not been let through."""

    device: str
    namespace: str
    pod: str
    pod_uid: str
    claim: str


class Leftover(Record, frozen=True):
    """A process on a device that its pod was not given, or no longer has."""

    device: str
    pid: int
    reason: str


class LedgerState(Record, frozen=True):
    """What the reclaimer knows beside the public `allocations`."""

    epoch: Epoch | None = None
    searched: tuple[str, ...] = ()  # devices for which `busy` has the checkpoint's word
    listed_by: str = ""  # the run of the kubelet that has listed every pod in the ledger, if any
    busy: tuple[str, ...] = ()  # devices in use, whether or not their pod is known
    init_units: tuple[str, ...] = ()  # of init containers and fragile pods; a hold spares them
    doubtful: tuple[str, ...] = ()  # devices of pods that are neither listed nor known to be over
    # Holds that the kubelet shows too: nothing outside `busy` can still be given their devices.
    confirmed_holds: tuple[str, ...] = ()
    # By device under MPS: the first unit of each container, in order of arrival.
    mps_clients: dict[str, tuple[str, ...]] = {}
    leftovers: tuple[Leftover, ...] = ()
    waiting: tuple[WaitingPod, ...] = ()
    # By device, a claim that has no pod on it. The kubelet unprepares such once a minute.
    podless_claims: dict[str, str] = {}
    # Devices of the planner's resources that the kubelet takes for healthy; None if not known.
    listed: tuple[str, ...] | None = None
    # The last Allocate call that is accounted for. Read again, it would date the unit's next pod.
    calls_settled: Annotated[str, Meta(pattern=r"\A[0-9]{1,18}-[0-9]{1,18}\Z")] | None = None
    redis_run: str = ""  # the run of Redis that it was written to

    def speaks_for(self, epoch: Epoch, devices: Set[str]) -> bool:
        """Whether `busy` can be trusted for these devices in this load of the driver."""
        return self.epoch == epoch and devices <= set(self.searched)


def without_reservations(allocations: Iterable[Allocation]) -> list[Allocation]:
    """The devices' users: pods with fractions stand for KAI's reservation pod, if it has any."""
    entries = list(allocations)
    shared = {(entry.gpu_group, entry.device) for entry in entries if entry.fraction}
    return [e for e in entries if not (e.is_reservation and (e.gpu_group, e.device) in shared)]


def without_fractions(allocations: Iterable[Allocation]) -> list[Allocation]:
    """What the kubelet or the scheduler has given out. Neither knows of KAI's fractions."""
    return [entry for entry in allocations if not entry.fraction]


def units_by(field: str, allocations: Iterable[Allocation]) -> dict[str, int]:
    """Units in use by `resource` or by `device`. Containers and pods may have the same ones."""
    units: dict[str, set[str]] = {}
    for entry in allocations:
        units.setdefault(getattr(entry, field), set()).update(entry.units)
    return {name: len(held) for name, held in sorted(units.items())}
