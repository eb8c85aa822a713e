"""Read what a pod asks for, and which nodes would take it apart from their devices."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from common.kube.api import ApiServer
from common.kube.quantity import parse_quantity
from common.model.demand import Candidate, Demand, Request
from common.model.pods import PodName

NODES_PER_PAGE = 250
_ON_THEIR_WAY = ("ContainerCreating", "PodInitializing")


def find_pod(api: ApiServer, name: str, namespace: str | None) -> list[Any]:
    """By a list, which the agent's service account may ask for."""
    path = f"/api/v1/namespaces/{namespace}/pods" if namespace else "/api/v1/pods"
    reply = api.request("GET", path, query={"fieldSelector": f"metadata.name={name}"})
    return list(reply.get("items") or [])


def demand_of(pod: Any) -> Demand:
    spec, status, metadata = pod["spec"], pod.get("status") or {}, pod["metadata"]
    inits = spec.get("initContainers") or []
    lasting = [c for c in inits if c.get("restartPolicy") == "Always"] + spec["containers"]
    asked = [_extended(c) for c in lasting]
    once = [_extended(c) for c in inits if c.get("restartPolicy") != "Always"]
    requests = {
        resource: Request(
            tuple(own[resource] for own in asked if resource in own),
            max((own.get(resource, 0) for own in once), default=0),
        )
        for resource in sorted({name for own in asked + once for name in own})
    }
    name, uid = PodName(metadata["namespace"], metadata["name"]), metadata.get("uid", "")
    phase = status.get("phase", "Pending")
    return Demand(name, uid, requests, spec.get("nodeName"), phase, tuple(_messages(status)))


def candidates_for(api: ApiServer, pod: Any) -> Iterator[Candidate]:
    query = {"limit": str(NODES_PER_PAGE)}
    while True:
        reply = api.request("GET", "/api/v1/nodes", query=query)
        yield from (candidate_of(node, pod["spec"]) for node in reply.get("items") or ())
        if not reply["metadata"].get("continue"):
            return
        query["continue"] = reply["metadata"]["continue"]


def candidate_of(node: Any, spec: Any) -> Candidate:
    counts = _counts(node["status"].get("allocatable") or {})
    return Candidate(node["metadata"]["name"], counts, tuple(_objections(node, spec)))


def _extended(container: Any) -> dict[str, int]:
    counts = _counts((container.get("resources") or {}).get("limits") or {})
    return {name: count for name, count in counts.items() if count > 0}


def _counts(quantities: Mapping[str, str]) -> dict[str, int]:
    return {
        name: _count(quantity)
        for name, quantity in quantities.items()
        if "/" in name and "kubernetes.io/" not in name
    }


def _count(quantity: object) -> int:
    if (count := parse_quantity(quantity)) < 0:
        raise ValueError(f"a count cannot be {count}")
    return int(count)


def _messages(status: Any) -> Iterator[str]:
    if status.get("message"):
        yield f"{status.get('reason', 'Failed')}: {status['message']}"
    for condition in status.get("conditions") or ():
        if condition["type"] == "PodScheduled" and condition.get("message"):
            yield f"the scheduler says: {condition['message']}"
    for container in (
        *(status.get("initContainerStatuses") or ()),
        *(status.get("containerStatuses") or ()),
    ):
        state = container["state"].get("waiting") or container["state"].get("terminated") or {}
        if state.get("reason") not in (None, "Completed", *_ON_THEIR_WAY):
            words = filter(None, (state["reason"], state.get("message")))
            yield f"its container {container['name']}: {': '.join(words)}"


def _objections(node: Any, spec: Any) -> Iterator[tuple[str, str]]:
    labels = node["metadata"].get("labels") or {}
    for key, value in (spec.get("nodeSelector") or {}).items():
        if labels.get(key) != value:
            has = f"has {key}={labels[key]}" if key in labels else "has no such label"
            yield "selector", f"the pod selects {key}={value}, and the node {has}"
    affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}
    misses = [_first_miss(term, node) for term in required.get("nodeSelectorTerms") or ()]
    if misses and all(misses):
        yield "selector", f"the pod's node affinity needs {' or '.join(map(str, misses))}"
    tolerations = spec.get("tolerations") or ()
    for taint in node["spec"].get("taints") or ():
        repels = taint["effect"] != "PreferNoSchedule"
        if repels and not any(_tolerates(toleration, taint) for toleration in tolerations):
            name = "=".join(filter(None, (taint["key"], taint.get("value"))))
            yield "taint", f"the pod does not tolerate the taint {name}:{taint['effect']}"


def _first_miss(term: Any, node: Any) -> str | None:
    metadata = node["metadata"]
    tests = [(e, metadata.get("labels") or {}) for e in term.get("matchExpressions") or ()]
    tests += [(e, {"metadata.name": metadata["name"]}) for e in term.get("matchFields") or ()]
    for test, facts in tests:
        if not _holds(test["operator"], facts.get(test["key"]), test.get("values") or []):
            values = f" {json.dumps(test['values'])}" if test.get("values") else ""
            return f"{test['key']} {test['operator']}{values}"
    return None if tests else "an empty term, which nothing matches"


def _holds(operator: str, value: str | None, values: list[str]) -> bool:
    if operator in ("Gt", "Lt"):
        try:
            difference = int(value or "") - int(values[0])
        except (ValueError, IndexError):
            return False
        return difference > 0 if operator == "Gt" else difference < 0
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    return (value is not None) == (operator == "Exists")


def _tolerates(toleration: Any, taint: Any) -> bool:
    if toleration.get("effect") not in (None, "", taint["effect"]):
        return False
    if toleration.get("operator") == "Exists":
        return toleration.get("key") in (None, "", taint["key"])
    own = toleration.get("key"), toleration.get("value") or ""
    return own == (taint["key"], taint.get("value") or "")
