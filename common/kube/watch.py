"""Follow API objects by list and watch."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from common.config import values
from common.kube.api import ApiError, ApiServer
from common.kube.demand import demand_of
from common.model.pods import ApiPod, Choice, PodName
from common.model.record import BAD_JSON

log = logging.getLogger(__name__)
T = TypeVar("T")

WATCH_SECONDS = 60
LONGEST_PAUSE_SECONDS = 8.0
KEPT_DELETED = 500
TURN, SERVED = "predicate-time", str(2**64 - 1)  # Volcano's annotation, and its last value
_MIRROR = "kubernetes.io/config.mirror"
_BAD_POD = (KeyError, TypeError, ValueError, AttributeError, *BAD_JSON)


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
        self._keep(gone | dict(filter(None, (self._read(item, False) for item in items))))
        self.has_listed = True

    def changed(self, item: Any, deleted: bool) -> None:
        if not (found := self._read(item, deleted)):
            return
        uid, pod = found
        if self.pods.get(uid) != pod:
            self._keep({u: p for u, p in self.pods.items() if u != uid} | {uid: pod})
            self._notify()

    def _read(self, item: Any, deleted: bool) -> tuple[str, ApiPod] | None:
        """A pod that cannot be read stays as it was known, or it would pass for deleted."""
        uid = None
        try:
            uid = _checked(_uid(item), str)
            return uid, _checked(_pod(item, deleted), ApiPod)
        except _BAD_POD as error:
            log.warning("passing over the pod %s, which cannot be read: %.200r", uid, error)
        if uid is None or uid not in self.pods:
            return None
        return uid, replace(self.pods[uid], deleted=deleted)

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


def _checked(value: T, kind: type[T]) -> T:
    """As it would come back from Redis, so that what could not is refused here."""
    return msgspec.json.decode(msgspec.json.encode(value), type=kind)


def _uid(item: Any) -> Any:
    """The kubelet knows a static pod by another UID than its mirror's."""
    metadata = item["metadata"]
    return (metadata.get("annotations") or {}).get(_MIRROR) or metadata["uid"]


def _pod(item: Any, deleted: bool) -> ApiPod:
    metadata, status = item["metadata"], item.get("status") or {}
    static_uid = (metadata.get("annotations") or {}).get(_MIRROR)
    containers = item["spec"]["containers"] + (item["spec"].get("initContainers") or [])
    controllers = (o["uid"] for o in metadata.get("ownerReferences") or () if o.get("controller"))
    started = status.get("startTime")
    statuses = (status.get("containerStatuses") or []) + (status.get("initContainerStatuses") or [])
    has_restarted = any(container.get("restartCount") for container in statuses)
    return ApiPod(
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
        choice=_choice_if_readable(item),
        fragile=has_restarted or (len(containers) > 1 and status.get("phase") == "Pending"),
    )


def _choice_if_readable(pod: Any) -> Choice | None:
    """Quantities and annotations are the user's own, and the pod counts whatever they say."""
    try:
        choice = _choice(pod)
        return choice and _checked(choice, Choice)
    except _BAD_POD as error:
        log.warning("cannot read what the pod %r asks for: %.200r", pod["metadata"]["name"], error)
        return None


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
