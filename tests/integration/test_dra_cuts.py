"""MIG on demand through a whole agent. tests/dra has the longer runs."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cuts import ON_DEMAND, given, hang_call, instances, uuid_at, wait_for_instances
from tests.support.waiting import wait_for, wait_until_equal

HALF, SMALL = "gpu-0-mig-3g40gb-9-4", "gpu-0-mig-1g10gb-19-0"


def test_instances_come_and_go_with_their_claims_beside_a_running_pod(dra_node):
    node = dra_node.configure(ON_DEMAND).start(SIMULATE="1xh100-80gb")
    wait_until_equal(lambda: node.published().keys() & {HALF, "gpu-0"}, {HALF})  # of two slices
    first = node.run("first", HALF)
    kept = uuid_at(node, 4)
    node.cli("sim", "process", "0:0", 4242)

    second, reached = node.allocate("second", SMALL), hang_call(node, 2)
    node.bind("second", second)
    with ThreadPoolExecutor() as calls:
        prepared = calls.submit(node.prepare, second)
        reached()
        node.kill("mig")  # between the GPU instance and its compute instance
        devices = prepared.result()
    assert instances(node) == {0: "1g.10gb", 4: "3g.40gb"}
    assert given(node, devices) == uuid_at(node, 0)
    wait_until_equal(node.ledger, {("first", "main", kept), ("second", "main", uuid_at(node, 0))})

    node.release(second)
    wait_for_instances(node, {4: "3g.40gb"})
    assert uuid_at(node, 4) == kept
    node.cli("sim", "process", "0:0")
    node.release(first)
    wait_for_instances(node, {})
    assert node.claim_specs() == []


@pytest.mark.parametrize("is_key_lost", [False, True])
def test_a_claim_keeps_its_instance_while_its_gpu_hangs_and_the_prober_has_lost_its_file(
    dra_node, is_key_lost
):
    node = dra_node.configure(ON_DEMAND).start(SIMULATE="2xh100-80gb", DRIVER_TIMEOUT=1)
    wait_for("the placements", lambda: HALF in node.published())
    node.run("first", HALF)
    index = 0 if instances(node, 0) else 1  # a name has the minor number
    kept, gpu = uuid_at(node, 4, index), node.uuid(index)
    wait_until_equal(node.ledger, {("first", "main", kept)})

    node.cli("sim", "fault", index, "--hang")
    node.child("prober").suspend()
    (node.state_dir / "prober.json").unlink()
    if is_key_lost:
        node.redis.delete(node.key("devices"))
    node.kill("prober")
    if is_key_lost:
        wait_for("the GPU to lose its pool", lambda: gpu not in node.redis.get(node.key("applied")))
        (event,) = wait_for("an Event", lambda: node.events("PodLostDevice"))
        assert f"may have lost its device {kept}" in event["message"]
        assert f"GPU {index} does not answer" in event["message"]
    else:
        wait_for("a verdict", lambda: "not returned" in node.table("health")[kept]["reason"])
        assert node.table("devices")[kept]["parent"] == gpu
    wait_for("it to leave the slices", lambda: HALF not in node.published())
    node.cli("sim", "heal", index)
    wait_for("it to return", lambda: SMALL in node.published())

    node.run("second", SMALL)
    assert (len(instances(node, index)), uuid_at(node, 4, index)) == (2, kept)
    second = "second", "main", uuid_at(node, 0, index)
    wait_until_equal(node.ledger, {("first", "main", kept), second})
    assert not re.search("no longer cut|released GPU", node.log.read_text())
