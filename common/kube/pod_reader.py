"""Read a pod from the API server's JSON."""

import logging
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeVar

import msgspec

from common.kube.demand import demand_of
from common.kube.kai import fraction_of, gpu_groups, is_bound_by_kai
from common.kube.pod_claims import claim_uses
from common.model.demand import Demand
from common.model.pods import ALLOW_IDLE, ApiPod, PodName, VolcanoAssignment
from common.model.record import BAD_JSON
from common.model.usage_labels import labels_text

log = logging.getLogger(__name__)
T = TypeVar("T")

# Reads what a scheduler chose, from what the pod asks for and from its annotations.
ChoiceReader = Callable[[Demand, Mapping[str, str]], VolcanoAssignment | None]
BAD_POD = (KeyError, TypeError, ValueError, AttributeError, *BAD_JSON)
_MIRROR = "kubernetes.io/config.mirror"
_NO = ("false", "0", "no", "off")


def static_uid_of(item: Any) -> Any:
    """None unless this is the mirror of a static pod."""
    return (item["metadata"].get("annotations") or {}).get(_MIRROR)


def uid_of(item: Any) -> str:
    """The kubelet knows a static pod by another UID than its mirror's."""
    return _checked(static_uid_of(item) or item["metadata"]["uid"], str)


def read_pod(
    item: Any, deleted: bool, read_choice: ChoiceReader | None, usage_labels: Sequence[str] = ()
) -> ApiPod:
    metadata, status = item["metadata"], item.get("status") or {}
    static_uid = static_uid_of(item)
    inits = item["spec"].get("initContainers") or []
    containers = item["spec"]["containers"] + inits
    controllers = (o["uid"] for o in metadata.get("ownerReferences") or () if o.get("controller"))
    started = status.get("startTime")
    statuses = (status.get("containerStatuses") or []) + (status.get("initContainerStatuses") or [])
    has_restarted = any(container.get("restartCount") for container in statuses)
    pod = ApiPod(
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
        choice=_choice_if_readable(item, read_choice) if read_choice else None,
        fragile=has_restarted or (len(containers) > 1 and status.get("phase") == "Pending"),
        init_containers=tuple(c["name"] for c in inits if c.get("restartPolicy") != "Always"),
        static=bool(static_uid),
        runtime_class=item["spec"].get("runtimeClassName"),
        allows_idle=_allows_idle(metadata),
        usage_labels=labels_text(metadata.get("labels") or {}, usage_labels),
        claims=claim_uses(item),
        gpu_groups=gpu_groups(item),
        fraction=fraction_of(item) if is_bound_by_kai(item) else None,
    )
    return _checked(pod, ApiPod)


def _allows_idle(metadata: Any) -> bool:
    """As a label too, and with any value but a clear no: a slip must not cost its owner the pod."""
    found = ((metadata.get(kind) or {}).get(ALLOW_IDLE) for kind in ("annotations", "labels"))
    return any(value is not None and str(value).lower() not in _NO for value in found)


def _choice_if_readable(pod: Any, read_choice: ChoiceReader) -> VolcanoAssignment | None:
    """Quantities and annotations are the user's own, and the pod counts whatever they say."""
    try:
        choice = read_choice(demand_of(pod), pod["metadata"].get("annotations") or {})
        return choice and _checked(choice, VolcanoAssignment)
    except BAD_POD as error:
        log.warning("cannot read what the pod %r asks for: %.200r", pod["metadata"]["name"], error)
        return None


def _checked(value: T, kind: type[T]) -> T:
    """As it would come back from Redis, so that what could not is refused here."""
    return msgspec.json.decode(msgspec.json.encode(value), type=kind)
