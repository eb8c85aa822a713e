import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from common.errors import UserError
from common.kube.quantity import parse_quantity
from common.model.allocation import Allocation, LedgerState
from common.model.dra_claims import ClaimedDevice, PreparedClaim, PreparedClaims
from common.model.dra_devices import DraDevice, Published, pooled_under_mps
from common.model.dra_sharing import ClaimSharing, TimeSlices
from common.model.holds import Holds
from common.model.mps import MpsShare, MpsState
from common.model.pools import GPU_CLASS, MIG_CLASS, NPU_CLASS, Applied, Assignment, Pool
from common.model.shares import pod_shares
from common.model.units import SharingSpec, UnitOwners
from common.placement.capacity import fit_of
from common.placement.claim_capacity import consumable_capacity
from common.placement.sharing import sharing_of
from services.controller.reconcilers.time_slices import due_time_slices
from services.dra.claims.sharing import why_no_room, why_not_set_up, with_sharing
from services.mps.plan import next_plan
from tests.support.claim_configs import entry, mps, time_slicing
from tests.support.records import EPOCH, NOW, by_id, gpu

GPUS = [replace(gpu(i, reserved_mib=384, mps_clients=16), memory_mib=16384) for i in range(2)]
WHOLE, SHARED = SharingSpec(), SharingSpec("memory", 16, 1024, most_claims=3)
ENFORCED = replace(SHARED, mps=True)


def claimed(index=0, request="gpu", resource=GPU_CLASS, admin_access=False, **consumed):
    id, share_id = GPUS[index].id, f"{request} {consumed}" if consumed else None
    entry = ClaimedDevice(GPU_CLASS, f"gpu-{index}", request, resource, id, id)
    return replace(entry, admin_access=admin_access, share_id=share_id, consumed=consumed)


def shared(spec, devices, *entries):
    return with_sharing(devices, entries, {device.name: spec for device in devices})


def one(spec, *entries, **fields):
    return shared(spec, [claimed(**fields)], *entries)[0]


def claim_of(*devices, uid="a"):
    return PreparedClaim(uid, "default", uid, devices, NOW, EPOCH.boot)


def claims_of(*claims):
    return PreparedClaims(EPOCH.boot, 1.0, {claim.uid: claim for claim in claims})


def spec_of(device=GPUS[0], **keys):
    return sharing_of(Pool("", api="dra", **keys), device)


@pytest.mark.parametrize(
    ("keys", "memory", "least", "step", "shares"),
    [
        ({"replicas": 4}, "16000Mi", "128Mi", "128Mi", "4"),
        ({"unit_mib": 1024}, "15Gi", "1Gi", "1Gi", None),
        ({"unit_mib": 100, "replicas": 1000, "overcommit": 1.5}, "24000Mi", "100Mi", "100Mi", "1k"),
        ({"unit_mib": 100, "mps": True}, "16000Mi", "600Mi", "100Mi", "16"),
        ({"replicas": 20, "mps": True}, "16000Mi", "512Mi", "128Mi", "16"),
        ({"unit_mib": 9000}, "9000Mi", "9000Mi", None, None),
    ],
)
def test_a_pool_becomes_capacities(keys, memory, least, step, shares):
    capacity = consumable_capacity(spec_of(**keys))
    valid = {"min": least, "max": memory} | ({"step": step} if step else {})
    policy = {"default": memory, "validRange": valid}
    assert capacity["memory"] == {"value": memory, "requestPolicy": policy}
    assert capacity.get("shares", {}).get("value") == shares
    assert capacity["compute"]["value"] == "100"


def test_an_unshared_device_has_nothing_to_consume():
    assert consumable_capacity(spec_of()) == {}


@given(st.sampled_from([0, 16384]), st.integers(1, 16), st.booleans())
def test_a_claim_that_names_no_amount_leaves_room_for_no_other(memory_mib, replicas, under_mps):
    device = replace(GPUS[0], memory_mib=memory_mib, reserved_mib=0)
    spec = spec_of(device, replicas=replicas, mps=under_mps)
    capacity = consumable_capacity(spec)
    assert any(
        c["requestPolicy"]["default"] == c["value"]
        and parse_quantity(c["requestPolicy"]["validRange"]["min"])
        for c in capacity.values()
    )
    defaults = {name: c["requestPolicy"]["default"] for name, c in capacity.items()}
    assert one(spec, **defaults).sharing.is_whole


def test_more_units_than_the_ledger_takes_are_refused_with_the_unit_that_fits():
    large = replace(GPUS[0], memory_mib=81920)
    with pytest.raises(UserError, match="a memoryUnit of at least 4MiB"):
        spec_of(large, unit_mib=3)
    assert spec_of(large, unit_mib=4).mode == "memory"


def test_replicas_bound_the_claims_that_a_request_is_foretold():
    members = [(GPUS[0], spec_of(unit_mib=100, replicas=8))]
    assert fit_of(1000, members)[::2] == (8, "replicas: 8 claims a device")
    assert fit_of(4000, members).pods == 4


def test_shares_have_units_of_their_own_in_the_ledger():
    small, large = (one(SHARED, memory=size).unit_ids(SHARED) for size in ("2Gi", "3221225472"))
    assert (len(small), len(large), len({*small, *large})) == (2, 3, 5)
    id = GPUS[0].id
    assert all(SHARED.has(id, unit) and UnitOwners([id])(unit) == id for unit in (*small, *large))
    assert len(one(SHARED).unit_ids(SHARED)) == 16
    assert one(WHOLE).unit_ids(WHOLE) == (id,)


def test_only_a_claim_of_less_than_the_whole_gpu_can_overuse_it():
    id = GPUS[0].id
    applied = Applied({id: Assignment(GPU_CLASS, EPOCH, SHARED, api="dra")})

    def allowed(**consumed):
        units = one(SHARED, **consumed).unit_ids(SHARED)
        entry = Allocation(GPU_CLASS, id, units, "active", "default", "a", "a", "c", NOW, claim="a")
        return [share.allowed_mib for share in pod_shares([entry], applied, {})]

    assert (allowed(memory="2Gi"), allowed(memory="16Gi")) == ([2048], [])


@pytest.mark.parametrize(
    ("entries", "interval"),
    [
        ([], None),
        ([time_slicing("Short"), time_slicing("Long")], "Long"),
        ([time_slicing("Short"), time_slicing("Long", source="FromClass")], "Short"),
        ([time_slicing("Short"), entry(None)], None),
        ([time_slicing("Short"), time_slicing("Long", requests=["other"])], "Short"),
        ([time_slicing("Long", requests=["gpu"])], "Long"),
        ([time_slicing("Long", requests=["gpu/large"])], "Long"),
        ([time_slicing("Long", requests=["gpu/small"])], None),
        ([time_slicing("Long"), entry({"strategy": "MPS"}, kind="MigDeviceConfig")], "Long"),
        ([entry({"strategy": "TimeSlicing", "mpsConfig": None})], "Default"),
        ([entry("nonsense", driver="net.example.com")], None),
    ],
)
def test_which_config_applies(entries, interval):
    sharing = one(WHOLE, *entries, request="gpu/large").sharing
    assert sharing == ClaimSharing(time_slice=interval)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (entry(None, kind="VfioDeviceConfig"), "give GpuConfig or MigDeviceConfig"),
        (entry(None, apiVersion="v1"), "give resource.nvidia.com/v1beta1"),
        (entry(None, shareing={}), 'has no field "shareing"; give apiVersion or kind or sharing'),
        (entry("MPS"), 'sharing is "MPS"; give a mapping'),
        (entry({}), "sharing.strategy is missing; give TimeSlicing or MPS"),
        (entry({"strategy": ["MPS"]}), "give TimeSlicing or MPS"),
        (entry({"strategy": "MPS", "timeSlicingConfig": {}}), 'no field "timeSlicingConfig"'),
        (time_slicing("long"), 'interval is "long"; give Default or Short or Medium or Long'),
        (time_slicing("Long", kind="MigDeviceConfig"), 'no field "timeSlicingConfig"'),
        (time_slicing("x" * 9000, source="FromClass"), "the DeviceClass's config"),
        (mps(defaultActiveThreadPercentage=101), "give a whole number up to 100"),
        (mps(defaultActiveThreadPercentage=True), "give a whole number up to 100"),
        (mps(defaultPinnedDeviceMemoryLimit="10GB"), "give a size of 1Mi or more"),
        (mps(defaultPinnedDeviceMemoryLimit=10), "give a size of 1Mi or more"),
        (mps(defaultPerDevicePinnedMemoryLimit={"1": "1Gi"}), f"give 0 or {GPUS[0].id}"),
        (mps(multiUser="yes"), "give true or false"),
        (entry(None, kind="MigDeviceConfig", requests=["gpu"]), "give it a GpuConfig"),
    ],
)
def test_a_bad_config_is_refused_with_its_fix(wrong, words):
    with pytest.raises(UserError) as refusal:
        one(WHOLE, wrong)
    assert words in str(refusal.value)
    assert len(str(refusal.value)) < 400


def test_an_npu_takes_no_config():
    npu = replace(claimed(resource=NPU_CLASS), driver=NPU_CLASS)
    assert shared(WHOLE, [npu], mps()) == (npu,)
    with pytest.raises(UserError, match="this driver takes none"):
        shared(WHOLE, [npu], entry(None, driver=NPU_CLASS))


def test_an_instance_has_mps_and_no_time_slice():
    slicing = entry({"strategy": "TimeSlicing"}, kind="MigDeviceConfig")
    assert one(WHOLE, slicing, resource=MIG_CLASS).sharing == ClaimSharing()
    under_mps = entry({"strategy": "MPS"}, kind="MigDeviceConfig")
    assert one(WHOLE, under_mps, resource=MIG_CLASS).sharing.mps == MpsShare(0, 100)


def test_an_admins_claim_changes_nothing():
    assert one(ENFORCED, time_slicing("Long"), admin_access=True).sharing == ClaimSharing()


def test_a_pools_mps_enforces_a_share_and_a_config_only_lowers_it():
    share = {"memory": "4Gi", "compute": "25"}
    assert one(SHARED, **share).sharing == ClaimSharing(4, 4096, 25)
    assert one(ENFORCED, **share).sharing == ClaimSharing(4, 4096, 25, mps=MpsShare(4096, 25))
    config = mps(defaultActiveThreadPercentage=50, defaultPinnedDeviceMemoryLimit="1Gi")
    assert one(ENFORCED, config, **share).sharing.mps == MpsShare(1024, 25)
    config = mps(defaultActiveThreadPercentage=10, defaultPinnedDeviceMemoryLimit="8Gi")
    assert one(ENFORCED, config, **share).sharing.mps == MpsShare(4096, 10)
    assert one(ENFORCED).sharing == ClaimSharing(mps=MpsShare(0, 100))


def test_shares_of_one_gpu_for_one_request_add_up():
    devices = [claimed(request=name, memory="2Gi", compute="10") for name in ("two", "two", "one")]
    limits = [device.sharing.mps for device in shared(ENFORCED, devices)]
    assert limits == [MpsShare(4096, 20), MpsShare(4096, 20), MpsShare(2048, 10)]


@pytest.mark.parametrize(
    ("spec", "devices", "entries", "words"),
    [
        (SHARED, [claimed(memory="1Gi")], [mps()], "ask for the whole device"),
        (ENFORCED, [claimed()], [time_slicing("Long")], "run under MPS"),
        (ENFORCED, [claimed(i, memory="1Gi") for i in (0, 1)], [], "ask for one device"),
    ],
)
def test_what_cannot_be_honoured_is_refused(spec, devices, entries, words):
    with pytest.raises(UserError, match=words):
        shared(spec, devices, *entries)


@pytest.mark.parametrize(
    ("own", "others", "words"),
    [
        ({"memory": "8Gi"}, [{"memory": "4Gi"}] * 2, None),
        ({"memory": "9Gi"}, [{"memory": "4Gi"}] * 2, "too much of gpu-0 for"),
        ({"memory": "1Gi", "compute": "60"}, [{"memory": "1Gi", "compute": "50"}], "compute"),
        ({"memory": "1Gi"}, [{"memory": "1Gi"}] * 3, "the 3 claims"),
        ({}, [{"memory": "1Gi"}], "another claim"),
        ({"memory": "1Gi"}, [{}], "another claim"),
        ({}, [{"admin_access": True}], None),
        ({"admin_access": True}, [{}], None),
    ],
)
def test_a_share_waits_for_claims_that_the_scheduler_has_forgotten(own, others, words):
    reason = why_no_room(one(SHARED, **own), [one(SHARED, **other) for other in others], SHARED)
    assert words in reason if words else reason is None


def test_shares_must_agree_on_a_time_slice_if_they_ask_for_one():
    long, short = (one(SHARED, time_slicing(name), memory="1Gi") for name in ("Long", "Short"))
    plain = one(SHARED, memory="1Gi")
    assert why_no_room(long, [long, plain], SHARED) is None
    assert why_no_room(plain, [long], SHARED) is None
    assert "another has asked for Long" in why_no_room(short, [plain, long], SHARED)


def test_a_time_slice_is_awaited_and_only_ours_is_put_back():
    claim, id = claim_of(one(WHOLE, time_slicing("Long"))), GPUS[0].id
    assert due_time_slices(claims_of(claim), {}) == {id: "Long"}
    assert due_time_slices(claims_of(claim), {id: "Long"}) == {}
    assert due_time_slices(claims_of(), {id: None}) == {id: "Default"}
    assert due_time_slices(claims_of(claim_of(one(WHOLE, time_slicing("Default")))), {}) == {}

    done = TimeSlices(EPOCH, {id: "Long"})
    assert why_not_set_up(claim, None, done, EPOCH) is None
    assert why_not_set_up(claim, None, done, replace(EPOCH, driver_load="next"))
    assert "broken" in why_not_set_up(claim, None, TimeSlices(EPOCH, {}, {id: "broken"}), EPOCH)


def test_a_claim_waits_for_the_very_daemon_that_it_needs():
    id = GPUS[0].id
    own, pooled = claim_of(one(WHOLE, mps())), claim_of(one(ENFORCED, memory="1Gi"))
    for owner, ready in (("a", own), (None, pooled), ("earlier", None)):
        state = MpsState(EPOCH.boot, (id,), claims={id: owner} if owner else {})
        for claim in (own, pooled):
            assert (why_not_set_up(claim, state, None, EPOCH) is None) == (claim is ready)
    assert "start the DaemonSet microgpu-mps" in why_not_set_up(own, None, None, EPOCH)


def test_whole_gpus_of_one_claim_have_one_daemon_in_place_of_their_pools():
    devices = by_id(*GPUS)
    applied = Applied(dict.fromkeys(devices, Assignment(GPU_CLASS, EPOCH, ENFORCED, api="dra")))
    config = mps(
        defaultPinnedDeviceMemoryLimit="2Gi", defaultPerDevicePinnedMemoryLimit={"1": "1Gi"}
    )
    claim = claim_of(*shared(ENFORCED, [claimed(0), claimed(1)], config))

    def plan(old, claims, busy=()):
        ledger = LedgerState(EPOCH, tuple(devices), busy=tuple(busy))
        return next_plan(old, EPOCH, devices, applied, Holds(EPOCH.boot, 1.0), ledger, claims, None)

    first = plan(None, claims_of(claim))
    ceilings = MpsShare(2048, 100), MpsShare(1024, 100)
    assert first.specs() == {",".join(devices): (EPOCH, ceilings, "a")}
    assert plan(first, None, busy=devices) == first, "while dra is away"
    assert plan(first, None).specs().keys() == devices.keys()
    assert plan(first, claims_of()).specs().keys() == devices.keys()


def test_a_gpu_that_may_be_cut_gets_no_daemon_which_would_keep_mig_off():
    id, assignment = GPUS[0].id, Assignment(GPU_CLASS, EPOCH, ENFORCED, mig_on_demand=True)
    applied = Applied({id: assignment})
    cut, uncut = (Published({"name": DraDevice(GPU_CLASS, id, own)}) for own in (None, id))
    assert [pooled_under_mps(applied, one) for one in (None, cut, uncut)] == [set(), set(), {id}]


@pytest.mark.parametrize("has_own_daemon", [True, False])
def test_a_daemon_with_clients_stays_while_the_prober_cannot_see_its_gpu(has_own_daemon):
    id, holds = GPUS[0].id, Holds(EPOCH.boot, 1.0)
    claims = claims_of(claim_of(one(WHOLE, mps()))) if has_own_daemon else claims_of()
    applied = Applied({id: Assignment(GPU_CLASS, EPOCH, ENFORCED, api="dra")})
    busy = LedgerState(EPOCH, busy=(id,))
    first = next_plan(None, EPOCH, by_id(*GPUS), applied, holds, busy, claims, None)

    def unseen(ledger, claims):
        return next_plan(first, EPOCH, by_id(GPUS[1]), Applied({}), holds, ledger, claims, None)

    assert unseen(busy, claims).specs() == first.specs() != {}
    assert unseen(LedgerState(EPOCH), claims_of()).specs() == {}
