import pytest

from tests.support.waiting import wait_for, wait_until_equal


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (["--xid", 48], "XID 48: double-bit ECC error"),
        (["--xid", 79], "XID 79: the GPU fell off the bus"),
        (["--lost"], "the GPU is lost"),
    ],
)
def test_a_fault_withdraws_one_gpu_says_why_and_heals(running, fault, reason):
    everyone, gpu = running.healthy(), running.uuid(2)
    running.cli("sim", "fault", 2, *fault)
    wait_until_equal(running.healthy, everyone - {gpu})
    wait_until_equal(lambda: running.status()["withheld"], {gpu: reason})
    assert running.status()["ready"], "one bad GPU must not stall a rolling update"
    running.cli("sim", "heal", 2)
    wait_until_equal(running.healthy, everyone)


def test_an_applications_xid_withdraws_nothing(running):
    running.cli("sim", "fault", 0, "--xid", 13)
    (event,) = wait_for("an event", lambda: running.events("DeviceError"))
    assert "XID 13" in event["message"]
    assert {health["state"] for health in running.table("health").values()} == {"healthy"}


def test_a_hanging_gpu_does_not_blind_the_prober(node):
    node.start(DRIVER_TIMEOUT=3)
    node.cli("sim", "fault", 0, "--hang")
    node.wait_for_healthy(3)
    assert "has not returned" in node.table("health")[node.uuid(0)]["reason"]
    node.cli("sim", "fault", 1, "--xid", 48)
    node.wait_for_healthy(2)
    node.cli("sim", "heal", 0)
    node.wait_for_healthy(3)
    assert node.events("ServiceRestarted") == []


def test_a_fault_outlives_the_prober_and_redis_but_not_a_reboot(running):
    gpu = running.uuid(3)
    running.cli("sim", "fault", 3, "--xid", 79)
    wait_for("the verdict", lambda: "XID 79" in (running.state_dir / "prober.json").read_text())
    running.kill("prober")
    running.redis.flushall()
    health = wait_for("health", lambda: running.table("health"))
    assert "XID 79" in health[gpu]["reason"]
    running.cli("sim", "reboot")
    running.wait_for_healthy(4)


def test_instances_made_by_hand_replace_their_gpu_and_share_its_faults(running):
    gpu = running.uuid(0)
    running.cli("sim", "mig", 0, "3g.20gb", "2g.10gb", "1g.5gb")
    running.wait_for_healthy(6)
    assert gpu not in running.healthy()
    running.cli("sim", "fault", 0, "--xid", 95)
    wait_until_equal(running.healthy, {running.uuid(index) for index in (1, 2, 3)})


@pytest.mark.parametrize(
    ("upset", "reason"),
    [
        (["unload-driver"], "no NVIDIA driver"),
        (["reload-driver", "--library-only", "--version", "590.1"], "different versions"),
    ],
)
def test_it_waits_for_a_usable_driver_and_says_why(running, upset, reason):
    running.stop()
    running.cli("sim", *upset)
    running.launch()
    wait_for("the reason", lambda: reason in running.get("/ready")[1])
    assert (running.get("/ready")[0], running.get("/health")[0]) == (503, 200)
    running.wait_for_healthy(0)
    running.cli("sim", "reload-driver")
    running.wait_until_ready()
    running.wait_for_healthy(4)


def test_without_simulation_or_driver_it_stays_up(node):
    (node.folder / "host").mkdir()
    node.launch(SIMULATE="", HOST_ROOT=node.folder / "host")
    wait_for("the reason", lambda: "install the driver" in str(node.status()))
    assert "no NVIDIA driver" in node.cli("status")
