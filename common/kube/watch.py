"""Follow API objects by list and watch."""

import threading
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from common.config import values
from common.kube.api import ApiError, ApiServer
from common.kube.demand import demand_of
from common.model.pods import ApiPod, Choice, PodName

WATCH_SECONDS = 60
LONGEST_PAUSE_SECONDS = 8.0
KEPT_DELETED = 500
TURN, SERVED = "predicate-time", str(2**64 - 1)  # Volcano's annotation, and its last value


class Watch:
    """Keeps up with one collection from a thread of its own."""

    def __init__(self, api: ApiServer, path: str, selector: str, notify: Callable[[], None]):
        self.trouble: str | None = None
        self._api = api
        self._path = path
        self._query = {"fieldSelector": selector}
        self._notify = notify

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def listed(self, items: list[Any]) -> None:
        raise NotImplementedError

    def changed(self, item: Any, deleted: bool) -> None:
        raise NotImplementedError

    def _run(self) -> None:
        pause = 0.25
        while True:
            try:
                version = self._list()
                while version:
                    began = time.monotonic()
                    version = self._watch(version)
                    if time.monotonic() - began > 1:
                        pause = 0.25
                    else:
                        time.sleep(1)  # a proxy that ends each watch must not make us spin
            except ApiError as error:
                self.trouble = str(error)
                self._notify()
            time.sleep(pause)
            pause = min(pause * 2, LONGEST_PAUSE_SECONDS)

    def _list(self) -> str:
        reply = self._api.request("GET", self._path, query=self._query)
        self.listed(reply.get("items") or [])
        self.trouble = None
        self._notify()
        return str(reply["metadata"]["resourceVersion"])

    def _watch(self, version: str) -> str:
        """The version to go on from; empty if it is too old, and a new list is needed."""
        query = {**self._query, "resourceVersion": version, "allowWatchBookmarks": "true"}
        for event in self._api.watch(self._path, query, WATCH_SECONDS):
            if event["type"] == "ERROR":
                return ""
            version = event["object"]["metadata"]["resourceVersion"]
            if event["type"] != "BOOKMARK":
                self.changed(event["object"], event["type"] == "DELETED")
        return version


class PodWatch(Watch):
    """This node's pods by UID. Deleted ones stay a while: only a deletion seen is evidence."""

    def __init__(self, api: ApiServer, node: str, notify: Callable[[], None]) -> None:
        super().__init__(api, "/api/v1/pods", f"spec.nodeName={node}", notify)
        self.has_listed = False
        self.pods: dict[str, ApiPod] = {}  # replaced, never changed, so that others may read it

    def listed(self, items: list[Any]) -> None:
        gone = {uid: replace(pod, deleted=True) for uid, pod in self.pods.items()}
        self._keep(gone | dict(_pod(item, deleted=False) for item in items))
        self.has_listed = True

    def changed(self, item: Any, deleted: bool) -> None:
        uid, pod = _pod(item, deleted)
        if self.pods.get(uid) != pod:
            self._keep({u: p for u, p in self.pods.items() if u != uid} | {uid: pod})
            self._notify()

    def _keep(self, pods: dict[str, ApiPod]) -> None:
        for uid in [uid for uid, pod in pods.items() if pod.deleted][:-KEPT_DELETED]:
            del pods[uid]
        self.pods = pods


class LabelWatch(Watch):
    """This node's labels; None until they are known."""

    def __init__(self, api: ApiServer, node: str, notify: Callable[[], None]) -> None:
        super().__init__(api, "/api/v1/nodes", f"metadata.name={node}", notify)
        self.labels: dict[str, str] | None = None
        self.node_is_missing = False

    def listed(self, items: list[Any]) -> None:
        self.node_is_missing = not items
        for item in items:
            self.changed(item, deleted=False)

    def changed(self, item: Any, deleted: bool) -> None:
        self.node_is_missing = deleted
        labels = item["metadata"].get("labels") or {}
        if labels != self.labels:
            self.labels = labels
            self._notify()


class ConfigMapWatch(Watch):
    """One ConfigMap's data: empty if it does not exist, and None until that is known."""

    def __init__(self, api: ApiServer, name: str, notify: Callable[[], None]) -> None:
        namespace, _, short = name.partition("/")
        path = f"/api/v1/namespaces/{namespace}/configmaps"
        super().__init__(api, path, f"metadata.name={short}", notify)
        self.name = name
        self.data: dict[str, str] | None = None

    def listed(self, items: list[Any]) -> None:
        self.changed(items[0] if items else {}, deleted=False)

    def changed(self, item: Any, deleted: bool) -> None:
        self.data = {} if deleted else item.get("data") or {}
        self._notify()


def _pod(item: Any, deleted: bool) -> tuple[str, ApiPod]:
    metadata, status = item["metadata"], item.get("status") or {}
    # The kubelet knows a static pod by another UID than its mirror's.
    static_uid = (metadata.get("annotations") or {}).get("kubernetes.io/config.mirror")
    containers = item["spec"]["containers"] + (item["spec"].get("initContainers") or [])
    controllers = (o["uid"] for o in metadata.get("ownerReferences") or () if o.get("controller"))
    started = status.get("startTime")
    statuses = (status.get("containerStatuses") or []) + (status.get("initContainerStatuses") or [])
    has_restarted = any(container.get("restartCount") for container in statuses)
    return static_uid or metadata["uid"], ApiPod(
        PodName(metadata["namespace"], metadata["name"]),
        started=datetime.fromisoformat(started) if started else None,
        terminating="deletionTimestamp" in metadata,
        finished=status.get("phase") in ("Succeeded", "Failed"),
        deleted=deleted,
        rejected=status.get("reason") == "UnexpectedAdmissionError",
        pending=status.get("phase") == "Pending",
        controller=None if static_uid else next(controllers, None),
        resources=frozenset(
            name for c in containers for name in (c.get("resources") or {}).get("limits") or ()
        ),
        choice=_choice(item),
        fragile=has_restarted or (len(containers) > 1 and status.get("phase") == "Pending"),
    )


def _choice(pod: Any) -> Choice | None:
    demand, annotations = demand_of(pod), pod["metadata"].get("annotations") or {}
    counts = {name: request.total for name, request in demand.requests.items()}
    chosen = {
        name: values.names(annotations[name][:2000]) for name in counts if name in annotations
    }
    turn = annotations.get(TURN, "")[:20]
    number = int(turn) if turn.isdecimal() else 0
    return (
        Choice(demand.name, counts, chosen, min(number, 2**63), turn == SERVED) if counts else None
    )
