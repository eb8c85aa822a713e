"""Tell the scheduler of fewer units sooner than the kubelet, which takes up to 10 s."""

from collections.abc import Mapping

from kubernetes.utils.quantity import parse_quantity

from common.kube.api import ApiServer


def lower_allocatable(api: ApiServer, node: str, counts: Mapping[str, int]) -> bool:
    """Lower the node's allocatable to these counts, and tell whether any was higher.

    The kubelet's next update overwrites this, so it cannot outlast us.
    """
    path = f"/api/v1/nodes/{node}"
    shown = api.request("GET", path)["status"].get("allocatable") or {}
    lower = {
        resource: str(count)
        for resource, count in counts.items()
        if parse_quantity(shown.get(resource, "0")) > count  # type: ignore[no-untyped-call]
    }
    if lower:
        api.patch(f"{path}/status", {"status": {"allocatable": lower}})
    return bool(lower)


def has_unadmitted_pods(api: ApiServer, node: str) -> bool:
    """Whether a pod is bound to the node, and the kubelet has not yet said that it took it."""
    query = {"fieldSelector": f"spec.nodeName={node},status.phase=Pending"}
    pods = api.request("GET", "/api/v1/pods", query=query).get("items") or []
    return any("startTime" not in pod["status"] for pod in pods)
