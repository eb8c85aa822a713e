import pytest
from msgspec.structs import replace

from common.model.allocation import Allocation
from common.model.device import Epoch, Inventory, Runtime
from common.model.health import Health
from common.model.pods import ApiPod, PodName
from common.model.pools import Applied, Assignment
from common.model.units import SharingSpec
from services.reclaimer.remediation.problems import (
    find_misfits,
    find_on_dead_devices,
    find_stranded,
    on_replaced_driver,
)
from services.reclaimer.remediation.remediator import EvictionBackoff
from tests.support.records import EPOCH, NOW, by_id, gpu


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
    found = find_stranded(pods, allocations, {"MIG-1", "MIG-2"}, (), ours, False)
    assert {pod.uid: pod.kind for pod in found} == {
        "rejected": "PodRejected",
        "lost": "PodLostDevice",
    }


@pytest.mark.parametrize(("unidentified", "is_evicted"), [((), True), ((3,), False)])
def test_no_pod_is_evicted_for_a_device_that_a_silent_gpu_may_have(unidentified, is_evicted):
    pods = {"u": ApiPod(PodName("d", "a"), controller="set")}
    entry = Allocation("r", "MIG-1", ("MIG-1",), "device-lost", "d", "a", "u", "main", NOW)
    (problem,) = find_stranded(pods, {"u": entry}, {"MIG-1"}, unidentified, {"r"}, True)
    assert (problem.advice is None) == is_evicted


def test_only_a_pod_that_has_not_started_is_taken_for_a_misfit():
    cut = SharingSpec("replicas", 4, 1000, mps=True)
    applied = Applied(dict.fromkeys(("GPU-0", "GPU-1"), Assignment("r", EPOCH, cut)))
    pods = {
        "owned": ApiPod(PodName("d", "a"), pending=True, controller="set"),
        "bare": ApiPod(PodName("d", "b"), pending=True),
        "another plugin's": ApiPod(PodName("d", "c"), controller="set"),
    }
    allocations = [
        Allocation("r", gpu, (f"{gpu}::{number}",), "active", *pod.name, uid, "main", NOW)
        for number, (uid, pod) in enumerate(pods.items())
        for gpu in applied.assignments
    ]
    found = find_misfits(pods, allocations, applied)
    assert {problem.uid: problem.advice is None for problem in found} == {
        "owned": True,
        "bare": False,
    }


def test_one_controllers_evictions_grow_apart_and_hold_up_no_other():
    backoff, times = EvictionBackoff(), []
    for now in range(1000):
        if backoff.allows("a", now):
            backoff.note("a", now)
            times.append(now)
    assert times == [0, 10, 30, 70, 150, 310, 610, 910]
    assert backoff.allows("b", 911)


@pytest.mark.parametrize(
    ("dead", "of", "mode", "controller", "outcome"),
    [
        (1, 4, "on", "set", ("PodOnDeadDevice", True)),
        (2, 4, "on", "set", ("PodOnDeadDevice", True)),
        (1, 1, "on", "set", ("PodOnDeadDevice", True)),
        (3, 4, "on", "set", ("EvictionWithheld", False)),
        (1, 4, "on", None, ("PodOnDeadDevice", False)),
        (1, 4, "report", "set", ("WouldEvict", False)),
        (1, 4, "off", "set", None),
        (0, 4, "on", "set", None),
    ],
)
def test_who_is_evicted_from_a_dead_gpu(dead, of, mode, controller, outcome):
    devices = by_id(*map(gpu, range(of)))
    verdicts = {id: "reset" if device.index < dead else "finish" for id, device in devices.items()}
    health = {id: Health("unhealthy", NOW, verdict=verdict) for id, verdict in verdicts.items()}
    pods = {"uid": ApiPod(PodName("d", "a"), controller=controller)}
    entry = Allocation("r", "GPU-0", ("GPU-0",), "device-lost", "d", "a", "uid", "main", NOW)
    found = find_on_dead_devices(pods, [entry], health, devices, mode)
    assert next(((problem.kind, problem.advice is None) for problem in found), None) == outcome


@pytest.mark.parametrize(
    ("before", "after", "pods"),
    [
        (("boot", "a+x"), ("boot", "b+x"), ["gpu"]),
        (("boot", "a+x"), ("boot", "a+none"), ["npu"]),
        (("boot", "none+x"), ("boot", "b+x"), []),
        (("boot", "a+x"), ("next", "b+y"), []),
    ],
)
def test_only_the_pods_of_the_vendor_whose_driver_went_are_told(before, after, pods):
    devices = {"gpu": gpu(0), "npu": replace(gpu(1), vendor="huawei")}
    entries = [Allocation("r", id, (id,), "active", "ns", id, None, "c", NOW) for id in devices]
    runtime = Runtime("", "")
    inventory = Inventory(Epoch(*after), "r", runtime, other_runtimes={"huawei": runtime})
    found = on_replaced_driver(entries, devices, Epoch(*before), inventory)
    assert [pod.name for pod in found] == pods
