"""Claims in the ledger, from the API server's pods and the records of `dra`."""

from datetime import timedelta

import pytest
from msgspec.structs import replace

from common.kube.pod_reader import read_pod
from common.model.allocation import LedgerState, units_by
from common.model.dra_claims import (
    ClaimedDevice,
    ClaimPod,
    PreparedClaim,
    PreparedClaims,
    RefusedClaim,
)
from common.model.dra_devices import AllocatedClaim, DraDevice, Published
from common.model.dra_sharing import ClaimSharing
from common.model.pods import PodName
from common.model.pools import GPU_CLASS, Applied, Assignment, IdlePolicy, PoolOptions
from common.model.readings import DeviceProcess, Readings
from common.model.units import SharingSpec
from services.reclaimer.ledger.claims import admin_access, kept_claims, read_claims
from services.reclaimer.ledger.holds import confirmed_by_dra
from services.reclaimer.ledger.reconcile import Scope, busy_devices, reconcile
from services.reclaimer.remediation.idleness import Idleness
from services.reclaimer.remediation.problems import find_misfits
from services.reclaimer.remediation.refused_claims import find_refused, ready_again
from services.reporter.usage.holdings import holdings_of
from tests.support.records import EPOCH, NOW, by_id, gpu
from tests.support.snapshots import snapshot_of

DEVICES = by_id(gpu(0), gpu(1), gpu(2), gpu(3))
SPECS = [SharingSpec()] * 2 + [SharingSpec("memory", 40, 1024)] * 2
OPTIONS = PoolOptions(idle=IdlePolicy(0))
APPLIED = Applied(
    {f"GPU-{n}": Assignment(GPU_CLASS, EPOCH, spec, OPTIONS, "dra") for n, spec in enumerate(SPECS)}
)
LATER = NOW + timedelta(hours=1)
NAMES = {f"gpu-{n}": DraDevice(GPU_CLASS, f"GPU-{n}", f"GPU-{n}") for n in range(4)}
OFFERED = Published(NAMES, tuple(NAMES))
FAULTY = Published(NAMES, ("gpu-1",), {"GPU-0": "XID 79"})


def device(index, request="gpu", **fields):
    id = f"GPU-{index}"
    return ClaimedDevice(GPU_CLASS, f"gpu-{index}", request, GPU_CLASS, id, id, **fields)


def share(index, id, units):
    return device(index, share_id=id, sharing=ClaimSharing(units))


def claim(name, *devices, first="a"):
    pods = (ClaimPod(first, first),)
    return PreparedClaim(name, "lab", name, devices, NOW, "boot", pods, "prepared")


def record(*claims, refused=(), is_waiting=False):
    refusals = {c.uid: RefusedClaim(c, "no", is_waiting) for c in refused}
    return PreparedClaims("boot", 0, {c.uid: c for c in claims}, refusals)


def using(name, *uses, **fields):
    return {"name": name, "resources": {"claims": list(uses) or [{"name": "x"}]}, **fields}


def pod(name, *containers, claims=("x",), inits=(), own=False, phase="Running", **metadata):
    """If they are its `own`, the claims were made of templates."""
    source = "resourceClaimTemplateName" if own else "resourceClaimName"
    spec = {
        "containers": list(containers) or [using("main", *({"name": c} for c in claims))],
        "initContainers": list(inits),
        "resourceClaims": [{"name": c, source: "template" if own else c} for c in claims],
    }
    made = [{"name": c, "resourceClaimName": c} for c in claims if own]
    item = {
        "metadata": {"namespace": "lab", "name": name, "uid": name} | metadata,
        "spec": spec,
        "status": {"phase": phase, "resourceClaimStatuses": made},
    }
    return {item["metadata"]["uid"]: read_pod(item, False, None)}


def step(prepared, pods, before=None, held=(), is_blind=False):
    before = before or {}
    source = read_claims(prepared, held, APPLIED, DEVICES.keys(), before.values(), pods, is_blind)
    return reconcile(before, [source], pods, Scope(devices=frozenset(DEVICES)), LATER), source


def test_a_pod_that_joins_a_claim_is_counted_and_billed_with_the_first():
    prepared = record(claim("x", device(0)))
    ledger, _ = step(prepared, pod("a") | pod("b") | pod("stranger", namespace="other"))
    assert {key: (e.claim, e.resource, e.since) for key, e in ledger.items()} == {
        "lab/a/main/GPU-0": ("x", GPU_CLASS, NOW),
        "lab/b/main/GPU-0": ("x", GPU_CLASS, LATER),
    }
    assert units_by("resource", ledger.values()) == {GPU_CLASS: 1}
    billed = holdings_of(ledger.values(), DEVICES, APPLIED, {}, {}, {})
    assert [holding.weight for holding in billed.values()] == [0.5, 0.5]
    ledger, _ = step(prepared, pod("a", phase="Succeeded") | pod("b"), ledger)
    assert list(ledger) == ["lab/b/main/GPU-0"]


def test_each_container_has_the_devices_of_the_requests_that_it_names():
    prepared = record(claim("x", device(0, "one/large"), device(1, "two"), device(2, "spare")))
    inits = [
        using("setup", {"name": "x", "request": "two"}),
        using("sidecar", {"name": "x", "request": "two"}, restartPolicy="Always"),
    ]
    pods = pod("a", using("main", {"name": "x", "request": "one"}), {"name": "log"}, inits=inits)
    assert {key: entry.init for key, entry in step(prepared, pods)[0].items()} == {
        "lab/a/main/GPU-0": False,
        "lab/a/setup/GPU-1": True,
        "lab/a/sidecar/GPU-1": False,
        "lab/a//GPU-2": False,
    }


def test_a_container_may_have_several_shares_of_one_gpu_and_of_another():
    prepared = record(claim("x", share(2, "s", 4), share(3, "t", 1)), claim("y", share(2, "u", 6)))
    pods = pod("a", claims=("x", "y"), phase="Pending")
    ledger, _ = step(prepared, pods)
    assert [(e.claim, len(e.units)) for e in ledger.values()] == [("x,y", 10), ("x", 1)]
    assert list(find_misfits(pods, ledger.values(), APPLIED)) == []


def test_after_a_forced_delete_the_pod_has_its_device_until_unprepare():
    prepared = record(claim("x", device(0)))
    ledger, _ = step(prepared, pod("a", own=True))
    gone = {"a": replace(pod("a", own=True)["a"], deleted=True)}
    successor = pod("a", own=True, uid="new", phase="Pending")
    ledger, _ = step(prepared, gone | successor, ledger)
    assert [(e.pod_uid, e.state) for e in ledger.values()] == [("a", "terminating")]
    ledger, source = step(record(), gone, ledger)
    assert not ledger and not busy_devices(ledger, [source])


def test_a_claim_keeps_its_device_busy_whatever_is_known_of_its_pods():
    prepared = record(claim("x", device(0)))
    ledger, source = step(prepared, {})
    assert not ledger and busy_devices(ledger, [source]) == {"GPU-0"}
    assert list(step(prepared, {}, is_blind=True)[0]) == ["lab/a//GPU-0"]
    known, _ = step(prepared, pod("a"))
    assert step(prepared, {}, known, is_blind=True)[0] == known


def test_without_a_word_of_dra_only_the_end_of_a_pods_folder_releases_it():
    known = step(record(claim("x", device(0))), pod("a"))[0].values()
    counts = [len(kept_claims(known, folders).holdings) for folders in (None, {"a"}, {"b"})]
    assert counts == [1, 1, 0]


def test_an_instance_enters_the_ledger_once_it_is_cut_and_probed():
    uncut = replace(device(0), device=None, profile="1g.5gb", placement=(0, 1))
    for entry, busy in ((uncut, "GPU-0"), (replace(uncut, device="MIG-new"), "MIG-new")):
        ledger, source = step(record(claim("x", entry)), pod("a"))
        assert not ledger and busy_devices(ledger, [source]) == {busy}


def test_a_refused_claim_does_not_keep_the_instance_that_was_cut_for_it():
    cut = replace(device(0), device="MIG-new", profile="1g.5gb", placement=(0, 1))
    ledger, source = step(record(refused=[claim("x", cut)]), pod("a"))
    assert not busy_devices(ledger, [source])
    assert [waiting.device for waiting in source.waiting] == ["GPU-0"]


def test_admin_access_owns_nothing():
    prepared = record(claim("x", device(0, admin_access=True)))
    ledger, source = step(prepared, pod("a") | pod("b"))
    assert not (ledger or source.claimed or source.waiting or busy_devices(ledger, [source]))
    assert admin_access(prepared, pod("b")) == {("a", "GPU-0"), ("b", "GPU-0")}


def test_no_pod_is_idle_while_another_works_on_its_claim():
    pods = pod("a") | pod("b")
    ledger, _ = step(record(claim("x", device(0))), pods)

    def idle_at(load):
        process = DeviceProcess(1, 100, pod_uid="a", program="python", load_percent=load)
        readings = {"GPU-0": Readings(utilization_percent=load, processes=(process,))}
        idleness = Idleness()
        idleness.look(ledger.values(), pods, APPLIED, readings, 0)
        return set(idleness.overdue())

    assert (idle_at(50), idle_at(0)) == (set(), {"a", "b"})


def test_a_hold_is_confirmed_once_dra_has_carried_it_out_and_no_claim_has_the_device():
    reach = {"ours": ("GPU-0",), "the plugin's": ("GPU-7",)}
    late = AllocatedClaim("x", "lab", "x", ("GPU-0",))
    _, allocated = step(record(), pod("a", phase="Pending"), held=[late])
    _, refused = step(record(refused=[claim("x", device(0))]), pod("a", phase="Pending"))

    def confirmed(carried_out, claimed):
        return confirmed_by_dra(reach, reach, DEVICES.keys(), carried_out, claimed)

    assert confirmed((), set()) == ("the plugin's",)
    assert confirmed(["ours"], set()) == ("ours", "the plugin's")
    for source in (allocated, refused):
        assert confirmed(["ours"], source.claimed) == ("the plugin's",)
        snapshot = snapshot_of(gpu(0), ledger=LedgerState(waiting=source.waiting))
        assert snapshot.pods_on({"GPU-0"}) == {PodName("lab", "a"): "a"}


MANAGED = {"ownerReferences": [{"uid": "set", "controller": True}]}


@pytest.mark.parametrize(
    ("published", "fields", "expected"),
    [
        (FAULTY, {"own": True, **MANAGED}, ("ClaimLostDevice", True)),
        (FAULTY, {"own": True}, ("ClaimLostDevice", False)),
        (FAULTY, MANAGED, ("ClaimLostDevice", False)),  # its successor would join the same claim
        (OFFERED, {"own": True, **MANAGED}, ("ClaimRefused", False)),  # as for a bad config
    ],
)
def test_a_refused_pod_is_evicted_only_if_its_successor_would_fare_better(
    published, fields, expected
):
    late, pods = claim("x", device(0)), pod("a", phase="Pending", **fields)
    [problem] = find_refused(record(refused=[late]), published, pods, DEVICES)
    assert (problem.kind, problem.advice is None) == expected
    assert not [*find_refused(record(refused=[late], is_waiting=True), published, pods, DEVICES)]


def test_a_refused_pod_is_ready_once_its_device_is_offered_and_free():
    prepared, pods = record(refused=[claim("x", device(0))]), pod("a", phase="Pending")
    earlier = step(record(claim("x", device(0))), pod("b"))[0].values()
    assert ready_again(prepared, FAULTY, [], pods) == {}
    assert ready_again(prepared, OFFERED, earlier, pods) == {}
    assert ready_again(prepared, OFFERED, [], pods) == {"a": PodName("lab", "a")}


def test_a_pod_is_replaced_if_any_name_of_its_claim_has_left_the_slice():
    pods = pod("a", phase="Pending", own=True, **MANAGED)
    placement = replace(device(1), name="gpu-1-mig", device=None, placement=(0, 1))
    beside_a_hold = RefusedClaim(claim("x", placement), "no")
    half_gone = RefusedClaim(claim("x", device(1)), "no", absent=("gpu-9",))
    for refusal in (beside_a_hold, half_gone):
        prepared = replace(record(), refused={"x": refusal})
        [problem] = find_refused(prepared, OFFERED, pods, DEVICES)
        assert (problem.kind, problem.advice) == ("ClaimLostDevice", None)
        assert ready_again(prepared, OFFERED, [], pods) == {}


def test_a_share_without_room_is_tried_again_when_another_has_gone():
    refused, pods = [claim("x", share(2, "s", 30))], pod("a", phase="Pending")
    crowded = ready_again(record(claim("y", share(2, "t", 30)), refused=refused), OFFERED, [], pods)
    assert ready_again(record(refused=refused), OFFERED, [], pods).keys() - crowded.keys()


def test_a_prepared_claim_that_no_pod_has_is_named():
    _, source = step(record(claim("x", device(0)), claim("y", device(1), first="gone")), pod("a"))
    assert source.podless == {"GPU-1": "lab/y"}


def cut(index, instance):
    return replace(device(index), device=instance, placement=(0, 4))


def test_a_claim_whose_pod_and_instance_are_gone_is_named_on_the_instances_gpu():
    """As after a reboot, until the kubelet unprepares it. Its entry still names the instance."""
    ledger, _ = step(record(claim("x", device(0))), pod("a"))
    ledger, source = step(record(claim("x", cut(1, None))), {}, ledger)
    assert [entry.device for entry in ledger.values()] == ["GPU-0"]
    assert source.podless == {"GPU-1": "lab/x"}


def test_a_pod_that_has_lost_one_of_its_claims_instances_is_named_on_that_gpu():
    _, source = step(record(claim("x", device(0), cut(1, None))), pod("a"))
    assert [(waits.device, waits.pod) for waits in source.waiting] == [("GPU-1", "a")]


def test_a_refused_claim_is_named_from_its_pods_end_until_unprepare():
    _, source = step(record(refused=[claim("x", device(0))]), {})
    assert (source.claimed, source.podless) == ({"GPU-0"}, {"GPU-0": "lab/x"})
    _, source = step(record(refused=[claim("x", device(0))], is_waiting=True), {})
    assert not source.podless, "the kubelet is asking for it, so it has a pod"
