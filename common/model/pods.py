"""Pods, as the kubelet and the API server describe them."""

from typing import NamedTuple

from common.model.record import Amount, Record, Time

ALLOW_IDLE = "microgpu/allow-idle"  # a pod's annotation


class PodName(NamedTuple):
    """A pod's namespace and name, which a later pod may have again."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class IdlePod(Record, frozen=True):
    """A pod that uses none of its devices."""

    namespace: str
    pod: str
    since: Amount  # on the node's monotonic clock

    @property
    def name(self) -> PodName:
        return PodName(self.namespace, self.pod)


class Grant(Record, frozen=True):
    """The units of one resource that the kubelet gave one container."""

    container: str
    resource: str
    units: frozenset[str]


class ListedPod(Record, frozen=True):
    """A pod as the kubelet's pod-resources List shows it."""

    containers: frozenset[str]  # all but plain init containers
    grants: tuple[Grant, ...]


class Listing(Record, frozen=True):
    """One answer to pod-resources List."""

    kubelet: str  # differs each time the kubelet starts
    pods: dict[PodName, ListedPod]


class VolcanoAssignment(Record, frozen=True):
    """What a pod asks for, and what a scheduler chose for it in an annotation of that name."""

    name: PodName
    counts: dict[str, int]  # by resource
    chosen: dict[str, tuple[str, ...]] = {}
    turn: int = 0  # when it was chosen
    is_marked: bool = False  # as served, for that scheduler


class ClaimUse(Record, frozen=True):
    """One container's use of a ResourceClaim in its pod's namespace."""

    claim: str
    container: str = ""  # empty if none uses it
    request: str = ""  # empty for all of the claim's
    init: bool = False  # a plain init container
    is_own: bool = False  # the claim was made for this pod, and ends with it

    def covers(self, request: str) -> bool:
        """A device that `firstAvailable` chose is of the request `main/sub`."""
        return self.request in ("", request, request.partition("/")[0])


class KaiFraction(Record, frozen=True):
    """The part of a GPU that a pod asks the KAI Scheduler for, in one of two ways."""

    container: str
    init: bool = False  # a plain init container
    portion: float | None = None
    memory_mib: int | None = None


class ApiPod(Record, frozen=True):
    """What the agent needs to know of a pod from the API server."""

    name: PodName
    started: Time | None = None
    terminating: bool = False
    finished: bool = False
    deleted: bool = False
    rejected: bool = False  # by the kubelet, at admission
    pending: bool = False  # some container has never started
    controller: str | None = None  # the UID of what would replace it
    resources: frozenset[str] = frozenset()
    choice: VolcanoAssignment | None = None
    fragile: bool = False  # half started, or restarted: a new kubelet may miss a container
    init_containers: tuple[str, ...] = ()  # without the sidecars
    static: bool = False  # the kubelet runs it from a file, and the API server has only its mirror
    runtime_class: str | None = None
    allows_idle: bool = False
    usage_labels: str = ""  # see `labels_text`
    claims: tuple[ClaimUse, ...] = ()
    gpu_groups: tuple[str, ...] = ()  # from KAI's labels
    fraction: KaiFraction | None = None  # only once KAI has bound it

    @property
    def is_leaving(self) -> bool:
        """Whether it has been deleted, or is being so."""
        return self.terminating or self.deleted

    @property
    def has_ended(self) -> bool:
        return self.finished or self.deleted

    @property
    def is_running(self) -> bool:
        return not (self.pending or self.finished or self.is_leaving)
