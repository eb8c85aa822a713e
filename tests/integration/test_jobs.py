import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.agent import MICROGPU, RESOURCE, clean_environment
from tests.support.api_objects import ObjectApi
from tests.support.api_server import api_pod
from tests.support.examples import DOCS, python_examples, run_python
from tests.support.waiting import wait_for, wait_until_equal


def outcome(job):
    wait_for("the job to end", lambda: job.get_status() in ("finished", "failed"))
    return job.return_value() or job.latest_result().exc_string


def test_the_documented_call_works_without_our_code(joined, cluster_redis):
    program = python_examples()[0]
    assert run_python(program, CLUSTER_REDIS_URL=cluster_redis.url("admin")) == "GPU 3 is cordoned"

    install = (DOCS / "how-to/install.md").read_text()
    export = re.search(r"^export CLUSTER_REDIS_URL=.*", install, re.MULTILINE)[0]
    export = export.replace(":6379", f":{cluster_redis.port}")
    (joined.folder / ".microgpu-password").write_text(cluster_redis.passwords["admin"])
    assert run_python(program, export, HOME=str(joined.folder)) == "GPU 3 is cordoned"
    mistyped = program.replace('"node1"', '"nod1"')
    assert run_python(mistyped, export, HOME=str(joined.folder)) == "there is no node nod1"


def test_a_cordon_withdraws_one_gpu_and_outlives_everything(joined, cluster_redis):
    everyone, gpu = joined.healthy(), joined.uuid(2)
    job = cluster_redis.queue("node1").enqueue("microgpu.cordon", gpu=2, reason="fan", author="ops")
    result = outcome(job)
    assert (result["id"], result["state"], result["device"]) == (job.id, "succeeded", gpu)
    wait_until_equal(joined.healthy, everyone - {gpu})

    joined.redis.flushall()
    cluster_redis.wipe()
    joined.process.kill()
    joined.start().wait_for_healthy(3)
    first = joined.kubelet.plugins["nvidia.com/microgpu"].lists[0]
    assert {device.ID for device in first.devices if device.health == "Unhealthy"} == {gpu}
    mirror = cluster_redis.keys("node1")
    wait_until_equal(lambda: mirror.status().get("withheld"), {gpu: "cordoned by ops: fan"})
    mirrored = wait_for("the job", lambda: mirror.table("jobs").get(job.id))
    assert mirrored["result"] == "GPU 2 is cordoned"

    assert "GPU 2 is uncordoned" in cluster_redis.cli("uncordon", "node1", gpu)
    wait_until_equal(joined.healthy, everyone)
    wait_for("an event", lambda: joined.events("Uncordoned"))


def test_a_cordon_and_a_release_outlive_a_damaged_state_file_and_the_rest_is_told(running):
    running.cli("cordon", "node1", 0)
    running.cli("driver", "release", "node1", "--reason", "upgrade")
    waiting = running.cli("mig", "disable", "--node", "node1", "--no-wait").split()[-1]
    wait_for("it to wait", lambda: running.table("jobs")[waiting]["waiting_for"])
    running.stop()
    (running.state_dir / "worker.json").write_text("")
    running.kubelet.ever_offered.clear()
    running.start().cli("cordon", "node1", 1)
    assert (running.library_users(), running.kubelet.ever_offered) == ([], set())
    (event,) = wait_for("the event", lambda: running.events("StateLost"))
    assert "taken back from Redis: 1 cordon, the driver release" in event["message"]
    assert f"lost: job {waiting}, the MIG layouts" in event["message"]
    assert "send it again" in running.cli("jobs", "wait", waiting, status=1)
    running.wait_until_status_says("upgrade")

    running.cli("driver", "resume", "node1")
    wait_until_equal(running.healthy, {running.uuid(2), running.uuid(3)})


def test_orders_take_effect_in_order_and_once(joined, cluster_redis):
    queue = cluster_redis.queue("node1")
    joined.stop()
    queue.enqueue("microgpu.cordon", gpu=0, job_id="once")
    last = queue.enqueue("microgpu.uncordon", gpu=0)
    joined.start()
    outcome(last)
    finished = wait_for("its end", lambda: joined.table("jobs")["once"]["finished"])
    outcome(queue.enqueue("microgpu.cordon", gpu=0, job_id="once"))
    assert "another job" in outcome(queue.enqueue("microgpu.cordon", gpu=1, job_id="once"))
    assert "another job once" in cluster_redis.cli("cordon", "node1", 1, "--job-id=once", status=2)
    assert joined.table("jobs")["once"]["finished"] == finished
    wait_until_equal(lambda: joined.status()["holds"], [])


def test_a_waiting_order_shows_why_blocks_no_other_and_can_be_cancelled(joined, cluster_redis):
    joined.kubelet.stop()
    drain = cluster_redis.cli("drain", "node1", 0, "--no-wait").strip()
    assert "GPU 1 is cordoned" in cluster_redis.cli("cordon", "node1", 1)
    joined.kill("mig")
    shown = cluster_redis.cli("jobs", "wait", drain, "--timeout", 2, user="reader", status=1)
    assert "evict: waiting for the kubelet to confirm the hold" in shown
    assert "the device stays cordoned" in cluster_redis.cli("jobs", "cancel", drain)
    assert (
        json.loads(cluster_redis.cli("jobs", "show", drain, "-o", "json"))["state"] == "cancelled"
    )
    assert "already ended" in cluster_redis.cli("jobs", "cancel", drain, status=1)
    assert "time ran out" in cluster_redis.cli("drain", "node1", 2, "--expires-in", 2, status=1)


def test_an_order_needs_no_cluster_redis_to_finish(joined, cluster_redis):
    joined.kubelet.stop()
    drain = cluster_redis.cli("drain", "node1", 0, "--no-wait").strip()
    wait_for("the order to run", lambda: drain in joined.table("jobs"))
    cluster_redis.stop()
    joined.kubelet.start()
    assert "cordoned and empty" in joined.cli("jobs", "wait", drain)


def test_a_job_for_an_absent_node_is_listed_and_can_be_taken_back(joined, cluster_redis):
    joined.stop()
    job = cluster_redis.cli("cordon", "node1", 0, "--no-wait").strip()
    assert re.search(rf"{job} +cordon .* queued", cluster_redis.cli("jobs", user="reader"))
    assert "out of the queue" in cluster_redis.cli("jobs", "cancel", job)
    joined.start()
    cluster_redis.cli("cordon", "node1", 1)
    assert job not in joined.table("jobs")


def test_a_job_that_has_left_the_queue_is_found_before_its_record_arrives(joined, cluster_redis):
    env = clean_environment() | {"CLUSTER_REDIS_URL": cluster_redis.url("reader")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with joined.frozen("reporter"):
        job = cluster_redis.queue("node1").enqueue("microgpu.cordon", gpu=0)
        outcome(job)
        cli = subprocess.Popen([MICROGPU, "jobs", "wait", job.id], env=env, text=True, **pipes)
        first_line = cli.stderr.readline()
    with cli:
        assert "waiting for its record" in first_line
        assert (cli.stdout.read(), cli.wait(30)) == ("node1: GPU 0 is cordoned\n", 0)

    job.connection.hset("rq:job:forgotten", "worker_name", "microgpu:node1")
    assert "no longer keeps it" in cluster_redis.cli("jobs", "show", "forgotten", status=2)
    assert "there is no job" in cluster_redis.cli("jobs", "show", "never-sent", status=2)


def test_wrong_orders_and_awkward_text(running):
    pod = running.admit("a")
    running.wait_for_true_ledger()
    assert "it has 0, 1, 2, 3" in running.cli("cordon", "node1", 9, status=1)
    assert "did you mean node1?" in running.cli("cordon", "node", 0, status=2)
    assert "length <= 500" in running.cli("cordon", "node1", 0, "--reason", "x" * 501, status=2)
    assert "no API server" in running.cli("drain", "node1", pod.units[0], status=1)
    running.cli("cordon", "node1", 3, "--reason", "{a}\x1b[2J\nü%s")
    running.wait_until_status_says(r"{a}\x1b[2J\nü%s")
    assert "\x1b" not in running.log.read_text() + running.cli("events") + running.cli("devices")


def test_a_hold_leaves_an_init_containers_unit_until_its_pod_ends(running):
    pod = running.admit("a", 0, init_count=1)
    running.wait_for_true_ledger()
    assert "still running on it: default/a" in running.cli("cordon", "node1", pod.units[0])
    assert len(running.healthy()) == 4
    running.kubelet.delete(pod)
    running.wait_for_healthy(3)


def test_that_unit_stays_though_the_ledger_is_lost_while_the_kubelet_is_away(running):
    """The new kubelet would kill the pod."""
    pod = running.admit("a", 0, init_count=1)
    running.wait_for_true_ledger()
    running.cli("cordon", "node1", pod.units[0])
    running.kubelet.stop()
    running.child("reclaimer").suspend()
    running.redis.flushall()
    running.kill("reclaimer")
    ledger = running.key("ledger")
    wait_for("a new ledger", lambda: json.loads(running.redis.get(ledger) or "{}").get("epoch"))
    wait_for("the node to be listed", lambda: running.redis.zscore("microgpu:nodes", "node1"))
    # The plugin reads the holds and the ledger together, so it has then seen that ledger.
    other = next(id for id in running.table("devices") if id != pod.units[0])
    running.cli("cordon", "node1", other)
    inputs = running.state_dir / "plugin.json"
    wait_for(
        "the plugin", lambda: len(json.loads(inputs.read_text())["data"]["holds"]["holds"]) == 2
    )
    assert json.loads(inputs.read_text())["data"]["init_units"] == pod.units
    running.kubelet.start()
    running.wait_for_healthy(3)
    running.kubelet.delete(pod)
    running.wait_for_healthy(2)


def test_that_unit_stays_though_the_plugin_has_lost_its_snapshot_too(node, folder):
    with ObjectApi(folder) as api:
        api.put("nodes", {"metadata": {"name": "node1"}, "spec": {}, "status": {}})
        node.start(KUBECONFIG=api.kubeconfig).wait_for_healthy(4)
        at_risk, plain = node.admit("a", 0, init_count=1), node.admit("b")
        for pod, inits in ((at_risk, [{"name": "init"}]), (plain, [])):
            spec = {"nodeName": "node1", "containers": [{"name": "main"}], "initContainers": inits}
            api.put("pods", api_pod(pod.name.name, uid=pod.uid) | {"spec": spec})
            node.cli("cordon", "node1", pod.units[0])
        node.kubelet.stop()
        node.stop()
        (node.state_dir / "plugin.json").unlink()
        shutil.rmtree(node.state_dir / "redis")
        node.launch()
        snapshot = node.state_dir / "plugin.json"
        wait_for("the pin", lambda: json.loads(snapshot.read_text())["data"]["init_units"])
        node.kubelet.start()
        node.wait_for_healthy(3)
        (first, *_) = node.kubelet.plugins[RESOURCE].lists
        assert [device.ID for device in first.devices if device.health != "Healthy"] == plain.units


def test_a_released_driver_stays_closed_until_it_is_resumed(running):
    running.admit("a")
    running.wait_for_true_ledger()
    assert running.library_users() == ["mgpu-prober"]
    assert "default/a" in running.cli("driver", "release", "node1", "--reason", "upgrade")
    assert running.library_users() == []
    running.wait_for_healthy(0)

    running.cli("sim", "unload-driver")
    running.cli("sim", "reload-driver", "--version", "590.1")
    running.redis.flushall()
    running.stop()
    running.start()
    assert (running.library_users(), running.healthy()) == ([], set())
    running.wait_until_status_says("upgrade")

    assert "driver 590.1 is in use again" in running.cli("driver", "resume", "node1")
    running.wait_for_healthy(4)
    assert running.library_users() == ["mgpu-prober"]


def test_rq_info_shows_the_worker_also_after_a_wipe(joined, cluster_redis):
    def info():
        command = [Path(sys.executable).with_name("rq"), "info", "--raw"]
        env = clean_environment() | {"RQ_REDIS_URL": cluster_redis.url("admin")}
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout

    cluster_redis.wipe()
    wait_for("the worker", lambda: "worker microgpu:node1 (node1" in info())
    outcome(cluster_redis.queue("node1").enqueue("microgpu.cordon", gpu=0))
    outcome(cluster_redis.queue("node1").enqueue("os.getpid"))
    assert "queue microgpu:node1 0, 0 executing, 1 finished, 1 failed" in info()
