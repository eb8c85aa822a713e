"""When a hold has reached the kubelet, and which units it must leave listed. Pure."""

from collections.abc import Collection, Iterable, Mapping, Set

from common.model.allocation import Allocation
from common.model.pods import ApiPod, Grant

# The kubelet may have picked a unit just before it heard of the hold; its Allocate follows at once.
QUIET_SECONDS = 0.25
BLIND_SECONDS = 2.0  # for a kubelet too old to say what it takes for allocatable


def shown_since(
    before: Mapping[str, float],
    sent: Mapping[str, tuple[str, ...]],
    offered: Set[str] | None,
    now: float,
) -> dict[str, float]:
    """For each hold that the plugin has sent and the kubelet shows, since when.

    `offered` has the devices of which the kubelet takes any unit for healthy.
    """
    if offered is None:
        return {hold: before.get(hold, now + BLIND_SECONDS) for hold in sent}
    return {h: before.get(h, now) for h, devices in sent.items() if offered.isdisjoint(devices)}


def confirmed(shown: Mapping[str, float], now: float) -> tuple[str, ...]:
    """The holds that the kubelet has shown for long enough."""
    return tuple(sorted(hold for hold, since in shown.items() if now - since >= QUIET_SECONDS))


def confirmed_by_dra(
    holds: Iterable[str],
    reach: Mapping[str, tuple[str, ...]],
    dra_devices: Set[str],
    carried_out: Collection[str],
    claimed: Set[str],
) -> tuple[str, ...]:
    """Of these holds, those whose devices no claim has or can still get."""
    return tuple(
        hold
        for hold in holds
        if claimed.isdisjoint(reach[hold])
        and (hold in carried_out or dra_devices.isdisjoint(reach[hold]))
    )


def pinned_units(
    allocations: Iterable[Allocation], pods: Mapping[str, ApiPod], before: Collection[str]
) -> tuple[str, ...]:
    """The units that must stay listed under a hold.

    A new kubelet admits each pod again. It asks for a healthy unit for every container that it does
    not find running, and kills the whole pod if one is withdrawn.
    """

    def is_at_risk(entry: Allocation) -> bool:
        pod = pods.get(entry.pod_uid or "")
        if pod is None:  # without the API server, nothing is known of it
            return entry.units[0] in before
        return pod.fragile and not pod.is_leaving

    return tuple(sorted({u for a in allocations if a.init or is_at_risk(a) for u in a.units}))


def pinned_in_doubt(
    checkpoint: Mapping[str, Iterable[Grant]], doubtful: Set[str], pods: Mapping[str, ApiPod]
) -> set[str]:
    """The same for pods that the kubelet has yet to list, which a ledger that was lost lacks."""
    return {
        unit
        for uid, grants in checkpoint.items()
        if (pod := pods.get(uid)) and not pod.has_ended
        for grant in grants
        if grant.container in pod.init_containers or (pod.fragile and not pod.is_leaving)
        for unit in grant.units & doubtful
    }
