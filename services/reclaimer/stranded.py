"""Pods that a reboot or a driver reload has left unable to work."""

import threading
import time
from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple

from common.kube.api import ApiError, ApiServer
from common.kube.eviction import evict
from common.model.allocation import Allocation
from common.model.pods import ApiPod, PodName
from common.process.service import Service

GONE_SECONDS = 5.0  # a restored instance may come back under the same UUID
EVICTION_GAP_SECONDS = 1.0
RETRY_SECONDS = 30.0


class Stranded(NamedTuple):
    uid: str
    name: PodName
    controlled: bool
    kind: str
    reason: str


def find_stranded(
    pods: Mapping[str, ApiPod],
    allocations: Mapping[str, Allocation],
    vanished: Set[str],
    resources: Set[str],
) -> Iterator[Stranded]:
    lost = {a.pod_uid: a.device for a in allocations.values() if a.device in vanished}
    for uid, pod in pods.items():
        if pod.deleted or pod.terminating:
            continue
        if pod.rejected and not resources.isdisjoint(pod.resources):
            reason = "the kubelet had no healthy GPU for it, as when it starts before the agent"
            yield Stranded(uid, pod.name, pod.controlled, "PodRejected", reason)
        elif uid in lost and not pod.finished:
            reason = f"its device {lost[uid]} no longer exists"
            yield Stranded(uid, pod.name, pod.controlled, "PodLostDevice", reason)


class Rescue:
    """Tells each stranded pod why, and if allowed evicts it so that its controller replaces it."""

    def __init__(self, service: Service, api: ApiServer) -> None:
        self._service = service
        self._api = api
        self._since: dict[Stranded, float] = {}
        self._told: set[Stranded] = set()
        self._not_before: dict[Stranded, float] = {}
        self._evicting: threading.Thread | None = None

    def follow(self, stranded: Set[Stranded], can_serve: bool) -> None:
        now, cleans = time.monotonic(), self._service.settings.clean_up_pods
        self._since = {pod: self._since.get(pod, now) for pod in stranded}
        self._told &= stranded
        self._not_before = {pod: self._not_before.get(pod, 0) for pod in stranded}
        for pod in (pod for pod in stranded if now - self._since[pod] >= GONE_SECONDS):
            evicts = cleans and pod.controlled
            if pod not in self._told:
                self._told.add(pod)
                remedy = "it will be evicted" if evicts else "delete it, so that it can start anew"
                self._tell(pod, pod.kind, f"{pod.name} cannot work: {pod.reason}; {remedy}")
            idle = self._evicting is None or not self._evicting.is_alive()
            # Only while GPUs are on offer, or its successor would fail in the same way.
            if evicts and can_serve and idle and now >= self._not_before[pod]:
                self._not_before[pod] = now + RETRY_SECONDS
                self._evicting = threading.Thread(target=self._evict, args=(pod,), daemon=True)
                self._evicting.start()

    def _evict(self, pod: Stranded) -> None:
        try:
            if evict(self._api, pod.name, pod.uid, dry_run=False):
                self._tell(pod, "Evicted", f"{pod.name} was evicted: {pod.reason}")
        except ApiError as error:
            self._tell(pod, "EvictionBlocked", f"cannot evict {pod.name}: {error}")
        time.sleep(EVICTION_GAP_SECONDS)

    def _tell(self, pod: Stranded, kind: str, message: str) -> None:
        about = {"namespace": pod.name.namespace, "pod": pod.name.name, "pod_uid": pod.uid}
        self._service.event(kind, message, "warning", **about)
