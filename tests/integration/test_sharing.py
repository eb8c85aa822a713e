import json

import psutil

from common.model.units import short_key
from common.simulator import actions
from common.simulator.machine import Machine
from tests.support.agent import RESOURCE, is_running, paused
from tests.support.waiting import wait_for, wait_until_equal

MEMORY = {"resource": RESOURCE, "memoryUnit": "1GiB"}
MPS = MEMORY | {"mps": True}


def environment(pod):
    return dict(pod.containers[-1].reply.envs)


def daemon(node, index=0):
    pid = node.state_dir / "mps" / short_key(node.uuid(index)) / "pipe/nvidia-cuda-mps-control.pid"
    return psutil.Process(int(pid.read_text()))


def exclusive(node):
    return [bool(gpu.compute_mode) for gpu in Machine(node.state_dir).state().gpus]


def start_with_mps(node, pool=MPS, simulate="1xa100-40gb", units=39):
    node.configure(pool).start(SIMULATE=simulate)
    node.wait_until_status_says("the mps service is not running")
    service = node.spawn("mps")
    node.wait_for_healthy(units)
    return service


def test_gpushares_flag_gives_its_name_and_variables(node):
    name = "aliyun.com/gpu-mem"
    node.start(SIMULATE="2xv100-32gb", MEMORY_UNIT="GiB").wait_for_healthy(64, name)
    first, second = node.kubelet.admit("a", name, 20), node.kubelet.admit("b", name, 20)
    assert environment(first) == {
        "NVIDIA_VISIBLE_DEVICES": node.uuid(0),
        "MICROGPU_MEMORY_MIB": "20480",
        "ALIYUN_COM_GPU_MEM_IDX": "1",
        "ALIYUN_COM_GPU_MEM_POD": "20",
        "ALIYUN_COM_GPU_MEM_CONTAINER": "20",
        "ALIYUN_COM_GPU_MEM_DEV": "32",
    }
    assert node.kubelet.why_not_started(second) is None
    wait_until_equal(node.ledger, {("a", "main", node.uuid(0)), ("b", "main", node.uuid(1))})

    misfit = node.kubelet.admit("c", name, 13)
    assert environment(misfit) == {"NVIDIA_VISIBLE_DEVICES": "void"}
    assert not misfit.containers[0].reply.devices
    assert "no single GPU" in node.kubelet.why_not_started(misfit)


def test_an_edit_applies_live_and_a_bad_one_keeps_the_last_good_config(node):
    node.configure({"resource": RESOURCE, "replicas": 2, "env": {"A": "b"}})
    node.start(SIMULATE="2xt4").wait_for_healthy(4)
    assert not node.kubelet.plugins[RESOURCE].options.pre_start_required
    pod = node.admit("a")
    assert (pod.units, environment(pod)["A"]) == ([f"{node.uuid(0)}::0"], "b")

    node.configure(MEMORY).wait_for_healthy(14)
    assert node.kubelet.plugins[RESOURCE].options.pre_start_required
    assert node.kubelet.why_not_started(pod) is None
    node.wait_until_status_says("(14 x 1024 MiB) once it is free")
    node.kubelet.delete(pod)
    node.wait_for_healthy(28)

    node.configure(MEMORY | {"memoryUnit": "20GiB"})
    (event,) = wait_for("an event", lambda: node.events("ConfigRefused"))
    assert "less than one unit" in event["message"]
    node.stop()
    node.start().wait_for_healthy(28)
    node.wait_until_status_says("the last good config is in use")
    node.configure(MEMORY)
    wait_until_equal(lambda: node.status()["warnings"], [])


def test_a_first_config_that_cannot_be_served_is_a_problem_until_it_is_mended(node):
    node.configure(MEMORY | {"memoryUnit": 1}).launch(SIMULATE="8xv100-32gb")
    wait_for("the reason", lambda: "fits is 3MiB" in str(node.status().get("problems")))
    node.configure(MEMORY).wait_for_healthy(8 * 31)
    node.wait_until_ready()


def test_a_pod_over_its_share_gets_a_metric_and_an_event(node):
    node.configure(MEMORY).start(SIMULATE="1xt4").wait_for_healthy(14)
    greedy, modest = node.admit("greedy", 2), node.admit("modest", 2)
    for pid, pod in ((11, greedy), (12, greedy), (13, modest)):
        node.cli("sim", "process", 0, pid, "--memory", 1500, "--pod-uid", pod.uid)
    (event,) = wait_for("an event", lambda: node.events("PodOverShare"))
    assert "default/greedy uses 3000 MiB of GPU 0, over its share of 2048 MiB" in event["message"]

    def metrics():
        lines = node.get("/metrics")[1].splitlines()
        return {line.partition("pod=")[2] for line in lines if line.startswith("microgpu_pod_over")}

    wait_until_equal(metrics, {'"greedy"} 1.0', '"modest"} 0.0'})


def test_an_mps_container_gets_limits_by_its_units_and_never_starts_without_the_daemon(node):
    service = start_with_mps(node)
    assert exclusive(node) == [True]
    pod = node.admit("a", 10)
    assert environment(pod)["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=10240M"
    assert environment(pod)["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] == "25"
    assert node.kubelet.why_not_started(pod) is None

    service.kill()
    daemon(node).kill()
    wait_for("a refusal", lambda: "would have no limits" in str(node.kubelet.why_not_started(pod)))
    node.wait_for_healthy(0)
    node.stop()  # and its Redis with it
    node.spawn("mps")
    wait_for(
        "a daemon",
        lambda: psutil.pid_exists(Machine(node.state_dir).state().gpus[0].processes[0].pid),
    )
    node.start().wait_for_healthy(39)
    assert node.kubelet.why_not_started(pod) is None


def test_a_daemon_outlives_redis_the_agent_and_its_service_and_is_replaced_if_it_dies(node):
    service = start_with_mps(node)
    first = daemon(node)
    node.redis.flushall()
    node.stop()
    service.kill()
    service = node.spawn("mps")
    node.start().wait_for_healthy(39)
    wait_until_equal(lambda: node.status()["services"]["mps"]["pid"], service.pid)
    assert is_running(first)

    first.kill()
    wait_for("an event", lambda: node.events("MpsDaemonEnded"))
    pod = wait_for("units", lambda: node.healthy()) and node.admit("a")
    wait_until_equal(lambda: node.kubelet.why_not_started(pod), None)
    assert daemon(node).pid != first.pid


def test_a_service_that_has_lost_its_plan_stops_only_the_daemon_that_no_pod_can_use(node):
    service = start_with_mps(node, simulate="2xa100-40gb", units=78)
    node.cli("cordon", "node1", 1)
    node.wait_for_healthy(39)
    node.admit("a")
    node.cli("uncordon", "node1", 1)
    node.wait_for_healthy(78)
    used, unused = daemon(node, 0), daemon(node, 1)
    service.kill()
    service.wait(30)
    (node.state_dir / "mps.json").unlink()
    for index in (0, 1):
        node.cli("cordon", "node1", index)
    wait_until_equal(
        lambda: len(json.loads(node.redis.get(node.key("ledger")))["confirmed_holds"]), 2
    )

    node.spawn("mps")
    wait_for("the end of the daemon that would block a reset", lambda: not is_running(unused))
    node.cli("reset", "node1", 1)
    assert is_running(used)


def test_the_mode_and_the_daemons_follow_mig_a_reboot_and_the_config(node):
    start_with_mps(node, {"resource": RESOURCE, "replicas": 2, "mps": True}, "2xh200", 4)
    neighbour = daemon(node, 1)
    node.cli("mig", "apply", "3g.71gb=2", "--gpu", 0)
    node.wait_for_healthy(6)
    assert is_running(neighbour)

    node.cli("sim", "reboot")
    wait_for("a new daemon", lambda: not is_running(neighbour))
    wait_until_equal(lambda: (len(node.healthy()), exclusive(node)), (6, [False, True]))

    node.configure({"resource": RESOURCE}).wait_for_healthy(3)
    assert exclusive(node) == [False, False]
    wait_until_equal(lambda: [g.processes for g in Machine(node.state_dir).state().gpus], [[], []])


def test_a_ledger_made_without_the_devices_frees_no_gpu_for_a_new_cut(node):
    node.configure(MEMORY).start(SIMULATE="1xt4").wait_for_healthy(14)
    node.admit("a", 10)
    node.configure(MEMORY | {"memoryUnit": "256MiB"}).wait_for_healthy(0)
    with paused(node.child("prober")):
        node.redis.flushall()
        node.kill("reclaimer")
        wait_for("a ledger", lambda: node.redis.get(node.key("ledger")))
        node.child("reclaimer").suspend()
    wait_for("the node to be listed", lambda: node.redis.zscore("microgpu:nodes", node.name))
    node.cli("cordon", "node1", 0)
    node.wait_until_status_says("cordoned")
    assert node.status()["cuts"][node.uuid(0)]["unit_mib"] == 1024


def test_a_gpu_that_someone_else_made_exclusive_is_not_time_sliced(node):
    node.configure({"resource": RESOURCE, "replicas": 2}).start(SIMULATE="2xt4")
    with Machine(node.state_dir).change() as state:
        state.gpus[0].compute_mode = 3
    node.wait_for_healthy(2)
    node.wait_until_status_says("nvidia-smi -c DEFAULT")


def test_a_sleeping_pod_beside_a_busy_one_is_idle_until_its_load_is_unknown(node):
    node.configure(MEMORY | {"idle": {"after": "1s"}}).start(SIMULATE="1xt4").wait_for_healthy(14)
    busy, asleep = node.admit("busy", 2), node.admit("asleep", 2)
    with Machine(node.state_dir).change() as state:
        actions.run_process(state, "0", 11, pod_uid=busy.uid, load=90)
        actions.run_process(state, "0", 12, pod_uid=asleep.uid, load=0)

    def by_pod(metric):
        return {s.labels["pod"]: s.value for s in node.metrics(f"microgpu_pod_{metric}")}

    wait_until_equal(lambda: by_pod("utilization_ratio"), {"busy": 0.9, "asleep": 0})
    wait_until_equal(lambda: list(by_pod("idle_seconds")), ["asleep"])
    told = "default/asleep has not used GPU 0 for over 1s"
    wait_for("an event", lambda: told in str(node.events("PodIdle")))
    with Machine(node.state_dir).change() as state:
        actions.run_process(state, "0", 13, load=5)  # of no known pod
    wait_until_equal(lambda: list(by_pod("utilization_ratio")), ["busy"])
    wait_until_equal(lambda: by_pod("idle_seconds"), {})
