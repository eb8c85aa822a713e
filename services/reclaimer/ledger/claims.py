"""The ledger's source for DRA: the claims that `dra` has prepared, and their pods. Pure.

A pod that joins a claim brings no call, and List hides init containers. So the pods come from the
API server. Unprepare is the evidence that a claim's last pod is over.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from common.model.allocation import Allocation, WaitingPod
from common.model.dra_claims import ClaimedDevice, PreparedClaim, PreparedClaims
from common.model.dra_devices import AllocatedClaim
from common.model.pods import ApiPod, ClaimUse, Grant, PodName
from common.model.pools import Applied
from common.model.units import SharingSpec
from services.reclaimer.ledger.reconcile import Holding, Source, holding_of

Pods = Mapping[str, ApiPod]


class _User(NamedTuple):
    """A container that uses a claim."""

    pod: PodName
    uid: str | None
    use: ClaimUse


@dataclass(frozen=True)
class ClaimSource(Source):
    """Who has devices through claims, and who waits for one that the scheduler has given it."""

    waiting: tuple[WaitingPod, ...] = ()
    claimed: frozenset[str] = frozenset()  # the devices of allocated claims, prepared or not
    podless: dict[str, str] = field(default_factory=dict)  # as in `LedgerState`


def read_claims(
    prepared: PreparedClaims,
    on_held_devices: Iterable[AllocatedClaim],
    applied: Applied,
    devices: Set[str],
    before: Collection[Allocation],
    pods: Pods,
    is_blind: bool,
) -> ClaimSource:
    """`is_blind` says that the API server cannot be watched."""
    # An instance that has just been cut would pass for a lost one until it has been probed.
    known = {*devices, *(entry.device for entry in before)}
    holdings: list[Holding] = []
    unlisted: list[AllocatedClaim] = []  # with the devices for which the ledger names no pod
    for claim in prepared.claims.values():
        users, last = _users(claim, pods), _entries_of(claim, before)
        if is_blind and not (users or last):  # otherwise the watch is a moment behind
            users = _first_users(claim, pods)
        listed = set()
        if not users:  # they have ended or cannot be seen, and Unprepare has yet to come
            holdings += map(holding_of, last)
            listed = {entry.device for entry in last}
        for entry in _owned(claim):
            if users and entry.device and (entry.device in known or not entry.placement):
                assignment = applied.assignments.get(entry.device)
                sharing = assignment.sharing if assignment else SharingSpec()
                holdings += _holdings(claim, entry, sharing, users)
                listed.add(entry.device)
        # A claim whose instance is gone keeps the GPU, although its entries name the instance.
        rest = tuple(id for id in map(_device_of, _owned(claim)) if id not in listed)
        unlisted.append(AllocatedClaim(claim.uid, claim.namespace, claim.name, rest))
    admitted = [_allocated(claim, _device_of) for claim in prepared.claims.values()]
    refused = [_allocated(refusal.claim, wanted_by) for refusal in prepared.refused.values()]
    allocated = [*admitted, *refused, *on_held_devices]
    waiting = {*_waiting(allocated, holdings, pods), *_waiting(unlisted, (), pods)}
    # A call that is still open has a pod, whether or not the watch has shown it.
    podless = [*(c for c in refused if not prepared.refused[c.uid].is_waiting), *unlisted]
    return ClaimSource(
        holdings,
        ownerless_units=frozenset(id for claim in admitted for id in claim.devices),
        waiting=tuple(sorted(waiting)),
        claimed=frozenset(id for claim in allocated for id in claim.devices),
        podless={id: f"{c.namespace}/{c.name}" for c in podless for id in c.devices},
    )


def kept_claims(before: Collection[Allocation], folders: Set[str] | None) -> ClaimSource:
    """While `dra` has not spoken. The kubelet removes a pod's folder only after Unprepare."""
    kept = [entry for entry in before if folders is None or entry.pod_uid in folders]
    return ClaimSource([*map(holding_of, kept)], claimed=frozenset(e.device for e in kept))


def pods_of(namespace: str, claim: str, pods: Pods) -> dict[str, ApiPod]:
    """Those that name the claim and have not ended, by UID."""
    return {
        uid: pod
        for uid, pod in pods.items()
        if pod.name.namespace == namespace and not (pod.finished or pod.deleted)
        if any(use.claim == claim for use in pod.claims)
    }


def admin_access(prepared: PreparedClaims, pods: Pods) -> set[tuple[str, str]]:
    """Pods' UIDs, each with a device that it may use without having it."""
    return {
        (uid, entry.device)
        for claim, entry in prepared.devices()
        if entry.admin_access and entry.device
        for uid in (*pods_of(claim.namespace, claim.name, pods), *(p.uid for p in claim.pods))
    }


def wanted_by(refused: ClaimedDevice) -> str:
    """The device that a refused claim waits for. An instance that was cut for it is destroyed."""
    return refused.gpu if refused.placement else _device_of(refused)


def _owned(claim: PreparedClaim) -> list[ClaimedDevice]:
    return [entry for entry in claim.devices if not entry.admin_access]


def _device_of(entry: ClaimedDevice) -> str:
    return entry.device or entry.gpu


def _allocated(claim: PreparedClaim, id_of: Callable[[ClaimedDevice], str]) -> AllocatedClaim:
    devices = tuple(map(id_of, _owned(claim)))
    return AllocatedClaim(claim.uid, claim.namespace, claim.name, devices)


def _users(claim: PreparedClaim, pods: Pods) -> list[_User]:
    """A StatefulSet's new pod may name a new claim whose namesake has yet to be unprepared."""
    first = {pod.uid for pod in claim.pods}
    return [
        _User(pod.name, uid, use)
        for uid, pod in pods_of(claim.namespace, claim.name, pods).items()
        for use in pod.claims
        if use.claim == claim.name and (uid in first or not (use.is_own and first))
    ]


def _first_users(claim: PreparedClaim, pods: Pods) -> list[_User]:
    """The pods for which it was prepared. Their containers are not known."""
    unseen = (pod for pod in claim.pods if pod.uid not in pods)
    return [_User(PodName(claim.namespace, p.name), p.uid, ClaimUse(claim.name)) for p in unseen]


def _entries_of(claim: PreparedClaim, allocations: Iterable[Allocation]) -> list[Allocation]:
    return [a for a in allocations if a.namespace == claim.namespace and claim.name in a.claims]


def _holdings(
    claim: PreparedClaim, entry: ClaimedDevice, sharing: SharingSpec, users: Collection[_User]
) -> Iterator[Holding]:
    """A device that none of a pod's containers uses is the pod's all the same."""
    units, first = frozenset(entry.unit_ids(sharing)), {pod.uid for pod in claim.pods}
    for name, uid in dict.fromkeys((user.pod, user.uid) for user in users):
        uses = [u.use for u in users if u.uid == uid and u.use.covers(entry.request)]
        for use in uses or [ClaimUse(claim.name)]:
            grant = Grant(use.container, entry.resource, units)
            since = claim.since if uid in first else None
            yield Holding(name, uid, grant, use.init, claim.name, since)


def _waiting(
    claims: Iterable[AllocatedClaim], holdings: Iterable[Holding], pods: Pods
) -> Iterator[WaitingPod]:
    served = {(holding.uid, holding.claim) for holding in holdings}
    for claim in claims:
        for uid, pod in pods_of(claim.namespace, claim.name, pods).items():
            if (uid, claim.name) not in served:
                yield from (WaitingPod(id, *pod.name, uid, claim.name) for id in claim.devices)
