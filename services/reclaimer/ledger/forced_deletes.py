"""Containers that outlive their pod's forced delete, and so its entries in the ledger. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple

from common.model.pods import Grant
from services.reclaimer.ledger.evidence import Evidence

KILL_SECONDS = 3.0  # a kubelet that has its pods gives such a container 2 s
UNSYNCED_SECONDS = 30.0  # it may have no other pod to list, and a stuck volume keeps the folder


class ForcedDelete(NamedTuple):
    """The units that the pod's containers may still use, and who has been able to kill them."""

    units: frozenset[str]
    kubelet: str | None  # its run
    since: float


def forced_deletes(
    before: Mapping[str, ForcedDelete],
    grants: Iterable[tuple[str | None, Grant]],
    held: Set[str | None],
    evidence: Evidence,
) -> dict[str, ForcedDelete]:
    """By UID, the pods that were deleted unfinished, are no longer `held`, and have a folder."""
    snapshot, synced_at = evidence.snapshot, evidence.history.run.synced_at
    kubelet = snapshot.listing.kubelet if snapshot.listing else None

    def goes_on(uid: str) -> bool:
        pod, has_folder = snapshot.api_pods.get(uid), uid in (snapshot.folders or ())
        return bool(pod and pod.deleted and not pod.finished and has_folder and uid not in held)

    def updated(old: ForcedDelete) -> ForcedDelete:
        if kubelet is None or kubelet != old.kubelet:
            return ForcedDelete(old.units, kubelet, snapshot.ended)
        if synced_at is None:
            deadline = old.since + UNSYNCED_SECONDS
        else:
            deadline = max(old.since, synced_at) + KILL_SECONDS
        # It is kept without units, or the checkpoint would bring it back.
        return old if snapshot.now < deadline else old._replace(units=frozenset())

    units: dict[str, set[str]] = defaultdict(set)
    for uid, grant in grants:
        if uid and goes_on(uid):  # first, since running pods may have thousands of units
            units[uid] |= grant.units
    found = {uid: ForcedDelete(frozenset(own), None, 0) for uid, own in units.items()} | {**before}
    return {uid: updated(old) for uid, old in found.items() if goes_on(uid)}
