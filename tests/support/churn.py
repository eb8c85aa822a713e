"""Keep a node full of short-lived GPU pods, and count those that its kubelet refuses.

It runs in the cluster's network: python -m tests.support.churn. It stops when its input ends.
"""

import itertools
import json
import os
import select
import sys
from pathlib import Path

from common.config.settings import Settings
from common.kube.api import find_api_server
from tests.support.cluster import container, pod_spec

PODS = "/api/v1/namespaces/default/pods"
AT_ONCE = 11  # more than the node's eight GPUs, so that some always wait for the scheduler
MOST = 2000


def main():
    api = find_api_server(Settings(kubeconfig=Path(os.environ["KUBECONFIG"])))
    spec = pod_spec(container(script="sleep 1"), restartPolicy="Never")
    names, ended = itertools.count(), {}
    while not select.select([sys.stdin], [], [], 0.2)[0] and len(ended) < MOST:
        pods = api.request("GET", PODS)["items"]
        for pod in pods:
            name, status = pod["metadata"]["name"], pod["status"]
            if status["phase"] in ("Succeeded", "Failed") and name not in ended:
                ended[name] = status.get("reason") or status["phase"]
                api.request("DELETE", f"{PODS}/{name}")
        for _ in range(AT_ONCE - len(pods)):
            api.request("POST", PODS, {"metadata": {"name": f"churn-{next(names)}"}, "spec": spec})
    print(json.dumps({end: list(ended.values()).count(end) for end in set(ended.values())}))


if __name__ == "__main__":
    main()
