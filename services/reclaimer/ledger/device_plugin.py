"""The ledger's source for the device plugin: what the kubelet shows of its allocations. Pure."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from common.model.allocation import AllocateCall, Allocation
from services.reclaimer.ledger.evidence import Evidence, KubeletSnapshot, PodHistory, remember
from services.reclaimer.ledger.forced_deletes import ForcedDelete, forced_deletes
from services.reclaimer.ledger.reconcile import Holding, Scope, Source, holding_of

CALL_SECONDS = 5.0  # by then the checkpoint has the call's units, unless its admission failed
LEAST_SECONDS = 1.0  # for an older call, whose reply a frozen plugin may have sent only now
KEPT_CALLS = 1000


@dataclass(frozen=True)
class DevicePluginSource(Source):
    """What the kubelet's List and checkpoint and our Allocate calls have shown so far."""

    calls: tuple[tuple[AllocateCall, float], ...] = ()  # not yet matched to a pod; and since when
    doubtful_units: frozenset[str] = frozenset()  # in the checkpoint, for a pod that may live
    history: PodHistory = PodHistory()
    forced: Mapping[str, ForcedDelete] = field(default_factory=dict)

    def after(
        self, snapshot: KubeletSnapshot, allocations: Mapping[str, Allocation], scope: Scope
    ) -> "DevicePluginSource":
        """Take in a snapshot. Each of the allocations stays until there is evidence of its end."""
        evidence = Evidence(remember(self.history, snapshot, allocations), snapshot)
        before = [holding_of(old) for old in allocations.values()]
        kept_resources = {holding.grant.resource for holding in before}
        shown = [
            holding
            for holding in _shown(before, evidence)
            if scope.covers(holding.grant) or holding.grant.resource in kept_resources
        ]
        shown_units = {(h.grant.resource, unit) for h in shown for unit in h.grant.units}
        new_calls = ((call, _waiting_since(call, snapshot.now)) for call in snapshot.calls)
        calls = [*self.calls, *new_calls][-KEPT_CALLS:]
        unmatched = tuple(
            (call, since)
            for call, since in calls
            if not shown_units.issuperset((call.resource, unit) for unit in call.units)
            and not (snapshot.listing is not None and snapshot.now - since >= CALL_SECONDS)
        )
        is_readable = snapshot.checkpoint is not None
        doubtful = _doubtful(evidence, scope) if is_readable else self.doubtful_units
        holdings = *_not_shown_but_not_over(before, evidence, shown_units), *shown
        # List shows a call's pod at once. An older call was for a pod that has come to nothing.
        recent = (call for call, since in self.calls if snapshot.now - since < LEAST_SECONDS)
        times = {unit: call.at for call in (*recent, *snapshot.calls) for unit in call.units}
        grants = [(holding.uid, holding.grant) for holding in before]
        for uid, recorded in (snapshot.checkpoint or {}).items():
            grants += [(uid, grant) for grant in recorded if scope.covers(grant)]
        forced = forced_deletes(self.forced, grants, {h.uid for h in holdings}, evidence)
        ownerless = doubtful.union(
            *(call.units for call, _ in unmatched), *(pod.units for pod in forced.values())
        )
        return DevicePluginSource(
            holdings, times, ownerless, unmatched, doubtful, evidence.history, forced
        )

    def is_settled(self, snapshot: KubeletSnapshot, allocations: Mapping[str, Allocation]) -> bool:
        """Whether all that is in use belongs to running pods, of whose end the API will tell."""
        if snapshot.listing is None or self.ownerless_units:
            return False
        pods = (snapshot.api_pods.get(entry.pod_uid or "") for entry in allocations.values())
        return all(pod and pod.is_running and pod.name in snapshot.listing.pods for pod in pods)


def _waiting_since(call: AllocateCall, now: float) -> float:
    """A new reclaimer may read old calls again, and must not hold up their GPUs for long."""
    return max(min(call.monotonic or now, now), now + LEAST_SECONDS - CALL_SECONDS)


def _shown(before: Collection[Holding], evidence: Evidence) -> Iterator[Holding]:
    """What List shows, and the init containers of listed pods, which only the checkpoint has."""
    snapshot, listed = evidence.snapshot, evidence.snapshot.listed
    for name, pod in listed.items():
        if pod.grants:
            uid = evidence.uid_of(name, pod.grants)
            yield from (Holding(name, uid, grant, init=False) for grant in pod.grants)
    recorded = [
        Holding(evidence.history.names[uid], uid, grant, init=True)
        for uid, grants in (snapshot.checkpoint or {}).items()
        for grant in grants
        if uid in evidence.history.names
    ]
    if snapshot.checkpoint is None:
        recorded = [holding for holding in before if holding.init]
    for holding in recorded:
        shown = listed.get(holding.pod)
        hidden = shown and holding.grant.container not in shown.containers
        if hidden and not (holding.uid and evidence.gave_up_its_name(holding.uid)):
            yield holding


def _not_shown_but_not_over(
    before: Collection[Holding], evidence: Evidence, shown_units: set[tuple[str, str]]
) -> Iterator[Holding]:
    listed = evidence.snapshot.listed
    for holding in before:
        handed_on = any((holding.grant.resource, u) in shown_units for u in holding.grant.units)
        if not (holding.pod in listed or handed_on or evidence.is_over(holding.pod, holding.uid)):
            yield holding


def _doubtful(evidence: Evidence, scope: Scope) -> frozenset[str]:
    """The checkpoint's units of pods that are neither listed nor known to be over."""
    units: set[str] = set()
    for uid, grants in (evidence.snapshot.checkpoint or {}).items():
        name = evidence.history.names.get(uid)
        if name not in evidence.snapshot.listed and not evidence.is_over(name, uid):
            units.update(*(grant.units for grant in grants if scope.covers(grant)))
    return frozenset(units)
