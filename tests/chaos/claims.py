"""The claims of a node, which its pods get from a template or from the webhook."""

import re
from typing import NamedTuple

from tests.chaos import truth
from tests.chaos.gpus import CLAIMED_GPUS
from tests.support.claims import API, Claims, mig_request, request

HAMI = "hami"  # in place of a template's name
TEMPLATES = {"gpu": request(), "small": mig_request("1g.5gb"), "large": mig_request("3g.20gb")}


def install(cluster):
    Claims(cluster).install_classes()
    for name, wanted in TEMPLATES.items():
        spec = {"spec": {"devices": {"requests": [wanted]}}}
        cluster.create("ResourceClaimTemplate", name, spec, api=API)


class Claimed(NamedTuple):
    """What Kubernetes and the kernel say of claims. A GPU is given by its index."""

    gpus: tuple = ()
    published: frozenset = frozenset()  # the GPUs that have a device in a slice
    allocated: frozenset = frozenset()  # pods, each with the GPU of its claim
    running: frozenset = frozenset()  # pods, each with a device that its container has
    uids: frozenset = frozenset()  # of the pods that are live, or that the kubelet still keeps
    kept: frozenset = frozenset()  # the claims that the kubelet has yet to unprepare

    @property
    def cuts(self):
        """By the claims' names: the kubelet notes a device only once Prepare has answered."""
        return sum(name.startswith("cut-") for name in self.kept)

    @classmethod
    def read(cls, api, pods, node):
        indices, path = truth.indices_by_minor(node.sim_dir), truth.KUBELET / "dra_manager_state"
        kept = path.read_text() if path.exists() else ""

        def gpu_of(name):
            return indices[int(name.split("-")[1])]

        own = f"/apis/{API}/resourceslices?fieldSelector=spec.nodeName={node.name}"
        slices = [item["spec"] for item in api.items(own)]
        last = max((spec["pool"]["generation"] for spec in slices), default=0)
        current = (spec for spec in slices if spec["pool"]["generation"] == last)
        names = (device["name"] for spec in current for device in spec.get("devices") or ())
        published = {gpu_of(name) for name in names if name.startswith("gpu-")}  # no spacer
        allocated = {
            (user["name"], gpu_of(result["device"]))
            for claim in api.items(f"/apis/{API}/resourceclaims")
            for user in claim["status"].get("reservedFor", ())
            for result in claim["status"]["allocation"]["devices"]["results"]
            if result["pool"] == node.name
        }
        claimants = (one for one in truth.containers() if one.resource in (*TEMPLATES, HAMI))
        live = (pod for pod in pods.values() if pod["status"]["phase"] in ("Pending", "Running"))
        uids = {pod["metadata"]["uid"] for pod in live}
        uids.update(re.findall(r"\w{8}(?:-\w{4}){3}-\w{12}", kept))
        return cls(
            CLAIMED_GPUS,
            frozenset(published),
            frozenset(allocated),
            frozenset((one.pod, device) for one in claimants for device in one.devices),
            frozenset(uids),
            frozenset(re.findall(r'"ClaimName\W+([\w-]+)', kept)),
        )
