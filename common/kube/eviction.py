"""Evict a pod through the Eviction API, so that its disruption budget holds."""

from http import HTTPStatus

from common.kube.api import ApiError, ApiServer
from common.model.pods import PodName


def evict(api: ApiServer, pod: PodName, uid: str | None, dry_run: bool) -> bool:
    """False if the pod is gone already. A budget's refusal is an ApiError with status 429."""
    path = f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}/eviction"
    eviction = {
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace},
        # The UID spares a new pod of the same name.
        "deleteOptions": {"preconditions": {"uid": uid}} if uid else {},
    }
    query = {"dryRun": "All"} if dry_run else {}
    for version in ("policy/v1", "policy/v1beta1"):  # the second for Kubernetes before 1.22
        try:
            api.request("POST", path, {"apiVersion": version, **eviction}, query)
        except ApiError as error:
            if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                return False
            if error.status != HTTPStatus.BAD_REQUEST or version != "policy/v1":
                raise
        else:
            break
    return True
