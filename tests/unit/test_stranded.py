from common.model.allocation import Allocation
from common.model.pods import ApiPod, PodName
from services.reclaimer.stranded import find_stranded
from tests.support.records import NOW


def test_only_pods_that_we_have_failed_are_stranded():
    ours = frozenset({"r"})
    pods = {
        "rejected": ApiPod(PodName("d", "a"), finished=True, rejected=True, resources=ours),
        "another plugin's": ApiPod(PodName("d", "b"), finished=True, rejected=True),
        "lost": ApiPod(PodName("d", "c"), resources=ours),
        "leaving": ApiPod(PodName("d", "d"), terminating=True, resources=ours),
        "foreign unit": ApiPod(PodName("d", "e"), resources=ours),
    }
    allocations = {
        uid: Allocation("r", device, (device,), "device-lost", *pods[uid].name, uid, "main", NOW)
        for uid, device in {"lost": "MIG-1", "leaving": "MIG-2", "foreign unit": "GPU-0-7"}.items()
    }
    found = find_stranded(pods, allocations, {"MIG-1", "MIG-2"}, ours)
    assert {pod.uid: pod.kind for pod in found} == {
        "rejected": "PodRejected",
        "lost": "PodLostDevice",
    }
