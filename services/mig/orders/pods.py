"""Wait for held devices to be free of pods, and evict those pods."""

from collections.abc import Callable, Sequence, Set
from http import HTTPStatus

from common.kube.api import ApiError, ApiServer
from common.kube.eviction import evict
from common.model.device import family
from common.model.holds import Hold
from common.model.pods import PodName
from services.mig.desk import Scene
from services.mig.orders.progress import OrderEnded, Progress

RETRY_SECONDS = 2.0

Pods = dict[PodName, str | None]  # with their UIDs


def pods_on(devices: Set[str], scene: Scene) -> Pods:
    users = (a for _, a in sorted(scene.allocations.items()) if a.device in devices)
    return {PodName(a.namespace, a.pod): a.pod_uid for a in users}


def reach_of(holds: Sequence[Hold], scene: Scene) -> set[str]:
    return {device for hold in holds for device in family(hold.device, scene.devices)}


def not_yet_free(holds: Sequence[Hold], scene: Scene) -> str | None:
    """What stands between these holds and the certainty that no pod has their devices."""
    devices = reach_of(holds, scene)
    if users := pods_on(devices, scene):
        return f"{', '.join(map(str, users))} to end"
    if any(hold.id not in scene.ledger.confirmed_holds for hold in holds):
        return "the kubelet to confirm the hold"
    if not devices.isdisjoint(scene.ledger.busy):
        return "the kubelet to tell who has the device"
    return None


def evict_until_free(progress: Progress, holds: Callable[[], Sequence[Hold]]) -> list[PodName]:
    evicted: Pods = {}
    dealt_with: Pods = {}

    def remaining() -> Pods:
        users = pods_on(reach_of(holds(), progress.scene), progress.scene)
        return {pod: uid for pod, uid in users.items() if (pod, uid) not in dealt_with.items()}

    while True:
        progress.wait(lambda: None if remaining() else not_yet_free(holds(), progress.scene))
        with progress.desk.changed:
            pods, free = remaining(), not not_yet_free(holds(), progress.scene)
        if free:
            return list(evicted)
        if obstacle := _evict_all(progress, pods, evicted, dealt_with):
            progress.pause(RETRY_SECONDS, obstacle)


def _evict_all(progress: Progress, pods: Pods, evicted: Pods, dealt_with: Pods) -> str | None:
    """Try each pod dry first: evicting some is no use while a budget keeps another."""
    for dry_run in (True, False):
        for pod, uid in pods.items():
            progress.check()
            try:
                existed = evict(_api(progress, pods), pod, uid, dry_run)
            except ApiError as error:
                return _obstacle(progress, pod, uid, error)
            if not dry_run:
                dealt_with[pod] = uid
            if existed and not dry_run:
                evicted[pod] = uid
                _tell(progress, "Evicted", f"{pod} was evicted", pod, uid)
    return None


def _api(progress: Progress, pods: Pods) -> ApiServer:
    if progress.desk.api is None:
        raise OrderEnded(
            f"the agent has no API server, so it cannot evict {', '.join(map(str, pods))}; "
            "give it --kubeconfig, or delete those pods"
        )
    return progress.desk.api


def _obstacle(progress: Progress, pod: PodName, uid: str | None, error: ApiError) -> str:
    if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        raise OrderEnded(f"cannot evict {pod}: {error}") from error
    if error.status != HTTPStatus.TOO_MANY_REQUESTS:
        return f"the eviction of {pod} ({error})"
    obstacle = f"a disruption budget to allow evicting {pod} ({error})"
    if progress.order.waiting_for != obstacle:
        _tell(progress, "EvictionBlocked", f"a disruption budget protects {pod}", pod, uid)
    return obstacle


def _tell(progress: Progress, kind: str, what: str, pod: PodName, uid: str | None) -> None:
    order = progress.order
    progress.desk.service.event(
        kind,
        f"{what}, for {order.author}'s {order.action} (job {order.id})",
        "warning",
        device=order.device,
        namespace=pod.namespace,
        pod=pod.name,
        pod_uid=uid,
    )
