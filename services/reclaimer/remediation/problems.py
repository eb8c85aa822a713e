"""Pods that cannot work or that harm others, and what is to be done about each. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from common.model.allocation import Allocation
from common.model.device import Device, Epoch, Inventory
from common.model.health import Health
from common.model.pods import ApiPod, PodName
from common.model.pools import Applied
from common.model.relay import CapKind
from common.model.shares import Share
from common.volcano.assignments import is_misplaced

GONE_SECONDS = 5.0  # a restored instance may come back under the same UUID
DEAD_SECONDS = 5.0  # to see whether other GPUs fail with it
MISFIT_SECONDS = 2.0
OVER_SHARE_SECONDS = 10.0  # two readings
START_ANEW = "delete it, so that it can start anew"


class PodProblem(NamedTuple):
    """What is wrong with one pod, and what is to be done about it."""

    uid: str
    name: PodName
    kind: str
    reason: str
    advice: str | None  # for a person; None if the pod is to be evicted
    delay: float  # how long it must stand before anything is said or done
    controller: str | None = None  # set if the successor may well end up the same
    cap: CapKind | None = None  # the fleet's, on its eviction, which then needs no free device here
    grace: float = 0.0  # from the warning to the eviction
    way_out: str = ""  # what would spare the pod meanwhile


def _with_pods(
    allocations: Iterable[Allocation], pods: Mapping[str, ApiPod]
) -> Iterator[tuple[Allocation, str, ApiPod]]:
    """Each allocation with its pod's UID and its pod, if that is known and is not leaving."""
    for entry in allocations:
        if (uid := entry.pod_uid) and uid in pods and not pods[uid].is_leaving:
            yield entry, uid, pods[uid]


def _misfit(uid: str, pod: ApiPod, reason: str, advice: str) -> PodProblem:
    """A pod that will never start. One with a controller is evicted; any other gets the advice."""
    text, own = f"cannot start: {reason}", None if pod.controller else advice
    return PodProblem(uid, pod.name, "PodDoesNotFit", text, own, MISFIT_SECONDS, pod.controller)


def find_stranded(
    pods: Mapping[str, ApiPod],
    allocations: Mapping[str, Allocation],
    vanished: Set[str],
    unidentified: Sequence[int],
    resources: Set[str],
    cleans_up: bool,
) -> Iterator[PodProblem]:
    """Pods that a reboot or a driver reload left without their devices."""
    lost = {a.pod_uid: a.device for a in allocations.values() if a.device in vanished}
    for uid, pod in pods.items():
        if pod.is_leaving:
            continue
        advice = None if cleans_up and pod.controller else START_ANEW
        if pod.rejected and not resources.isdisjoint(pod.resources):
            cause = "the kubelet had no healthy device for it, as when it starts before the agent"
            reason = f"cannot work: {cause}"
            yield PodProblem(uid, pod.name, "PodRejected", reason, advice, GONE_SECONDS)
        elif uid in lost and not pod.finished:
            reason = f"cannot work: its device {lost[uid]} no longer exists"
            if unidentified:
                reason = f"may have lost its device {lost[uid]}"
                advice = f"that is not known while GPU {unidentified[0]} does not answer"
            yield PodProblem(uid, pod.name, "PodLostDevice", reason, advice, GONE_SECONDS)


def find_misfits(
    pods: Mapping[str, ApiPod], allocations: Iterable[Allocation], applied: Applied
) -> Iterator[PodProblem]:
    """Pods with a container that was given units of several devices, and so will never start."""
    portions = defaultdict(list)
    for entry, uid, _ in _with_pods(allocations, pods):
        now = applied.assignments.get(entry.device)
        if entry.claim:  # it may have shares of several devices
            continue
        if now and now.sharing.needs_one_device and now.sharing.has(entry.device, entry.units[0]):
            mib = len(entry.units) * (now.sharing.unit_mib or 0)
            portions[uid, entry.container, entry.resource].append(mib)
    for (uid, container, _), sizes in portions.items():
        if len(sizes) > 1 and pods[uid].pending:
            reason = f"no single GPU had the {sum(sizes)} MiB that {container} needs"
            yield _misfit(uid, pods[uid], reason, f"{START_ANEW} once one has")


def find_overuse(
    pods: Mapping[str, ApiPod],
    shares: Iterable[Share],
    applied: Applied,
    devices: Mapping[str, Device],
) -> Iterator[PodProblem]:
    """Pods that use more of a device's memory than their share."""
    for share in shares:
        pod = pods.get(share.uid, ApiPod(share.pod))
        if share.is_exceeded and share.device in devices and not pod.is_leaving:
            reason = (
                f"uses {share.used_mib} MiB of {devices[share.device].title}, "
                f"over its share of {share.allowed_mib} MiB"
            )
            options = applied.assignments[share.device].options
            evicts = options.evicts_over_share and share.uid in pods
            more = "a larger fraction" if pod.fraction else "more units"
            advice = None if evicts else f"ask for {more}, or make it use less"
            delay = OVER_SHARE_SECONDS if evicts else 0
            yield PodProblem(
                share.uid, share.pod, "PodOverShare", reason, advice, delay, pod.controller
            )


def find_on_dead_devices(
    pods: Mapping[str, ApiPod],
    allocations: Iterable[Allocation],
    health: Mapping[str, Health],
    devices: Mapping[str, Device],
    auto_evict: str,
) -> Iterator[PodProblem]:
    """Pods whose device can run no work; evicted only if most devices are sound."""
    dead = {id for id, known in health.items() if known.is_dead and id in devices}
    gpus = [id for id, device in devices.items() if not device.parent]
    failed = sum(id in health and not health[id].runs_work for id in gpus)
    for entry, uid, pod in _with_pods(allocations if auto_evict != "off" else (), pods):
        if entry.device not in dead or pod.finished:
            continue
        kind, advice = "PodOnDeadDevice", None
        if entry.is_reservation:
            advice = "KAI puts new pods there for as long as this pod lives, so drain the GPU"
        elif pod.controller is None:
            advice = f"no controller would replace it, so {START_ANEW}"
        elif failed > max(1, len(gpus) / 2):
            kind = "EvictionWithheld"
            advice = (
                "most devices of this node have failed, so no pod is evicted; look at the driver"
            )
        elif auto_evict == "report":
            kind, advice = "WouldEvict", "it would be evicted, but AUTO_EVICT is report"
        name, fault = devices[entry.device].title, health[entry.device].reason
        reason = f"is on {name}, which is dead ({fault})"
        may_return = pod.controller if entry.fraction else None
        yield PodProblem(uid, pod.name, kind, reason, advice, DEAD_SECONDS, may_return, "evictions")


def find_misplaced(
    pods: Mapping[str, ApiPod], allocations: Iterable[Allocation], devices: Mapping[str, Device]
) -> Iterator[PodProblem]:
    """Pods that were given other devices than their scheduler chose, and so will never start."""
    for entry, uid, pod in _with_pods(allocations, pods):
        if pod.choice and pod.pending and is_misplaced(entry, pod.choice, devices):
            reason = f"it was given {entry.device}, which its scheduler did not choose"
            yield _misfit(uid, pod, reason, START_ANEW)


def find_without_runtime_class(
    pods: Mapping[str, ApiPod],
    allocations: Iterable[Allocation],
    devices: Mapping[str, Device],
    inventory: Inventory,
) -> Iterator[PodProblem]:
    """Pods that lack the runtime class for their GPU, which Allocate cannot see."""
    for entry, uid, pod in _with_pods(allocations, pods):
        device = devices.get(entry.device)
        needed = device and inventory.runtime_of(device.vendor).strategy.runtime_class
        if needed and not (pod.runtime_class or entry.claim):  # a claim's devices come by CDI
            reason = "gets no driver, since NVIDIA's runtime is not this node's default"
            advice = f"give it runtimeClassName: {needed}"
            yield PodProblem(uid, pod.name, "PodWithoutDriver", reason, advice, 0)


def on_replaced_driver(
    allocations: Iterable[Allocation],
    devices: Mapping[str, Device],
    before: Epoch,
    inventory: Inventory,
) -> dict[PodName, str | None]:
    """The pods, with their UIDs, that had a device before its vendor's driver was unloaded."""
    if before.boot != inventory.epoch.boot:  # no container outlives a reboot
        return {}
    gone = set(before.loads) - {*inventory.epoch.loads, "none"}
    # With two vendors, the first load is of the vendor that has no entry in `other_runtimes`.
    first, last = before.loads[0] in gone, before.loads[-1] in gone
    return {
        entry.pod_name: entry.pod_uid
        for entry in allocations
        if (device := devices.get(entry.device))
        and (last if device.vendor in inventory.other_runtimes else first)
    }
